"""What verification measures and concludes. These are fields of `_report.json`."""

from typing import Literal

from pydantic import BaseModel

from quantline.data.samples import Split
from quantline.metrics.figures import ChangedSample, Figure, TaskFigure
from quantline.metrics.signal import Verdict
from quantline.metrics.step_errors import StepErrors
from quantline.quantize.plan import Precision, Step
from quantline.runtime.compilers.manifest import Tensor, TfliteFacts

FORMAT_VERSION = 1  # of the report


class SliceReport(BaseModel):
    name: str
    cosine: float
    sqnr_db: float


class OutputReport(SliceReport):
    finite: bool
    compared: bool  # false if it was empty, zero or not finite in both models on every sample
    judged: bool  # whether the verdict depends on it
    worst_slice: SliceReport
    sqnr_interval_db: tuple[float, float] | None = None  # 95%, for new data like the samples
    # The same for the values that the task reads, if those are fewer. `worst_slice` is of them.
    read_interval_db: tuple[float, float] | None = None


class NodeReport(BaseModel):
    name: str
    op_type: str
    precision: Precision
    reason: str
    absorbed: list[str]
    macs: int
    integer_kernel: bool | None  # None for nodes with no products
    cosine: float | None
    sqnr_db: float | None  # of its result, with all the error that it inherits
    scale: float | None = None  # of its result if that is quantized, else of its input
    clipped: float | None = None  # the share of that tensor's values outside its range
    # If only this node were quantized: the outputs' SQNR, and its share of all nodes' noise.
    own_sqnr_db: float | None = None
    own_share: float | None = None


class TensorReport(BaseModel):
    """One of the tensors whose rounding does the most harm."""

    name: str
    node: str
    dtype: str
    chosen_range: tuple[float, float]
    seen_range: tuple[float, float]  # `counts` are equal bins over it
    counts: list[int]
    clipped: float
    channel_ranges: list[tuple[float, float]]  # neighbours are merged down to 128 at most
    channels: int


class Finding(BaseModel):
    kind: Literal[
        "not_quantized",
        "dead_slice",
        "saturation",
        "dominant_nodes",
        "clipping",
        "samples",
        "float_nodes",
        "no_speedup",
    ]
    title: str
    detail: str
    nodes: list[str] = []
    snippet: str | None = None  # YAML to paste; only if it was measured to help
    measured: str | None = None  # what it gave


class Thumbnail(BaseModel):
    """What the model was fed, decoded as the config declares it."""

    input: str
    sample: str
    jpeg_base64: str
    caption: str


class Port(BaseModel):
    name: str
    dtype: str
    shape: list[int | str | None] | None
    scale: float | list[float] | None  # a float port has that of the pair behind it
    zero_point: int | list[int] | None
    layout: str | None = None
    content: str | None = None  # such as "bgr pixels, 0-255"


class StatePort(BaseModel):
    """An output that the next step takes as an input."""

    output: str
    input: str
    empty_shape: list[int]  # of the zeros that the first step takes, at a batch of 1


class Sizes(BaseModel):
    float_bytes: int
    quantized_bytes: int
    ratio: float

    @property
    def change(self) -> tuple[str, str]:
        """A figure, and the words that follow it."""
        if self.ratio >= 2:
            return f"{self.ratio:,.1f}×", "as large"
        return f"{abs(1 - self.ratio):.1%}", "smaller" if self.ratio <= 1 else "larger"


class Latency(BaseModel):
    float_ms: float
    quantized_ms: float
    speedup: float
    speedup_spread: tuple[float, float] | None = None  # over the middle half of the rounds
    runtime: str = "onnxruntime"
    threads: int
    cpu: str
    is_target: bool  # if not, these timings say nothing about the target


class Prefill(BaseModel):
    """A decoder's first step, which takes a prompt."""

    tokens: int
    latency: Latency


class SampleCounts(BaseModel):
    total: int
    fit: int
    choose: int
    report: int
    held_out: bool

    @classmethod
    def of(cls, split: Split) -> "SampleCounts":
        fit, choose, report = map(len, (split.fit, split.choose, split.report))
        return cls(
            total=split.total, fit=fit, choose=choose, report=report, held_out=split.held_out
        )


class DeviceCheck(BaseModel):
    """What the target's own parser, compiler or runtime made of the file that is shipped."""

    runtime: str  # "none" if none of them has seen it
    ran: bool
    sqnr_db: float | None = None  # of the worst slice, on the report's samples
    reason: str | None = None  # why it did not run, or how its run differs from deployment
    accepted: bool | None = None  # false if it refused the file; None if it was not asked
    left_out: list[str] = []  # the nodes that it does not take
    file: str | None = None  # None if it was only written for this check
    onnx_sqnr_db: float | None = None  # the same figure for the ONNX model
    size_bytes: int | None = None
    latency_ms: float | None = None  # on one thread of this machine
    speed: str | None = None  # of a compiled folder, in words; its manifest has the figures
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    tflite: TfliteFacts | None = None

    @classmethod
    def by_nobody(cls, reason: str) -> "DeviceCheck":
        return cls(runtime="none", ran=False, reason=reason)

    @classmethod
    def refused(cls, runtime: str, error: Exception) -> "DeviceCheck":
        cause = " ".join(str(error).splitlines())
        return cls(runtime=runtime, ran=False, accepted=False, reason=cause)


class Measurements(BaseModel):
    """What the verify stage finds by running the written model."""

    task: TaskFigure | None = None  # if the task is known, and there were decisions to count
    changed_samples: list[ChangedSample] = []  # those of the report whose decisions changed
    outputs: list[OutputReport]
    integer_mac_share: float | None  # None if there are `uncounted_nodes`
    integer_weight_share: float | None = None  # stored in 8 bits or fewer; None without weights
    uncounted_nodes: list[str] = []  # they hold weights, but their operator's work is unknown
    float_nodes: list[str] | None = None  # only for a target on which they are costly
    device_check: DeviceCheck | None = None
    opset: int | None = None  # of the ONNX file
    ir_version: int | None = None
    oldest_onnxruntime: str | None = None  # the first release that has both
    sizes: Sizes
    latency: Latency
    prefill: Prefill | None = None  # of a decoder, whose `latency` is that of one further token
    state: list[StatePort] = []
    step_errors: StepErrors | None = None  # if the samples are sequences
    figures: list[Figure] = []  # of a task that needs no labels, on the report's samples
    samples: SampleCounts
    violations: list[str]  # of the target's rules
    search: list[Step]
    nodes: list[NodeReport]
    tensors: list[TensorReport] = []
    findings: list[Finding] = []  # the weightiest first
    thumbnails: list[Thumbnail] = []
    model_inputs: list[Port] = []
    model_outputs: list[Port] = []

    @property
    def not_quantized(self) -> Finding | None:
        return next((found for found in self.findings if found.kind == "not_quantized"), None)


class Judgement(BaseModel):
    format_version: int = FORMAT_VERSION
    verdict: Verdict
    verdict_reason: str
    missed_limits: list[str]
    warnings: list[str]
