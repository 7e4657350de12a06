"""A model's opset and IR version, and the onnxruntime release that they call for."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.standardize import opset_of

_FUNCTIONS_IR_VERSION = 8
# Each release of onnxruntime that first loaded an opset or an IR version, and those two.
_RELEASES = {
    "1.6": (13, 7),
    "1.8": (14, 7),
    "1.10": (15, 8),
    "1.11": (16, 8),
    "1.12": (17, 8),
    "1.14": (18, 8),
    "1.15": (19, 9),
    "1.17": (20, 9),
    "1.18": (21, 10),
    "1.21": (22, 10),
    "1.23": (23, 11),
    "1.24": (25, 13),
    "1.25": (26, 13),
    "1.32": (28, 14),
}


def ir_version_for(opset: int, domain: str = "") -> int:
    imported = onnx.helper.make_opsetid(domain, opset)
    return onnx.helper.find_min_ir_version_for([imported], ignore_unknown=True)


def highest_opset_for(ir_version: int) -> int:
    opsets = range(7, onnx.defs.onnx_opset_version() + 1)
    return max(opset for opset in opsets if ir_version_for(opset) <= ir_version)


def declare_least(model: ir.Model) -> None:
    """Import no domain that the model does not use, and give it the lowest IR version it can."""
    passes.RemoveUnusedOpsetsPass()(model)
    needed = [ir_version_for(opset, domain) for domain, opset in model.opset_imports.items()]
    needed += [_FUNCTIONS_IR_VERSION] * bool(model.functions)
    # From version 4 on, initializers need not be inputs.
    model.ir_version = max(4, *needed)


def oldest_onnxruntime(model: ir.Model) -> str | None:
    """Name the first release, from 1.6 on, that has the model's opset and IR version."""
    for release, (opset, ir_version) in _RELEASES.items():
        if opset_of(model) <= opset and model.ir_version <= ir_version:
            return release
    return None
