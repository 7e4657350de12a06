"""The Horizon keys that steer single nodes, checked on the written file."""

import json

import numpy as np
import onnx
import pytest

from graphs import (
    build,
    nhwc_classifier,
    normal,
    read_types,
    residual_net,
    run,
    sqnr,
    stored,
    weight,
)
from quantline import QuantlineError

CONVS = ("stem", "inner", "last")


def input_types(job):
    return {name: types[0] for name, types in read_types(job.quantized).items() if name in CONVS}


def test_march_gives_symmetric_int8_and_says_what_a_board_needs(bpu):
    job = bpu()
    report = job.convert().report
    assert (report.verdict, report.target, report.integer_mac_share) == ("good", "bpu", 1)
    assert "vendor's compiler" in report.target_note
    model = onnx.load(job.quantized)
    zero_points = [
        stored(model)[n.input[2]] for n in model.graph.node if n.op_type == "QuantizeLinear"
    ]
    assert {(point.dtype.name, int(point)) for point in zero_points} == {("int8", 0)}
    assert job.sqnr() > 25


def test_a_target_wins_over_march(bpu):
    result = bpu(target="cpu").convert()
    assert result.report.target == "cpu"
    assert any("march: no effect, because target is cpu" in w for w in result.warnings)


SUBGRAPH = {
    "subgraph_config": {"tail": {"inputs": ["inner"], "outputs": ["last"], "qtype": "int16"}}
}


@pytest.mark.parametrize(
    ("keys", "wide"),
    [
        ({"node_info": "act2:int16"}, {"last"}),
        ({"node_info": "sum:int16; norm:INT16;"}, {"inner", "last"}),
        ({"node_info": {"last": {True: "bpu", "InputType": "int16"}}}, {"last"}),
        ({"node_info": "{'norm': {'InputType0': 'int16'}}"}, {"stem"}),
        ({"optimization": "set_all_nodes_int16"}, set(CONVS)),
        ({"optimization": "set_Conv_input_int16, lstm_batch_last"}, set(CONVS)),
        ({"optimization": "set_Add_output_int16"}, {"last"}),
        ({"activation_dtype": "int16"}, set(CONVS)),
        ({"quant_config": SUBGRAPH}, {"inner", "last"}),
        ({"quant_config": SUBGRAPH | {"node_config": {"last": {"qtype": "int8"}}}}, {"inner"}),
        (
            {
                "quant_config": {
                    "model_config": {"all_node_type": "int16"},
                    "op_config": {"Conv": {"qtype": "int8"}},
                    "node_config": {"stem": {"input0": "int16"}},
                }
            },
            {"stem", "inner"},  # inner shares its input with the Add, which is int16
        ),
    ],
)
def test_sixteen_bits_go_where_they_are_asked_for(bpu, keys, wide):
    job = bpu(**keys)
    job.convert()
    assert input_types(job) == {name: "int16" if name in wide else "int8" for name in CONVS}
    assert {name for name in CONVS if job.precisions()[name] == "int16"} == wide
    assert job.sqnr() > 25


def test_sixteen_bits_gain_accuracy(bpu):
    job, figures = bpu(), []
    weights = {"op_config": {op: {"input1": "int16"} for op in ("Conv", "Gemm")}}
    for keys in ({}, {"optimization": "set_all_nodes_int16"}, {"quant_config": weights}):
        job.configure(**keys)
        job.convert()
        figures.append(job.sqnr())
    assert read_types(job.quantized)["inner"][:2] == ["int16", "int16"]
    assert figures[0] + 1 < figures[1] < figures[2] - 20


def test_bernoulli2_has_no_int16(bpu):
    with pytest.raises(QuantlineError, match=r"node_info: .*no 16-bit"):
        bpu(march="bernoulli2", node_info="last:int16").convert()


@pytest.mark.parametrize("march", ["bayes-e", None])
@pytest.mark.parametrize(
    "keys",
    [
        {"run_on_cpu": "inner"},
        {"node_info": {"inner": {"ON": "CPU"}}},
        {"quant_config": {"node_config": {"inner": {"qtype": "float32"}}}},
    ],
)
def test_a_float_node_keeps_its_own_weights_also_in_the_runtime(bpu, keys, march):
    job = bpu(march=march, **keys)
    job.convert()
    model = onnx.load(job.quantized)
    (inner,) = (node for node in model.graph.node if node.name == "inner")
    np.testing.assert_array_equal(stored(model)[inner.input[1]], stored(job.model)["w2"])
    assert [job.precisions()[name] for name in CONVS] == ["int8", "float32", "int8"]
    feed = job.feed(0)
    assert sqnr(run(job.quantized, feed, optimize=False)[0], run(job.quantized, feed)[0]) > 55


def test_float16_nodes_store_and_compute_in_float16(bpu):
    job = bpu(
        quant_config={"model_config": {"all_node_type": "float16"}, "node_config": {"stem": "int8"}}
    )
    job.convert()
    assert [job.precisions()[name] for name in CONVS] == ["int8", "float16", "float16"]
    large = {
        array.dtype.name for array in stored(onnx.load(job.quantized)).values() if array.size > 100
    }
    assert large == {"int8", "float16"}
    assert job.sqnr() > 30


def test_run_on_bpu_quantizes_a_node_and_says_when_it_cannot(bpu):
    job = bpu(nhwc_classifier())
    job.convert()
    assert job.precisions()["y"] == "float32"
    job.configure(run_on_bpu="y", effort="default", min_sqnr_db=60)
    job.convert()
    assert job.precisions()["y"] in ("int8", "int16")
    job.configure(march=None, effort="fast", min_sqnr_db=None)
    assert any("run_on_bpu: no effect for 'y', as cpu has no" in w for w in job.convert().warnings)


def test_the_search_widens_tensors_before_it_gives_up_integers(bpu):
    model = build(
        """(float[1, 4, 8, 8] x) => (float[1, 8, 8, 8] y) {
            first = Conv(x, w1)
            y = Conv(first, w2)
        }""",
        w1=weight(8, 4, 1, 1),
        w2=weight(8, 8, 1, 1),
    )
    job = bpu(model, effort="default", min_sqnr_db=38)
    report = job.convert().report
    assert (report.missed_limits, report.integer_mac_share) == ([], 1)
    assert "int16" in job.precisions().values()
    assert job.sqnr() > 37


def test_asymmetric_and_output_types(bpu):
    job = bpu(optimization="asymmetric;set_model_output_int16")
    job.convert()
    model = onnx.load(job.quantized)
    zero_points = [
        stored(model)[n.input[2]] for n in model.graph.node if n.op_type == "QuantizeLinear"
    ]
    assert -128 in zero_points
    (last,) = (node for node in model.graph.node if node.output[0] == "y")
    assert (last.op_type, stored(model)[last.input[2]].dtype) == ("DequantizeLinear", np.int16)


def test_quant_config_from_a_file_sets_the_calibration(bpu):
    job = bpu(quant_config="quant.json", calibration_type="kl")
    activation = {"calibration_type": "max", "max_percentile": 0.999, "per_channel": [True, False]}
    content = {"model_config": {"activation": activation, "weight": {"bias_correction": False}}}
    (job.folder / "quant.json").write_text(json.dumps(content, indent="\t"))
    warnings = "\n".join(job.convert().warnings)
    choices = job.read("plan")["choices"]
    assert (choices["range_method"], choices["percentile"]) == ("percentile", 0.999)
    assert choices["correct_bias"] is False
    assert "calibration_type: no effect" in warnings
    assert "per_channel lists several values" in warnings


@pytest.mark.usefixtures("unmended")
def test_per_channel_equalizes_without_a_search(bpu):
    model = build(
        """(float[1, 4, 8, 8] x) => (float[1, 8, 8, 8] y) {
            first = Conv(x, w1)
            act = Relu(first)
            y = Conv(act, w2)
        }""",
        w1=weight(8, 4, 1, 1) * np.geomspace(1, 20, 8, dtype=np.float32).reshape(8, 1, 1, 1),
        w2=weight(8, 8, 1, 1) / np.geomspace(1, 20, 8, dtype=np.float32).reshape(8, 1, 1),
    )
    job = bpu(model, optimization="run_fast", effort="max")
    assert "start" not in [step.name for step in job.convert().report.search]
    job.configure(run_on_bpu="y")
    job.convert()
    plain = job.sqnr()
    job.configure(per_channel=True)
    job.convert()
    assert job.sqnr() > plain + 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"run_on_cpu": "iner"}, "run_on_cpu: 'iner' matches no node.*Did you mean inner"),
        ({"node_info": "lst:int16"}, "node_info: 'lst' matches no node.*Did you mean last"),
        ({"optimization": "set_Convo_input_int16"}, "'Convo' matches no operator type.*Conv"),
        ({"output_nodes": "poool"}, "output_nodes: 'poool' matches no node.*pool"),
        ({"remove_node_name": "x_HzQuantize"}, "matches no node.*remove_node_type"),
        ({"node_info": {"last": {"InputType5": "int16"}}}, "last has no input 5"),
        ({"node_info": {"last": {"ON": "GPU"}}}, "last: 'GPU' is not supported"),
        ({"optimization": "asymetric"}, "Did you mean asymmetric"),
        ({"quant_config": {"op_conf": {}}}, "Did you mean op_config"),
        (
            {"quant_config": {"subgraph_config": {"a": {"qtype": "int16"}}}},
            "needs inputs and outputs",
        ),
        ({"quant_config": "absent.json"}, "quant_config: Cannot read"),
        ({"march": "bayes2"}, "Use bernoulli2, bayes"),
        ({"run_on_cpu": "last", "run_on_bpu": "last"}, "in run_on_cpu too"),
        ({"activation_dtype": "uint8"}, "bpu does not take uint8. Use int8 or int16"),
    ],
)
def test_mistakes_name_their_key(bpu, keys, message):
    with pytest.raises(QuantlineError, match=message):
        bpu(count=2, **keys).convert()


def mlp():
    return build(
        """(float[1, 8, 32] x) => (float[1, 256] y) {
            product = MatMul(x, w1)
            first = Add(product, b)
            act = Relu(first)
            turned = Transpose<perm = [0, 2, 1]>(act)
            side = Erf(turned)
            product2 = MatMul(act, w2)
            second = Add(product2, b)
            flat = Flatten(second)
            flat_side = Flatten(side)
            y = Add(flat, flat_side)
        }""",
        w1=weight(32, 32),
        w2=weight(32, 32, seed=1),
        b=normal(32),
    )


@pytest.mark.parametrize("asymmetric", [None, "asymmetric"])
@pytest.mark.parametrize(
    ("node_info", "opset"), [(None, 17), ({"product": {"InputType": "int16"}}, 21)]
)
def test_int8_beside_int16_loads_and_only_int16_raises_the_opset(bpu, node_info, opset, asymmetric):
    job = bpu(mlp(), node_info=node_info, optimization=asymmetric)
    job.convert()
    assert onnx.load(job.quantized).opset_import[0].version == opset
    assert job.sqnr() > 25


def test_a_plan_replays_the_types_that_other_keys_chose(bpu):
    job = bpu(optimization="set_all_nodes_int16;asymmetric;set_model_output_int8")
    job.convert()
    expected = job.quantized.read_bytes()
    (job.output / "model_plan.json").rename(job.folder / "saved.json")
    job.configure(optimization=None, effort=None, plan="saved.json")
    job.convert()
    assert job.quantized.read_bytes() == expected


def test_rules_that_fusion_makes_impossible_are_told(bpu):
    warnings = bpu(node_info={"norm": {"ON": "CPU"}, "stem": {"ON": "BPU"}}).convert().warnings
    assert any("no effect for 'norm', which is fused with 'stem'" in w for w in warnings)


@pytest.mark.parametrize(
    "keys",
    [
        {"calibration_type": "load", "weight_dtype": "int4"},
        {"quant_type": "dynamic", "weight_dtype": "int16"},
        {"quant_type": "dynamic", "activation_dtype": "uint16"},
    ],
)
def test_types_that_cannot_go_together_are_refused(project, keys):
    with pytest.raises(QuantlineError, match=r"_dtype: .*8-bit.*Remove"):
        project(mlp(), **keys).convert()


def test_a_16_bit_layer_stays_so_among_dynamic_ones(project):
    job = project(mlp(), quant_type="dynamic", node_info={"product": {"InputType": "int16"}})
    job.convert()
    assert (job.precisions()["product"], job.precisions()["product2"]) == ("int16", "dynamic")


def test_16_bit_weights_never_fall_to_8_bits(project):
    text = """(float[4, 64] x) => (float[4, 2] y) {
        wide = MatMul(x, w1)
        narrow = MatMul(wide, w2)
        y = MatMul(narrow, w3)
    }"""
    model = build(text, w1=weight(64, 64), w2=weight(64, 2), w3=weight(2, 2))
    for dtype, precision in (("int8", "int8_weights"), ("int16", "float32")):
        job = project(model, target="bpu", weight_dtype=dtype)
        job.convert()
        plan = job.read("plan")
        plan["choices"]["nodes"] = {"y": {"precision": "int8_weights", "reason": "raised"}}
        (job.folder / "saved.json").write_text(json.dumps(plan))
        job.configure(plan="saved.json")
        job.convert()
        assert job.precisions()["y"] == precision


def test_a_range_method_says_that_16_bits_do_not_need_it(bpu):
    warnings = bpu(activation_dtype="int16", calibration_type="kl").convert().warnings
    assert any("calibration_type: no effect on 16-bit" in warning for warning in warnings)


def test_a_weight_that_cannot_have_16_bits_is_told_once_for_all_layers(project):
    wide = {name: {"InputType1": "int16"} for name in CONVS}
    warnings = project(residual_net(), target="qnn", node_info=wide).convert().warnings
    (told,) = [warning for warning in warnings if "int16 weights" in warning]
    assert "the weight of stem and 2 more" in told
