"""Attributes the error to nodes: what the outputs would lose if one alone were quantized."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from quantline.calibrate.workload import affordable
from quantline.graph.editing import name_of
from quantline.graph.layers import find_layers
from quantline.graph.recurrent import find_recurrent
from quantline.metrics.noise import RelativeNoise, felt_noise
from quantline.metrics.selections import find_selections
from quantline.metrics.signal import LIMIT_DB
from quantline.quantize.plan import Plan
from quantline.quantize.weights import RoundedWeight
from quantline.search.fake_quantization import (
    FakeQuantizer,
    recurrent_change,
    rounding_change,
    weight_change,
)
from quantline.search.sensitivity import Sensitivity
from quantline.signature import Array
from quantline.verify.model_pair import ModelPair
from quantline.verify.tensors import TensorSample, suspicion

_LEAST_CHANGES = 6  # however heavy the model, so that the report can rank its worst nodes
_MOST_CHANGES = 96  # however light it is, since each cuts it into one more session
_RATED_ROWS = 16  # of a weight


@dataclass
class NodeError:
    """One node's own error, as the noise of the worst slice relative to its signal."""

    node: str
    weight_noise: float = 0
    tensor_noise: dict[str, float] = field(default_factory=dict)

    @property
    def noise(self) -> float:
        return self.weight_noise + sum(self.tensor_noise.values())

    @property
    def sqnr_db(self) -> float:
        return min(-10 * math.log10(self.noise), LIMIT_DB) if self.noise else LIMIT_DB


def attribute_error(
    pair: ModelPair,
    fake_quant: Mapping[str, FakeQuantizer],
    seen: Mapping[str, TensorSample],
    budget: float,
) -> tuple[list[NodeError], bool]:
    """Return the errors, worst first, and whether the budget covered every rounding."""
    model, plan = pair.float_model, pair.plan
    values = ir.convenience.create_value_mapping(model.graph)
    suspects = []  # each is its rating, its node, its tensor unless it is a weight, and its change
    for name, rounder in fake_quant.items():
        rating, owner = (
            suspicion(seen[name].values, seen[name].rounded),
            owner_of(values[name], plan),
        )
        suspects.append((rating, owner, name, rounding_change(plan, values[name], rounder)))
    for name, layer in find_layers(model).items():
        if weight := pair.weights.get(name):
            change = weight_change(layer, weight)
            rows = slice(None, None, -(-layer.weight.shape[layer.axis] // _RATED_ROWS))
            rating = suspicion(layer.rows(rows), weight.real_rows(rows))
            is_lent = isinstance(weight, RoundedWeight) and weight.columns is not None
            suspects.append((math.inf if is_lent else rating, name, "", change))
    for name, recurrent in find_recurrent(model).items():
        if weights := pair.recurrent.get(name):
            suspects.append((math.inf, name, "", recurrent_change(recurrent, weights)))
    cost = pair.workload.total / 2  # on average half the model runs again
    suspects.sort(key=lambda suspect: -suspect[0])
    count = min(affordable(budget, cost, _LEAST_CHANGES), _MOST_CHANGES)
    is_complete = len(suspects) <= count
    suspects = suspects[:count]
    if not suspects:
        return [], True
    samples = pair.few_samples[: affordable(budget, cost * len(suspects), 1)]
    runtime, progress = pair.evaluator.runtime, pair.evaluator.progress
    references, selections = pair.evaluator.float_outputs(samples), find_selections(model)
    felt = felt_noise(samples, references, selections, pair.felt)
    noise_metric = felt[0] if felt else RelativeNoise(references, selections)
    changes = [change for *_, change in suspects]
    sensitivity = Sensitivity(runtime, model, changes, noise_metric, progress)
    noises = sensitivity.each(range(len(changes)), samples, _worst_slice)
    node_errors: dict[str, NodeError] = {}
    for (_, node, tensor, _), noise in zip(suspects, np.mean(noises, axis=1).tolist(), strict=True):
        error = node_errors.setdefault(node, NodeError(node))
        if tensor:
            error.tensor_noise[tensor] = noise
        else:
            error.weight_noise = noise
    return sorted(node_errors.values(), key=lambda error: -error.noise), is_complete


def owner_of(value: ir.Value, plan: Plan) -> str:
    """Name the integer node that makes the tensor, or else the first that reads it."""
    name = name_of(value.producer())
    if not (name and plan.nodes[name].integer_output):
        name = next(iter(_integer_readers(value, plan)), name)
    while name and (host := plan.nodes[name].fused_into):
        name = host
    return name


def nodes_to_float(error: NodeError, model: ir.Model, plan: Plan) -> list[str]:
    """List the nodes that must be float to end this error: a tensor's readers count too."""
    values = ir.convenience.create_value_mapping(model.graph)
    harmful = {name for name, noise in error.tensor_noise.items() if noise > 0.1 * error.noise}
    harmful |= {name for name, tensor in plan.tensors.items() if tensor.derived_from in harmful}
    readers = [r for name in sorted(harmful) for r in _integer_readers(values[name], plan)]
    return list(dict.fromkeys([error.node, *(r for r in readers if not plan.nodes[r].fused_into)]))


def _integer_readers(value: ir.Value, plan: Plan) -> list[str]:
    readers = (name_of(node) for node in value.consumers())
    return [n for n in readers if n in plan.nodes and plan.nodes[n].is_integer]


def _worst_slice(noise: Array) -> float:
    return float(noise[:, 0].max())
