"""What rounding does to each tensor on real samples: clipping, noise, and the values' spread."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantline.calibrate.collect import observe_samples
from quantline.calibrate.statistics import stride_for
from quantline.data.samples import Sample
from quantline.graph.saturation import Bounds, visible_range
from quantline.quantize.grid import real_range
from quantline.quantize.plan import TensorPlan
from quantline.search.fake_quantization import FakeQuantizer
from quantline.signature import Array
from quantline.verify.model_pair import ModelPair
from quantline.verify.results import TensorReport

_KEPT_VALUES = 2048  # of each tensor and sample
_BINS, _MAX_CHANNELS = 64, 128  # as many as the page can draw
_FLUSH_WEIGHT = 0.05  # small values lost to 0 add little noise beside large ones, yet can matter


@dataclass(frozen=True)
class TensorSample:
    values: Array  # an even selection of the finite ones
    rounded: Array
    extremes: dict[int, Array]  # by axis: each channel's −minimum and maximum
    count: int
    outside: int

    def __add__(self, other: "TensorSample") -> "TensorSample":
        extremes = {
            axis: np.maximum(own, other.extremes[axis])
            for axis, own in self.extremes.items()
            if axis in other.extremes and other.extremes[axis].shape == own.shape
        }
        values, rounded = (
            np.concatenate(pair)
            for pair in ((self.values, other.values), (self.rounded, other.rounded))
        )
        return TensorSample(
            values, rounded, extremes, self.count + other.count, self.outside + other.outside
        )

    @property
    def clipped(self) -> float:
        return self.outside / (self.count or 1)


def suspicion(values: Array, rounded: Array) -> float:
    """Rate a rounding by its relative noise, plus a penalty for values that round to 0."""
    values, error = values.astype(np.float64), rounded.astype(np.float64) - values
    flushed = np.count_nonzero((rounded == 0) & (values != 0)) / (values.size or 1)
    return float(np.vdot(error, error) / (np.vdot(values, values) or 1) + _FLUSH_WEIGHT * flushed)


def sample_tensors(
    pair: ModelPair, fake_quant: Mapping[str, FakeQuantizer]
) -> dict[str, TensorSample]:
    known = ir.convenience.create_value_mapping(pair.float_model.graph)
    visible = {name: visible_range(known[name]) for name in fake_quant}

    def reduce(_: Sample, tensors: Mapping[str, Array]) -> dict[str, TensorSample]:
        return {
            name: _sample(tensors[name], visible[name], rounder, pair.plan.tensors.get(name))
            for name, rounder in fake_quant.items()
            if name in tensors
        }

    total: dict[str, TensorSample] = {}
    found = observe_samples(
        pair.evaluator.runtime, pair.float_model, fake_quant, pair.few_samples, reduce
    )
    for seen in pair.evaluator.progress.track(found, len(pair.few_samples), "looking at tensors"):
        total |= {name: total[name] + one if name in total else one for name, one in seen.items()}
    return total


def _sample(
    tensor: Array, visible: Bounds, rounder: FakeQuantizer, grid: TensorPlan | None
) -> TensorSample:
    """Sample one tensor. Values that a following Relu would cut anyway count as unclipped."""
    tensor = np.nan_to_num(
        np.clip(tensor, np.min(visible[0]), np.max(visible[1])).astype(np.float32)
    )
    flat = np.ravel(tensor)
    step = stride_for(flat.size, _KEPT_VALUES) if flat.size else 1
    if grid is None:  # a dynamic range depends on the whole tensor
        return TensorSample(
            flat[::step].copy(), np.ravel(rounder(tensor))[::step].copy(), {}, flat.size, 0
        )
    low, high = np.array(real_range(grid))  # float64, as a mask's range can pass float32's
    outside = np.count_nonzero(flat < low - grid.scale) + np.count_nonzero(flat > high + grid.scale)
    axes = {1} if tensor.ndim > 3 else {1, tensor.ndim - 1} if tensor.ndim > 1 else set()
    extremes = {}
    for axis in axes if flat.size else ():
        others = tuple(a for a in range(tensor.ndim) if a != axis)
        extremes[axis] = np.stack([-tensor.min(others), tensor.max(others)])
    return TensorSample(
        flat[::step].copy(), rounder(flat[::step]), extremes, flat.size, int(outside)
    )


def describe(name: str, node: str, seen: TensorSample, grid: TensorPlan) -> TensorReport:
    def unevenness(extremes: Array) -> float:
        peaks = np.abs(extremes).max(axis=0).astype(np.float64)
        return float(peaks.max() / (np.quantile(peaks, 0.25) or 1e-30))

    channels = max(seen.extremes.values(), key=unevenness, default=np.zeros((2, 0)))
    low = float(min(seen.values.min(initial=0), -channels[0].max(initial=0)))
    high = float(max(seen.values.max(initial=0), channels[1].max(initial=0)))
    high = high if high > low else low + grid.scale
    counts, _ = np.histogram(seen.values.astype(np.float64), _BINS, (low, high))
    count = channels.shape[1]
    groups = np.array_split(channels, min(count, _MAX_CHANNELS), axis=1) if count else []
    return TensorReport(
        name=name,
        node=node,
        dtype=grid.dtype,
        chosen_range=real_range(grid),
        seen_range=(low, high),
        counts=counts.tolist(),
        clipped=seen.clipped,
        channel_ranges=[(-float(group[0].max()), float(group[1].max())) for group in groups],
        channels=count,
    )
