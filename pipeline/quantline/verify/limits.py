"""Checks the config's limits and budgets against what was measured."""

from collections.abc import Iterator

from quantline.config.schema import Config
from quantline.metrics.figures import Evaluation, TaskFigure
from quantline.verify.results import Measurements

_ROUNDING = 1e-9  # 1 of 100 must meet a limit of 1


def missed_limits(measured: Measurements, config: Config) -> Iterator[str]:
    """Yield a line for each missed limit on the error, the speed or the size."""
    limits = config.quantization_parameters
    for part in (output.worst_slice for output in measured.outputs if output.judged):
        if limits.min_sqnr_db is not None and part.sqnr_db < limits.min_sqnr_db:
            least = f"min_sqnr_db is {limits.min_sqnr_db:g}"
            yield f"{least}, but {part.name} has {part.sqnr_db:.1f} dB."
        if limits.min_cosine is not None and part.cosine < limits.min_cosine:
            yield f"min_cosine is {limits.min_cosine:g}, but {part.name} has {part.cosine:.6f}."
    latency, size_mb = measured.latency, measured.sizes.quantized_bytes / 1e6
    if limits.min_speedup and latency.is_target and latency.speedup < limits.min_speedup:
        yield (
            f"min_speedup is {limits.min_speedup:g}, but the model is {latency.speedup:.2f}× as "
            f"fast as float.{_nearest(config, 'fastest')}"
        )
    if limits.max_size_mb and size_mb > limits.max_size_mb:
        yield (
            f"max_size_mb is {limits.max_size_mb:g}, but the file has {size_mb:.4g} MB."
            + _nearest(config, "smallest", yields_to_accuracy=False)
        )


def missed_budgets(
    task: TaskFigure | None, evaluation: Evaluation | None, config: Config
) -> Iterator[str]:
    """Yield a line for each missed budget on the task."""
    limits = config.quantization_parameters
    if (least := limits.min_agreement) is not None and evaluation and not task:
        yield f"min_agreement is {least:g}, but the evaluation could measure nothing."
    elif least is not None and task and _falls_short(task, least, _was_steered(config)):
        low, high = task.interval
        yield (
            f"min_agreement is {least:g}, but {task.agreement:.1f}% of the {task.decisions} are "
            f"kept on {task.samples} sample(s) (95% interval {low:.1f} to {high:.1f})."
        )
    if (most := limits.max_accuracy_drop) is None or evaluation is None:
        return
    if not evaluation.figures:
        yield f"max_accuracy_drop is {most:g}, but the evaluation could measure nothing."
    elif (figure := evaluation.figures[0]).drop > most + _ROUNDING:
        low, high = figure.drop_interval
        yield (
            f"max_accuracy_drop is {most:g}, but {figure.name} drops by {figure.drop:.3g} "
            f"(95% interval {low:.3g} to {high:.3g})."
        )


def _falls_short(task: TaskFigure, least: float, was_steered: bool) -> bool:
    """One change in ten held-out samples is no proof against a search on many more."""
    if task.agreement >= least - _ROUNDING:
        return False
    if task.source == "data_dir" or not was_steered or task.interval[1] < least:
        return True
    return task.estimate is None or task.estimate + (task.estimate_error or 0) < least


def _was_steered(config: Config) -> bool:
    return config.searches and not config.quantization_parameters.plan


def _nearest(config: Config, best: str, yields_to_accuracy: bool = True) -> str:
    if not _was_steered(config):
        return ""
    limits = ("min_agreement", "max_accuracy_drop", "min_sqnr_db")
    held = [key for key in limits if yields_to_accuracy and config.value(key) is not None]
    return (
        f" That is the {best} that the search found"
        + f" within {' and '.join(held)}" * bool(held)
        + "."
    )
