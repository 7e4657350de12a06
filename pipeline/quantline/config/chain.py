"""The `transformers` list: names and parameters, checked and turned into objects."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from quantline.config.plugins import is_reference, load_object
from quantline.data.limits import MAX_VALUES
from quantline.errors import QuantlineError, did_you_mean
from quantline_transformers.base import REGISTRY, Transformer


class TransformerCall(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    parameters: dict[str, Any] = {}

    def build(self, folder: Path) -> Transformer:
        """Make the transformer. Only here is a user's `module:Class` imported, `folder` first."""
        if ":" not in self.name:
            return REGISTRY[self.name](**self.parameters)
        own = load_object(self.name, folder)
        if not (isinstance(own, type) and issubclass(own, Transformer)):
            raise QuantlineError(
                f"{self.name} is no subclass of quantline.transformers.Transformer. Derive it from "
                "that, and override run_transform(array)."
            )
        try:
            return own(**self.parameters)
        except Exception as error:  # the user's code may raise anything
            raise QuantlineError(
                f"{self.name} could not be made: {error}. Check its parameters."
            ) from error


def parse_chain(value: object) -> list[TransformerCall]:
    if not isinstance(value, list | tuple):
        raise ValueError("this must be a list, with one `- Name: {parameter: value}` a line.")
    steps, problems = [], []
    for position, item in enumerate(value, 1):
        try:
            steps.append(_parse_step(item))
        except ValueError as error:
            problems.append(f"item {position}: {error}")
    if problems:
        raise ValueError("\n".join(problems))
    return steps


def _parse_step(item: object) -> TransformerCall:
    if isinstance(item, dict) and item.keys() == {"name", "parameters"}:  # a resolved config
        item = {item["name"]: item["parameters"]}
    if isinstance(item, str):
        item = {item: None}
    if not isinstance(item, dict) or len(item) != 1:
        raise ValueError("write one transformer an item, as in `- CenterCrop: {crop_size: 224}`.")
    ((spelled, given),) = item.items()
    if ":" in spelled:
        return _own_step(spelled.strip(), given or {})
    name = _registered_name(spelled)
    try:
        step = TransformerCall(name=name, parameters=_typed_parameters(REGISTRY[name], given or {}))
        REGISTRY[name](**step.parameters)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    return step


def _own_step(name: str, given: object) -> TransformerCall:
    if not is_reference(name) or not isinstance(given, dict):
        raise ValueError(
            f"{name!r}: write your own class as `- module:Class: {{parameter: value}}`."
        )
    return TransformerCall(name=name, parameters=_guessed(given))


def _guessed(value: object) -> Any:
    """Turn text that reads as a number or a boolean into one, where no annotation tells."""
    if isinstance(value, list):
        return [_guessed(item) for item in value]
    if isinstance(value, dict):
        return {key: _guessed(item) for key, item in value.items()}
    for number in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return number(str(value))
    return {"true": True, "false": False}.get(str(value).lower(), value)


def _registered_name(spelled: str) -> str:
    for name in REGISTRY:
        if name.lower() == spelled.strip().lower().removesuffix("transformer"):
            return name
    hint = did_you_mean(spelled, REGISTRY) or f" Use one of: {', '.join(sorted(REGISTRY))}."
    raise ValueError(f"there is no transformer {spelled!r}.{hint}")


def _typed_parameters(transformer: type[Transformer], given: object) -> dict[str, Any]:
    declared = inspect.signature(transformer).parameters
    takes = f"It takes {', '.join(declared) or 'none'}."
    if not isinstance(given, dict):
        raise ValueError(f"write its parameters as {{name: value}}. {takes}")
    for key in given:
        if key not in declared:
            raise ValueError(f"there is no parameter {key!r}. {takes}")
    for key, parameter in declared.items():
        if parameter.default is parameter.empty and key not in given:
            raise ValueError(f"{key} is missing. Add it, as {{{key}: …}}.")
    hints = get_type_hints(transformer.__init__)
    typed: dict[str, Any] = {}
    for key, value in given.items():
        # Constructors check their own enumerations, in any letter case.
        hint = str if get_origin(hints[key]) is Literal else hints[key]
        try:
            typed[key] = TypeAdapter(hint).validate_python(value)
        except ValidationError as error:
            raise ValueError(f"{key} is {value!r}. {error.errors()[0]['msg']}.") from error
        if key.endswith(("size", "shape", "divisor", "_pad")):
            _require_image_size(key, typed[key])
    return typed


def _require_image_size(key: str, size: int | Sequence[int]) -> None:
    sides = [size] if isinstance(size, int) else size
    if sides and min(sides) > 0 and 3 * sides[0] * sides[-1] > MAX_VALUES:
        raise ValueError(
            f"{key} makes an image of {sides[0]}x{sides[-1]} pixels, and a sample may hold "
            f"{MAX_VALUES:,} values. Give the size that the model takes."
        )
