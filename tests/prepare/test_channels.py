"""Shuffles are removed and channels added, with the outputs of the model as it was."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphs import build, normal, operators, run, runtime_operators, sqnr, stored, weight
from quantline.prepare.simplify import simplified
from quantline.runtime.host import saturates


def shuffle_net(width=24, units=3, tail="y = Conv(s{n}, last)", cut="Split", batch=1):
    half, body = width // 2, "s0 = Conv(x, stem)"
    constants = {
        "stem": weight(width, 3, 1, 1),
        "last": weight(8, width, 1, 1),
        "each": weight(width, 1, 1, 1),
        "grouped": np.int64([-1, 2, half, 6, 6]),
        "flat": np.int64([-1, width, 6, 6]),
        "halves": np.int64([half, half]),
        **{f"i{n}": np.int64([n]) for n in (0, 1, half, width)},
    }
    for n in range(units):
        if cut == "Split":
            body += f" a{n}, b{n} = Split<axis = 1>(s{n}, halves)"
        else:
            body += (
                f" a{n} = Slice(s{n}, i0, i{half}, i1) b{n} = Slice(s{n}, i{half}, i{width}, i1)"
            )
        body += (
            f" c{n} = Conv(b{n}, u{n}, bias) r{n} = Relu(c{n})"
            f" d{n} = Conv<group = {half}, pads = [1, 1, 1, 1]>(r{n}, k{n}, bias)"
            f" e{n} = Conv(d{n}, v{n}) j{n} = Concat<axis = 1>(a{n}, e{n})"
            f" g{n} = Reshape(j{n}, grouped) t{n} = Transpose<perm = [0, 2, 1, 3, 4]>(g{n})"
            f" s{n + 1} = Reshape(t{n}, flat)"
        )
        constants[f"u{n}"], constants[f"v{n}"] = weight(2, half, half, 1, 1, seed=n) * 3
        constants[f"k{n}"] = weight(half, 1, 3, 3, seed=n)
    tail = tail.format(n=units, width=width)
    text = f"(float[{batch}, 3, 6, 6] x) => (float[{batch}, ?, 6, 6] y) {{ {body} {tail} }}"
    return build(text, bias=normal(half), **constants)


def cleaned(model):
    result = ir.to_proto(simplified(ir.from_proto(model), 20, rearranges_channels=True))
    onnx.checker.check_model(result, full_check=True)
    feed = {"x": normal(1, 3, 6, 6)}
    assert sqnr(run(model, feed), run(result, feed)) > 100
    return result


@pytest.mark.parametrize(("cut", "batch"), [("Split", 1), ("Slice", "N")])
@pytest.mark.parametrize(("width", "units"), [(8, 1), (24, 3), (58, 6)])
def test_shuffles_go(width, units, cut, batch):
    assert not operators(cleaned(shuffle_net(width, units, cut=cut, batch=batch)))["Transpose"]


def test_a_depthwise_reader_passes_the_order_on():
    tail = "p = Conv<group = {width}>(s{n}, each) q = Sigmoid(p) y = Conv(q, last)"
    assert not operators(cleaned(shuffle_net(tail=tail)))["Transpose"]


@pytest.mark.parametrize(
    "tail", ["y = Relu(s{n})", "p = Softmax<axis = 1>(s{n}) y = Conv(p, last)", "y = Add(s{n}, s0)"]
)
def test_shuffles_stay_where_their_order_is_seen(tail):
    assert operators(cleaned(shuffle_net(tail=tail)))["Transpose"] == 3


@pytest.mark.parametrize(("width", "groups"), [(24, 16), (116, 64), (32, 16), (8, 4)])
def test_depthwise_layers_are_widened_where_that_adds_little(width, groups):
    nodes = cleaned(shuffle_net(width)).graph.node
    found = {a.i for node in nodes for a in node.attribute if a.name == "group"}
    assert found - {1} == {groups}


def test_onnxruntime_keeps_one_layout_throughout(project):
    job = project(shuffle_net(), target="arm")
    report = job.convert().report
    assert (report.integer_mac_share, report.violations, job.sqnr() > 25) == (1, [], True)
    assert runtime_operators(job.quantized)["Transpose"] <= 2
    channels = 3 if saturates() else 4  # a fourth would pair the limited weights anew
    assert (24, channels, 1, 1) in {
        array.shape for array in stored(onnx.load(job.quantized)).values()
    }


def test_other_runtimes_get_the_channels_as_they_are(project):
    job = project(shuffle_net(), target="tflite")
    job.convert(until="prepare")
    assert operators(job.optimized)["Transpose"] == 3


def test_a_plan_for_the_graph_with_its_shuffles_replays(project):
    job = project(shuffle_net(), target="arm", layer_out_dump=True)
    job.convert()
    plan = job.read("plan")
    del plan["choices"]["rearranges_channels"]  # as format version 1 had it
    (job.folder / "plan.json").write_text(json.dumps(plan))
    job.configure(layer_out_dump=False, plan="plan.json")
    assert job.convert().verdict == "good"
    assert operators(job.quantized)["Transpose"] == 3
