"""`Model.save` and `Model.compile` keep a clean-up only if it leaves the outputs the same."""

import warnings

import numpy as np
import pytest

import quantline
from graphs import batch_norm, build, normal, operators, residual_net, run, sqnr, weight

X = {"x": normal(1, 3, 16, 16)}


def wrong(model, *_):
    cleaned = model.clone()
    next(node for node in cleaned.graph if node.op_type == "Relu").op_type = "Abs"
    return cleaned


def crashing(*_):
    raise IndexError


def saved(model, folder):
    model.save(folder / "saved.onnx")
    return lambda feed: run(folder / "saved.onnx", feed)[0]


def compiled(model, folder):
    loaded = quantline.load(model.compile("cpu", output_path=folder / "compiled"))
    return lambda feed: loaded.run(feed)[0]


DOORS = pytest.mark.parametrize("write", [saved, compiled])


@DOORS
def test_a_sound_clean_up_is_kept_in_silence(tmp_path, write):
    model = quantline.from_onnx(residual_net())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        written = write(model, tmp_path)
    assert "BatchNormalization" not in model.operators
    assert sqnr(run(residual_net(), X)[0], written(X)) > 100


@DOORS
@pytest.mark.parametrize("fault", [wrong, crashing])
def test_a_faulty_clean_up_is_dropped_with_a_warning(tmp_path, monkeypatch, write, fault):
    monkeypatch.setattr("quantline.workflow.cleanup.simplified", fault)
    model = quantline.from_onnx(residual_net())
    with pytest.warns(UserWarning, match="clean-up failed or changed the outputs"):
        written = write(model, tmp_path)
    assert sqnr(run(residual_net(), X)[0], written(X)) > 100


def picky_net():
    """It runs only on 10 × 10 images, which its input's shape does not tell."""
    return build(
        """(float[1, 3, H, W] x) => (float[1, 400] y) {
            conv = Conv(x, w)
            norm = BatchNormalization(conv, gamma, beta, mean, variance)
            y = Reshape(norm, shape)
        }""",
        w=weight(4, 3, 1, 1),
        shape=np.int64([1, 400]),
        **batch_norm(4),
    )


def test_a_clean_up_that_cannot_be_checked_waits_for_samples(tmp_path):
    model, path = quantline.from_onnx(picky_net()), tmp_path / "saved.onnx"
    with pytest.warns(UserWarning, match=r"clean-up was skipped.*Call calibrate"):
        model.save(path)
    assert operators(path) == operators(picky_net())
    model.calibrate([normal(3, 10, 10, seed=seed) for seed in range(20)])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.save(path)
    assert operators(path) == {"Conv": 1, "Reshape": 1}


@pytest.mark.filterwarnings("ignore:Not run here")
def test_compile_tells_of_a_clean_up_that_cannot_be_checked(tmp_path):
    with pytest.warns(UserWarning, match="clean-up was skipped"):
        written = compiled(quantline.from_onnx(picky_net()), tmp_path)
    feed = {"x": normal(1, 3, 10, 10)}
    assert sqnr(run(picky_net(), feed)[0], written(feed)) > 100


@pytest.mark.parametrize(
    ("last", "cause"),
    [("SequenceConstruct(n)", "no numeric tensor"), ("custom.Mystery(n)", "does not know")],
)
def test_a_model_that_cannot_be_checked_at_all_is_told_the_real_cause(tmp_path, last, cause):
    kind = "seq(float[1, 4, 8, 8])" if last.startswith("Sequence") else "float[1, 4, 8, 8]"
    proto = build(
        f"(float[1, 3, 8, 8] x) => ({kind} y) {{ c = Conv(x, w) "
        f"n = BatchNormalization(c, gamma, beta, mean, variance) y = {last} }}",
        w=weight(4, 3, 1, 1),
        **batch_norm(4),
    )
    proto.opset_import.add(domain="custom", version=1)
    model = quantline.from_onnx(proto)
    with pytest.warns(UserWarning, match=f"clean-up was skipped.*{cause}"):
        model.save(tmp_path / "saved.onnx")
    assert operators(tmp_path / "saved.onnx")["BatchNormalization"] == 1
    assert "BatchNormalization" not in model.operators
