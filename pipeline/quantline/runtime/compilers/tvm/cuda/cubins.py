"""Compiles a library's kernels with nvcc, as a check: built with no GPU, a library holds source."""

import re
from pathlib import Path
from typing import Any

from tvm.support.nvcc import compile_cuda

from quantline.errors import QuantlineError
from quantline.runtime.compilers.base import cause_of


def sources_of(module: Any) -> list[str]:
    own = [module.inspect_source("cuda")] if module.kind == "cuda" else []
    return own + [source for part in module.imports for source in sources_of(part)]


def write_cubin(module: Any, arch: str, folder: Path) -> None:
    remedy = "Choose an architecture that `nvcc --list-gpu-code` names."
    for index, source in enumerate(sources_of(module)):
        try:
            cubin = compile_cuda(source, target_format="cubin", arch=arch, compiler="nvcc")
        except RuntimeError as error:  # its text starts with the whole source
            told = str(error).rpartition("Compilation error:")[2]
            cause = cause_of(next(iter(re.findall(r"error: .*", told)), told))  # not the warnings
            raise QuantlineError(f"nvcc cannot compile for {arch}: {cause} {remedy}") from error
        (folder / f"kernels{index or ''}.cubin").write_bytes(cubin)
        (folder / f"kernels{index or ''}.cu").write_text(source, "utf-8")
