"""Tells from a model's first convolution whether its input is normalized twice, or not at all.

Training leaves that layer's output near the spread that its batch norm recorded, or near 1.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantline.calibrate.collect import observe_samples
from quantline.data.samples import Sample
from quantline.graph.editing import constant, is_op, name_of, sole_consumer
from quantline.graph.outputs import cut_at
from quantline.runtime.protocol import Runtime
from quantline.signature import Array

_FAR = 16  # 255 or 58 is the factor that goes missing
_PIXEL_PEAK, _FLAT = 32, 0.05


def image_stem(model: ir.Model) -> ir.Model | None:
    """Return the model up to its first layer and its batch norm, if that reads an image."""
    first = _first_layer(model)
    weight = constant(first.inputs[1]) if is_op(first, "Conv") and first else None
    if first is None or weight is None or weight.ndim != 4 or weight.shape[1] not in (1, 3):
        return None
    norm, stem = sole_consumer(first.outputs[0]), model.clone()
    cut_at(stem, [name_of(norm if is_op(norm, "BatchNormalization") else first)])
    return stem


def _first_layer(model: ir.Model) -> ir.Node | None:
    return next((n for n in model.graph if is_op(n, "Conv", "Gemm", "MatMul")), None)


def normalization_warnings(
    runtime: Runtime, model: ir.Model, samples: Sequence[Sample]
) -> Iterator[str]:
    """`model` is an `image_stem`."""
    first = _first_layer(model)
    assert first is not None
    source, result = name_of(first.inputs[0]), name_of(first.outputs[0])

    def measure(_: Sample, tensors: Mapping[str, Array]) -> tuple[float, float, float]:
        inputs, outputs = (np.nan_to_num(tensors[name]) for name in (source, result))
        return float(np.abs(inputs).max(initial=0)), _spread(inputs), _spread(outputs)

    measured = observe_samples(runtime, model, [source, result], samples, measure)
    peak, variation, spread = np.max(list(measured), axis=0)
    ratio = spread / _expected_spread(first)
    if peak > _PIXEL_PEAK and ratio > _FAR:
        yield (
            f"The input looks not normalized: {first.name} reads values up to {peak:.0f}, and its "
            f"result spreads {ratio:.0f} times as wide as is usual. If the model was trained on "
            "normalized images, set mean_value and scale_value."
        )
    elif 0 < variation < _FLAT and 0 < ratio < 1 / _FAR:
        yield (
            f"The input looks normalized twice: what {first.name} reads varies by only "
            f"{variation:.2g}. If the samples or the graph are normalized already, remove "
            "mean_value and scale_value, or set cal_data_normalized: true."
        )


def _spread(images: Array) -> float:
    """Return the standard deviation within a channel."""
    return float(np.sqrt(images.var(axis=(0, 2, 3), dtype=np.float64).mean())) if images.size else 0


def _expected_spread(conv: ir.Node) -> float:
    norm = sole_consumer(conv.outputs[0])
    variance = constant(norm.inputs[4]) if norm and is_op(norm, "BatchNormalization") else None
    return 1.0 if variance is None else float(np.sqrt(variance.mean())) or 1.0
