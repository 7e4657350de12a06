"""Parsers for values as people type them. Each raises ValueError with the remedy."""

import math
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import numpy as np
from pydantic import BeforeValidator, GetCoreSchemaHandler, GetPydanticSchema, ValidationInfo

from quantline.errors import did_you_mean

_LONGEST_PATH = 4096  # Linux opens none that is longer
_LONGEST_MESSAGE = 1000  # characters


def is_unset(value: object) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def shortened(message: str) -> str:
    """Cut out the middle of a long value. The key stands before it, and the remedy after."""
    lines = message.split("\n")
    return "\n".join(f"{s[:200]} … {s[-400:]}" if len(s) > _LONGEST_MESSAGE else s for s in lines)


def split_items(value: object) -> list[Any]:
    """Split a YAML list, or text at each `;`. An empty item leaves its input unset."""
    if isinstance(value, list | tuple):
        return [None if is_unset(item) else item for item in value]
    if not isinstance(value, str):
        return [value]
    return [item.strip() or None for item in value.strip().removesuffix(";").split(";")]


def _is_number(value: object) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True


def _split_groups(value: object) -> list[Any]:
    """Split into one item for each input. A flat list of numbers belongs to one input."""
    items = value if isinstance(value, list | tuple) else ()
    is_flat = all(item in (None, "?") or _is_number(item) for item in items) and any(items)
    return [value] if is_flat else split_items(value)


def _tokens(value: object, separators: str) -> list[str]:
    if isinstance(value, list | tuple):
        return [str(item).strip() for item in value]
    return re.split(rf"\s*[{separators}]\s*|\s+", str(value).strip("()[] ").rstrip(", "))


def parse_shape(value: object) -> tuple[int | None, ...]:
    """Parse a shape such as 1x3x224x224. `?` leaves an axis as the model has it."""
    if str(value).strip().lower() in ("scalar", "()", "[]"):
        return ()
    sizes = [None if size in ("?", "None") else size for size in _tokens(value, "xX×*,")]
    if not all(size is None or (size.isdecimal() and int(size) > 0) for size in sizes):
        raise ValueError(
            f"{value!r} is not a shape. Write positive sizes, as in 1x3x224x224, "
            "? for an axis that stays dynamic, and `scalar` for no axis at all."
        )
    return tuple(None if size is None else int(size) for size in sizes)


def parse_constant(value: object) -> object:
    """Parse a number, true or false, or lists of these that make an array."""
    if isinstance(value, list | tuple):
        items = list(map(parse_constant, value))
        if len(set(map(np.shape, items))) != 1:  # type: ignore[arg-type]
            raise ValueError(f"{value!r} is no array. Give lists of one length.")
        return items
    text = str(value).strip().lower()
    if text in ("true", "false"):
        return text == "true"
    if re.fullmatch(r"[-+]?\d+,\d\S*", text):
        raise ValueError(decimal_comma(text))
    if not (_is_number(text) and math.isfinite(float(text))):
        raise ValueError(f"{value!r} is not a number. Write one, true or false, or a list in [ ].")
    return int(text) if re.fullmatch(r"[-+]?\d{1,18}", text) else float(text)


def split_names(value: object) -> list[Any]:
    """Split a YAML list, or text at each `;`, and drop the empty items."""
    return [item for item in split_items(value) if item is not None]


def split_words(value: object) -> list[str]:
    """Split as `split_names` does, and at commas too."""
    words = (word.strip() for item in split_names(value) for word in str(item).split(","))
    return list(filter(None, words))


def decimal_comma(text: str) -> str:
    pointed = re.sub(r"(?<=\d),(?=\d)", ".", text)
    return f"{text!r} seems to have a decimal comma. Write a point, as in {pointed}."


def _has_decimal_comma(text: str) -> bool:
    """Tell `0,5 0,5 0,5` from lists. A lone `127,5` may be the values of two channels."""
    words = text.strip("()[] ").replace(", ", " ").split()
    return len(words) > 1 and any(re.fullmatch(r"[-+]?\d+,\d[-+\deE]*", word) for word in words)


def if_decimal_comma(numbers: Sequence[float]) -> str:
    """Return a further remedy for a list that is wrong, if it may have been one fraction."""
    is_pair = len(numbers) == 2 and all(float(number).is_integer() for number in numbers)
    return f" {decimal_comma(','.join(f'{n:.0f}' for n in numbers))}" if is_pair else ""


def parse_numbers(value: object) -> tuple[float, ...]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    # A leading zero gives a fraction away even in `[0,017]`, which YAML has cut in two.
    if re.search(r"\d,0\d", text) or (isinstance(value, str) and _has_decimal_comma(value)):
        raise ValueError(f"{decimal_comma(text)} Put spaces between the numbers of a list.")
    numbers = _tokens(value, ",，")  # noqa: RUF001 (the comma of Chinese keyboards)
    if not all(_is_number(number) and math.isfinite(float(number)) for number in numbers):
        raise ValueError(
            f"{value!r} is not a list of numbers. "
            "Write one for each channel, or one for all, as in 103.53 116.28 123.675."
        )
    return tuple(map(float, numbers))


def _for_each_input(parse: Callable[[object], object]) -> BeforeValidator:
    return BeforeValidator(
        lambda value: [None if item is None else parse(item) for item in _split_groups(value)]
    )


def member_of(value: object, allowed: Collection[str]) -> str:
    """Return the member of `allowed` that the value spells, in any letter case."""
    for member in allowed:
        if str(value).strip().lower() == member.lower():
            return member
    raise ValueError(
        f"{value!r} is not supported.{did_you_mean(str(value), allowed)} "
        f"Use one of: {', '.join(allowed)}."
    )


def _in_any_case(literal: Any, handler: GetCoreSchemaHandler) -> Any:
    spelling = BeforeValidator(lambda value: member_of(value, get_args(literal)))
    return handler(Annotated[literal, spelling])


def resolve_path(value: object, info: ValidationInfo) -> Path:
    """Make a path absolute from the config's folder. Backslashes separate on any system."""
    if not isinstance(value, str | Path) or "\0" in str(value) or len(str(value)) > _LONGEST_PATH:
        raise ValueError(f"{value!r} is not a path. Give one file or folder.")
    text = value.strip().replace("\\", "/") if isinstance(value, str) else value
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    try:
        return (folder / os.path.expanduser(text)).resolve()  # noqa: PTH111 (never raises)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"this system's encoding, {error.encoding}, cannot spell {value!r}. "
            "Set the environment variable PYTHONUTF8=1."
        ) from error


_Members = TypeVar("_Members")
Choice = Annotated[_Members, GetPydanticSchema(_in_any_case)]  # a Literal, in any letter case
PER_INPUT = BeforeValidator(split_items)
SHAPES = _for_each_input(parse_shape)
CHANNEL_VALUES = _for_each_input(parse_numbers)
PATH = BeforeValidator(resolve_path)
