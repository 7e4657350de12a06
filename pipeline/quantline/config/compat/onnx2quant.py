"""onnx2quant's flags, as config keys."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from quantline.config.values import parse_shape
from quantline.data.listing import list_sequences
from quantline.data.sentences import is_text
from quantline.errors import QuantlineError, did_you_mean
from quantline.graph.interface import declared_inputs, symbolic_axes
from quantline.graph.io import load_model


def data_options(mappings: Sequence[str], use_random: bool) -> dict[str, object]:
    """Translate `-c` and `-u` into config keys."""
    if bool(mappings) == use_random:
        raise QuantlineError(
            'Give either -c "input;DIR" for each input, or -u for random data, and not both.'
        )
    if use_random:
        return {"calibration_type": "skip"}
    if len(mappings) == 1 and (Path(mappings[0]).exists() or _is_bare_text(mappings[0])):
        return {"cal_data_dir": [Path(mappings[0])]}
    pairs = [mapping.partition(";") for mapping in mappings]
    for mapping, (name, _, folder) in zip(mappings, pairs, strict=True):
        if not name.strip() or not folder.strip():
            raise QuantlineError(
                f'-c {mapping}: this is no folder. Write it as "input;DIR", with the quotes, which '
                "keep the shell from ending the command at the semicolon."
            )
    folders = [Path(folder.strip()) for _, _, folder in pairs]
    if len(set(folders)) == 1 and (is_text(folders[0]) or list_sequences(folders)):
        return {"cal_data_dir": folders[:1]}  # these feed the inputs that are not named too
    return {"input_name": [name.strip() for name, _, _ in pairs], "cal_data_dir": folders}


def _is_bare_text(mapping: str) -> bool:
    return ";" not in mapping and is_text(Path(mapping))


def shape_options(
    model_path: Path, order: object, dimensions: Sequence[str], shapes: Sequence[str]
) -> dict[str, object]:
    """Translate `-s` and `-m` into `input_shape`. `order` is `input_name`, if that is set."""
    if not (dimensions or shapes):
        return {}
    model = load_model(model_path)
    names, axes = [spec.name for spec in declared_inputs(model, model_path)], symbolic_axes(model)
    symbols = [symbol for name in names for symbol in axes[name] if symbol]
    sizes = dict(_named(flag, "-s", "batch:1") for flag in dimensions)
    given = dict(map(parse_shape_flag, shapes))
    _require_known("-s", sizes, symbols, "dynamic axis")
    _require_known("-m", given, names, "input")
    for symbol, size in sizes.items():
        if len(size) != 1:
            raise QuantlineError(f"-s {symbol}: give one size, as in batch:1.")
    resolved = [
        given.get(name) or [sizes[s][0] if s in sizes else None for s in axes.get(name, ())]
        for name in (order if isinstance(order, list) else names)
    ]
    # Without the brackets, a list of one-axis shapes would read as a single shape.
    texts = [",".join(str(size or "?") for size in shape) for shape in resolved]
    return {"input_shape": [text and f"({text})" for text in texts]}


def parse_shape_flag(text: str) -> tuple[str, tuple[int | None, ...]]:
    """Return the input's name and its shape, from one `-m name:(1,3,224,224)`."""
    return _named(text, "-m", '"name:(1,3,224,224)"')


def _named(text: str, flag: str, example: str) -> tuple[str, tuple[int | None, ...]]:
    name, _, value = (part.strip() for part in text.rpartition(":"))  # names may hold colons
    if not name or not re.search(r"\d", value):
        raise QuantlineError(f"{flag} {text}: write it as {example}.")
    try:
        return name, parse_shape(value)
    except ValueError as error:
        raise QuantlineError(f"{flag} {text}: {error}") from error


def _require_known(flag: str, names: Iterable[str], known: Sequence[str], kind: str) -> None:
    for name in names:
        if name not in known:
            listed = ", ".join(dict.fromkeys(known)) or "none"
            raise QuantlineError(
                f"{flag}: the model has no {kind} {name!r}.{did_you_mean(name, known)} "
                f"It has: {listed}."
            )
