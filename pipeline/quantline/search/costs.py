"""What each layer costs in integers and in float, estimated from its shape.

No clock is read, so a busy machine gets the same plan as an idle one. The rates are nanoseconds of
onnxruntime's kernels on a CPU with VNNI; `python -m benchmarks.kernels` sets them beside timings.
"""

import math
from dataclasses import dataclass

from quantline.calibrate.workload import MACS_PER_VALUE, Workload
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer
from quantline.quantize.plan import Choices
from quantline.quantize.planner import gets_fourth_channel
from quantline.quantize.quantizer import Quantizer
from quantline.runtime.host import saturates
from quantline.search.thresholds import ESTIMATED_INT8_SPEEDUP

_FLOAT_MAC, _INTEGER_MAC = 0.0175, 0.0044
_SATURATING_MAC = 0.011  # without VNNI, three instructions do the work of one
_FLOAT_WEIGHT, _INTEGER_WEIGHT = 0.05, 0.02  # reading it, which bounds a product with few rows
_CONVERSION, _REORDER = 0.14, 0.24  # of one value
_START = 450  # of one node
_LANES = 16  # channels that a kernel works on at once


@dataclass(frozen=True)
class Costs:
    """The times of layers and conversions, in any one unit."""

    in_integers: dict[str, float]
    in_float: dict[str, float]
    per_conversion: float  # of one value, to or from an integer
    per_reorder: float  # of one value: integer and float convolutions use different layouts
    per_start: float = 0  # of one node, which counts where a small model runs again and again


def layer_costs(quantizer: Quantizer, choices: Choices, workload: Workload) -> Costs:
    """Estimate the layers that these choices run in integers."""
    nodes = quantizer.place(choices)
    layers = {name: layer for name, layer in quantizer.layers.items() if nodes[name].is_integer}
    if quantizer.target.runs_here and quantizer.target.backend != "openvino":
        return _on_this_cpu(layers, workload, choices)
    in_float = {name: float(workload.macs[name]) for name in layers}
    in_integers = {name: cost / ESTIMATED_INT8_SPEEDUP for name, cost in in_float.items()}
    return Costs(in_integers, in_float, MACS_PER_VALUE / 4, 0)


def _on_this_cpu(layers: dict[str, Layer], workload: Workload, choices: Choices) -> Costs:
    in_integers, in_float = {}, {}
    for name, layer in layers.items():
        runs = workload.runs.get(name_of(layer.output), 1)
        positions = workload.macs_of_a_run(layer) / layer.weight.size
        integer, real = kernel_nanoseconds(layer, positions, gets_fourth_channel(layer, choices))
        in_integers[name], in_float[name] = runs * integer, runs * real
    return Costs(in_integers, in_float, _CONVERSION, _REORDER, _START)


def kernel_nanoseconds(layer: Layer, positions: float, is_padded: bool) -> tuple[float, float]:
    """Return the layer's time in integers and in float, for so many pixels or rows of a result."""
    integer, real = _depthwise(layer) if layer.is_depthwise else _dense(layer, is_padded)
    size = layer.weight.size
    return (
        max(positions * integer, size * _INTEGER_WEIGHT),
        max(positions * real, size * _FLOAT_WEIGHT),
    )


def _dense(layer: Layer, is_padded: bool) -> tuple[float, float]:
    inputs, outputs = layer.input_channels // layer.groups, layer.channels // layer.groups
    taps = layer.weight.size // layer.channels // inputs
    lanes = _padded(outputs, _LANES)
    rate = _SATURATING_MAC if saturates() else _INTEGER_MAC
    integer = rate * lanes * _padded((inputs + is_padded) * taps, 4) + 0.13 * outputs + 2
    if layer.is_convolution and (
        (inputs + is_padded) % 4 or layer.groups > 1
    ):  # it copies each window first
        integer += 10 + 0.65 * taps + 15 * (layer.groups > 1)
    is_blocked = layer.is_convolution and inputs > _LANES and inputs % 4 == 0
    real = _FLOAT_MAC * lanes * taps * (_padded(inputs, _LANES) if is_blocked else inputs)
    return layer.groups * integer, layer.groups * real


def _depthwise(layer: Layer) -> tuple[float, float]:
    channels, taps = layer.channels, layer.weight.size // layer.channels
    integer = taps * (1.1 + 0.037 * channels + 0.3 * (channels % _LANES))  # the rest goes singly
    if channels % 4:  # no blocked layout
        return integer, 0.22 * taps * channels
    return integer, _padded(channels, _LANES) * (0.1 + 0.025 * taps)


def _padded(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
