"""Which outputs are judged, and the metric that measures their error."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from quantline.data.samples import Item
from quantline.metrics.metric import Felt, Metric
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


class OutputErrors(Metric[tuple[Outputs, ...], list[OutputError]]):
    """The SQNR and cosine of each numeric output and its slices, which the verdict goes by.

    With `felt`, an error also gets that of the values which a task reads, if those are fewer.
    """

    def __init__(self, selections: Sequence[Sequence[str]] = (), felt: Felt | None = None) -> None:
        self._selections, self._felt = selections, felt

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> tuple[Outputs, ...]:
        read = paired(*self._felt(item, expected, actual), self._selections) if self._felt else ()
        return *paired(expected, actual, self._selections), *read

    def summarize(self, rows: Iterable[tuple[Outputs, ...]]) -> list[OutputError]:
        errors: dict[str, OutputError] = {}
        felt: dict[str, OutputError] = {}
        for expected, actual, *read in rows:
            judged = judged_outputs(expected)
            for name in (name for name, output in expected.items() if is_numeric(output)):
                error = errors.setdefault(name, OutputError(name, name in judged))
                error.add(expected[name], actual[name])
                if read:
                    felt.setdefault(name, OutputError(name)).add(read[0][name], read[1][name])
        for name, error in felt.items():
            if error.total.signal and error.total != errors[name].total:
                errors[name].felt = error
        return list(errors.values())
