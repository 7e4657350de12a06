"""Overrides for single nodes, in one form whichever key gave them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from quantline.config.reader import plain, read_yaml
from quantline.config.values import member_of, split_names, split_words
from quantline.errors import QuantlineError, did_you_mean

NODE_TYPES = ("int8", "int16", "float16", "float32")
SWITCHES = (
    "set_model_output_int8",
    "set_model_output_int16",
    "set_all_nodes_int16",
    "asymmetric",
    "bias_correction",
    "run_fast",
    "lstm_batch_last",
)
_BY_OPERATOR = re.compile(r"set_(\w+?)_(input|output)_(int8|int16|float16|float32)", re.IGNORECASE)


@dataclass(frozen=True)
class Rule:
    """An override of the precision of some nodes, and the config key that gave it.

    `names` selects nodes; with `starts`, all from those to these. No names is every node.
    """

    key: str
    names: tuple[str, ...] = ()
    starts: tuple[str, ...] = ()
    is_operator: bool = False
    computes_in: Literal["integers", "float16", "float32"] = "integers"
    input_bits: Mapping[int | None, int] = field(default_factory=dict)  # None is every position
    output_bits: int | None = None

    def with_input(self, dtype: str, position: int | None = None) -> "Rule":
        if dtype.startswith("float"):
            return replace(self, computes_in="float16" if dtype == "float16" else "float32")
        return replace(self, input_bits={**self.input_bits, position: int(dtype[3:])})

    def with_output(self, dtype: str) -> "Rule":
        is_float = dtype.startswith("float")
        return self.with_input(dtype) if is_float else replace(self, output_bits=int(dtype[3:]))

    @property
    def needs_16_bits(self) -> bool:
        return 16 in (*self.input_bits.values(), self.output_bits)


def as_mapping(value: object, example: str) -> dict[str, object]:
    """Return the value as a map, even if it was written inside quotes."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = plain(read_yaml(value, "the value"))
        except QuantlineError as error:
            raise ValueError(str(error)) from error
    if not isinstance(value, dict):
        raise ValueError(f"{value!r} is not a map. Write it as {example}.")
    if run_on := next((key for key in value if ":" in str(key) and value[key] is None), None):
        raise ValueError(f"{run_on} has no value. Put a space after the colon, as in {example}.")
    return {str(key): item for key, item in value.items()}


def parse_node_info(value: object) -> dict[str, dict[str, str]]:
    """Return `node_info` as a map, with every key and value in its usual spelling."""
    example = "{Conv_3: {ON: BPU, OutputType: int16}}, or as Conv_3:int16;Conv_5:int16"
    if isinstance(value, list | tuple) or (isinstance(value, str) and "{" not in value):
        pairs = [str(item).rpartition(":") for item in split_names(value)]
        if not all(name.strip() for name, _, _ in pairs):
            raise ValueError(f"{value!r} names no type. Write it as {example}.")
        value = {name.strip(): dtype for name, _, dtype in pairs}
    parsed = {}
    for name, given in as_mapping(value, example).items():
        settings = {"OutputType": given} if isinstance(given, str) else as_mapping(given, example)
        try:
            parsed[name] = dict(_node_setting(*item) for item in settings.items())
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return parsed


def _node_setting(key: str, value: object) -> tuple[str, str]:
    if key.lower() in ("on", "true"):  # a YAML 1.1 writer turns the key ON into true
        return "ON", member_of(value, ("BPU", "CPU"))
    if match := re.fullmatch(r"inputtype(\d+)", key, re.IGNORECASE):
        return f"InputType{match[1]}", member_of(value, NODE_TYPES)
    spelled = member_of(key, ("ON", "InputType", "InputType0", "OutputType"))
    return spelled, member_of(value, NODE_TYPES)


def node_info_rules(node_info: Mapping[str, Mapping[str, str]], origin: str) -> list[Rule]:
    rules = []
    for name, settings in node_info.items():
        rule = Rule(origin, (name,))
        for key, value in settings.items():
            if key == "OutputType":
                rule = rule.with_output(value)
            elif key != "ON":
                position = key.removeprefix("InputType")
                rule = rule.with_input(value, int(position) if position else None)
        on_cpu = settings.get("ON") == "CPU"
        rules.append(Rule(origin, (name,), computes_in="float32") if on_cpu else rule)
    return rules


def parse_optimization(value: object) -> list[str]:
    words = []
    for word in split_words(value):
        if word.lower() in SWITCHES:
            words.append(word.lower())
        elif match := _BY_OPERATOR.fullmatch(word):
            words.append(f"set_{match[1]}_{match[2].lower()}_{match[3].lower()}")
        else:
            raise ValueError(
                f"{word!r} is not supported.{did_you_mean(word, SWITCHES)} Use "
                f"{', '.join(SWITCHES)}, set_<Op>_input_<type> or set_<Op>_output_<type>."
            )
    if {"set_model_output_int8", "set_model_output_int16"} <= set(words):
        raise ValueError("the outputs cannot be both int8 and int16. Keep one.")
    return words


def optimization_rules(words: tuple[str, ...]) -> list[Rule]:
    rules = []
    for match in filter(None, (_BY_OPERATOR.fullmatch(w) for w in words if w not in SWITCHES)):
        rule = Rule("optimization", (match[1],), is_operator=True)
        typed = rule.with_input if match[2] == "input" else rule.with_output
        rules.append(typed(match[3]))
    return rules
