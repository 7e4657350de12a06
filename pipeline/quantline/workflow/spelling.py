"""Makes a record fit for JSON: any of its texts may hold a file's name that is not UTF-8."""

from typing import TypeVar

from pydantic import BaseModel

from quantline.files import printable

_Record = TypeVar("_Record", bound=BaseModel)


def spelled_out(record: _Record) -> _Record:
    return record.model_validate(_with_printable_texts(record.model_dump()))


def _with_printable_texts(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_printable_texts(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_printable_texts, value))
    return printable(value) if isinstance(value, str) else value
