"""Findings and their remedies, for our own models."""

import base64
import io
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from PIL import Image

from graphs import build, normal, residual_net, weight
from planted import boxes_and_scores, chain, findings, ranking
from projects import cli, photo
from quantline.data.samples import Split

pytestmark = pytest.mark.usefixtures("unmended")


def paste(job, finding):
    (section,) = yaml.safe_load(finding.snippet).values()
    job.configure(**section)
    return job.convert()


@pytest.mark.parametrize("plant", ["weights", "result"])
@pytest.mark.parametrize("target", ["arm", "tflite"])
def test_a_planted_layer_ranks_first_and_the_snippet_mends_it(project, plant, target):
    job = project(chain(plant), target=target, run_on_bpu="Conv")
    report = job.convert().report
    assert report.verdict != "good"
    assert ranking(job.read("report")["nodes"])[0] == "conv2"
    finding = findings(report)["dominant_nodes"]
    assert (finding.nodes, "its weights" in finding.detail) == (["conv2"], plant == "weights")
    mended = paste(job, finding).report
    assert mended.verdict == "good"
    assert f"to {mended.outputs[0].sqnr_db:.1f} dB" in finding.measured
    assert job.sqnr() > 20
    assert mended.integer_mac_share >= 0.6


def test_own_error_leaves_out_what_a_node_inherits(project):
    job = project(chain("weights"), target="arm")
    nodes = {node.name: node for node in job.convert().report.nodes}
    assert nodes["conv4"].sqnr_db < 10 < 30 < nodes["conv4"].own_sqnr_db
    assert nodes["conv2"].own_sqnr_db == pytest.approx(job.sqnr(), abs=2)


def test_a_good_even_model_has_no_accuracy_findings(project):
    report = project(chain(), target="arm").convert().report
    assert (report.verdict, report.findings) == ("good", [])
    assert sum(node.own_share or 0 for node in report.nodes) == pytest.approx(1)
    noise = sum(10 ** (-node.own_sqnr_db / 10) for node in report.nodes if node.own_share)
    assert -10 * np.log10(noise) == pytest.approx(report.outputs[0].sqnr_db, abs=2)


def test_a_dead_slice_is_traced_to_the_output_type(project):
    job = project(boxes_and_scores(), target="arm", output_dtype="uint8")
    finding = findings(job.convert().report)["dead_slice"]
    assert finding.title.startswith("y[:, 4:12] is dead")
    assert finding.nodes == ["y"]  # the node whose result is rounded, and no layer before it
    assert paste(job, finding).verdict == "good"


def test_heavy_clipping_is_measured_and_mended(project):
    job = project(chain(), target="arm", calibration_type="percentile", max_percentile=0.9)
    report = job.convert().report
    first = next(tensor for tensor in report.tensors if tensor.name == "a0")
    assert first.clipped == pytest.approx(0.2, abs=0.02)  # a tenth off each tail
    assert first.chosen_range == pytest.approx((-1.28, 1.28), abs=0.05)
    edges = np.linspace(*first.seen_range, len(first.counts) + 1)
    assert np.average(edges[1:] <= 0, weights=first.counts) == pytest.approx(0.5, abs=0.05)
    assert (first.channels, len(first.channel_ranges)) == (16, 16)
    assert paste(job, findings(report)["clipping"]).verdict == "good"


def test_float_work_is_a_finding_but_a_good_model_gets_no_remedy_tried(project, monkeypatch):
    job = project(chain(), target="arm", exclude="conv1;conv2")
    counted = Mock()
    monkeypatch.setattr("quantline.workflow.verify.OnnxExporter", lambda: counted)
    finding = findings(job.convert().report)["float_nodes"]
    assert (finding.title, finding.nodes) == ("40% of the work stays in float", ["conv1", "conv2"])
    assert (finding.snippet, counted.export.call_count) == (None, 0)


def test_poor_samples_and_no_speed_up_are_findings(project, monkeypatch):
    rounds = [[0.2, 0.2, 0.2, 0.2, 0.2], [0.2, 0.25, 0.25, 0.4, 0.5]]
    monkeypatch.setattr("quantline.runtime.onnxruntime.time_in_turns", lambda runs: rounds)
    job = project(residual_net(), count=5)
    found = findings(job.convert().report)
    assert "Only 5 distinct" in found["samples"].detail
    assert "0.80× as fast" in found["no_speedup"].title
    printed = cli("convert", job.config).output
    assert (printed.count("Only 5 distinct"), printed.count("(0.50 to 0.80)")) == (1, 1)


def test_names_stay_text_in_the_terminal_and_in_the_snippet(project):
    model, name = chain("weights"), "[red]<script>a: b; #\x1b[2J"
    model.graph.node[4].name = name
    job = project(model, target="arm")
    output = cli("convert", job.config).output
    assert "[red]<script>a: b; #\\x1b[2J causes" in output
    assert "\x1b" not in output
    assert paste(job, findings(job.convert().report)["dominant_nodes"]).verdict == "good"


@pytest.mark.parametrize(("declared", "order"), [("rgb", [0, 1, 2]), ("bgr", [2, 1, 0])])
def test_thumbnails_show_the_samples_as_the_config_reads_them(project, declared, order):
    feed = lambda seed: {"x": photo(seed, 16, 16).transpose(2, 0, 1)[None]}  # noqa: E731
    job = project(
        residual_net(), feed, count=3, input_type_train=declared, input_type_rt="nv12", std_value=64
    )
    report = job.convert().report
    shown = next(thumbnail for thumbnail in report.thumbnails if thumbnail.sample == "1.npy")
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(shown.jpeg_base64))))
    assert np.abs(pixels.mean((0, 1)) - photo(1, 16, 16).mean((0, 1))[order]).max() < 3
    (port,) = report.model_inputs
    assert (port.dtype, port.shape, port.content) == ("uint8", ["N", 24, 16], "nv12 pixels, 0-255")


@pytest.mark.parametrize(("peak", "warns"), [(1, False), (9, True)])
def test_a_good_verdict_that_hangs_on_one_sample_is_doubted(project, monkeypatch, peak, warns):
    def feed(seed):
        sample = normal(1, 16, 8, 8, seed=seed)
        sample[0, 0, 0, 0] = peak if seed == 0 else 1
        return {"x": sample}

    def peak_in_the_report(by_digest):
        samples = sorted(by_digest.values(), key=lambda sample: -sample.feed()["x"][0, 0, 0, 0])
        return Split(samples[12:], samples[6:12], samples[:6], True, len(samples))

    monkeypatch.setattr("quantline.workflow.preprocess.split_samples", peak_in_the_report)
    text = "(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) { y = Conv(x, w) }"
    job = project(build(text, w=weight(16, 16, 1, 1)), feed, target="arm", run_on_bpu="y")
    report = job.convert().report
    assert report.verdict == "good"
    assert any("A few samples carry" in warning for warning in report.warnings) == warns


def test_nodes_that_the_budget_leaves_out_keep_their_share(project, monkeypatch):
    monkeypatch.setattr(
        "quantline.verify.attribution.affordable", lambda budget, cost, least: min(least, 2)
    )
    shares = [
        n.own_share for n in project(chain(), target="arm").convert().report.nodes if n.own_share
    ]
    assert len(shares) <= 2
    assert sum(shares) < 0.7
