"""The tables that `convert`, `check` and `targets` print."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from quantline.metrics.figures import ChangedSample, Evaluation, TaskFigure
from quantline.quantize.plan import NodePlan
from quantline.report import task_text
from quantline.report.console import literal, print_block, print_labelled
from quantline.report.device_text import checked_by, device_lines, versions_text
from quantline.report.page_text import percent, size
from quantline.report.schema import Report, most_sensitive
from quantline.targets.schema import Target
from quantline.verify.results import Latency

_WORST_LAYERS = 5
_FINDINGS = _CHANGED_SAMPLES = 3
_NAME_WIDTH, _TEXT_WIDTH = 42, 100
_COLOURS = {"good": "green", "degraded": "yellow", "broken": "red", "unverified": "yellow"}


def print_summary(console: Console, report: Report) -> None:
    if found := report.not_quantized:
        console.print()
        print_labelled(console, found.title, "yellow", [found.detail])
    print_task(console, report.task, report.evaluation)
    if not report.evaluation and (lines := list(task_text.figure_lines(report.figures))):
        print_block(console, Padding(literal("\n".join(lines)), (0, 0, 0, 2), expand=False))
    changed = _changed(report.changed_samples)
    for table in (
        _totals(report),
        changed,
        _outputs(report),
        _worst_layers(report),
        _search(report),
        _device(report),
    ):
        print_indented(console, table)
    samples, latency = report.samples, report.latency
    role = "held-out" if samples.held_out else "calibration" if samples.fit else "given"
    elsewhere = "" if latency.is_target else f", which says nothing about {report.target}"
    versions = f"The ONNX file has {versions_text(report)}. " * bool(report.opset)
    own = ", each run with the model's own state" * bool(report.state)
    method = (
        f"SQNR on {samples.report} {role} sample(s) of {samples.total}{own}; latency in "
        f"{latency.runtime} on {latency.threads} thread of {latency.cpu}{elsewhere}. "
        f"{versions}{report.target_note}"
    )
    print_block(console, Padding(literal(method.strip(), "dim"), (1, 0, 1, 2), expand=False))


def print_task(console: Console, task: TaskFigure | None, evaluation: Evaluation | None) -> None:
    lines = [literal(task_text.kept(task), "bold")] if task else []
    lines += [literal(remark, "dim") for remark in task_text.remarks(task, evaluation)]
    if lines:
        print_block(console, Padding(Text("\n").join(lines), (1, 0, 0, 2), expand=False))


def print_findings(console: Console, report: Report) -> str:
    """Print the first findings. Return their details, so that no warning is told twice."""
    findings = [found for found in report.findings if found is not report.not_quantized][:_FINDINGS]
    for finding in findings:
        print_labelled(console, "Finding", "magenta", [f"{finding.title}. {finding.detail}"])
        if finding.snippet:
            console.print(literal(f"  {finding.measured}"), soft_wrap=True)
            console.print(literal(textwrap.indent(finding.snippet, "    "), "bold"), soft_wrap=True)
    offers = [
        f"{step.name}. That gives {step.reason}. To take it, set {step.offer}"
        for step in report.search
        if step.offer
    ]
    print_labelled(console, "A more accurate choice", "cyan", offers)
    return " ".join(finding.detail for finding in findings)


def print_verdict(console: Console, report: Report) -> None:
    if report.device_check:
        print_labelled(console, "Device check", "default", [checked_by(report.device_check)])
    is_hollow = report.verdict == "good" and report.not_quantized
    colour = "yellow" if is_hollow else _COLOURS[report.verdict]
    verdict = Text(f"Verdict: {report.verdict}", f"bold {colour}")
    console.print(Text.assemble(verdict, literal(f" ({report.verdict_reason})")), soft_wrap=True)


def print_placement(console: Console, nodes: Mapping[str, NodePlan]) -> None:
    """Print one row for each operator type, precision and reason."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for name, node in nodes.items():
        reason = "fused into the node before it" if node.fused_into else node.reason
        groups.setdefault((node.precision, node.op_type, reason), []).append(name)
    ordered = sorted(groups.items(), key=lambda item: (item[0][0] == "float32", -len(item[1])))
    rows = [
        (op_type, precision, reason, _tail(names[0]), str(len(names)))
        for (precision, op_type, reason), names in ordered
    ]
    print_block(console, make_table(("Type", "Precision", "Why", "First node", "Nodes"), rows, 4))
    count = sum(node.precision != "float32" for node in nodes.values())
    console.print(
        f"\n{count} of {len(nodes)} nodes would be quantized, after clean-up. "
        "A conversion may leave more in float, for accuracy or speed.",
        soft_wrap=True,
    )


def print_targets(console: Console, targets: Sequence[Target]) -> None:
    rows = []
    for target in sorted(targets, key=lambda target: (target.backend is None, target.name)):
        rules, backend = target.activations, target.backend or "none"
        form = rules.dtype + " symmetric" * rules.symmetric + " 2ⁿ" * rules.power_of_two
        rows.append((target.name, target.description, form, target.weights.granularity, backend))
    print_block(
        console, make_table(("Target", "For", "Activations", "Weights by", "Back end"), rows, 5)
    )
    console.print(
        "\nA target can also be the path of your own table. See docs/reference/targets.md.",
        soft_wrap=True,
    )


def make_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> Table:
    """Make a table whose columns after the first `text_columns` are set to the right."""
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for position, header in enumerate(headers):
        is_text = position < text_columns
        table.add_column(literal(header), justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(literal, row))
    return table


def print_indented(console: Console, table: Table) -> None:
    """Print a table after a blank line, if it has rows."""
    if table.row_count:
        console.print()
        print_block(console, Padding(table, (0, 0, 0, 2), expand=False))


def _tail(name: str) -> str:
    """Keep the end of a long name, where exporters put the telling part. The report has all."""
    return name if len(name) <= _NAME_WIDTH else "…" + name[1 - _NAME_WIDTH :]


def _totals(report: Report) -> Table:
    sizes, latency = report.sizes, report.latency
    rows = [
        ("Size", size(sizes.float_bytes), size(sizes.quantized_bytes), " ".join(sizes.change)),
        _latency_row(task_text.latency_label(report), latency),
        *[
            ("", "", "", "({:.2f} to {:.2f})".format(*ends))
            for ends in [latency.speedup_spread]
            if ends
        ],
    ]
    if prefill := report.prefill:
        rows.append(_latency_row(f"Prompt of {prefill.tokens} tokens", prefill.latency))
    if (share := report.integer_mac_share) is None:
        rows.append(("Work in integers", "", "unknown", f"for {_tail(report.uncounted_nodes[0])}"))
    else:
        rows.append(("Work in integers", "", _share(share), "of the MACs"))
    if (share := report.integer_weight_share) is not None:
        rows.append(("Weights in 8 bits", "", _share(share), "of the weights"))
    if report.float_nodes is not None:
        first = "".join(f"first {_tail(name)}" for name in report.float_nodes[:1])
        rows.append(("Nodes in float", "", str(len(report.float_nodes)), first))
    return make_table(("", "Float", "Quantized", ""), rows, text_columns=1)


def _latency_row(label: str, latency: Latency) -> tuple[str, str, str, str]:
    digits = 1 if latency.quantized_ms >= 1 else 3
    before, after = (f"{ms:.{digits}f} ms" for ms in (latency.float_ms, latency.quantized_ms))
    return label, before, after, f"{latency.speedup:.2f}× as fast"


def _share(share: float) -> str:
    return f"{share:.1%}" if share in (0, 1) else percent(share)


def _device(report: Report) -> Table:
    rows = device_lines(report.device_check) if report.device_check else ()
    return make_table(("The .tflite file", ""), rows, text_columns=2)


def named(sample: ChangedSample) -> str:
    """Give the start of a sentence, or the name of any other sample."""
    text = sample.text or sample.sample
    return text[: _TEXT_WIDTH - 1] + "…" if sample.text and len(text) > _TEXT_WIDTH else text


def _changed(samples: Sequence[ChangedSample]) -> Table:
    rows = [(named(s), s.float_answer, s.answer) for s in samples[:_CHANGED_SAMPLES]]
    return make_table(("Decision changed", "Float", "Quantized"), rows, text_columns=3)


def _outputs(report: Report) -> Table:
    rows = []
    for output in report.outputs:
        label = output.name if output.judged else f"{output.name} (labels; not in the verdict)"
        ends = " to ".join(f"{end:.1f}" for end in output.sqnr_interval_db or ())
        rows.append((label, f"{output.cosine:.5f}", f"{output.sqnr_db:.1f} dB", ends))
        if (part := output.worst_slice).name != output.name:
            # It is better than the whole if it leaves out noisy values that nothing reads.
            label = f"  {'worst' if part.sqnr_db <= output.sqnr_db else 'judged'}: {part.name}"
            rows.append((label, f"{part.cosine:.5f}", f"{part.sqnr_db:.1f} dB", ""))
    return make_table(("Output", "Cosine", "SQNR", "95% interval"), rows, text_columns=1)


def _search(report: Report) -> Table:
    rows = [
        (step.name, step.reason) for step in report.search if step.kept and step.name != "start"
    ]
    return make_table(("Kept by the search", "Why"), rows, text_columns=2)


def _worst_layers(report: Report) -> Table:
    rows = [
        (_tail(n.name), n.op_type, n.precision, f"{n.own_share:.0%}", f"{n.own_sqnr_db:.1f} dB")
        for n in most_sensitive(report, _WORST_LAYERS)
    ]
    return make_table(("Causes of the error", "Type", "Precision", "Share", "On its own"), rows, 3)
