"""Warns of rows of an embedding table that would overflow the ranges which the samples gave."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantline.calibrate.probe import Probe
from quantline.graph.editing import is_op, name_of
from quantline.graph.layers import Layer, find_layers
from quantline.quantize.plan import Plan
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Request

_MOST_EXCESS = 2.0  # of a row's peak over those that were read
_RESCALING = ("LayerNormalization", "RMSNormalization", "LpNormalization", "Shape", "Size")


def unread_row_warnings(request: Request, prepared: Prepared, plan: Plan) -> Iterator[str]:
    tables = [
        layer
        for layer in find_layers(prepared.model).values()
        if layer.node.op_type == "Gather" and layer.input.const_value is None
        if _reaches_a_range(layer.output, plan) and not request.config.uses_random_data
    ]
    for layer, is_read in zip(tables, _rows_read(request, prepared, tables), strict=True):
        peaks = np.abs(layer.weight).max(axis=1)
        seen = peaks[is_read].max(initial=0)
        if seen and (loud := np.flatnonzero(peaks > _MOST_EXCESS * seen)).size:
            yield (
                f"No sample reads {loud.size} large row(s) of the table in {layer.name}. Row "
                f"{peaks.argmax()} reaches {peaks.max():.3g}, and those that were read only "
                f"{seen:.3g}, so the layers behind would clip it. If your application uses such "
                "rows, add samples that do."
            )


def _reaches_a_range(start: ir.Value, plan: Plan) -> bool:
    """Tell whether the tensor's size carries over to one with a calibrated range."""
    seen, waiting = {start}, [start]
    while waiting:
        if (value := waiting.pop()).name in plan.tensors:
            return True
        readers = (node for node in value.consumers() if not is_op(node, *_RESCALING))
        waiting += (further := {result for node in readers for result in node.outputs} - seen)
        seen |= further
    return False


def _rows_read(request: Request, prepared: Prepared, tables: list[Layer]) -> list[np.ndarray]:
    found = [np.zeros(len(layer.weight), bool) for layer in tables]
    if tables:
        indices = [name_of(layer.input) for layer in tables]
        probe = Probe(request.runtime, prepared.model, "the float model", indices)
        for sample in prepared.samples.fit:
            for _, seen in probe.steps(sample, sample.feed()):
                for is_read, name in zip(found, indices, strict=True):
                    for rows in seen.get(name, ()):
                        is_read[rows] = True
    return found
