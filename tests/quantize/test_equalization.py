"""The techniques and the tools of the search, each against a plain computation."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphs import batch_norm, build, normal, operators, residual_net, run, sqnr, stored, weight
from quantline.calibrate.hessian import Hessian, draw_patches
from quantline.calibrate.statistics import summarize
from quantline.graph.layers import find_layers
from quantline.graph.saturation import visible_range
from quantline.metrics.noise import NoiseScore, RelativeNoise
from quantline.progress import Progress
from quantline.quantize.equalization.chains import find_chains
from quantline.quantize.equalization.factors import choose_factors
from quantline.quantize.equalization.rewrite import equalize
from quantline.quantize.gptq import round_gptq
from quantline.quantize.weights import WeightFormat, round_nearest, with_corrected_bias
from quantline.runtime.registry import get_runtime
from quantline.search.min_cut import Term, cheapest_labels
from quantline.search.sensitivity import Change, estimate_changes, measure_changes

RANDOM = np.random.default_rng(0)


def conv(attributes, w, shape="1, 4, 7, 6"):
    output = ", ".join("ABCDE"[: w.ndim])
    text = f"(float[{shape}] x) => (float[{output}] y) {{ y = Conv{attributes}(x, w) }}"
    model = build(text, w=w)
    return model, find_layers(ir.from_proto(model))["y"]


@pytest.mark.parametrize(
    ("attributes", "w", "shape"),
    [
        ("<pads = [1, 0, 2, 1], strides = [2, 1]>", (6, 4, 3, 2), (2, 4, 7, 6)),
        ("<dilations = [2, 1], group = 2>", (6, 2, 3, 3), (1, 4, 7, 6)),
        ('<auto_pad = "SAME_LOWER", strides = [2, 2]>', (6, 4, 2, 3), (1, 4, 7, 6)),
        ('<auto_pad = "SAME_UPPER", group = 4>', (4, 1, 4), (1, 4, 9)),
    ],
)
def test_patches_times_rows_are_the_convolution(attributes, w, shape):
    model, layer = conv(attributes, normal(*w), ", ".join(map(str, shape)))
    x = normal(*shape)
    patches = draw_patches(layer, x, 10_000, RANDOM)
    products = layer.rows().reshape(layer.groups, -1, patches.shape[2]) @ patches.transpose(0, 2, 1)
    expected = np.moveaxis(run(model, {"x": x})[0], 1, 0).reshape(w[0], -1)
    np.testing.assert_allclose(np.sort(products.reshape(w[0], -1)), np.sort(expected), atol=1e-4)


@pytest.mark.parametrize(("groups", "channels"), [(1, 16), (16, 16), (1, 160)])
def test_each_rounding_beats_the_one_before_on_unseen_inputs(groups, channels):
    def image(seed):  # neighbouring pixels are alike, and the mean is not 0
        return 2 + normal(1, channels, 1, 1, seed=seed) + normal(1, channels, 8, 8, seed=seed) / 4

    model, layer = conv(
        f"<group = {groups}>", weight(16, channels // groups, 3, 3), f"1, {channels}, 8, 8"
    )
    moments = Hessian(layer)
    for seed in range(300):
        moments.add(draw_patches(layer, image(seed), 16, RANDOM))
    moments.flush()
    form = WeightFormat(limit_pairs=True)
    scale = form.scales(layer.rows())
    nearest = round_nearest(layer, scale, form)
    corrected = with_corrected_bias(layer, nearest, np.full(channels, 2.0))
    compensated = round_gptq(layer, scale, moments, np.ones(channels), form)
    assert np.abs(compensated.rows[:, :-1:2].astype(int) + compensated.rows[:, 1::2]).max() <= 128

    def accuracy(rounded):
        twin, _ = conv(
            f"<group = {groups}>", layer.from_rows(rounded.real_rows()), f"1, {channels}, 8, 8"
        )
        bias = 0 if rounded.bias is None else rounded.bias[:, None, None]
        feeds = [{"x": image(seed)} for seed in range(1000, 1008)]
        return sqnr([run(model, f)[0] for f in feeds], [run(twin, f)[0] + bias for f in feeds])

    assert accuracy(nearest) + 3 < accuracy(corrected) < accuracy(compensated) - 2


@pytest.mark.parametrize(
    ("body", "extra_muls"),
    [
        ("c = Conv(x, w, b) r = Relu(c) t = MaxPool<kernel_shape = [2, 2]>(r)", 0),
        ("c = Conv(x, w) r = LeakyRelu(c) t = Add(r, two)", 0),
        ("s = Tanh(x) t = Mul(two, s)", 0),
        ("c = Conv(x, w, b) h = HardSwish(c) t = Add(h, two)", 2),
        ("c = Conv(x, w, b) s = Sigmoid(c) t = Mul(s, c)", 1),
        ("c = Conv(x, w, b) t = Tanh(c)", 1),
        ("c = Conv(x, w, b) t = Add(c, x)", 1),
    ],
)
def test_equalizing_divides_the_tensor_and_keeps_the_outputs(body, extra_muls):
    model = build(
        f"(float[1, 4, 5, 5] x) => (float[1, 4, H, W] y, float[1, 6, H, W] z) {{ {body} "
        "y = Conv<group = 4, pads = [1, 1, 1, 1]>(t, d) z = Conv(t, v) }",
        w=weight(4, 4, 1, 1) * 3,
        b=normal(4),
        d=weight(4, 1, 3, 3),
        v=weight(6, 4, 1, 1),
        two=2.0,
    )
    factors, feed = np.float32([1, 0.1, 0.5, 0.02]), {"x": normal(1, 4, 5, 5)}
    equalized = ir.to_proto(equalize(ir.from_proto(model), {"t": factors}).model)
    assert operators(equalized)["Mul"] - operators(model)["Mul"] == extra_muls
    assert find_chains(ir.from_proto(model))["t"].is_free == (extra_muls == 0)
    for proto in (model, equalized):
        proto.graph.output.add(name=next(n for n in proto.graph.node if n.name == "z").input[0])
    (*expected, before), (*actual, after) = run(model, feed), run(equalized, feed)
    assert min(map(sqnr, expected, actual)) > 100
    np.testing.assert_allclose(after * factors[:, None, None], before, atol=1e-5)


def test_smoothing_folds_into_a_layer_norm():
    model = build(
        "(float[2, 3, 4] x) => (float[2, 3, 5] y) "
        "{ t = LayerNormalization(x, gamma, beta) y = MatMul(t, w) }",
        w=weight(4, 5),
        **batch_norm(4),
    )
    smoothed = ir.to_proto(equalize(ir.from_proto(model), {"t": [1, 0.1, 3, 0.5]}).model)
    feed = {"x": normal(2, 3, 4)}
    assert operators(smoothed) == operators(model)
    assert sqnr(run(model, feed), run(smoothed, feed)) > 100


@pytest.mark.parametrize(
    ("body", "is_bounded"),
    [
        ("y = Sigmoid(x)", True),
        ("y = HardSwish(x)", True),
        ("y = Gelu(x)", True),
        ("y = HardSigmoid(x)", True),
        ("s = Sigmoid(x) y = Mul(x, s)", True),
        ("m = Mul(x, k) s = Sigmoid(m) y = Mul(s, x)", True),
        ("s = Sigmoid(x) y = Add(x, s)", False),
        ("s = Sigmoid(x) m = Mul(x, s) y = Add(m, x)", False),
    ],
)
def test_ranges_drop_only_what_readers_cannot_see(body, is_bounded):
    model = build(f"(float[999] x) => (float[999] y) {{ {body} }}", 20, ir_version=9, k=1.702)
    low, high = visible_range(ir.from_proto(model).graph.inputs[0])
    x = np.linspace(-50, 50, 999, dtype=np.float32)
    clipped = np.clip(x, np.float32(low), np.float32(high))
    np.testing.assert_allclose(run(model, {"x": clipped}), run(model, {"x": x}), atol=0.003)
    assert np.isfinite(low) == is_bounded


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
    squared = SimpleNamespace(noise=lambda a, b: np.sum((a["y"] - b["y"]) ** 2))
    sample = SimpleNamespace(feed=lambda: feed)
    found = measure_changes(
        get_runtime(), ir.from_proto(model), changes, [sample], squared, Progress()
    )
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

    def noise(clean, changed):
        runs.append(None)
        return np.mean((clean["t200"] - changed["t200"]) ** 2)

    sample = SimpleNamespace(feed=lambda: {"t0": np.zeros(20000, np.float32)})
    found = estimate_changes(
        get_runtime(), model, changes, sample, SimpleNamespace(noise=noise), Progress(), 40
    )
    assert len(runs) <= 40
    np.testing.assert_allclose(found, sizes**2, rtol=0.1)


def score(references, distort):
    objective = RelativeNoise([{"y": y} for y in references])
    return NoiseScore(np.array([objective.noise({"y": y}, {"y": distort(y)}) for y in references]))


def test_the_measure_sees_small_values_die_beside_large_ones():
    sizes = np.array([640] * 4 + [1] * 3)[:, None]
    references = RANDOM.uniform(size=(4, 1, 7, 200)) * sizes
    dead_scores, rough_boxes = (
        score(references, distort)
        for distort in (lambda y: y * (sizes > 1), lambda y: y + 3 * (sizes > 1))
    )
    assert dead_scores.sqnr_db == pytest.approx(0)
    assert rough_boxes.gain_over(dead_scores)[0] > 30


def test_the_measure_favours_the_values_that_decide():
    logits = normal(4, 1, 1000)
    on_top = score(logits, lambda y: y + (y == y.max()))
    elsewhere = score(logits, lambda y: y + (y == np.sort(y)[0, 500]))
    assert on_top.sqnr_db == pytest.approx(elsewhere.sqnr_db)
    assert elsewhere.gain_over(on_top)[0] > 6


NODES = list("abcdef")
GROUPS = st.lists(st.sampled_from([*NODES, None]), min_size=1, max_size=3)
COST = st.integers(0, 40)
TERMS = st.one_of(
    st.builds(Term.unless_alike, GROUPS, COST),
    st.builds(Term, GROUPS.map(lambda group: tuple({*group} - {None})), COST, COST),
)


@given(st.lists(TERMS, max_size=12), st.sets(st.sampled_from(NODES), max_size=2))
def test_the_cut_is_the_cheapest_of_all_labellings(terms, pinned):
    def total(floats):
        return sum(term.cost(floats) for term in terms)

    free = [node for node in NODES if node not in pinned]
    subsets = (s for size in range(7) for s in itertools.combinations(free, size))
    floats = cheapest_labels(NODES, terms, pinned)
    assert not floats & pinned
    assert total(floats) == min(map(total, subsets))


def test_equalizing_through_relu6_keeps_the_float_function():
    gains = np.repeat([8, 0.05], 8).astype(np.float32)  # half the channels saturate
    model = build(
        """(float[1, 4, 16, 16] x) => (float[1, 8, 16, 16] y) {
            first = Conv(x, w1)
            act = Clip(first, low, high)
            y = Conv(act, w2)
        }""",
        w1=weight(16, 4, 1, 1) * gains[:, None, None, None],
        w2=weight(8, 16, 1, 1) * np.geomspace(0.1, 10, 16, dtype=np.float32)[:, None, None],
        low=0.0,
        high=6.0,
    )
    feed, graph = {"x": normal(1, 4, 16, 16)}, ir.from_proto(model)
    seen = np.clip(np.einsum("oi,nihw->nohw", stored(model)["w1"][:, :, 0, 0], feed["x"]), 0, 6)
    found = choose_factors(find_chains(graph)["act"], {"act": summarize(seen, [1])})
    equalized = ir.to_proto(equalize(graph, {"act": found.factors}).model)
    assert sqnr(run(model, feed)[0], run(equalized, feed)[0]) > 100


def test_compensated_rounding_can_leave_the_bias_alone(project):
    config = {"model_config": {"weight": {"bias_correction": False}}}
    text = "(float[8, 64] x) => (float[8, 16] y) { y = Gemm(x, w, b) }"
    model = build(text, w=weight(64, 16), b=normal(16))
    job = project(model, target="tensorrt", quant_config=config, effort="default")
    job.convert()
    plan = job.read("plan")
    plan["choices"]["compensate"] = True
    (job.folder / "saved.json").write_text(json.dumps(plan))
    job.configure(plan="saved.json", quant_config=None, effort=None)
    job.convert()
    biases = [a for a in stored(onnx.load(job.quantized)).values() if a.shape == (16,)]
    assert any(np.array_equal(bias, normal(16)) for bias in biases)
