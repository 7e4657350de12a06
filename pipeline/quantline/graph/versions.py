"""A model's opset and IR version, and the onnxruntime release that they call for."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import all_initializers
from quantline.graph.standardize import opset_of

FUNCTIONS_IR_VERSION = 8
LAST_QDQ_OPSET = 27  # onnxruntime 1.32 loads opset 28, but has no QuantizeLinear for it
# The first release of onnxruntime that has the kernels of quantized models at an opset, with that
# opset and its highest IR version. 1.15 and 1.23 take the next opset too, but lack its Q/DQ.
_RELEASES = {
    "1.8": (14, 7),
    "1.10": (15, 8),
    "1.11": (16, 8),
    "1.12": (17, 8),
    "1.14": (18, 8),
    "1.16": (19, 9),
    "1.17": (20, 9),
    "1.18": (21, 10),
    "1.19": (21, 10),
    "1.21": (22, 10),
    "1.24": (25, 13),
    "1.25": (26, 13),
    "1.32": (28, 14),
}
# The types that came in a later release than their opset.
_LATE_TYPES = {ir.DataType.INT4: "1.19", ir.DataType.UINT4: "1.19"}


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
    needed += [FUNCTIONS_IR_VERSION] * bool(model.functions)
    # From version 4 on, initializers need not be inputs.
    model.ir_version = max(4, *needed)


def oldest_onnxruntime(model: ir.Model) -> str | None:
    """Name the first release, from 1.8 on, that has the model's opset, IR version and types."""
    types, releases = {value.dtype for value in all_initializers(model)}, list(_RELEASES)
    late = [releases.index(release) for dtype, release in _LATE_TYPES.items() if dtype in types]
    for release in releases[max(late, default=0) :]:
        opset, ir_version = _RELEASES[release]
        if opset_of(model) <= opset and model.ir_version <= ir_version:
            return release
    return None
