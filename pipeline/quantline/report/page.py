"""`_report.html` and `_tradeoff.html`: self-contained files, each drawn from its JSON alone."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from quantline.metrics.signal import DEGRADED_DB, GOOD_DB, verdict_for
from quantline.report import page_plots, page_text, task_text
from quantline.report.device_text import checked_by, device_lines, versions_text
from quantline.report.page_code import python_snippet
from quantline.report.schema import Report, most_sensitive
from quantline.report.tradeoff import Tradeoff

_RANKED_NODES = 10
_ADVICE = {
    "good": "Fit to ship",
    "degraded": "Check it on your own task before you ship",
    "broken": "Do not ship",
    "unverified": "Do not ship until it is measured on real data",
}


def render_page(report: Report) -> str:
    misses_limit = bool(report.missed_limits) and report.verdict != "broken"
    tone, advice = str(report.verdict), _ADVICE[report.verdict]
    if misses_limit:
        tone, advice = "broken", "Do not ship: it misses a limit"
    elif report.not_quantized and report.verdict == "good":
        tone, advice = "degraded", "Accurate, but no gain over your float model"
    changed = report.evaluation.changed_most if report.evaluation else report.changed_samples
    return _render(
        "page.html",
        report=report,
        changed=[sample for sample in changed if sample.is_changed],
        task_text=task_text,
        tone=tone,
        advice=advice,
        worst_output=min(
            (output for output in report.outputs if output.judged and output.compared),
            key=lambda output: output.worst_slice.sqnr_db,
            default=None,
        ),
        ranking=most_sensitive(report, _RANKED_NODES),
        code=python_snippet(report),
        device_lines=list(device_lines(report.device_check)) if report.device_check else [],
        checked_by=checked_by,
        versions_text=versions_text,
        verdict_for=verdict_for,
        good_db=GOOD_DB,
        degraded_db=DEGRADED_DB,
    )


def render_tradeoff(tradeoff: Tradeoff) -> str:
    return _render("tradeoff.html", tradeoff=tradeoff)


def _render(template: str, **values: object) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    policy = (
        f"default-src 'none'; img-src data:; style-src {_digest(style)}; "
        f"script-src {_digest(script)}; base-uri 'none'; form-action 'none'"
    )
    page = _environment().get_template(template)
    return page.render(
        style=Markup(style), script=Markup(script), policy=policy, plots=page_plots, **values
    )


def _asset(name: str) -> str:
    return (files("quantline.report") / "templates" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    """Hash our style or script for the content security policy, which admits nothing else."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("quantline.report"),
        autoescape=True,
        finalize=page_text.visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(page_text.FILTERS)
    return environment
