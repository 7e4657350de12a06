"""The summary that a conversion prints."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from quantline.report.console import literal
from quantline.report.schema import Report

_WORST_LAYERS = 5
_NAME_WIDTH = 42
_COLOURS = {"good": "green", "degraded": "yellow", "broken": "red", "unverified": "yellow"}


def print_summary(console: Console, report: Report) -> None:
    for table in (_totals(report), _outputs(report), _worst_layers(report), _search(report)):
        if table.row_count:
            console.print()
            console.print(Padding(table, (0, 0, 0, 2), expand=False))
    samples, latency = report.samples, report.latency
    role = "held-out" if samples.held_out else "calibration"
    console.print(
        literal(
            f"\n  Accuracy on {samples.report} {role} sample(s) of {samples.total}; "
            f"latency on {latency.threads} thread of {latency.cpu}.\n",
            "dim",
        )
    )


def print_verdict(console: Console, report: Report) -> None:
    for limit in report.missed_limits:
        console.print(Text("Limit missed: ", "bold red") + literal(limit))
    verdict = Text(f"Verdict: {report.verdict}", f"bold {_COLOURS[report.verdict]}")
    console.print(Text.assemble(verdict, literal(f" ({report.verdict_reason})")))


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for position, header in enumerate(headers):
        is_text = position < text_columns
        table.add_column(header, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(literal, row))
    return table


def _tail(name: str) -> str:
    """Exporters put the telling part of a long name last. The report has it whole."""
    return name if len(name) <= _NAME_WIDTH else "…" + name[1 - _NAME_WIDTH :]


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _totals(report: Report) -> Table:
    sizes, latency = report.sizes, report.latency
    change = "smaller" if sizes.ratio <= 1 else "larger"
    digits = 1 if latency.quantized_ms >= 1 else 3
    rows = [
        (
            "Size",
            _size(sizes.float_bytes),
            _size(sizes.quantized_bytes),
            f"{abs(1 - sizes.ratio):.1%} {change}",
        ),
        (
            "Latency",
            f"{latency.float_ms:.{digits}f} ms",
            f"{latency.quantized_ms:.{digits}f} ms",
            f"{latency.speedup:.2f}× as fast",
        ),
        ("Work in integers", "", f"{report.integer_mac_share:.1%}", "of the MACs"),
    ]
    return _table(("", "Float", "Quantized", ""), rows, text_columns=1)


def _outputs(report: Report) -> Table:
    rows = []
    for output in report.outputs:
        label = output.name if output.judged else f"{output.name} (labels; not in the verdict)"
        rows.append((label, f"{output.cosine:.5f}", f"{output.sqnr_db:.1f} dB"))
        if (part := output.worst_slice).name != output.name:
            rows.append((f"  worst: {part.name}", f"{part.cosine:.5f}", f"{part.sqnr_db:.1f} dB"))
    return _table(("Output", "Cosine", "SQNR"), rows, text_columns=1)


def _search(report: Report) -> Table:
    rows = [(step.name, step.reason) for step in report.search[1:] if step.kept]
    return _table(("Kept by the search", "Why"), rows, text_columns=2)


def _worst_layers(report: Report) -> Table:
    layers = [
        (node.sqnr_db, node) for node in report.nodes if node.macs and node.sqnr_db is not None
    ]
    rows = [
        (_tail(node.name), node.op_type, node.precision, f"{node.cosine:.5f}", f"{sqnr_db:.1f} dB")
        for sqnr_db, node in sorted(layers, key=lambda pair: pair[0])[:_WORST_LAYERS]
    ]
    return _table(("Worst layers (error so far)", "Type", "Precision", "Cosine", "SQNR"), rows, 3)
