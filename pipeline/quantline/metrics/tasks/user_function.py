"""Calling a function that the config names as `module:function`."""

import inspect
from collections.abc import Mapping
from pathlib import Path

from quantline.config.plugins import load_object
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.outputs import is_numeric
from quantline.signature import Array, Outputs


class UserFunction:
    """`usage` says how to write it, and ends every message about it."""

    def __init__(self, reference: str, folder: Path, usage: str) -> None:
        self.reference, self.usage = reference, usage
        function = load_object(reference, folder)
        if not callable(function):
            raise QuantlineError(f"{reference} is not a function. {usage}")
        self._function, self.parameters = function, inspect.signature(function).parameters

    def __call__(self, item: Item, *arguments: object, **offered: object) -> object:
        """Pass the arguments, and those of `offered` that the function has a parameter for."""
        asked = {name: value for name, value in offered.items() if name in self.parameters}
        try:
            return self._function(*arguments, **asked)
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise QuantlineError(
                f"{self.reference} failed on {item.name}: {type(error).__name__}: {error}. "
                + self.usage
            ) from error


def copied(arrays: Mapping[str, Array]) -> Outputs:
    """Copy the arrays, since the user's code may change them in place."""
    return {name: array.copy() if is_numeric(array) else array for name, array in arrays.items()}
