"""Reasons and warnings are text for people. They steer nothing, and are in no cache key."""

import shutil

from planted import chain, findings
from quantline.quantize.plan import Choices, NodeChoice
from stages import cached_stages


def choosing(precision="float32", reason="", origin=None):
    return Choices(nodes={"conv": NodeChoice(precision=precision, reason=reason, origin=origin)})


def test_the_key_of_choices_ignores_reasons_but_no_decision():
    assert choosing(reason="too noisy").key == choosing(reason="excluded", origin="exclude").key
    others = [choosing(), choosing("int8_weights"), choosing().but(compensate=True), Choices()]
    assert len({choices.key for choices in others}) == 4


def test_a_new_warning_about_samples_reaches_the_findings_without_verifying_again(project):
    job = project(chain(layers=2), count=20, target="arm")
    assert "samples" not in findings(job.convert().report)
    shutil.copy(job.folder / "a0" / "0.npy", job.folder / "a0" / "copy.npy")
    report = job.convert().report
    assert "verify" in cached_stages(report)
    assert findings(report)["samples"].detail == "1 sample(s) repeat another and count once."
    (job.folder / "a0" / "copy.npy").unlink()
    assert "samples" not in findings(job.convert().report)
