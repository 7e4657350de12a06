"""One conversion: its settings, and what each stage hands to the next."""

from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from quantline.calibrate.workload import Workload, measure_workload
from quantline.config.overrides import Overrides
from quantline.config.schema import Config
from quantline.data.archive import Archives
from quantline.data.samples import Split
from quantline.graph.io import load_model
from quantline.progress import Progress
from quantline.quantize.plan import Choices, TensorPlan
from quantline.report.schema import Measurements, Report, StageTime
from quantline.signature import InputSpec
from quantline.targets.schema import Target
from quantline.workflow.cache import StageCache
from quantline.workflow.files import OutputFiles


@dataclass
class Job:
    config: Config
    files: OutputFiles
    progress: Progress
    cache: StageCache
    warnings: list[str]
    times: list[StageTime] = field(default_factory=list)
    sample_notes: list[str] = field(default_factory=list)  # those warnings that fault the samples
    is_external: bool = False  # another tool quantized the model
    archives: Archives = field(default_factory=Archives)

    # check
    wishes: Overrides = field(init=False)
    target: Target = field(init=False)
    node_names: frozenset[str] = field(init=False)
    inputs: list[InputSpec] = field(init=False)
    # preprocess
    samples: Split = field(init=False)
    # prepare
    is_random: bool = False  # so much that its outputs cannot be compared
    absorbed: dict[str, list[str]] = field(init=False)
    loaded_tensors: dict[str, TensorPlan] = field(init=False)
    loaded_weights: dict[str, list[float]] = field(init=False)
    # calibrate
    choices: Choices = field(init=False)
    # quantize
    integer_tensors: dict[str, str] = field(init=False)
    integer_weights: dict[str, str] = field(init=False)
    # verify
    measurements: Measurements = field(init=False)
    # report
    report: Report | None = None

    @cached_property
    def model(self) -> ir.Model:
        """The prepared float model. It is read from its file, so cached runs see the same."""
        return load_model(self.files.optimized)

    @cached_property
    def workload(self) -> Workload:
        return measure_workload(self.model, self.samples.fit or self.samples.report)
