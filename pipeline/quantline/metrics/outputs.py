"""Which outputs are judged, and the metric that measures their error."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from quantline.data.samples import Item
from quantline.metrics.metric import Metric
from quantline.metrics.selections import paired
from quantline.metrics.signal import holds_labels
from quantline.metrics.slices import OutputError
from quantline.signature import Array, Outputs


def is_numeric(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind in "biuf"


def judged_outputs(outputs: Mapping[str, Array]) -> list[str]:
    """Return the numeric outputs. Labels flip on near ties, so they count only if alone."""
    numeric = [name for name, output in outputs.items() if is_numeric(output)]
    return [name for name in numeric if not holds_labels(outputs[name])] or numeric


class OutputErrors(Metric[tuple[Outputs, Outputs], list[OutputError]]):
    """The SQNR and cosine of each numeric output and its slices, which the verdict goes by."""

    def __init__(self, selections: Sequence[Sequence[str]] = ()) -> None:
        self._selections = selections

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> tuple[Outputs, Outputs]:
        return paired(expected, actual, self._selections)

    def summarize(self, rows: Iterable[tuple[Outputs, Outputs]]) -> list[OutputError]:
        errors: dict[str, OutputError] = {}
        for expected, actual in rows:
            judged = judged_outputs(expected)
            for name in (name for name, output in expected.items() if is_numeric(output)):
                error = errors.setdefault(name, OutputError(name, name in judged))
                error.add(expected[name], actual[name])
        return list(errors.values())
