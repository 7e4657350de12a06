"""`quantline verify`, on models that another tool wrote."""

import json

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as peer

from graphs import build, normal, residual_net, weight
from planted import boxes_and_scores, chain, ranking
from projects import cli
from quantline.runtime.host import saturates


def masked_attention():
    return build(
        """(float[8, 16] x, float[8, 8] mask) => (float[8, 16] y) {
            scores = MatMul(x, w1)
            penalty = Mul(mask, lowest)
            masked = Add(scores, penalty)
            weights = Softmax(masked)
            y = MatMul(weights, w2)
        }""",
        w1=weight(16, 8),
        w2=weight(8, 16),
        lowest=-3.4e38,
    )


class Samples(peer.CalibrationDataReader):
    def __init__(self, job):
        self.feeds = map(job.feed, range(20))

    def get_next(self):
        return next(self.feeds, None)


def verify(job, path, *flags):
    data = [part for name in job.feed(0) for part in ("-c", f"{name};{job.folder / name}")]
    result = cli("verify", job.model_path, path, *data, *flags)
    report = path.with_name(f"{path.stem}_verify_report.json")
    return result, json.loads(report.read_text()) if report.exists() else None


def by_peer(job, **options):
    path = job.folder / "peer.onnx"
    peer.quantize_static(job.model_path, path, Samples(job), **{"reduce_range": True} | options)
    return path


def test_verify_finds_the_dead_scores_in_an_external_model(project):
    job = project(boxes_and_scores())
    result, report = verify(job, by_peer(job))
    assert (result.exit_code, report["verdict"]) == (3, "broken")
    assert report["outputs"][0]["cosine"] > 0.999
    assert (report["findings"][0]["kind"], report["findings"][0]["nodes"]) == ("dead_slice", ["y"])
    assert (job.folder / "peer_verify_report.html").exists()


def test_verify_names_the_node_that_rounds_a_mask(project):
    feed = lambda s: {"x": normal(8, 16, seed=s), "mask": np.float32(normal(8, 8, seed=s) > 1)}  # noqa: E731
    job = project(masked_attention(), feed)
    _, report = verify(job, by_peer(job))
    assert (report["verdict"], ranking(report["nodes"])[0]) == ("broken", "masked")


@pytest.mark.parametrize("form", [peer.QuantFormat.QDQ, peer.QuantFormat.QOperator])
@pytest.mark.parametrize("plant", ["weights", "result"])
def test_verify_finds_a_planted_layer_in_either_form(project, plant, form):
    job = project(chain(plant))
    _, report = verify(
        job,
        by_peer(job, quant_format=form, per_channel=True, activation_type=peer.QuantType.QUInt8),
    )
    assert ranking(report["nodes"])[0] == "conv2"
    assert report["integer_mac_share"] == 1


def test_verify_reads_dynamic_quantization(project):
    model = build("(float[4, 32] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=weight(32, 8))
    job = project(model)
    peer.quantize_dynamic(job.model_path, job.folder / "peer.onnx", reduce_range=True)
    _, report = verify(job, job.folder / "peer.onnx")
    (node,) = report["nodes"]
    assert (report["verdict"], node["precision"], node["integer_kernel"]) == (
        "good",
        "dynamic",
        True,
    )
    assert node["own_sqnr_db"] == pytest.approx(report["outputs"][0]["sqnr_db"], abs=1.5)


def test_verify_agrees_with_our_own_report_also_with_integer_ports(project):
    job = project(residual_net(), target="arm", input_dtype="int8", output_dtype="int8")
    own = job.convert().report.outputs[0].sqnr_db
    before = job.read("report")
    result, report = verify(job, job.quantized, "--min-sqnr-db", "90")
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(own, abs=2)
    assert (result.exit_code, report["verdict"], job.read("report")) == (3, "good", before)


def test_saturation_is_told_where_this_cpu_has_it(project):
    model = build(
        "(float[1, 16, 4, 4] x) => (float[1, 8, 4, 4] y) { y = Conv(x, w) }",
        w=1 + weight(8, 16, 1, 1) / 10,
    )
    job = project(model, lambda seed: {"x": np.abs(normal(1, 16, 4, 4, seed=seed)).clip(0, 1)})
    _, report = verify(job, by_peer(job, reduce_range=False, activation_type=peer.QuantType.QUInt8))
    assert ("saturation" in [finding["kind"] for finding in report["findings"]]) == saturates()


def test_verify_refuses_models_that_do_not_belong_together(project):
    job = project(masked_attention(), count=2)
    onnx.save(residual_net(), job.folder / "other.onnx")
    for path, message in (
        (job.folder / "other.onnx", "that it was made from"),
        (job.model_path, "Both models"),
    ):
        result, report = verify(job, path)
        assert (result.exit_code, report, message in result.output) == (2, None, True)
