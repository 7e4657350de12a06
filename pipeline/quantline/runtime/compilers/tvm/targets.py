"""From the name of an architecture or a CPU to an instruction set, and to TVM's target."""

from typing import Any

import tvm
from tvm.target import codegen

from quantline.errors import QuantlineError, did_you_mean
from quantline.runtime.compilers.base import Recipe
from quantline.runtime.compilers.cpus import (
    FAMILIES,
    INSTRUCTION_SETS,
    InstructionSet,
    host_arch,
    host_instructions,
    runs_here,
    suited,
)


def instructions_for(recipe: Recipe) -> InstructionSet:
    found = _named(recipe.arch) if recipe.arch else host_instructions()
    if found is None:
        raise QuantlineError(f"There are no kernels for {host_arch()}. Use another back end.")
    if recipe.tune and not runs_here(found):
        raise QuantlineError(
            f"Tuning times the kernels, and those for {recipe.arch} do not run on this machine. "
            "Tune on the machine that they are for, or leave it out."
        )
    return found


def _named(name: str) -> InstructionSet:
    if name in INSTRUCTION_SETS:
        return INSTRUCTION_SETS[name]
    known = [*INSTRUCTION_SETS]
    for family in sorted({*FAMILIES.values()}):
        options = {"kind": "llvm", "mtriple": _triple(family)}
        known += (cpus := [*map(str, codegen.llvm_get_cpu_archlist(tvm.target.Target(options)))])
        if name in cpus and name != "generic":  # every family has one of that name
            has = {*codegen.llvm_get_cpu_features(tvm.target.Target({**options, "mcpu": name}))}
            for entry in INSTRUCTION_SETS.values():
                if entry.family == family and has >= {*entry.llvm_features}:
                    return suited(entry, has)
            raise QuantlineError(f"{name} is too old for TVM's kernels. Use another back end.")
    raise QuantlineError(
        f"There is no architecture {name!r}.{did_you_mean(name, known)} Use a CPU as LLVM names "
        f"it, such as cascadelake or cortex-a76, or one of {', '.join(INSTRUCTION_SETS)}."
    )


def _triple(family: str) -> str:
    return f"{family}-linux-gnu"


def cpu_target(instructions: InstructionSet, opt_level: int | None = None) -> Any:
    features = [f"+{name}" for name in instructions.llvm_features]
    options: dict[str, object] = {"kind": "llvm", "mcpu": instructions.llvm_cpu, "mattr": features}
    if instructions.family != host_arch():
        options["mtriple"] = _triple(instructions.family)
    if opt_level is not None:
        options["opt-level"] = opt_level
    return tvm.target.Target(options)


def gpu_target(arch: str) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": arch, "host": {"kind": "llvm"}})
