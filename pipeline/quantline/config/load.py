"""Loading a `Config` from a YAML file or from options, with every problem reported at once."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantline.config.consistency import find_conflicts
from quantline.config.ignored_keys import find_ignored_keys
from quantline.config.keys import MOST_PROBLEMS, Keys
from quantline.config.reader import Entries, Entry, read_file
from quantline.config.schema import SECTION_OF, SECTIONS, Config
from quantline.config.values import decimal_comma, shortened
from quantline.errors import QuantlineError
from quantline.files import shown

_FLAGS = {"input_name": "-c", "input_shape": "-m or -s"}


def load_config(path: Path, overrides: Iterable[str] = ()) -> tuple[Config, list[str]]:
    """Return the config in a YAML file, and its warnings. Open no file but `path`."""
    document, notes = read_file(path)
    config, warnings = _validate(document, overrides, shown(path), path.absolute().parent)
    return config, notes + warnings


def config_from_options(
    options: Mapping[str, object], overrides: Iterable[str] = ()
) -> tuple[Config, list[str]]:
    """Return the config that flat keys make, from flags or arguments, and its warnings."""
    entries = (Entry(key, value, _FLAGS.get(key, "options")) for key, value in options.items())
    return _validate(Entries(entries), overrides, "options", Path.cwd())


def _validate(
    document: Entries, overrides: Iterable[str], name: str, folder: Path
) -> tuple[Config, list[str]]:
    keys = Keys()
    keys.add_document(document)
    keys.add_overrides(overrides)
    problems, values = list(keys.problems), dict(keys.values)
    rejected: set[str] = set()
    try:
        config = _build(values, folder)
    except ValidationError as error:
        for detail in error.errors():
            key = str(detail["loc"][1])
            rejected.add(key)
            origin = keys.origins.get(key, name)
            problems += [f"{origin}: {key}: {line}" for line in _explain(detail).splitlines()]
        # The keys that did parse can still be checked against each other.
        valid = {key: value for key, value in values.items() if key not in rejected}
        config = _build({"onnx_model": "unset", **valid}, folder)
    config.remember_origins(name, keys.origins, folder, keys.for_compiler)
    problems += [
        config.about(conflict.key, conflict.message)
        for conflict in find_conflicts(config)
        if rejected.isdisjoint((conflict.key, *conflict.others))
    ]
    if problems:
        raise QuantlineError(in_brief(sorted(dict.fromkeys(problems), key=_line_number), name))

    warnings = list(find_ignored_keys(config))
    if keys.without_effect:
        listed = ", ".join(dict.fromkeys(keys.without_effect))
        is_passed = config.target_name == "bpu" and bool(keys.for_compiler)
        passed = " They are passed on to the config that is written for it." * is_passed
        warnings.append(
            f"{name}: no effect, as they steer the vendor's compiler: {listed}.{passed}"
        )
    return config, warnings


def in_brief(problems: Sequence[str], name: str) -> str:
    lines = list(map(shortened, problems[:MOST_PROBLEMS]))
    if more := len(problems) - len(lines):
        lines.append(f"{name}: and {more:,} more problem(s). Is this the right file?")
    return "\n".join(lines)


def _build(values: Mapping[str, object], folder: Path) -> Config:
    sections = {
        section: {key: value for key, value in values.items() if SECTION_OF[key] == section}
        for section in SECTIONS
    }
    return Config.model_validate(sections, context={"folder": folder})


def _explain(detail: Mapping[str, Any]) -> str:
    if detail["type"] == "missing":
        return "missing. Add the path of the float model, as in `onnx_model: model.onnx`."
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    if detail["type"] == "float_parsing" and re.fullmatch(r"[-+]?\d+,\d\S*", detail["input"]):
        return decimal_comma(detail["input"])
    wanted = detail["msg"].removeprefix("Input should be ").split(", unable")[0]
    wanted = wanted.replace("a valid boolean", "true or false").replace("a valid string", "a name")
    return f"{detail['input']!r} is not accepted. It must be {wanted}."


def _line_number(problem: str) -> float:
    match = re.search(r":(\d+): ", problem)
    return int(match[1]) if match else float("inf")
