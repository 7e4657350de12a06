"""Rounds the weights of all layers, and only those anew whose inputs have changed."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantline.calibrate.hessian import Hessian, hessian_owners
from quantline.calibrate.statistics import Statistics
from quantline.files import digest
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer
from quantline.graph.recurrent import find_recurrent
from quantline.memo import Memo
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.quantize.equalization.chains import Chain
from quantline.quantize.gptq import round_gptq
from quantline.quantize.plan import FLOAT_PRECISIONS, Choices, Plan
from quantline.quantize.weights import (
    RoundedWeight,
    WeightFormat,
    round_nearest,
    with_corrected_bias,
)
from quantline.signature import Array
from quantline.targets.schema import Target

# Makes sure that the Hessians exist, and returns what reads a layer's on any thread.
Hessians = Callable[[], Callable[[str], Hessian]]


class _Rounding(NamedTuple):
    """All that a layer's rounded weight depends on."""

    layer: str
    gptq: bool
    correct_bias: bool
    form: WeightFormat
    equalized: tuple[str, ...]


class WeightRounder:
    """`layers`, `chains` and `statistics` are those of the model before equalization."""

    def __init__(
        self,
        layers: Mapping[str, Layer],
        chains: Mapping[str, Chain],
        statistics: Statistics,
        hessians: Hessians,
        memo: Memo,
    ) -> None:
        self._layers, self._statistics, self._memo = layers, statistics, memo
        self._hessians, self._owners = hessians, hessian_owners(layers)
        self._chains_at: dict[str, list[str]] = defaultdict(list)
        for tensor, chain in chains.items():
            for layer in chain.layers:
                self._chains_at[layer.name].append(tensor)
        self._rounded: dict[_Rounding, RoundedWeight] = {}

    def round(
        self, layers: Mapping[str, Layer], plan: Plan, target: Target, progress: Progress
    ) -> dict[str, RoundedWeight]:
        choices = plan.choices
        keys = {
            name: _Rounding(
                name,
                choices.compensate and name in self._owners,
                choices.correct_bias,
                _format(layer, plan, target),
                tuple(tensor for tensor in self._chains_at[name] if tensor in choices.equalized),
            )
            for name, layer in layers.items()
            if plan.nodes[name].precision not in FLOAT_PRECISIONS
        }
        missing = [key for key in keys.values() if not self._recall(key, choices)]
        read_hessian = self._hessians() if any(key.gptq for key in missing) else None

        def compute(key: _Rounding) -> RoundedWeight:
            hessian = read_hessian(self._owners[key.layer]) if read_hessian and key.gptq else None
            return self._round(layers[key.layer], key.form, hessian, choices)

        found = progress.track(ordered_map(compute, missing), len(missing), "rounding weights")
        for key, weight in zip(missing, found, strict=True):
            self._rounded[key] = weight
            if key.gptq and key.layer not in choices.loaded_weights:
                arrays = {"rows": weight.rows, "scale": weight.scale, "bias": weight.bias}
                stored = {name: array for name, array in arrays.items() if array is not None}
                self._memo.put(_lasting(key, choices), stored)
        return {name: self._rounded[key] for name, key in keys.items()}

    def forget_other_methods(self, choices: Choices) -> None:
        """Free the weights of other rounding methods, each a quarter of the float model's size."""
        self._rounded = {
            key: weight
            for key, weight in self._rounded.items()
            if key.gptq == (choices.compensate and key.layer in self._owners)
            if key.correct_bias == choices.correct_bias
        }

    def _recall(self, key: _Rounding, choices: Choices) -> bool:
        is_kept = key not in self._rounded and key.gptq and key.layer not in choices.loaded_weights
        if is_kept and (arrays := self._memo.get(_lasting(key, choices))):
            self._rounded[key] = RoundedWeight(arrays["rows"], arrays["scale"], arrays.get("bias"))
        return key in self._rounded

    def _round(
        self, layer: Layer, form: WeightFormat, hessian: Hessian | None, choices: Choices
    ) -> RoundedWeight:
        if loaded := choices.loaded_weights.get(layer.name):
            scale = np.array(loaded[0] if len(loaded) == 1 else loaded, np.float32)
            rows = np.rint(layer.rows() / scale.reshape(-1, 1)).astype(np.int8)  # may hold −128
            return RoundedWeight(rows, scale, layer.bias)
        scale, source = form.scales(layer.rows()), name_of(self._layers[layer.name].input)
        factors: Array = np.asarray(choices.equalized.get(source, 1.0))
        observed = self._statistics.get(source)
        channels = observed.channels.get(layer.channel_axis) if observed else None
        correct_bias = choices.correct_bias and not layer.is_filter_bank  # a shift may be negative
        if hessian and hessian.count:
            factors = np.broadcast_to(factors, layer.input_channels)
            return round_gptq(layer, scale, hessian, factors, form, correct_bias, channels)
        weight = round_nearest(layer.rows(), scale, form, layer.bias)
        if correct_bias and channels and layer.regular:
            return with_corrected_bias(layer, weight, channels.mean / factors)
        return weight


def round_recurrent(model: ir.Model, plan: Plan) -> dict[str, list[RoundedWeight]]:
    """Round each recurrent layer's weights to nearest, with a scale for each row of a gate."""
    rounded = {}
    for name, layer in find_recurrent(model).items():
        if (node := plan.nodes[name]).precision not in FLOAT_PRECISIONS:
            limit_pairs = plan.choices.limit_pairs and node.is_integer
            form = WeightFormat(per_channel=plan.choices.per_channel, limit_pairs=limit_pairs)
            matrices = (weight.reshape(-1, weight.shape[2]) for weight in layer.weights)
            rounded[name] = [round_nearest(rows, form.scales(rows), form) for rows in matrices]
    return rounded


def _lasting(key: _Rounding, choices: Choices) -> str:
    return digest("weight", key, [choices.equalized[tensor] for tensor in key.equalized])


def _format(layer: Layer, plan: Plan, target: Target) -> WeightFormat:
    choices, node = plan.choices, plan.nodes[layer.name]
    bits = 8 if node.precision == "int8_weights" else choices.weight_bits.get(layer.name, 8)
    # Depthwise kernels widen to 16 bits before they multiply.
    can_saturate = node.precision in ("int8", "dynamic") and bits == 8 and not layer.is_depthwise
    is_stack = layer.is_stack and node.is_integer  # the kernel takes one scale for a stack
    has_odd_rows = layer.input_channels % 2 == 1
    return WeightFormat(
        bits,
        per_channel=choices.per_channel and not is_stack,
        limit_pairs=choices.limit_pairs and can_saturate,
        power_of_two=target.weights.power_of_two and node.is_integer,
        # OpenVINO pads an odd number of channels, which shifts the pairs of every other tap.
        # In a stack, each matrix starts its pairs anew.
        either_pairing=has_odd_rows and (target.backend == "openvino" or is_stack),
    )
