"""Exploring a config's trade-off between accuracy and speed."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from quantline.config.load import load_config
from quantline.config.schema import Config
from quantline.errors import QuantlineError
from quantline.progress import Progress
from quantline.report.tradeoff import Tradeoff
from quantline.workflow.explore import explore
from quantline.workflow.lock import holding
from quantline.workflow.runner import new_run


@dataclass(frozen=True)
class Exploration:
    tradeoff: Tradeoff
    page: Path
    warnings: list[str]


def explore_config(path: Path, overrides: Iterable[str], progress: Progress) -> Exploration:
    config, warnings = load_config(path, overrides)
    _require_a_search(config)
    with new_run(config, warnings, progress) as run:
        run.until("calibrate")
        if run.prepared.is_random:
            raise QuantlineError(
                "The model draws random numbers, so no two plans can be told apart. Export it "
                "with its noise as an input, or use `quantline convert`."
            )
        with holding(run.files, progress):
            given = run.request, run.task, run.prepared, run.calibrated
            tradeoff = run.stage("explore", explore, *given)
    return Exploration(tradeoff, run.files.tradeoff_page, run.warnings)


def _require_a_search(config: Config) -> None:
    calibration = config.calibration_parameters
    obstacles = {
        "precision": not config.is_integer,
        "plan": config.quantization_parameters.plan,
        "calibration_type": calibration.calibration_type in ("skip", "load"),
        "optimization": "run_fast" in calibration.optimization,
        "effort": not config.searches,
    }
    for key in filter(obstacles.get, obstacles):
        message = "explore needs a search, and this setting turns it off. Remove it for this run."
        raise QuantlineError(config.about(key, message))
