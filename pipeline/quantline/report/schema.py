"""The contents of `_report.json`."""

from typing import Any

from pydantic import BaseModel

from quantline.analysis.metrics import Verdict
from quantline.quantize.plan import Precision, Step

FORMAT_VERSION = 1


class SliceReport(BaseModel):
    name: str
    cosine: float
    sqnr_db: float


class OutputReport(SliceReport):
    finite: bool
    compared: bool  # false if it was empty, zero or not finite in both models on every sample
    judged: bool  # whether the verdict depends on it
    worst_slice: SliceReport


class NodeReport(BaseModel):
    name: str
    op_type: str
    precision: Precision
    reason: str
    absorbed: list[str]
    macs: int
    integer_kernel: bool | None  # None for nodes with no products
    cosine: float | None
    sqnr_db: float | None


class Sizes(BaseModel):
    float_bytes: int
    quantized_bytes: int
    ratio: float


class Latency(BaseModel):
    float_ms: float
    quantized_ms: float
    speedup: float
    threads: int
    cpu: str
    is_target: bool  # if not, these timings say nothing about the target


class SampleCounts(BaseModel):
    total: int
    fit: int
    choose: int
    report: int
    held_out: bool


class Measurements(BaseModel):
    """What the verify stage finds by running the written model."""

    outputs: list[OutputReport]
    integer_mac_share: float
    sizes: Sizes
    latency: Latency
    samples: SampleCounts
    violations: list[str]  # of the target's rules
    search: list[Step]
    nodes: list[NodeReport]


class StageTime(BaseModel):
    name: str
    seconds: float
    cached: bool


class Judgement(BaseModel):
    format_version: int = FORMAT_VERSION
    verdict: Verdict
    verdict_reason: str
    missed_limits: list[str]
    warnings: list[str]


class Report(Measurements, Judgement):
    target: str
    target_note: str
    model: str
    stages: list[StageTime]
    versions: dict[str, str]
    config: dict[str, Any]
