"""Runs TVM's compiler on a module that holds our kernels beside TVM's own."""

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

from quantline.runtime.compilers.tvm.tir import WRITTEN_OUT

_PIPELINE = "quantline"
# LLVM and nvcc find common subexpressions themselves, and far sooner.
_SETTINGS = {"tirx.disable_cse_tir": True}


def compiled(module: Any, target: Any) -> Any:
    """Return the executable."""
    # TVM's default GPU schedule can add a bias twice, where that is fused behind its convolution.
    skipped = ["FuseOps"] * (target.kind.name == "cuda")
    with tvm.transform.PassContext(config=_SETTINGS, disabled_pass=skipped):
        relax_pipeline = relax.get_default_pipeline(target)
        return tvm.compile(module, target, relax_pipeline=relax_pipeline, tir_pipeline=_PIPELINE)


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
