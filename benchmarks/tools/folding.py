"""The clean-up that the peers expect before quantizing. It is not counted in their time."""

from pathlib import Path

import onnx
import onnxruntime

from benchmarks.files import atomic

PER_CHANNEL_OPSET = 13


def fold(source: Path, destination: Path) -> None:
    """Folds constants and batch norms, at an opset that allows per-channel scales."""
    model = onnx.load(source)
    if _standard_opset(model).version < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        model.ir_version = onnx.helper.find_min_ir_version_for([_standard_opset(model)])

    with atomic(destination) as partial:
        _optimize(model, partial)
        model = onnx.load(partial)
        # onnxruntime declares all its own domains, though the basic level uses none of them.
        standard = onnx.helper.make_opsetid("", _standard_opset(model).version)
        del model.opset_import[:]
        model.opset_import.append(standard)
        # NNCF finds nodes by name, and ONNX does not require one.
        for index, node in enumerate(model.graph.node):
            node.name = f"{node.op_type}_{index}"
        partial.write_bytes(model.SerializeToString())


def _optimize(model: onnx.ModelProto, destination: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(destination)
    onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        ["CPUExecutionProvider"],
        # It would put Reshapes around a transformer's MatMuls, hiding patterns that peers match.
        disabled_optimizers=["MatMulAddFusion"],
    )


def _standard_opset(model: onnx.ModelProto) -> onnx.OperatorSetIdProto:
    return next(entry for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
