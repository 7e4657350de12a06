"""What a conversion made, and how a command ends with it."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from quantline.files import shown
from quantline.report.console import fail, print_labelled
from quantline.report.evaluation import print_evaluation
from quantline.report.schema import Report
from quantline.report.terminal import print_findings, print_summary, print_verdict


@dataclass(frozen=True)
class Result:
    """What a conversion made. What `until` stopped short of is None."""

    model_path: Path | None
    report_path: Path | None
    report: Report | None
    warnings: tuple[str, ...]

    @property
    def verdict(self) -> str | None:
        return self.report.verdict if self.report else None

    @property
    def ok(self) -> bool:
        """False if the verdict is `broken` or a limit in the config was missed."""
        return not self.report or (self.verdict != "broken" and not self.report.missed_limits)


def finish(console: Console, result: Result) -> None:
    told = ""
    if result.report:
        print_summary(console, result.report)
        if result.report.evaluation:
            print_evaluation(console, result.report.evaluation)
        told = print_findings(console, result.report)
    print_labelled(console, "Warning", "yellow", (w for w in result.warnings if w not in told))
    if result.model_path:
        print_labelled(console, "Model", "default", [shown(result.model_path)])
    if result.report_path:
        page = result.report_path.with_suffix(".html")
        print_labelled(console, "Report", "default", [shown(page)])
    if result.report:
        print_verdict(console, result.report)
    if result.report and not result.ok:
        fail(console, "Limit missed", result.report.missed_limits)  # or the verdict is the reason
