"""What each layer costs in integers and in float: timed here, or else estimated from its size."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantline.calibrate.statistics import summarize
from quantline.calibrate.workload import MACS_PER_VALUE, Workload
from quantline.export.qdq import OnnxExporter
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer, find_layers
from quantline.quantize.plan import Choices
from quantline.quantize.planner import make_plan
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.quantize.quantizer import Quantizer
from quantline.quantize.weights import WeightFormat, round_nearest
from quantline.search.thresholds import ESTIMATED_INT8_SPEEDUP, INTEGER_BENEFIT_OF_DOUBT

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_REORDERS = ("Transpose", "ReorderInput", "ReorderOutput")


@dataclass(frozen=True)
class Costs:
    """The times of layers and conversions, in any one unit."""

    in_integers: dict[str, float]
    in_float: dict[str, float]
    per_conversion: float  # of one value, to or from an integer
    per_reorder: float  # of one value: integer and float convolutions use different layouts


def layer_costs(quantizer: Quantizer, choices: Choices, workload: Workload) -> Costs:
    """Time or estimate the layers that these choices run in integers."""
    nodes = quantizer.place(choices)
    layers = {name: layer for name, layer in quantizer.layers.items() if nodes[name].is_integer}
    if quantizer.target.runs_here:
        return _timed(quantizer, layers, workload)
    in_float = {name: float(workload.macs[name]) for name in layers}
    in_integers = {name: cost / ESTIMATED_INT8_SPEEDUP for name, cost in in_float.items()}
    return Costs(in_integers, in_float, MACS_PER_VALUE / 4, 0)


def _timed(quantizer: Quantizer, layers: dict[str, Layer], workload: Workload) -> Costs:
    """Time one layer of each distinct shape, alone, under the runtime's profiler."""
    timed: dict[object, tuple[float, float]] = {}
    in_integers, in_float = {}, {}
    conversions = reorders = 0.0
    converted = reordered = 0
    for name, layer in layers.items():
        shape = workload.shapes[name_of(layer.input)]
        kind = (layer.node.op_type, shape, layer.weight.shape, str(dict(layer.node.attributes)))
        if kind not in timed:
            integer, real = _time_alone(quantizer, layer, shape)
            timed[kind] = _own_time(integer) * INTEGER_BENEFIT_OF_DOUBT, _own_time(real)
            outputs = workload.size(name_of(layer.output)) * ("DequantizeLinear" in integer)
            conversions += sum(integer.get(op_type, 0) for op_type in _CONVERSIONS)
            converted += math.prod(shape) + outputs
            if layer.is_convolution:
                reorders += sum(t.get(op_type, 0) for op_type in _REORDERS for t in (integer, real))
                reordered += math.prod(shape) + outputs
        in_integers[name], in_float[name] = timed[kind]
    return Costs(in_integers, in_float, conversions / (converted or 1), reorders / (reordered or 1))


def _own_time(kernels: dict[str, float]) -> float:
    return sum(time for op_type, time in kernels.items() if op_type not in _CONVERSIONS + _REORDERS)


def _time_alone(
    quantizer: Quantizer, layer: Layer, shape: tuple[int, ...]
) -> tuple[dict[str, float], dict[str, float]]:
    model, target, runtime = quantizer.model, quantizer.target, quantizer.runtime
    source, result = ir.val("x", ir.DataType.FLOAT, shape), ir.val("y", ir.DataType.FLOAT)
    weight = ir.val("w", const_value=ir.tensor(layer.weight, name="w"))
    attributes = layer.node.attributes.values()
    node = ir.Node("", layer.node.op_type, [source, weight], attributes, outputs=[result], name="n")
    opsets = {"": model.opset_imports[""]}
    graph = ir.Graph(
        [source], [result], nodes=[node], initializers=[weight], opset_imports=opsets, name="g"
    )
    alone = ir.Model(graph, ir_version=model.ir_version)

    feed = {"x": np.random.default_rng(0).random(shape, np.float32)}
    unit = summarize(np.array([0, 1]))
    plan = make_plan(alone, {"x": unit, "y": unit}, target, Choices(range_method="minmax"))
    twin = find_layers(alone)["n"]
    rounded = round_nearest(twin, WeightFormat().scales(twin.rows()), WeightFormat())
    quantized = OnnxExporter().export(QuantizedGraph(alone, target, plan, {"n": rounded})).model
    return runtime.kernel_times(quantized, feed), runtime.kernel_times(alone, feed)
