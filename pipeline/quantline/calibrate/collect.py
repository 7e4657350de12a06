"""The one loop that runs the float model over the samples."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from quantline.calibrate.statistics import Statistics, summarize
from quantline.data.samples import Sample
from quantline.files import shown
from quantline.graph.io import serialize
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.runtime.session import RuntimeRefusal, Session


def collect(
    model: ir.Model,
    channel_axes: Mapping[str, Sequence[int]],
    samples: Sequence[Sample],
    progress: Progress,
) -> Statistics:
    """Statistics of the named tensors; also by channel, along the given axes."""
    inputs = {value.name for value in model.graph.inputs}
    inner = [name for name in channel_axes if name not in inputs]
    session = Session(serialize(model, inner), "the float model")

    def observe(sample: Sample) -> Statistics:
        feed = sample.feed()
        try:
            tensors = feed | session.run(feed, inner)
        except RuntimeRefusal as error:
            raise RuntimeRefusal(f"{shown(sample.path)}: {error}") from error
        return {name: summarize(tensors[name], axes) for name, axes in channel_axes.items()}

    merged: Statistics = {}
    for observed in progress.track(ordered_map(observe, samples), len(samples), "measuring ranges"):
        for name, statistics in observed.items():
            merged[name] = merged[name] + statistics if name in merged else statistics
    return merged
