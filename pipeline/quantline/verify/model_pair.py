"""A quantized model beside its float model, in the one form that the verifier reads."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantline.calibrate.workload import Workload, affordable
from quantline.data.samples import Sample, Split
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.metric import Felt
from quantline.metrics.tasks.decisions import Decisions, felt_by
from quantline.quantize.plan import Plan
from quantline.search.fake_quantization import StoredWeight
from quantline.signature import InputSpec
from quantline.verify.work import Work

_INNER_TENSOR_MACS = 3e9  # an inner tensor has thousands of values, so few samples settle it


@dataclass(frozen=True)
class ModelPair:
    """Our own `QuantizedGraph` gives the plan and the weights. For another tool's model, they
    are recovered from its file."""

    evaluator: Evaluator  # whose reference is the user's float model
    shipped: Candidate
    path: Path  # of the shipped model
    float_path: Path  # the file that its size is compared with
    expects_integers: bool  # if so, work that stays in float is a finding
    inputs: Sequence[InputSpec]
    samples: Split
    workload: Workload
    float_model: ir.Model  # whose nodes and tensors the plan speaks of
    plan: Plan
    weights: Mapping[str, StoredWeight]  # by layer
    integer_nodes: Collection[str]  # the products that really run in integers
    work: Work  # of the shipped model
    # The quantized model with the float model's inputs, if inner tensors can be compared at all.
    load_quantized: Callable[[], ir.Model] | None
    integer_tensors: Mapping[str, str]  # a float tensor's name → that of its integer form there
    is_ours: bool = False  # so the plan's reasons are known, and not recovered
    decisions: Decisions[Any] | None = None
    absorbed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    recurrent: Mapping[str, Sequence[StoredWeight]] = field(default_factory=dict)  # W, then R
    removed: Collection[str] = ()  # the nodes that are left to the application

    @property
    def felt(self) -> Felt:
        """What picks the values that the verdict goes by."""
        return felt_by(self.decisions)

    @property
    def few_samples(self) -> Sequence[Sample]:
        """The samples on which inner tensors are examined."""
        return self.samples.report[: min(affordable(_INNER_TENSOR_MACS, self.workload.total, 2), 4)]
