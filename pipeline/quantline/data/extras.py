"""Importing the optional packages that read text and sound."""

from importlib import import_module
from types import ModuleType

from quantline.errors import QuantlineError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # OSError: its shared library is missing
        raise QuantlineError(
            f"Reading {extra} needs the package {module}, which does not load ({error}). "
            f'In a clone of Quantline, run: pip install ".[{extra}]"'
        ) from error
