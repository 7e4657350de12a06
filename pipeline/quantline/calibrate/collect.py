"""The one loop that runs the float model over the samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from quantline.calibrate.statistics import Statistics, summarize
from quantline.data.padding import with_less_padding
from quantline.data.samples import Sample
from quantline.errors import RuntimeRefusal
from quantline.files import shown
from quantline.graph.editing import name_of
from quantline.graph.saturation import Bounds, visible_range
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.runtime.protocol import Runtime
from quantline.signature import Array

_Reduced = TypeVar("_Reduced")


def observe_samples(
    runtime: Runtime,
    model: ir.Model,
    tensors: Iterable[str],
    samples: Sequence[Sample],
    reduce: Callable[[Sample, Mapping[str, Array]], _Reduced],
) -> Iterator[_Reduced]:
    """Yield each sample's tensors, reduced on the thread that computed them."""
    inputs = {value.name for value in model.graph.inputs}
    inner = [name for name in dict.fromkeys(tensors) if name not in inputs]
    session = runtime.open(model, "the float model", expose=inner)

    def observe(sample: Sample) -> _Reduced:
        feed = sample.feed()
        try:
            return reduce(sample, feed | session.run(feed, inner))
        except RuntimeRefusal as error:
            raise RuntimeRefusal(f"{shown(sample.path)}: {error}") from error

    return ordered_map(observe, samples)


def inputs_among(tensors: Mapping[str, Array], model: ir.Model) -> dict[str, Array]:
    names = map(name_of, model.graph.inputs)
    return {name: tensors[name] for name in names if name in tensors}


def collect(
    runtime: Runtime,
    model: ir.Model,
    channel_axes: Mapping[str, Sequence[int]],
    samples: Sequence[Sample],
    progress: Progress,
) -> Statistics:
    """Gather statistics of the tensors as their readers see them, also along the given axes."""
    values = ir.convenience.create_value_mapping(model.graph)
    bounds = {name: visible_range(values[name]) for name in channel_axes}

    def reduce(_: Sample, tensors: Mapping[str, Array]) -> Statistics:
        feed, found = inputs_among(tensors, model), {}
        for name, axes in channel_axes.items():
            tensor = _clipped(tensors[name], bounds[name])
            if all(axis in (-1, 2) for axis in axes):
                tensor = with_less_padding(feed, tensor)
            found[name] = summarize(tensor, axes)
        return found

    merged: Statistics = {}
    observations = observe_samples(runtime, model, channel_axes, samples, reduce)
    for observed in progress.track(observations, len(samples), "measuring ranges"):
        for name, statistics in observed.items():
            merged[name] = merged[name] + statistics if name in merged else statistics
    return merged


def _clipped(tensor: Array, bounds: Bounds) -> Array:
    low, high = (np.asarray(bound, np.float32) for bound in bounds)
    if np.isinf(low).all() and np.isinf(high).all():
        return tensor
    if np.broadcast_shapes(tensor.shape, low.shape, high.shape) != tensor.shape:
        low, high = low.min(), high.max()
    return np.asarray(np.clip(tensor, low, high))
