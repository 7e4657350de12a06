"""Sensitivity, against changing the whole model and running it again."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from graphs import build, normal, residual_net, run
from quantline.data.steps import Stepping
from quantline.progress import Progress
from quantline.runtime.registry import get_runtime
from quantline.search.changes import Change
from quantline.search.sensitivity import Sensitivity


def single_step(feed):
    return SimpleNamespace(digest="", feed=lambda: feed, stepping=Stepping())


def test_sensitivity_equals_changing_the_whole_model():
    model, feed = residual_net(), {"x": normal(1, 3, 16, 16)}
    (expected,) = run(model, feed)

    def rerun(edit):
        changed = residual_net()
        edit({node.name: node for node in changed.graph.node}, changed.graph)
        return np.sum((run(changed, feed)[0] - expected) ** 2)

    def negate_pool_for(*readers):
        def edit(nodes, graph):
            graph.node.add(op_type="Neg", input=["pool"], output=["negated"])
            for inputs in (nodes[name].input for name in readers):
                inputs[list(inputs).index("pool")] = "negated"

        return edit

    def drop_bias(nodes, _):
        nodes["inner"].input.pop()

    changes = [
        Change("pool", np.negative),
        Change("pool", np.negative, readers=frozenset({"inner"})),
        Change("inner", weights=lambda: {"b2": np.zeros(32, np.float32)}),
    ]
    squared = SimpleNamespace(compare=lambda _, a, b: np.sum((a["y"] - b["y"]) ** 2))
    sample = single_step(feed)
    sensitivity = Sensitivity(get_runtime(), ir.from_proto(model), changes, squared, Progress())
    found = sensitivity.each(range(3), [sample])
    edits = [negate_pool_for("inner", "sum"), negate_pool_for("inner"), drop_bias]
    np.testing.assert_allclose(found[:, 0], list(map(rerun, edits)), rtol=1e-3)


@pytest.mark.parametrize("culprits", [(0,), (77, 78), (13, 199)])
def test_a_ranking_keeps_its_budget_and_singles_out_what_dominates(culprits):
    steps = "\n".join(f"t{n + 1} = Neg(t{n})" for n in range(200))
    model = ir.from_proto(build(f"(float[20000] t0) => (float[20000] t200) {{ {steps} }}"))
    sizes = np.where(np.isin(range(200), culprits), 1, 0.01)
    changes = [
        Change(f"t{n}", lambda x, n=n: x + np.float32(sizes[n]) * normal(20000, seed=n))
        for n in range(200)
    ]
    runs = []

    def noise(_, clean, changed):
        runs.append(None)
        return np.mean((clean["t200"] - changed["t200"]) ** 2)

    sample = single_step({"t0": np.full(20000, 5, np.float32)})
    metric = SimpleNamespace(compare=noise)
    found = Sensitivity(get_runtime(), model, changes, metric, Progress()).ranked([sample], 40)
    assert len(runs) <= 40
    np.testing.assert_allclose(found, sizes**2, rtol=0.1)
