"""TVM's CPU kernels against onnxruntime, for every instruction set that runs here."""

import subprocess
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantline
from compilers import compiled, needs_tvm
from graphs import build, normal, weight
from kernel_cases import Cases, float_layers, half_layers, integer_layers, other_operators
from quantline import QuantlineError
from quantline.runtime.compilers.cpus import INSTRUCTION_SETS, host_arch, runs_here

pytestmark = needs_tvm
on_x86 = pytest.mark.skipif(host_arch() != "x86_64", reason="is about building on x86")


def wrong_outputs(cases, folder, arch=None, least_db=100):
    cases.compiled(folder, arch)
    return cases.below(least_db, quantline.load(folder).run(cases.feed))


def one_integer_layer(limit=127, size=32):
    cases = Cases()
    x = cases.rounded(cases.input(8, size), np.uint8(3))
    cases.add("y", "MatMul", x, cases.weights(size, size, axis=1, limit=limit))
    return cases


@pytest.mark.parametrize(
    ("cases", "least_db"), [(float_layers, 100), (other_operators, 100), (half_layers, 55)]
)
def test_float_kernels(tmp_path, cases, least_db):
    assert wrong_outputs(cases(), tmp_path, least_db=least_db) == {}


@pytest.mark.parametrize("arch", [name for name, one in INSTRUCTION_SETS.items() if runs_here(one)])
def test_integer_kernels_are_exact(tmp_path, arch):
    assert wrong_outputs(integer_layers(), tmp_path, arch) == {}


@pytest.mark.parametrize(("dot", "lanes"), [("vpdpbusd", 16), ("sdot", 4)])
def test_the_layouts_for_other_cpus_with_their_instruction_spelled_out(
    tmp_path, monkeypatch, dot, lanes
):
    from tvm import tirx

    from quantline.runtime.compilers.tvm import targets, tir
    from quantline.runtime.compilers.tvm.cpu.dots import INTEGER_DOTS

    def step(self, sums, row, column):
        products = tir.cast(row[0], "int32") * tir.cast(column[0], "int32")
        return sum((tirx.Shuffle([products], [*range(n, 4 * lanes, 4)]) for n in range(4)), sums)

    other = replace(targets.host_instructions(), dot=dot, lanes=lanes, registers=8)
    monkeypatch.setattr(INTEGER_DOTS[dot], "step", step)
    monkeypatch.setattr(targets, "host_instructions", lambda: other)
    assert wrong_outputs(integer_layers(), tmp_path) == {}


@on_x86
@pytest.mark.parametrize(
    ("arch", "limit", "instructions", "wanted", "unwanted"),
    [
        ("cascadelake", 127, "avx512-vnni", "vpdpbusd %zmm", "vpmadd"),
        ("AlderLake", 127, "avx-vnni", "vpdpbusd %ymm", "zmm"),
        ("znver3", 64, "avx2", "vpmaddubsw", "vpdpbusd"),
        ("znver3", 127, "avx2", "vpmaddwd", "vpmaddubsw"),
        ("znver2", 64, "avx2-zen2", "vpmaddwd", "vpmaddubsw"),
        ("x86_64", 127, "x86_64", "pmaddwd", "ymm"),
    ],
)
def test_a_named_cpu_gets_its_instructions(tmp_path, arch, limit, instructions, wanted, unwanted):
    out = compiled(tmp_path, one_integer_layer(limit).model(), "llvm", arch=arch).path
    code = subprocess.check_output(["objdump", "-d", out / "model.so"], text=True)
    assert (wanted in code, unwanted in code) == (True, False)
    assert f'"cpu": "{instructions}"' in (out / "manifest.json").read_text()
    if not runs_here(INSTRUCTION_SETS[instructions]):
        with pytest.raises(QuantlineError, match=f"needs a CPU with {instructions}"):
            quantline.load(out)


@on_x86
@pytest.mark.parametrize(
    ("arch", "has_sdot"), [("aarch64", True), ("cortex-a76", True), ("cortex-a53", False)]
)
def test_arm_objects_hold_sdot_unless_the_cpu_lacks_it(tmp_path, arch, has_sdot):
    one_integer_layer().compiled(tmp_path, arch)
    with tarfile.open(tmp_path / "model.tar") as archive:
        (code,) = (archive.extractfile(item).read() for item in archive if "lib0" in item.name)
    words = np.frombuffer(code, "<u4", len(code) // 4)
    # The encodings of SDOT on whole vectors and by element, from Arm's manual.
    is_sdot = (words & 0xFFE0FC00 == 0x4E809400) | (words & 0xFFC0F400 == 0x4F80E000)
    assert is_sdot.any() == has_sdot


@pytest.mark.parametrize(
    ("arch", "phrase"), [("cortex_a76", "Did you mean cortex-a76"), ("core2", "too old")]
)
def test_a_cpu_with_no_kernels_is_refused(tmp_path, arch, phrase):
    with pytest.raises(QuantlineError, match=phrase):
        compiled(tmp_path, one_integer_layer().model(), "llvm", arch=arch)


@given(st.integers(-128, 127), st.integers(-128, 127))
def test_pmaddubsw_is_used_exactly_where_no_input_saturates_it(first, second):
    from quantline.runtime.compilers.tvm.cpu.dots import Pmaddubsw

    sums = [a * first + b * second for a in (0, 255) for b in (0, 255)]
    assert Pmaddubsw.is_exact(np.int8([0, 0, first, second])) == (max(map(abs, sums)) < 2**15)


def test_weights_stay_8_bit_in_the_library_behind_a_float_input_too(tmp_path):
    cases = one_integer_layer(size=512)
    cases.add("z", "MatMul", cases.input(20, 512), cases.weights(512, 511, axis=1))
    assert not cases.compiled(tmp_path, None).notes
    assert (tmp_path / "model.so").stat().st_size < 1.3 * 2 * 512**2


def test_a_quantized_layer_that_runs_in_float_is_named(tmp_path):
    cases = Cases()
    a, b = (cases.rounded(cases.input(4, 4), np.int8(0)) for _ in range(2))
    cases.add("scores", "MatMul", a, b)
    (note,) = cases.compiled(tmp_path, None).notes
    assert "1 quantized layer in float, such as scores" in note


def test_an_index_out_of_range_reads_nothing_outside_the_table(tmp_path):
    model = build("(int64[3] i) => (float[3, 4] y) { y = Gather(t, i) }", t=(table := weight(9, 4)))
    (found,) = quantline.load(compiled(tmp_path, model, "llvm").path).run(np.array([-1, 2**40, 3]))
    assert np.array_equal(found, table[[8, 8, 3]])


def test_a_model_of_an_old_opset(tmp_path):
    text = """(float[2, 3, 4] x) => (float[2, 2, 4] y) {
        part = Slice<starts = [1], ends = [3], axes = [1]>(x)
        y = Softmax(part)
    }"""
    out, x = compiled(tmp_path, build(text, 9, 4), "llvm").path, normal(2, 3, 4)
    expected = np.exp(x[:, 1:]) / np.exp(x[:, 1:]).sum((1, 2), keepdims=True)
    assert np.allclose(quantline.load(out).run(x)[0], expected, atol=1e-6)
