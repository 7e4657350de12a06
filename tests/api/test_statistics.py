"""The steps of a `Model` share their statistics, and its copies stay apart."""

import gc

import pytest

import quantline
from graphs import normal, residual_net
from quantline.calibrate.collect import collect
from stages import cached_stages

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = [normal(3, 16, 16, seed=seed) for seed in range(8)]
LOUD = [10 * image for image in QUIET]


def calibrated(dataset):
    model = quantline.from_onnx(residual_net())
    model.calibrate(dataset)
    return model


@pytest.fixture
def finish(tmp_path):
    def quantized_bytes(model, **keys):
        model.quantize(effort="fast", **keys)
        model.save(tmp_path / "int8.onnx")
        return (tmp_path / "int8.onnx").read_bytes()

    return quantized_bytes


@pytest.fixture
def collected(monkeypatch):
    """The number of samples in each pass of the calibrate stage."""
    counts = []

    def counting(runtime, model, tensors, samples, *rest):
        counts.append(len(samples))
        return collect(runtime, model, tensors, samples, *rest)

    monkeypatch.setattr("quantline.workflow.calibrate.collect", counting)
    return counts


def test_quantize_reuses_the_statistics_of_calibrate(finish, collected):
    model = calibrated(QUIET)
    finish(model)
    assert (cached_stages(model.report), collected) == ({"prepare", "calibrate"}, [8])


@pytest.mark.parametrize("reset", [True, False])
def test_new_samples_give_new_statistics(finish, collected, reset):
    model, dataset = calibrated(QUIET), LOUD if reset else QUIET + LOUD
    model.calibrate(LOUD, reset=reset)
    written = finish(model)
    assert collected == [8, len(dataset)]
    assert written == finish(calibrated(dataset))


def test_a_copy_with_other_samples_does_not_disturb_the_original(finish, collected):
    original = calibrated(QUIET)
    copy = original.copy()
    copy.calibrate(LOUD)
    quiet, loud = finish(original), finish(copy)
    assert collected == [8, 8]  # each quantized from the statistics of its own calibration
    assert finish(calibrated(QUIET)) == quiet != loud == finish(calibrated(LOUD))


def test_a_quantized_copy_keeps_its_model_while_others_go_on(finish, tmp_path):
    original = calibrated(QUIET)
    first, second = original.copy(), original.copy()
    written = finish(first, target="arm")
    assert finish(second, target="tflite") != written
    assert (original.report, "QuantizeLinear" in original.operators) == (None, False)
    del original, second
    gc.collect()
    first.save(tmp_path / "again.onnx")
    assert ((tmp_path / "again.onnx").read_bytes(), first.report.target) == (written, "arm")
