"""What a run finds, in the shape of results.json."""

from dataclasses import dataclass, field

from benchmarks.folders import FolderResult
from benchmarks.machine import Machine
from benchmarks.scoring import Score
from benchmarks.tools.conversion import Conversion


@dataclass
class ToolResult:
    tool: str
    conversion: Conversion | None = None  # None for the float model
    reused: bool = False
    failure: str | None = None
    score: Score | None = None
    other_shape_score: Score | None = None
    other_shape_failure: str | None = None
    milliseconds: float | None = None
    speed_up: float | None = None
    size_ratio: float | None = None


@dataclass
class ModelResult:
    model: str
    decision: str
    calibration_samples: int
    evaluation_samples: int
    other_shape: str | None
    float_bytes: int
    tools: list[ToolResult]
    folders: list[FolderResult]


@dataclass
class RunResult:
    started: str
    machine: Machine
    models: list[ModelResult] = field(default_factory=list)
