"""Asks the other side's own parser about a file, where that is installed."""

import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.graph.editing import name_of
from quantline.runtime.compilers.tensorrt import refused_nodes
from quantline.signature import Shapes
from quantline.targets.conformance import listed
from quantline.verify.results import DeviceCheck

TENSORRT = "TensorRT"


def ask_tensorrt(model: ir.Model, shapes: Shapes | None = None) -> tuple[DeviceCheck, list[str]]:
    """Return what its parser makes of the model as it is, and a violation for each operator."""
    try:
        refused = refused_nodes(model, shapes)
    except QuantlineError as error:
        return DeviceCheck.by_nobody(" ".join(str(error).splitlines())), []
    by_type: dict[str, list[str]] = {}
    for node in refused:
        by_type.setdefault(node.op_type, []).append(name_of(node))
    check = DeviceCheck(
        runtime=TENSORRT,
        ran=False,
        accepted=len(refused) < len(model.graph),
        left_out=list(map(name_of, refused)),
        reason="Only its parser read the file.",
    )
    return check, [
        f"{listed(names)}: TensorRT's parser does not take this {op_type}."
        for op_type, names in by_type.items()
    ]
