"""The config's JSON Schema. It describes what people type, which is looser than what is stored."""

from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from quantline.config.compat import horizon
from quantline.config.schema import SECTIONS
from quantline.targets.schema import built_in_targets
from quantline_transformers.base import REGISTRY

_ANY_TYPE = ["string", "number", "boolean", "array", "object", "null"]


def config_schema() -> dict[str, Any]:
    keys = {
        key: _describe(key, field)
        for section in SECTIONS.values()
        for key, field in section.model_fields.items()
    }
    keys |= {alias: keys[key] for alias, key in horizon.ALIASES.items()}
    vendor = {key: {"description": "The vendor's; no effect."} for key in sorted(horizon.NO_EFFECT)}
    vendor |= {
        key: {"description": f"Not supported. {why}"} for key, why in horizon.UNSUPPORTED.items()
    }

    def refer(names: list[str]) -> dict[str, Any]:
        return {name: {"$ref": f"#/definitions/{name}"} for name in names}

    def section(names: list[str]) -> dict[str, Any]:
        aliases = [alias for alias, key in horizon.ALIASES.items() if key in names]
        return {
            "type": ["object", "null"],
            "properties": refer(names + aliases),
            "propertyNames": {
                "anyOf": [{"enum": names + aliases or [""]}, {"$ref": "#/definitions/vendor_key"}]
            },
        }

    sections = {name: section(list(fields.model_fields)) for name, fields in SECTIONS.items()}
    others = {name: section([]) for name in horizon.SECTIONS if name not in sections}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Quantline config",
        "type": "object",
        "properties": sections | others | refer(list(keys)) | vendor,
        "additionalProperties": False,
        "definitions": keys | {"vendor_key": {"enum": list(vendor)}},
    }


def _describe(key: str, field: FieldInfo) -> dict[str, Any]:
    described: dict[str, Any] = {"description": field.description}
    if isinstance(field.default, str | int | float):
        described["default"] = field.default
    # Other spellings are valid too, so the members are suggestions and not a constraint.
    members = list(built_in_targets()) if key == "target" else list(_members(field.annotation))
    if key == "transformers":
        step = {"anyOf": [{"enum": sorted(REGISTRY)}, {"type": ["string", "object"]}]}
        return described | {"type": ["array", "null"], "items": step}
    if field.annotation in (bool, bool | None):
        return described | {"type": ["boolean", "string", "integer", "null"]}
    if members:
        return described | {"anyOf": [{"enum": members}, {"type": _ANY_TYPE}]}
    return described


def _members(annotation: object) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for argument in get_args(annotation):
            yield from _members(argument)
