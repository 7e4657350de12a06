"""What `evaluate` and `infer` print."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from quantline.report.console import literal
from quantline.report.schema import Evaluation, Figure

_CHANGED_SAMPLES = 5


def print_evaluation(console: Console, evaluation: Evaluation, float_only: bool = False) -> None:
    """The figures and the samples that changed most. The caller prints the warnings."""
    title = f"On {evaluation.samples} samples"
    if float_only:
        rows = [(f.name, _number(f, f.value), _span(f, f.interval)) for f in evaluation.figures]
        print_table(console, (title, "Float", "95% interval"), rows)
    else:
        headers = (title, "Float", "Quantized", "95% interval", "Drop", "95% interval")
        print_table(console, headers, map(_figure_row, evaluation.figures))
    changed = evaluation.changed_most[:_CHANGED_SAMPLES]
    labelled = any(sample.label is not None for sample in changed)
    print_table(
        console,
        ("Changed most", *["Label"] * labelled, "Float", "Quantized", "SQNR"),
        [
            (s.sample, *[s.label or ""] * labelled, s.float_answer, s.answer, f"{s.sqnr_db:.1f} dB")
            for s in changed
        ],
    )


def print_table(
    console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]], align: bool = True
) -> None:
    """Nothing if it has no rows. With `align`, columns after the first are set to the right."""
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for position, header in enumerate(headers):
        is_right = align and position > 0
        table.add_column(literal(header), justify="right" if is_right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(literal, row))
    if table.row_count:
        console.print()
        console.print(Padding(table, (0, 0, 0, 2), expand=False))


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
