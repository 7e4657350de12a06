"""Padded positions count for an eighth in the statistics and the Hessians."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from graphs import build, weight
from quantline.calibrate.collect import collect
from quantline.calibrate.hessian import HessianSampler
from quantline.data.padding import with_less_padding
from quantline.data.steps import Stepping
from quantline.graph.layers import find_layers
from quantline.progress import Progress
from quantline.runtime.registry import get_runtime

MASK = np.int64([[1] * 4 + [0] * 16])
STATES = np.where(MASK, 1, 10).astype(np.float32)[..., None].repeat(3, axis=2)


@pytest.mark.parametrize(
    ("mask_name", "mean"), [("attention_mask", (4 + 2 * 10) / 6), ("ids", (4 + 16 * 10) / 20)]
)
def test_the_mean_input_of_a_layer_leans_to_the_real_positions(mask_name, mean):
    text = f"(float[1, 20, 3] x, int64[1, 20] {mask_name}) => (float[1, 20, 5] y)"
    model = ir.from_proto(build(text + "{ y = MatMul(x, w) }", w=weight(3, 5)))
    feed = {"x": STATES, mask_name: MASK}
    samples = [SimpleNamespace(feed=lambda: feed, digest="0" * 16, stepping=Stepping())]

    sampler, tensors = HessianSampler(find_layers(model), samples), {"x": [-1], "y": []}
    statistics = collect(get_runtime(), model, tensors, samples, Progress(), sampler)["x"]
    hessian = sampler.finish()["y"]

    np.testing.assert_allclose(statistics.channels[-1].mean, mean)
    np.testing.assert_allclose(hessian.total / hessian.count, mean, rtol=1e-6)
    assert (statistics.low, statistics.high) == (1, 10)


@pytest.mark.parametrize("shape", [(1, 20, 20), (1, 3, 20), (1, 20, 2, 3), (1, 20)])
def test_a_tensor_whose_positions_are_in_doubt_stays_whole(shape):
    assert with_less_padding({"attention_mask": MASK}, np.zeros(shape)).shape == shape
