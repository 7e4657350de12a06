"""A seeded few of the graphs that `python -m benchmarks.generated_handoffs` sweeps."""

import pytest

from compilers import needs_openvino, needs_tensorrt, needs_tvm
from generated.handoff_trial import CHECKS, run_handoff_trial

MARKS = {"tensorrt": needs_tensorrt, "openvino": needs_openvino, "llvm": needs_tvm}
COUNTS = {"llvm": 3, "cuda": 0}  # these are slow, and tests/kernels covers them


@pytest.mark.parametrize(
    ("check", "seed"),
    [
        pytest.param(check, 50 + number, marks=MARKS.get(check, ()))
        for check in CHECKS
        for number in range(COUNTS.get(check, 6))
    ],
)
def test_the_other_side_takes_the_file_or_the_report_says_so(tmp_path, check, seed):
    outcome = run_handoff_trial(check, seed, tmp_path)
    assert outcome.fault is None, outcome.detail
