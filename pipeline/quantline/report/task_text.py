"""The sentences about the user's task, which the terminal and the pages share."""

from collections.abc import Iterator, Sequence

from quantline.metrics.figures import Evaluation, Figure, TaskFigure
from quantline.report.page_text import counted
from quantline.verify.results import Measurements

_SAMPLES = {"held_out": "held-out sample", "given": "sample", "data_dir": "data_dir sample"}
_FEW_SAMPLES = 100  # with fewer, the estimate from the margins says more than the count


def kept(task: TaskFigure) -> str:
    low, high = task.interval
    return (
        f"{task.agreement:.1f}% of the {task.decisions} are kept (95% interval {low:.1f} to "
        f"{high:.1f}), on {samples(task)}."
    )


def figure_lines(figures: Sequence[Figure]) -> Iterator[str]:
    """Give the figures that are no shares of decisions, as those of a decoder."""
    for figure in figures:
        name, (low, high) = figure.name[0].upper() + figure.name[1:], figure.interval
        if figure.float_value is not None:
            yield f"{name}: {figure.value:.4g}, against {figure.float_value:.4g} in float."
        elif figure.value == figure.drop:
            yield f"{name}: {figure.value:.2g} (95% interval {low:.2g} to {high:.2g})."


def latency_label(measured: Measurements) -> str:
    if measured.prefill:
        return "Latency of a token"
    return "Latency of a step" if measured.state or measured.step_errors else "Latency"


def samples(task: TaskFigure) -> str:
    return counted(task.samples, _SAMPLES[task.source])


def remarks(task: TaskFigure | None, evaluation: Evaluation | None) -> list[str]:
    """Say how far the figure can be trusted, and how the task was found."""
    found = []
    if task and task.estimate is not None and task.samples < _FEW_SAMPLES:
        found.append(
            f"By how near each decision came to changing, new samples will keep about "
            f"{task.estimate:.1f}%. Set data_dir to count on more."
        )
    if task and task.guess:
        unsure = "" if task.judged else " That is not certain, so the verdict does not go by it."
        found.append(
            f"The task was guessed to be {task.metric}, because {task.guess}.{unsure} "
            "Set metric to name another."
        )
    if evaluation and evaluation.choosing_samples:
        found.append(
            f"Another {counted(evaluation.choosing_samples, 'sample')} of data_dir steered the "
            f"search, and have seen {counted(evaluation.candidates_seen, 'candidate')}. "
            "No figure is measured on them."
        )
    return found
