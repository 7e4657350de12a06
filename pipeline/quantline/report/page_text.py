"""How the page writes numbers and users' text."""

import math
import unicodedata
from collections.abc import Sequence

import yaml
from markupsafe import Markup

MISSING = "–"
_HIDDEN_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")  # controls, bidi marks, lone surrogates
_LISTED_VALUES = 4


def visible(value: object) -> object:
    """Spell out the characters that would hide in, or reorder, the text around them."""
    if not isinstance(value, str) or isinstance(value, Markup) or value.isprintable():
        return value
    return "".join(
        ascii(character)[1:-1]
        if character != "\n" and unicodedata.category(character) in _HIDDEN_CATEGORIES
        else character
        for character in value
    )


def number(value: float | None, form: str = ".4g") -> str:
    if value is None or math.isnan(value):
        return MISSING
    return format(value, "z" + form).replace("-", "−").replace("e+", "e")


def decibels(value: float | None) -> str:
    return MISSING if value is None else f"{number(value, '.1f')} dB"


def percent(share: float | None) -> str:
    """Format a share. One that is neither none nor all never reads as 0% or 100%."""
    if share is None:
        return MISSING
    if share in (0, 1):
        return f"{share:.0%}"
    if 0 < share < 1e-4:
        return "<0.01%"
    if 0.999 < share < 1:
        return ">99.9%"
    return number(share, ".2%" if share < 0.01 else ".1%")


def size(count: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def milliseconds(value: float) -> str:
    return f"{value:.{1 if value >= 1 else 3}f} ms"


def span(ends: tuple[float, float] | None, form: str = ".4g") -> str:
    return MISSING if ends is None else " to ".join(number(end, form) for end in ends)


def values(given: float | Sequence[float] | None) -> str:
    """Format a scale or a zero point, of which there may be one for each channel."""
    if not isinstance(given, Sequence):
        return number(given, ".7g")
    if len(given) <= _LISTED_VALUES:
        return ", ".join(map(values, given))
    return f"{len(given)} values, {span((min(given), max(given)))}"


def shape(axes: Sequence[int | str | None] | None) -> str:
    if axes is None:
        return "unknown"
    return " × ".join("?" if axis is None else str(axis) for axis in axes) or "scalar"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_yaml(config: object) -> str:
    """Format a config, with YAML's escapes where needed for a copy to read the same."""
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    return text if visible(text) == text else yaml.safe_dump(config, sort_keys=False)


_WRITERS = (as_yaml, counted, decibels, milliseconds, number, percent, shape, size, span, values)
FILTERS = {write.__name__: write for write in _WRITERS}
