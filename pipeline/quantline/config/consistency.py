"""Rules between keys that need neither the model nor the samples."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from quantline.config.schema import Config, InputParameters

_Item = TypeVar("_Item")
_BOUNDARY_KEYS = ("input_dtype", "output_dtype", "remove_node_type", "remove_node_name")
_NEED_INTEGERS = (*_BOUNDARY_KEYS, "layer_out_dump", "split_outputs", "integer_only")
_RATE_NAMES = ("sr", "sample_rate", "sampling_rate")
_COLOUR = ("rgb", "bgr", "yuv444", "nv12")
_RUNS_AS = {"rgb": _COLOUR, "bgr": _COLOUR, "yuv444": ("yuv444", "nv12")}


class Conflict(NamedTuple):
    key: str
    message: str
    others: tuple[str, ...] = ()


def item_for(values: Sequence[_Item | None], index: int) -> _Item | None:
    """Return one input's item of a per-input key. A lone item serves all inputs."""
    if len(values) == 1:
        return values[0]
    return values[index] if index < len(values) else None


def input_indices(inputs: InputParameters) -> range:
    return range(max(len(values) for values in inputs.per_input.values()))


def find_conflicts(config: Config) -> Iterator[Conflict]:
    inputs = config.input_parameters
    images, calibration = config.preprocess_parameters, config.calibration_parameters
    needs_data = calibration.calibration_type not in ("skip", "load") or config.reads_images
    if needs_data and not calibration.cal_data_dir:
        message = "missing. Add the folder of calibration samples, as in `cal_data_dir: samples`."
        yield Conflict("cal_data_dir", message, ("calibration_type",))
    if images.src_dir and calibration.preprocess_on:
        yield Conflict(
            "preprocess_on",
            "true says that cal_data_dir holds images, but src_dir says to write tensors there. "
            "Set it to false, or remove src_dir.",
        )
    if images.src_dir in calibration.cal_data_dir:
        yield Conflict("src_dir", "this is also cal_data_dir. Write the samples to another folder.")
    for key in () if config.is_integer else _NEED_INTEGERS:
        if config.is_set(key) and str(config.value(key)) not in ("float32", "False", "None", "()"):
            precision = config.quantization_parameters.precision
            message = f"this needs precision int8, not {precision}. Remove one of the two."
            yield Conflict(key, message)
    if not config.is_integer and calibration.calibration_type == "load":
        yield Conflict("calibration_type", "load needs precision int8. Remove one of the two.")
    yield from _type_conflicts(config)
    if both := [name for name in calibration.run_on_bpu if name in calibration.run_on_cpu]:
        yield Conflict("run_on_bpu", f"{both[0]} is in run_on_cpu too. Keep it in one of the two.")
    has_pixel_input = not set(inputs.input_type_train) <= {"featuremap"}
    if config.reads_images and not (images.transformers or has_pixel_input):
        key = "src_dir" if images.src_dir else "preprocess_on"
        message = "images need either transformers or input_type_train (such as rgb). Add one."
        yield Conflict(key, message, ("transformers", "input_type_train"))
    has_limit = config.quantization_parameters.max_accuracy_drop is not None
    if has_limit and not config.evaluation_parameters.data_dir:
        message = "there is nothing to measure it on. Add data_dir under evaluation_parameters."
        yield Conflict("max_accuracy_drop", message, ("data_dir",))
    if both := [name for name in inputs.state.values() if name in inputs.input_values]:
        yield Conflict("input_values", f"{both[0]} is state too. Keep it in one of the two.")
    for name, rate in inputs.input_values.items():
        agrees = not images.sample_rate or rate in (images.sample_rate, [images.sample_rate])
        if name.lower() in _RATE_NAMES and not agrees:
            message = f"the sound is resampled to {images.sample_rate} Hz by sample_rate, but "
            yield Conflict("input_values", f"{message}{name} differs. Make the two agree.")
    if inputs.state and config.reads_images:
        message = "an image is no sequence. Save each sequence's steps as one .npy file."
        yield Conflict("state", message)
    if images.frame_length and inputs.input_batch > 1:
        yield Conflict("input_batch", "frames are run one at a time. Remove this key.")
    if len(set(inputs.input_name)) < len(inputs.input_name):
        yield Conflict("input_name", "an input is named twice. Name each once.")
    for index in input_indices(inputs):
        yield from _input_conflicts(inputs, index)


def _type_conflicts(config: Config) -> Iterator[Conflict]:
    settings = config.quantization_parameters
    if config.imports_qat and settings.weight_dtype in ("int4", "int16"):
        message = "calibration_type load keeps the trained 8-bit weights. Remove one of the two."
        yield Conflict("weight_dtype", message)
    for key in ("activation_dtype", "weight_dtype") if settings.quant_type == "dynamic" else ():
        if config.value(key) in ("int16", "uint16"):
            yield Conflict(key, "dynamic kernels are 8-bit. Remove this, or quant_type.")


def _input_conflicts(inputs: InputParameters, index: int) -> Iterator[Conflict]:
    train = item_for(inputs.input_type_train, index) or "featuremap"
    runtime = item_for(inputs.input_type_rt, index) or train
    if runtime not in (allowed := _RUNS_AS.get(train, (train,))):
        remedy = " or ".join(allowed)
        yield Conflict(
            "input_type_rt",
            f"a model with input_type_train {train} cannot run on {runtime}. "
            f"Use {remedy}, or set input_type_train to what the model was trained on.",
            ("input_type_train",),
        )
    norm = item_for(inputs.norm_type, index) or ""
    scale, std = item_for(inputs.scale_value, index), item_for(inputs.std_value, index)
    if scale and std:
        yield Conflict("std_value", "scale_value is set too. Keep one: std_value is 1/scale_value.")
    if "mean" in norm and not item_for(inputs.mean_value, index):
        yield Conflict("norm_type", f"{norm} needs mean_value. Add it.", ("mean_value",))
    if "scale" in norm and not (scale or std):
        message = f"{norm} needs scale_value. Add it."
        yield Conflict("norm_type", message, ("scale_value", "std_value"))
