"""Reasons and warnings are text for people. They steer nothing, and are in no cache key."""

import shutil

import pytest

from planted import chain, findings
from quantline.config.load import config_from_options
from quantline.quantize.plan import Choices, NodeChoice
from quantline.verify.remedies import Remedies, Trial
from stages import cached_stages


def choosing(precision="float32", reason="", origin=None):
    return Choices(nodes={"conv": NodeChoice(precision=precision, reason=reason, origin=origin)})


def test_the_key_of_choices_ignores_reasons_but_no_decision():
    assert choosing(reason="too noisy").key == choosing(reason="excluded", origin="exclude").key
    others = [choosing(), choosing("int8_weights"), choosing().but(compensate=True), Choices()]
    assert len({choices.key for choices in others}) == 4


@pytest.mark.parametrize(
    ("choices", "snippet"),
    [
        (choosing(reason="any words", origin="exclude"), "exclude: []"),
        (choosing(reason="excluded by conv in exclude", origin="run_on_cpu"), None),
        (choosing("int8_weights", "excluded by conv in exclude"), "run_on_bpu:\n  - conv"),
    ],
)
def test_a_remedy_goes_by_the_key_that_chose_and_not_by_the_reason(choices, snippet):
    config, _ = config_from_options({"onnx_model": "model.onnx", "cal_data_dir": "samples"})
    now, better = Trial(40, 0.5, None), Trial(40, 1, None)
    remedies = Remedies(config, choices, now, lambda _: better, frozenset({"conv"}))
    remedy = remedies.more_integers(["conv"])
    assert (remedy and remedy.snippet.partition("\n  ")[2]) == snippet


@pytest.mark.parametrize(("key", "has_remedy"), [("exclude", True), ("run_on_cpu", False)])
def test_a_node_named_excluded_gets_the_remedy_of_any_other(project, key, has_remedy):
    snippets = []
    for name in ("conv1", "excluded"):
        model = chain(layers=3)
        model.graph.node[2].name = name
        report = project(model, count=20, target="arm", **{key: name}).convert().report
        assert findings(report)["float_nodes"].nodes == [name]
        snippets.append(findings(report)["float_nodes"].snippet)
    assert (snippets[0], bool(snippets[0])) == (snippets[1], has_remedy)


def test_a_new_warning_about_samples_reaches_the_findings_without_verifying_again(project):
    job = project(chain(layers=2), count=20, target="arm")
    assert "samples" not in findings(job.convert().report)
    shutil.copy(job.folder / "a0" / "0.npy", job.folder / "a0" / "copy.npy")
    report = job.convert().report
    assert "verify" in cached_stages(report)
    assert findings(report)["samples"].detail == "1 sample(s) repeat another and count once."
    (job.folder / "a0" / "copy.npy").unlink()
    assert "samples" not in findings(job.convert().report)
