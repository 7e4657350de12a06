"""Fake quantization: a plan's rounding of single tensors, as changes to the float model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import onnx_ir as ir

from quantline.files import digest
from quantline.graph.attention import find_score_products
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer, find_layers
from quantline.graph.recurrent import WEIGHTS, Recurrent
from quantline.quantize.grid import MIN_SCALE, tensor_plan
from quantline.quantize.plan import Plan, TensorPlan
from quantline.quantize.weights import key_limit
from quantline.search.changes import Change
from quantline.signature import Array
from quantline.targets.schema import Activations

FakeQuantizer = Callable[[Array], Array]
_DYNAMIC = Activations(dtype="uint8", symmetric=False)  # as DynamicQuantizeLinear defines it


class StoredWeight(Protocol):
    """A layer's quantized weight, as the real values that its integers stand for."""

    def real_rows(self, which: slice = ...) -> Array: ...

    def real_bias(self) -> Array | None: ...


def fake_quantizers(model: ir.Model, plan: Plan) -> dict[str, FakeQuantizer]:
    """Return a fake quantizer for each tensor that has a scale of its own."""
    fake_quant: dict[str, FakeQuantizer] = {
        name: partial(on_grid, tensor)
        for name, tensor in plan.tensors.items()
        if tensor.source not in ("derived", "constant")
    }
    for node in model.graph:
        planned, result = plan.nodes.get(name_of(node)), name_of(node.outputs[0])
        if planned and planned.is_hard_sigmoid:
            fake_quant[result] = partial(_as_hard_sigmoid, plan.tensors[result])
    for name, layer in find_layers(model).items():
        if plan.nodes[name].precision == "dynamic":
            per_row = name in plan.choices.per_row
            dynamic: FakeQuantizer = _per_token if per_row else _by_own_range
            if name in plan.offsets:
                dynamic = partial(_centered, plan.offsets[name], per_row)
            fake_quant.setdefault(name_of(layer.input), dynamic)
    products = find_score_products(model)
    for name in plan.score_products:
        queries, keys = map(name_of, products[name].inputs)
        fake_quant.setdefault(queries, _by_own_range)
        fake_quant.setdefault(keys, partial(_by_peak, key_limit(plan.choices.limit_pairs)))
    return fake_quant


def on_grid(tensor: TensorPlan, array: Array) -> Array:
    limits, scale = np.iinfo(tensor.dtype), np.float32(tensor.scale)
    with np.errstate(over="ignore", invalid="ignore"):
        steps = np.asarray(np.asarray(array, np.float32) / scale)
        np.rint(steps, out=steps)
        steps.clip(limits.min - tensor.zero_point, limits.max - tensor.zero_point, out=steps)
        return np.asarray(np.multiply(steps, scale, out=steps))


def _as_hard_sigmoid(tensor: TensorPlan, array: Array) -> Array:
    """Turn a Sigmoid's result into that of a HardSigmoid of the same input."""
    with np.errstate(divide="ignore", invalid="ignore"):
        source = np.log(array) - np.log1p(-array)
    return on_grid(tensor, np.clip(source / 6 + 0.5, 0, 1))


def _by_own_range(array: Array) -> Array:
    low, high = array.min(initial=0), array.max(initial=0)
    if not np.isfinite(high - low):
        finite = array[np.isfinite(array)]
        low, high = finite.min(initial=0), finite.max(initial=0)
    return on_grid(tensor_plan(low, high, _DYNAMIC), array)


def _by_peak(limit: int, array: Array) -> Array:
    step = max(np.abs(array).max(initial=0) / limit, MIN_SCALE)
    return np.asarray(np.rint(array / step) * step)


def _per_token(array: Array) -> Array:
    peaks = np.abs(array).max(axis=-1, keepdims=True) + MIN_SCALE
    return np.asarray(_by_own_range(array / peaks) * peaks)


def _centered(offsets: list[float], per_row: bool, array: Array) -> Array:
    mean = np.array(offsets, np.float32)
    return np.asarray((_per_token if per_row else _by_own_range)(array - mean) + mean)


def rounding_change(plan: Plan, value: ir.Value, distort: FakeQuantizer) -> Change:
    nodes = plan.nodes
    producer = nodes.get(name_of(value.producer()))
    readers = [name_of(node) for node in value.consumers()]
    rounding = [n for n in readers if n in nodes and nodes[n].is_integer]
    has_no_float_reader = rounding == readers and not value.is_graph_output()
    for_all = has_no_float_reader or (producer and producer.integer_output)
    for_all = for_all or value.name in plan.choices.rounded
    seen_by = None if for_all else sorted(rounding)
    how = (
        (distort.func.__name__, distort.args) if isinstance(distort, partial) else distort.__name__
    )
    # Equalizing another tensor leaves this one's values, and their effect, as they are.
    key = digest(value.name, how, seen_by, value.name in plan.choices.equalized)
    return Change(name_of(value), distort, None if seen_by is None else frozenset(seen_by), key=key)


def weight_change(layer: Layer, weight: StoredWeight) -> Change:
    """Describe giving one layer of the float model its quantized weight and bias."""

    def constants() -> dict[str, Array]:
        name = name_of(layer.node.inputs[layer.weight_index])
        found = {name: layer.from_rows(weight.real_rows())}
        if layer.bias_slot and layer.bias is not None and (bias := weight.real_bias()) is not None:
            node, index = layer.bias_slot
            found[name_of(node.inputs[index])] = bias.astype(np.float32)
        return found

    return Change(name_of(layer.output), weights=constants)


def recurrent_change(layer: Recurrent, weights: Sequence[StoredWeight]) -> Change:
    """Describe giving one recurrent layer of the float model its quantized weights."""

    def constants() -> dict[str, Array]:
        return {
            name_of(layer.node.inputs[position]): weight.real_rows().reshape(exact.shape)
            for position, weight, exact in zip(WEIGHTS, weights, layer.weights, strict=True)
        }

    return Change(next(filter(None, map(name_of, layer.node.outputs))), weights=constants)
