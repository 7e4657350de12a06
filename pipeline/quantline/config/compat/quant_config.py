"""`quant_config`: a map, or a JSON file, of settings from the whole model down to single nodes."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from quantline.config.reader import plain, read_file
from quantline.config.rules import NODE_TYPES, Rule, as_mapping
from quantline.config.values import is_unset, member_of, split_names

KEY = "quant_config"
_PARTS = ("model_config", "op_config", "subgraph_config", "node_config")
_MODEL_KEYS = ("all_node_type", "model_output_type", "activation", "weight")
_ACTIVATION_KEYS = ("calibration_type", "max_percentile", "per_channel", "asymmetric")
_VENDOR_KEYS = ("modelwise_search", "layerwise_search", "num_bin", "max_num_bin")


@dataclass
class QuantConfig:
    """A parsed `quant_config`. `settings` holds those of `model_config`, flat."""

    settings: dict[str, object] = field(default_factory=dict)
    by_group: list[Rule] = field(default_factory=list)  # operators, then subgraphs
    by_node: list[Rule] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_quant_config(source: Path | dict[str, object]) -> QuantConfig:
    """Parse a map or a file. Raise ValueError if it is bad, QuantlineError if unreadable."""
    content, notes = read_file(source) if isinstance(source, Path) else (source, [])
    found = QuantConfig(notes=notes)
    parts = _keys(plain(content), KEY, _PARTS, found)
    model = _keys(parts.get("model_config", {}), "model_config", _MODEL_KEYS, found)
    for key in ("all_node_type", "model_output_type"):
        if key in model:
            found.settings[key] = _member(model[key], NODE_TYPES, key)
    activation = _keys(model.get("activation", {}), "activation", _ACTIVATION_KEYS, found)
    for key, value in activation.items():
        candidates = set(map(str, split_names(value)))
        if len(candidates) > 1:
            found.notes.append(
                f"{key} lists several values, so the search makes its own choice."
                if key in ("calibration_type", "per_channel")
                else f"no effect for {key}, as it lists several values. Give one."
            )
        else:
            only = min(candidates, default="")
            is_switch = key in ("per_channel", "asymmetric")
            found.settings[key] = _switch(only, key) if is_switch else only
    weight = _keys(model.get("weight", {}), "weight", ("bias_correction",), found)
    if "bias_correction" in weight:
        value = weight["bias_correction"]
        corrects = isinstance(value, dict) or _switch(value, "bias_correction")
        found.settings["bias_correction"] = corrects
        if isinstance(value, dict) and value:
            listed = ", ".join(value)
            found.notes.append(f"no effect for {listed}: all fit samples correct the bias.")

    for name, settings in _entries(parts, "op_config"):
        found.by_group.append(_typed(Rule(KEY, (name,), is_operator=True), settings, name))
    for name, settings in _entries(parts, "subgraph_config"):
        starts = tuple(map(str, split_names(settings.pop("inputs", ""))))
        ends = tuple(map(str, split_names(settings.pop("outputs", ""))))
        if not (starts and ends):
            raise ValueError(f"{name}: a subgraph needs inputs and outputs, as lists of nodes.")
        found.by_group.append(_typed(Rule(KEY, ends, starts), settings, name))
    for name, settings in _entries(parts, "node_config"):
        found.by_node.append(_typed(Rule(KEY, (name,)), settings, name))
    return found


def _keys(
    value: object, name: str, known: Collection[str], found: QuantConfig
) -> dict[str, object]:
    kept = {}
    for key, item in as_mapping(value, f"{name}: {{{next(iter(known))}: …}}").items():
        if key.lower() in _VENDOR_KEYS:
            found.notes.append(f"no effect for {key}, which steers the vendor's search.")
        elif (key := _member(key, known, name)) == "bias_correction" or not is_unset(item):
            kept[key] = item
    return kept


def _entries(parts: dict[str, object], part: str) -> Iterator[tuple[str, dict[str, object]]]:
    example = f"{part}: {{name: {{qtype: int16}}}}"
    for name, value in as_mapping(parts.get(part, {}), example).items():
        settings = {"qtype": value} if isinstance(value, str) else as_mapping(value, example)
        yield name, {key.lower(): item for key, item in settings.items()}


def _typed(rule: Rule, settings: dict[str, object], name: str) -> Rule:
    if not settings:
        raise ValueError(f"{name}: qtype is missing. Add one of: {', '.join(NODE_TYPES)}.")
    for key, value in settings.items():
        if key != "qtype" and not re.fullmatch(r"input\d+", key):
            raise ValueError(f"{name}: {key!r} is not supported. Use qtype, or input0, input1 ….")
        position = None if key == "qtype" else int(key.removeprefix("input"))
        rule = rule.with_input(_member(value, NODE_TYPES, name), position)
    return rule


def _member(value: object, known: Collection[str], name: str) -> str:
    try:
        return member_of(value, known)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def _switch(value: object, name: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError as error:
        raise ValueError(f"{name} is {value!r}. It must be true or false.") from error
