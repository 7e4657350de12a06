"""The contents of `_report.json`."""

from typing import Any

from pydantic import BaseModel

from quantline.metrics.figures import Evaluation
from quantline.verify.results import Judgement, Measurements


class StageTime(BaseModel):
    name: str
    seconds: float
    cached: bool


class Report(Measurements, Judgement):
    evaluation: Evaluation | None = None
    target: str
    target_note: str
    model: str
    stages: list[StageTime]
    versions: dict[str, str]
    config: dict[str, Any]
