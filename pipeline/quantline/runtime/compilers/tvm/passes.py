"""Runs TVM's compiler on a module that holds our kernels beside TVM's own."""

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

from quantline.runtime.compilers.tvm.tir import WRITTEN_OUT

_PIPELINE = "quantline"
_OUR_CALLS = ("relax.call_tir", "relax.reshape", "relax.call_pure_packed")
# LLVM and nvcc find common subexpressions themselves, and far sooner.
_SETTINGS = {"tirx.disable_cse_tir": True}


def compiled(module: Any, target: Any) -> Any:
    """Return the executable."""
    is_for_gpu = target.kind.name == "cuda"
    # At batch 1, launching a kernel takes as long as running it. A CUDA graph is one launch.
    settings = _SETTINGS | {"relax.backend.use_cuda_graph": is_for_gpu and _is_all_ours(module)}
    # TVM's default GPU schedule can add a bias twice, where that is fused behind its convolution.
    with tvm.transform.PassContext(config=settings, disabled_pass=["FuseOps"] * is_for_gpu):
        relax_pipeline = relax.get_default_pipeline(target)
        return tvm.compile(module, target, relax_pipeline=relax_pipeline, tir_pipeline=_PIPELINE)


def _is_all_ours(module: Any) -> bool:
    """TVM's own kernels may borrow memory as they run, which a replay would use after its end."""
    values = (one.value for block in module["main"].body.blocks for one in block.bindings)
    calls = (value.op for value in values if isinstance(value, relax.Call))
    kernels = (one for one in module.functions.values() if not isinstance(one, relax.Function))
    is_plain = all(getattr(operator, "name", None) in _OUR_CALLS for operator in calls)
    return is_plain and all(WRITTEN_OUT in (kernel.attrs or {}) for kernel in kernels)


def compiled_kernel(function: Any, target: Any) -> Any:
    """Return one of our functions, ready to call in this process."""
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    with tvm.transform.PassContext(config=_SETTINGS):
        return tirx.build(module, target, pipeline=_PIPELINE)["main"]


def _pipeline() -> tuple[Any, ...]:
    """Our loops are final, so they skip the passes that lower TVM's schedules."""
    for_schedules, *last_passes = tirx.get_tir_pipeline("s_tir")
    for_loops = tvm.transform.Sequential(
        [
            tirx.transform.StmtSimplify(),
            tirx.transform.FlattenBuffer(),
            tirx.transform.UnrollLoop(),
            tirx.transform.SplitHostDevice(),
            tirx.transform.MakePackedAPI(),
        ]
    )

    def lower(module: Any, _: Any) -> Any:
        ours, theirs = (tvm.IRModule(attrs=module.attrs) for _ in range(2))
        for name, function in module.functions_items():
            if WRITTEN_OUT in function.attrs:
                ours[name] = function.with_body(function.body.block.body)
            else:
                theirs[name] = function
        result = for_schedules(theirs)
        result.update(for_loops(ours))
        return result

    return tvm.transform.module_pass(lower, opt_level=0, name=_PIPELINE), *last_passes


compilation_pipeline.register_tir_pipeline(_PIPELINE, _pipeline)
