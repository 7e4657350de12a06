"""The contents of `_report.json`."""

from typing import Any

from pydantic import BaseModel

from quantline.metrics.figures import Evaluation
from quantline.verify.results import Judgement, Measurements, NodeReport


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


def most_sensitive(report: Report, count: int) -> list[NodeReport]:
    """Return the nodes whose own quantization causes the largest shares of the error."""
    noisy = [node for node in report.nodes if node.own_share]
    return sorted(noisy, key=lambda node: -(node.own_share or 0))[:count]
