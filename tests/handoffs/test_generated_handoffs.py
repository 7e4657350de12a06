"""A seeded few of the graphs that `python -m benchmarks.generated_handoffs` sweeps."""

import pytest

from compilers import needs_openvino, needs_tensorrt
from generated.handoff_trial import CHECKS, run_handoff_trial

MARKS = {"tensorrt": needs_tensorrt, "openvino": needs_openvino}


@pytest.mark.parametrize("seed", range(50, 58))
@pytest.mark.parametrize("check", [pytest.param(c, marks=MARKS.get(c, ())) for c in CHECKS])
def test_the_other_side_takes_the_file_or_the_report_says_so(tmp_path, check, seed):
    outcome = run_handoff_trial(check, seed, tmp_path)
    assert outcome.fault is None, outcome.detail
