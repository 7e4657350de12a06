"""`quantline.load(folder, threads=N)`. The operating system's own records are the oracle."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import quantline
from compilers import compiled, needs_litert, needs_openvino, needs_tvm
from graphs import build, normal, run, weight

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
X = normal(1, 16, 32, 32)
NET = build(
    "(float[1, 16, 32, 32] x) => (float[1, 16, 30, 30] y) { y = Conv(x, w) }",
    w=weight(16, 16, 3, 3),
)


def threads_of(process="self"):
    return {int(path.name) for path in Path(f"/proc/{process}/task").iterdir()}


def in_new_thread(function):
    """TVM keeps a pool for each calling thread, so a new one has seen no other test."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture(scope="module")
def tvm_folder(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("tvm"), NET, "llvm").path


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_a_bad_count_is_refused(tmp_path, threads):
    with pytest.raises(quantline.QuantlineError, match="Give a whole number"):
        quantline.load(compiled(tmp_path, NET, "cpu").path, threads=threads)


def test_onnxruntime_starts_a_worker_for_each_further_thread(tmp_path):
    folder, kept = compiled(tmp_path, NET, "cpu").path, []
    for threads in (1, 3, None):
        before = threads_of()
        kept.append(quantline.load(folder, threads=threads))
        assert len(threads_of() - before) == (threads or len(os.sched_getaffinity(0))) - 1


@needs_litert
def test_litert_starts_a_worker_for_each_further_thread(tmp_path):
    folder = compiled(tmp_path, NET, "tflite").path
    models = [quantline.load(folder, threads=threads) for threads in (1, 3)]
    one, three = (len(threads_of(model._runners[0]._child.pid)) for model in models)
    assert three >= one + 2


@needs_openvino
def test_openvino_takes_the_count(tmp_path):
    model = quantline.load(compiled(tmp_path, NET, "openvino").path, threads=1)
    assert model._runners[0]._model.get_property("INFERENCE_NUM_THREADS") == 1


@needs_tvm
def test_tvm_uses_each_models_own_count_and_pins_no_thread(tvm_folder):
    in_use = import_module("tvm").get_global_func("runtime.NumThreads")
    cores = os.sched_getaffinity(0)

    def counts():
        before, seen = threads_of(), []
        for threads in (1, None, 1):
            quantline.load(tvm_folder, threads=threads).run(X)
            seen.append(in_use())
        assert all(os.sched_getaffinity(t) == cores for t in {0} | threads_of() - before)
        return seen

    assert in_new_thread(counts) == [1, len(cores), 1]


@needs_tvm
def test_tvm_gets_its_threads_although_the_callers_pool_is_smaller(tvm_folder):
    more = len(os.sched_getaffinity(0)) + 1

    def started():
        quantline.load(tvm_folder, threads=1).run(X)
        model, before = quantline.load(tvm_folder, threads=more), threads_of()
        np.testing.assert_allclose(model.run(X)[0], run(NET, {"x": X})[0], atol=1e-4)
        return len(threads_of() - before)

    assert in_new_thread(started) == more


@needs_tvm
def test_a_tvm_result_outlives_later_runs(tvm_folder):
    model = quantline.load(tvm_folder)
    inputs = [X, -X, 2 * X]
    for x, (y,) in zip(inputs, list(map(model.run, inputs)), strict=True):
        np.testing.assert_allclose(y, run(NET, {"x": x})[0], atol=1e-4)
