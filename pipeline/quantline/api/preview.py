"""What `init` and `check MODEL` do: the jobs that need no calibration."""

from pathlib import Path

import onnx_ir as ir

from quantline.config.starter import starter_config
from quantline.data.archive import Archives
from quantline.data.listing import holds_images
from quantline.errors import QuantlineError
from quantline.files import shown, write_atomically
from quantline.graph.interface import declared_inputs, fix_shapes, quantized_node, require_float32
from quantline.graph.io import load_model
from quantline.graph.retype import widen_float16
from quantline.graph.standardize import standardize, with_opset
from quantline.prepare.simplify import simplified
from quantline.quantize.placement import place
from quantline.quantize.plan import Choices, NodePlan
from quantline.runtime.registry import get_runtime
from quantline.targets.conformance import violations
from quantline.targets.schema import load_target


def write_starter_config(model_path: Path, data: Path | None, output: Path) -> list[str]:
    """Write a first config for a model, and return what the user has to do next."""
    if output.exists():
        raise QuantlineError(f"{shown(output)} exists, and is kept. Choose another name with -o.")
    model = _float_model(model_path)
    with Archives() as archives:
        has_images = data is not None and holds_images(archives.folder(data))
    inputs = declared_inputs(model, model_path)
    text = starter_config(model_path, inputs, data, has_images, output.parent)
    if has_images and "\n  input_type_train" not in text:
        raise QuantlineError(
            f"{shown(data or output)} holds images, but {shown(model_path)} does not take one "
            "image of 1 or 3 channels. Give a folder of .npy files."
        )
    write_atomically(output, text)
    steps = [] if data else ["Put 20 to 100 samples in calibration_data, or change cal_data_dir."]
    if has_images:
        steps.append("Check input_type_train, mean_value and std_value: they are guesses.")
    return [*steps, f"quantline convert {shown(output)}"]


def broken_rules(model_path: Path, target_name: str) -> list[str] | None:
    """List the target's rules that a quantized model breaks. Return None for a float model."""
    target, model = load_target(target_name), load_model(model_path)
    return violations(model, target) if quantized_node(model) else None


def preview_placement(model_path: Path, target_name: str) -> dict[str, NodePlan]:
    """Return the precision that the target would give each node, before any search."""
    target, model = load_target(target_name), _float_model(model_path)
    get_runtime().open(model, shown(model_path), optimize=False)
    fix_shapes(model, declared_inputs(model, model_path))
    model = simplified(with_opset(model, target.min_opset), target.max_opset)
    return place(model, target, Choices()).nodes


def _float_model(path: Path) -> ir.Model:
    model = load_model(path)
    standardize(model)
    widen_float16(model)
    require_float32(model, path)
    return model
