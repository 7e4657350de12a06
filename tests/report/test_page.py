import base64
import io
import os
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import quantline
from quantline.report import page_plots, page_text
from quantline.report.page import render_page
from quantline.report.page_code import python_snippet
from quantline.report.schema import Report
from quantline.verify.results import Port

ROOT = Path(__file__).parents[2]
HOSTILE = "<script>window.ran=1</script><img src=x onerror=window.ran=1>\"'&amp;{{7*7}}</style>"
SNIPPET = 'quantization_parameters:\n  run_on_cpu: ["a<b>&c"]\n'
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def node(name, **fields):
    return {
        "name": name,
        "op_type": "Conv",
        "precision": "int8",
        "reason": "the target has a kernel",
        "absorbed": [],
        "macs": 100,
        "integer_kernel": None,
        "cosine": None,
        "sqnr_db": None,
    } | fields


def bare_report(**fields):
    """As little as a report can hold."""
    return Report.model_validate(
        {
            "verdict": "good",
            "verdict_reason": "the worst slice, y, has 31.0 dB, at or above 20 dB",
            "integer_mac_share": 0,
            "sizes": {"float_bytes": 4_000_000, "quantized_bytes": 1_000_000, "ratio": 0.25},
            "latency": {"float_ms": 8, "quantized_ms": 4, "speedup": 2}
            | {"threads": 1, "cpu": "a CPU", "is_target": True},
            "samples": {"total": 36, "fit": 24, "choose": 6, "report": 6, "held_out": True},
            "target": "cpu",
            "target_note": "",
            "model": "model.onnx",
            "versions": {},
            "config": {},
        }
        | {key: [] for key in ("missed_limits", "warnings", "violations", "stages")}
        | {key: [] for key in ("outputs", "search", "nodes")}
        | fields
    )


def full_report(text="text", **fields):
    """Every section, with `text` wherever a user's words can go."""
    jpeg = io.BytesIO()
    Image.new("RGB", (16, 12), "teal").save(jpeg, "JPEG")
    part = {"name": f"{text}[4:]", "cosine": 0.0, "sqnr_db": -150}
    port = {"name": text, "dtype": "uint8", "shape": [text, 3, None], "scale": 0.5, "zero_point": 3}
    figure = {"name": text, "float_value": 70, "value": 60, "interval": (55, 65)}
    changed = {"sample": text, "sqnr_db": 2, "label": text, "float_answer": text, "answer": text}
    content = {
        "verdict": "broken",
        "verdict_reason": text,
        "missed_limits": [text],
        "warnings": [text],
        "model": text,
        "target": text,
        "target_note": text,
        "outputs": [
            {"name": text, "cosine": 0.9997, "sqnr_db": 32, "sqnr_interval_db": (30.5, 33.5)}
            | {"finite": True, "compared": True, "judged": True, "worst_slice": part}
        ],
        "nodes": [
            node("conv10", sqnr_db=150, own_sqnr_db=40, own_share=0.1, clipped=1e-5, scale=0.5),
            node("conv2", sqnr_db=9, absorbed=["Relu_7", text], clipped=0.2, scale=2e-5),
            node("reshape", op_type="Reshape", reason=text),
            node(text, sqnr_db=-150, own_sqnr_db=-3, own_share=0.9, clipped=0, scale=12),
        ],
        "tensors": [
            {"name": text, "node": text, "dtype": "uint8", "clipped": 0.01, "channels": 300}
            | {"chosen_range": (0, 4), "seen_range": (-1, 9), "counts": [1, 90_000, 0, 30]}
            | {"channel_ranges": [(-1, 2), (0, 9), (0, 0)]}
        ],
        "findings": [
            {"kind": "samples", "title": text, "detail": text},
            {"kind": "dominant_nodes", "title": "One node makes the noise", "detail": text}
            | {"nodes": [text], "snippet": SNIPPET, "measured": text},
        ],
        "thumbnails": [
            {"input": text, "sample": text, "caption": text}
            | {"jpeg_base64": base64.b64encode(jpeg.getvalue()).decode()}
        ],
        "search": [
            {"name": text, "kept": True, "reason": text, "sqnr_db": 12, "relative_time": 0.5},
            {"name": "slower", "kept": False, "reason": text, "sqnr_db": 150, "relative_time": 2},
            {"name": "untimed", "kept": False, "reason": text, "sqnr_db": 11},
        ],
        "evaluation": {
            "samples": 200,
            "figures": [figure | {"drop": 10, "drop_interval": (7, 13)}],
            "changed_most": [changed],
            "warnings": [f"{text}."],
        },
        "model_inputs": [port | {"layout": text, "content": text}],
        "model_outputs": [port | {"scale": [0.5] * 9, "zero_point": [0] * 9}],
        "stages": [{"name": "quantize", "seconds": 1.5, "cached": False}],
        "versions": {text: text},
        "config": {"model_parameters": {"onnx_model": text}},
    }
    return bare_report(**content | fields)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("QUANTLINE_REQUIRE_BROWSER") else pytest.skip
        stop("There is no chromium on PATH. On Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report's page. The test fails if that logs anything, or asks for another file."""
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page, file = context.new_page(), tmp_path / "report.html"
    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))

    def open_page(report):
        file.write_text(render_page(report), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    open_page.problems = problems
    yield open_page
    context.close()
    assert problems == []
    assert {url for url in requests if not url.startswith("data:")} == {file.as_uri()}


def names(page):
    return page.locator("#node-table tbody tr:visible bdi").all_text_contents()


def sections(page):
    return [section.get_attribute("id") for section in page.locator("section").all()]


def test_the_table_sorts_by_value_with_the_unmeasured_last(show):
    page = show(full_report("head"))
    for key, order in [
        ("sqnr", ["head", "conv2", "conv10", "reshape"]),
        ("sqnr", ["conv10", "conv2", "head", "reshape"]),
        ("name", ["conv2", "conv10", "head", "reshape"]),
        ("scale", ["conv2", "conv10", "head", "reshape"]),
        ("clipped", ["head", "conv10", "conv2", "reshape"]),
        ("place", ["conv10", "conv2", "reshape", "head"]),
    ]:
        page.click(f"th[data-key={key}] button")
        assert names(page) == order, key


def test_the_table_is_searched_by_name_absorbed_name_and_type(show):
    page = show(full_report("head"))
    for query, found in [
        ("conv1", ["conv10"]),
        ("relu_7", ["conv2"]),
        ("RESHAPE int8", ["reshape"]),
        (".*", []),
    ]:
        page.fill("#node-filter", query)
        assert names(page) == found
        assert page.inner_text("#node-count") == f"{len(found)} of 4 nodes"
    page.fill("#node-filter", "")
    assert len(names(page)) == 4


def test_markup_in_users_text_stays_text(show):
    elements = show(full_report()).locator("*").count()
    page = show(full_report(HOSTILE))
    assert page.locator("*").count() == elements
    page.fill("#node-filter", "<script>")
    assert names(page)[-1] == page.inner_text("h1") == HOSTILE
    page.locator("#error .chart").hover(position={"x": 1100, "y": 100})
    expect(page.locator("#readout")).to_contain_text(f"4. {HOSTILE}")
    assert page.evaluate("window.ran") is None


def test_the_policy_stops_any_other_script(show):
    page = show(bare_report())
    with page.expect_console_message():
        page.evaluate("""() => document.body.append(
            Object.assign(document.createElement("script"), {text: "window.ran = 1"}))""")
    assert page.evaluate("window.ran") is None
    assert re.search("Content.Security.Policy", show.problems.pop())


def test_hidden_characters_are_spelled_out():
    text = "né\u202e\x1b\x00\u2066b"
    html = render_page(full_report(text))
    assert not set(html) & set("\u202e\x1b\x00\u2066")
    assert r"<bdi>né\u202e\x1b\x00\u2066b</bdi>" in html
    for name in (text, "a\u202eb"):
        assert yaml.safe_load(page_text.visible(page_text.as_yaml({"key": name}))) == {"key": name}


def test_the_verdict_leads_to_a_snippet_that_can_be_copied(show):
    page = show(full_report())
    assert "One node makes the noise" in page.inner_text("#verdict")
    page.click("#verdict .copy")
    expect(page.locator("#verdict .copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == SNIPPET


def test_a_full_report_shows_every_section(show):
    page = show(full_report("head"))
    assert " ".join(sections(page)) == (
        "verdict totals outputs findings evaluation warnings error nodes ranges samples search "
        "contract run"
    )
    assert re.search(r"(?s)30\.5 to 33\.5.*head\[4:\]\s+−150\.0 dB", page.inner_text("#outputs"))
    assert page.locator("#ranking .name").all_inner_texts() == ["head", "conv10"]
    assert page.locator("#search circle").count() == 2
    assert page.evaluate("document.images[0].naturalWidth") == 16


def test_what_was_not_measured_is_not_shown(show):
    page = show(bare_report())
    assert sections(page) == ["verdict", "totals", "run"]
    assert "Not measured" in page.inner_text("#totals")

    step = {"name": "start", "kept": True, "reason": "first"}
    tensor = full_report().tensors[0].model_copy(update={"counts": [], "channel_ranges": []})
    output = full_report().outputs[0].model_copy(update={"compared": False})
    page = show(bare_report(nodes=[node("a")], search=[step], tensors=[tensor], outputs=[output]))
    assert page.locator(".chart").count() == 0
    assert not re.search(r"None|\bnan\b|\d dB", page.inner_text("main").split("Size", 1)[1])


def test_it_fits_a_phone_and_follows_the_colour_scheme(show):
    page = show(full_report("long_name" * 30))
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    red = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        red[scheme] = int(re.search(r"\d+", colour)[0])
    assert red["dark"] < 50 < 200 < red["light"]


@pytest.mark.parametrize(
    ("verdict", "missed", "advice"),
    [
        ("good", [], "Fit to ship"),
        ("good", ["min_sqnr_db is 40"], "Do not ship"),
        ("degraded", [], "before you ship"),
        ("broken", [], "Do not ship"),
        ("unverified", [], "Do not ship"),
    ],
)
def test_the_headline_says_whether_to_ship(verdict, missed, advice):
    html = render_page(bare_report(verdict=verdict, missed_limits=missed))
    assert advice in re.search("<h2>.*</h2>", html)[0]


def test_it_says_when_the_latency_is_not_the_targets():
    report = bare_report()
    assert "not the target" not in render_page(report)
    report.latency.is_target = False
    assert "not the target" in render_page(report)


def test_two_thousand_long_names_stay_under_3_mb():
    def name(index, kind):
        return f"/model/encoder/layers.{index}/{'attention/' * 18}{kind}"

    figures = {"cosine": 0.99912, "sqnr_db": -27.123, "own_sqnr_db": 41.456, "own_share": 5e-4}
    nodes = [
        node(name(index, "MatMul"), absorbed=[name(index, "Add"), name(index, "Relu")], **figures)
        | {"reason": f"its input {name(index, 'output_0')} is float", "scale": 0.0123, "clipped": 0}
        for index in range(2000)
    ]
    html = render_page(full_report(nodes=nodes))
    assert name(1999, "Relu") in html
    assert len(html.encode()) < 3_000_000


@pytest.mark.parametrize("ends", [(0, 0), (5, 5), (-150, 150), (1e-12, 3e-12), (-3e38, 3e38)])
def test_an_axis_covers_its_values_with_distinct_ticks(ends):
    axis = page_plots.Axis.over(ends)
    assert axis.low <= ends[0] and ends[1] <= axis.high * (1 + 1e-9)
    places, labels = zip(*axis.ticks(), strict=True)
    assert (places[0], places[-1]) == (0, 100)
    assert len(set(labels)) == len(labels) <= 8


def test_the_plot_places_nodes_in_order_and_by_their_error():
    nodes = [node("a", sqnr_db=40), node("b"), node("c", sqnr_db=20, own_sqnr_db=30)]
    plot = page_plots.error_along(bare_report(nodes=[*nodes, node("d")]).nodes)
    assert plot.line == f"M12.5 0.0L62.5 {plot.y.at(20)}h0"
    assert plot.dots == f"M62.5 {plot.y.at(30)}h0"
    assert 0 < plot.y.at(30) < plot.y.at(20) < 100


@pytest.mark.parametrize(
    ("scale", "zero_point"),
    [("float s = {0.05}", "int8 z = {-9}"), ("float[2] s = {0.05, 0.1}", "int8[2] z = {-9, 4}")],
)
def test_the_snippet_runs_a_model_with_integer_ports(scale, zero_point, tmp_path, monkeypatch):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        g (int8[N, 2] x, int64[N, T] ids) => (int8[N, 2] y, int64[N, T] same)
        <{scale}, {zero_point}> {{
            real = DequantizeLinear(x, s, z)
            negated = Neg(real)
            y = QuantizeLinear(negated, s, z)
            same = Identity(ids)
        }}""")
    model.graph.input[0].name = model.graph.node[0].input[0] = 'it\'s "x"\\\n\u202e'
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "it's.onnx")
    interface = quantline.io_quantization("it's.onnx")
    inputs, outputs = (
        [Port(**asdict(t), scale=t.scale, zero_point=t.zero_point) for t in side]
        for side in (interface.inputs, interface.outputs)
    )
    code = python_snippet(
        bare_report(model="it's.onnx", model_inputs=inputs, model_outputs=outputs)
    )
    assert page_text.visible(code) == code
    variables = {}
    exec(code.replace("np.zeros((1, 2), np.float32)", "np.float32([[1.5, -2.0]])"), variables)
    np.testing.assert_allclose(variables["y0"], [[-1.5, 2.0]], atol=1e-6)
    assert variables["y1"].dtype == np.int64


def test_the_wheel_holds_the_templates(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {Path(name).name for name in wheel.namelist() if "/report/templates/" in name}
    assert shipped == {p.name for p in (ROOT / "pipeline/quantline/report/templates").iterdir()}
