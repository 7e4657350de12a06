"""A quantized model beside the float one, in the form that every diagnosis reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantline.calibrate.workload import Workload
from quantline.data.samples import Sample
from quantline.progress import Progress
from quantline.quantize.plan import Plan


@dataclass(frozen=True)
class ModelPair:
    float_model: ir.Model  # whose tensors the plan speaks of: equalized, if the plan is
    quantized: ir.Model | None  # None if it takes another feed than the float model
    plan: Plan
    integer_tensors: Mapping[str, str]
    samples: Sequence[Sample]
    workload: Workload
    progress: Progress
