"""TVM's CUDA kernels against onnxruntime: on an emulated GPU, and on a real one if there is one."""

import onnx
import pytest

import quantline
from compilers import compiled, needs_gpu, needs_no_gpu, needs_nvcc, needs_tvm
from emulated_gpu import run_emulated
from graphs import build
from kernel_cases import float_layers, half_layers, integer_layers, other_operators
from quantline.runtime.compilers.cuda import find_gpu

pytestmark = [needs_tvm, needs_nvcc]
CASES = [
    (float_layers, "sm_80", 100, "__shared__"),
    (other_operators, "sm_80", 100, "__syncthreads"),
    (integer_layers, "sm_90", 100, "m16n8k32.row.col.s32.u8.s8.s32"),
    (integer_layers, "sm_75", 100, "dp4a.s32.s32"),
    (half_layers, "sm_80", 55, "m16n8k16.row.col.f32.f16.f16.f32"),
]


@needs_no_gpu
@pytest.mark.parametrize(("make", "arch", "least_db", "instruction"), CASES)
def test_kernels_on_an_emulated_gpu(tmp_path, make, arch, least_db, instruction):
    cases = make()
    cases.compiled(tmp_path, arch)
    assert cases.below(least_db, run_emulated(tmp_path, cases.feed, arch)) == {}
    assert instruction in (tmp_path / "kernels.cu").read_text()


@needs_gpu
@pytest.mark.parametrize(("make", "arch", "least_db", "instruction"), CASES)
def test_kernels_on_this_gpu(tmp_path, make, arch, least_db, instruction):
    cases = make()
    cases.compiled(tmp_path, arch if arch == "sm_75" else find_gpu().arch)
    model = quantline.load(tmp_path)
    model.run({name: 0 * array for name, array in cases.feed.items()})  # the next run is a replay
    assert cases.below(least_db, model.run(cases.feed)) == {}


@pytest.mark.parametrize(("operator", "is_graph"), [("Softmax", True), ("Hardmax", False)])
def test_only_our_own_kernels_are_replayed_as_a_cuda_graph(tmp_path, operator, is_graph):
    body = f"a = Softmax(x) b = {operator}<axis = 0>(a) c = Softmax(b) y = Softmax<axis = 0>(c)"
    model = build(f"(float[4, 8] x) => (float[4, 8] y) {{ {body} }}")
    library = (compiled(tmp_path, model, "cuda").path / "model.so").read_bytes()
    assert (b"cuda_graph.run_or_capture" in library) == is_graph


def test_an_inputs_name_does_not_reach_the_source(tmp_path):
    model = build('(float[4] "1/a) {") => (float[4] y) { y = Cos("1/a) {") }')
    onnx.checker.check_model(model)
    source = (compiled(tmp_path, model, "cuda").path / "kernels.cu").read_text()
    assert ("cosf(" in source, "1/a" in source) == (True, False)
