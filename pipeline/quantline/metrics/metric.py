"""`Metric`: a way of scoring a quantized model's outputs against the float model's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from quantline.data.samples import Item
from quantline.signature import Outputs

Row = TypeVar("Row")
Result = TypeVar("Result")
# Takes an item with both models' outputs, and leaves the values that a task's decisions read.
Felt = Callable[[Item, Outputs, Outputs], tuple[Outputs, Outputs]]


class Metric(ABC, Generic[Row, Result]):
    """Compares the outputs item by item, and then adds the rows up. It runs no model itself."""

    is_thread_safe = True  # if not, `compare` is called on the caller's thread, in order

    @abstractmethod
    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Row:
        """Score one item. `actual is expected` where the float model is scored alone."""

    @abstractmethod
    def summarize(self, rows: Iterable[Row]) -> Result:
        """Add up the rows, which can be read only once."""
