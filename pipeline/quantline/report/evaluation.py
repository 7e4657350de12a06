"""What `evaluate` and `infer` print."""

from collections.abc import Iterable, Sequence

from rich.console import Console

from quantline.metrics.figures import Evaluation, Figure
from quantline.report.terminal import make_table, named, print_indented

_CHANGED_SAMPLES = 5


def print_evaluation(console: Console, evaluation: Evaluation, float_only: bool = False) -> None:
    """Print the figures and the samples that changed most. The caller prints the warnings."""
    title = f"On {evaluation.samples} samples"
    if float_only:
        rows = [(f.name, _number(f, f.value), _span(f, f.interval)) for f in evaluation.figures]
        print_table(console, (title, "Float", "95% interval"), rows)
    else:
        headers: tuple[str, ...] = (
            title,
            "Float",
            "Quantized",
            "95% interval",
            "Drop",
            "95% interval",
        )
        print_table(console, headers, map(_figure_row, evaluation.figures))
    changed = evaluation.changed_most[:_CHANGED_SAMPLES]
    labelled = any(sample.label is not None for sample in changed)
    changes = [
        (
            named(s),
            *[s.label or ""] * labelled,
            s.float_answer,
            s.answer,
            f"{s.sqnr_db:.1f} dB",
        )
        for s in changed
    ]
    headers = ("Changed most", *["Label"] * labelled, "Float", "Quantized", "SQNR")
    print_table(console, headers, changes)


def print_table(
    console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]], align: bool = True
) -> None:
    """Print a table, if it has rows. `align` sets the columns after the first to the right."""
    print_indented(console, make_table(headers, rows, 1 if align else len(headers)))


def _figure_row(figure: Figure) -> tuple[str, ...]:
    return (
        figure.name,
        "" if figure.float_value is None else _number(figure, figure.float_value),
        _number(figure, figure.value),
        _span(figure, figure.interval),
        _number(figure, figure.drop),
        _span(figure, figure.drop_interval),
    )


def _number(figure: Figure, value: float) -> str:
    return f"{value:z.2f}" if figure.name.endswith("(%)") else f"{value:z.4g}"


def _span(figure: Figure, interval: tuple[float, float]) -> str:
    return " to ".join(_number(figure, bound) for bound in interval)
