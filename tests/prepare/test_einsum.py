"""An Einsum that is a matrix product becomes a MatMul, and any other stays."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphs import build, normal, operators, run, runtime_operators, weight
from quantline.graph.layers import find_layers
from quantline.graph.standardize import infer_shapes
from quantline.prepare.passes.einsum import einsums_as_products


def rewritten(model):
    model = ir.from_proto(model)
    infer_shapes(model)
    einsums_as_products(model)
    return model


def einsum(equation, *shapes, fixed=None, opset=17):
    """Shapes are text. The operand at the index `fixed` is a constant."""
    inputs = ", ".join(f"float[{s}] x{i}" for i, s in enumerate(shapes) if i != fixed)
    names = ", ".join(f"x{i}" for i in range(len(shapes)))
    constants = {} if fixed is None else {f"x{fixed}": values(shapes[fixed], fixed)}
    body = f'y = Einsum<equation = "{equation}">({names})'
    return build(f"({inputs}) => (y) {{ {body} }}", opset, **constants)


def values(shape, seed, dynamic=3):
    return normal(*(int(n) if n.isdigit() else dynamic for n in shape.split(",")), seed=seed)


def check(equation, *shapes, fixed=None, opset=17):
    before = einsum(equation, *shapes, fixed=fixed, opset=opset)
    model = rewritten(before)
    after = ir.to_proto(model)
    assert [n.name for n in after.graph.node if n.op_type in ("MatMul", "Einsum")] == ["y"]
    assert "Einsum" not in operators(after), equation
    onnx.shape_inference.infer_shapes(after, strict_mode=True)
    for dynamic in (1, 3):
        arrays = [values(shape, i, dynamic) for i, shape in enumerate(shapes)]
        feed = {f"x{i}": array for i, array in enumerate(arrays) if i != fixed}
        found = run(after, feed)[0]
        for wanted in (np.einsum(equation, *arrays), run(before, feed)[0]):
            np.testing.assert_allclose(found, wanted, atol=1e-4, err_msg=equation, strict=True)
    return model


@pytest.mark.parametrize(
    ("equation", "left", "right", "fixed", "nodes"),
    [
        ("bsi,io->bso", "B,S,4", "4,5", 1, "MatMul"),
        (" o i , ... i -> ... o ", "5,4", "B,S,4", 0, "MatMul"),
        ("ij,jk", "B,4", "4,5", 1, "MatMul"),
        ("kj,ji", "B,4", "4,5", 1, "MatMul Transpose"),
        ("bsd,dhk->bshk", "B,S,4", "4,2,5", 1, "MatMul Reshape"),
        ("bshk,hkd->bsd", "B,S,2,5", "2,5,4", 1, "Reshape MatMul"),
        ("oc,bchw->bohw", "5,4", "B,4,H,W", 0, "Transpose MatMul Transpose"),
        ("bsd,d->bs", "B,S,4", "4", 1, "MatMul Squeeze"),
        ("bsi,bio->bso", "B,S,4", "1,4,5", 1, "MatMul"),
    ],
)
def test_a_constant_becomes_the_matrix_of_a_layer(equation, left, right, fixed, nodes):
    model = check(equation, left, right, fixed=fixed)
    assert [node.op_type for node in model.graph] == nodes.split()
    layer = find_layers(model)["y"]
    assert (layer.regular, layer.weight_index, layer.weight.ndim) == (True, 1, 2)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bhqd,bhkd->bhqk", "B,2,Q,4", "B,2,K,4"),
        ("bhqk,bkhd->bqhd", "B,2,Q,K", "B,K,2,4"),
        ("bhgqd,bhkd->bhgqk", "B,2,3,Q,4", "B,2,K,4"),
        ("...ij,...jk", "B,1,2,4", "1,5,4,3"),
        ("bqc,bchw->bqhw", "B,Q,4", "B,4,H,W"),
        ("bihw,bjhw->bij", "B,I,H,W", "B,J,H,W"),
        ("bd,bd->b", "B,4", "B,4"),
        ("i,i", "4", "4"),
    ],
)
@pytest.mark.parametrize("opset", [12, 17])
def test_two_activations_are_multiplied(equation, left, right, opset):
    check(equation, left, right, opset=opset)


def test_random_equations():
    for seed in range(150):
        random = np.random.default_rng(seed)
        labels = iter(random.permutation(list("abcdefgh")))
        batch, rows, columns, summed = (
            [next(labels) for _ in range(random.integers(low, 3))] for low in (0, 0, 0, 1)
        )
        terms = [batch + rows + summed, batch + columns + summed, batch + rows + columns]
        terms = ["".join(random.permutation(term)) for term in terms]
        fixed = (None, 0, 1)[seed % 3]
        sizes = {
            a: a if random.random() < 0.4 and (fixed is None or a not in terms[fixed]) else str(n)
            for a, n in zip("abcdefgh", random.integers(1, 4, 8), strict=True)
        }
        equation = "{},{}->{}" if batch or random.random() < 0.7 else "{},{}"
        shapes = [",".join(sizes[a] for a in term) for term in terms[:2]]
        model = check(equation.format(*terms), *shapes, fixed=fixed)
        assert fixed is None or batch or find_layers(model)["y"].regular


@pytest.mark.parametrize(
    "case",
    [
        ("ij->ji", "2,3"),
        ("ii,ij->j", "3,3", "3,2"),
        ("ij,jk->k", "2,3", "3,4"),
        ("i,j->ij", "2", "3"),
        ("ij,ij->ij", "2,3", "2,3"),
        ("ij,jk,kl->il", "2,3", "3,4", "4,5"),
        ("ij,jk->ik", "2,1", "3,4"),
        ("ij,jk->ik", "2,J", "3,4"),
        ("ij,jk->ik", "2,?", "?,4"),
        ("aj,jB", "2,3", "3,4"),
    ],
    ids=" ".join,
)
def test_what_is_not_surely_a_product_stays(case):
    assert [node.op_type for node in rewritten(einsum(*case)).graph] == ["Einsum"]


@pytest.mark.parametrize(
    ("result", "shape", "is_bias"),
    [
        ("bshk", (2, 5), True),
        ("bshk", (5,), True),
        ("bkhs", (5, 2, 1), True),
        ("bshk", (3, 2, 5), False),
        ("bshk", (1, 1, 1, 2, 5), False),
    ],
)
def test_a_bias_moves_to_the_product(result, shape, is_bias):
    body = f'p = Einsum<equation = "bsd,dhk->{result}">(x, w) y = Add(b, p)'
    before = build(f"(float[B, 3, 4] x) => (y) {{ {body} }}", w=normal(4, 2, 5), b=normal(*shape))
    model, feed = rewritten(before), {"x": normal(2, 3, 4)}
    assert (find_layers(model)["p"].bias is not None) == is_bias
    found, wanted = run(ir.to_proto(model), feed)[0], run(before, feed)[0]
    np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_branches_still_share_their_weight():
    branch = '() => (float[2, 5] {0}) {{ {0} = Einsum<equation = "bi,oi->bo">(x, w) }}'.format
    body = f"y = If(c) <then_branch = a {branch('t')}, else_branch = b {branch('e')}>"
    before = build(f"(float[2, 4] x, bool c) => (float[2, 5] y) {{ {body} }}", w=normal(5, 4))
    after, feed = ir.to_proto(rewritten(before)), {"x": normal(2, 4), "c": np.array(False)}
    onnx.checker.check_model(after, full_check=True)
    assert [list(tensor.dims) for tensor in after.graph.initializer] == [[4, 5]]
    np.testing.assert_allclose(run(after, feed), run(before, feed), atol=1e-5)


def test_the_layers_run_in_integers(project):
    model = build(
        """(float[B, 8, 32] x) => (float[B, 8, 32] y) {
            heads = Einsum<equation = "bsd,dhk->bshk">(x, w1)
            biased = Add(heads, b)
            act = Relu(biased)
            y = Einsum<equation = "hkd,bshk->bsd">(w2, act)
        }""",
        w1=weight(32, 4, 16),
        b=normal(4, 16, scale=0.1),
        w2=weight(4, 16, 32),
    )
    job = project(model, target="arm")
    report = job.convert().report
    assert (report.verdict, report.integer_mac_share) == ("good", 1)
    assert "float32" not in (job.precisions()["heads"], job.precisions()["y"])
    assert not {"Einsum", "MatMul"} & set(runtime_operators(job.quantized))
    assert job.sqnr() > 25
