"""The one loop that runs the float model over the samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from quantline.calibrate.hessian import HessianSampler
from quantline.calibrate.probe import Probe
from quantline.calibrate.statistics import Statistics, merge, summarize
from quantline.data.padding import with_less_padding
from quantline.data.samples import Sample
from quantline.errors import RuntimeRefusal
from quantline.files import shown
from quantline.graph.editing import name_of
from quantline.graph.saturation import Bounds, visible_range
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.runtime.protocol import Runtime
from quantline.signature import Array, Feed

_Reduced = TypeVar("_Reduced")
_MERGED_AT_ONCE = 12  # samples; a merge takes about as long for these as for two


@dataclass(frozen=True)
class View:
    """A tensor to summarize, which `derive` computes from one that the model has."""

    source: str
    bounds: Bounds  # within which its readers can tell values apart
    axes: Sequence[int] = ()  # of its channels
    derive: Callable[[Array], Array] = np.asarray


def observe_samples(
    runtime: Runtime,
    model: ir.Model,
    tensors: Iterable[str],
    samples: Sequence[Sample],
    reduce: Callable[[Sample, Mapping[str, Array]], _Reduced],
) -> Iterator[_Reduced]:
    """Yield each sample's tensors, reduced on the thread that computed them.

    A tensor in a body that the sample does not reach is left out.
    """
    probe = Probe(runtime, model, "the float model", tensors)

    def observe(sample: Sample) -> _Reduced:
        feed = sample.feed()
        try:
            found = probe.tensors(sample, feed)
            return reduce(sample, found if sample.stepping.is_sequence else feed | found)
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
    hessians: HessianSampler | None = None,
) -> Statistics:
    """Gather statistics of the tensors as their readers see them, also along the given axes.

    The same pass feeds `hessians`, whose layers' inputs must be among the tensors.
    """
    values = ir.convenience.create_value_mapping(model.graph)
    views = {name: View(name, visible_range(values[name]), a) for name, a in channel_axes.items()}
    return collect_views(runtime, model, views, samples, progress, hessians=hessians)


def collect_views(
    runtime: Runtime,
    model: ir.Model,
    views: Mapping[str, View],
    samples: Sequence[Sample],
    progress: Progress,
    also_exposed: Iterable[str] = (),
    hessians: HessianSampler | None = None,
) -> Statistics:
    def reduce(sample: Sample, tensors: Mapping[str, Array]) -> tuple[Statistics, Feed]:
        feed, found = inputs_among(tensors, model), {}
        for name, view in views.items():
            if view.source not in tensors:
                continue
            tensor = _clipped(view.derive(tensors[view.source]), view.bounds)
            if all(axis in (-1, 2) for axis in view.axes):
                tensor = with_less_padding(feed, tensor)
            found[name] = summarize(tensor, view.axes)
        return found, hessians.draw(sample, feed, tensors) if hessians else {}

    seen: list[Statistics] = []
    exposed = [*also_exposed, *(view.source for view in views.values())]
    observations = observe_samples(runtime, model, exposed, samples, reduce)
    for count, (observed, drawn) in enumerate(
        progress.track(observations, len(samples), "measuring ranges"), 1
    ):
        seen.append(observed)
        if len(seen) == _MERGED_AT_ONCE or count == len(samples):
            parts = {name: [one[name] for one in seen if name in one] for name in views}
            seen = [{name: merge(own) for name, own in parts.items() if own}]
        if hessians:
            hessians.add(drawn)
    return seen[0] if seen else {}


def _clipped(tensor: Array, bounds: Bounds) -> Array:
    low, high = (np.asarray(bound, np.float32) for bound in bounds)
    if np.isinf(low).all() and np.isinf(high).all():
        return tensor
    if np.broadcast_shapes(tensor.shape, low.shape, high.shape) != tensor.shape:
        low, high = low.min(), high.max()
    return np.asarray(np.clip(tensor, low, high))
