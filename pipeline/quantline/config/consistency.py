"""Rules between keys that need neither the model nor the samples."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from quantline.config.schema import Config, InputParameters

_Item = TypeVar("_Item")
_COLOUR = {"rgb", "bgr"}


class Conflict(NamedTuple):
    key: str
    message: str
    others: tuple[str, ...] = ()


def item_for(values: Sequence[_Item | None], index: int) -> _Item | None:
    """An input's item of a per-input key. A lone item serves all inputs."""
    if len(values) == 1:
        return values[0]
    return values[index] if index < len(values) else None


def _input_indices(inputs: InputParameters) -> range:
    return range(max(len(values) for _, values in inputs))


def find_conflicts(config: Config) -> Iterator[Conflict]:
    inputs = config.input_parameters
    images, calibration = config.preprocess_parameters, config.calibration_parameters
    if not calibration.cal_data_dir:
        yield Conflict(
            "cal_data_dir",
            "missing. Add the folder of calibration samples, as in `cal_data_dir: samples`.",
        )
    if images.src_dir and calibration.preprocess_on:
        yield Conflict(
            "preprocess_on",
            "true says that cal_data_dir holds images, but src_dir says to write tensors there. "
            "Set it to false, or remove src_dir.",
        )
    if images.src_dir in calibration.cal_data_dir:
        yield Conflict("src_dir", "this is also cal_data_dir. Write the samples to another folder.")
    reads_images = images.src_dir or calibration.preprocess_on
    if reads_images and not images.transformers and set(inputs.input_type_train) <= {"featuremap"}:
        yield Conflict(
            "src_dir" if images.src_dir else "preprocess_on",
            "images need either transformers or input_type_train (rgb, bgr or gray). Add one.",
            ("transformers", "input_type_train"),
        )
    if len(set(inputs.input_name)) < len(inputs.input_name):
        yield Conflict("input_name", "an input is named twice. Name each once.")
    for index in _input_indices(inputs):
        yield from _input_conflicts(inputs, index)


def _input_conflicts(inputs: InputParameters, index: int) -> Iterator[Conflict]:
    train = item_for(inputs.input_type_train, index) or "featuremap"
    runtime = item_for(inputs.input_type_rt, index) or train
    if runtime != train and {train, runtime} != _COLOUR:
        remedy = "rgb or bgr" if train in _COLOUR else train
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
        yield Conflict(
            "norm_type", f"{norm} needs scale_value. Add it.", ("scale_value", "std_value")
        )


def find_idle_keys(config: Config) -> Iterator[str]:
    """A warning for each key that is set and changes nothing."""
    inputs, calibration = config.input_parameters, config.calibration_parameters
    images = config.preprocess_parameters
    idle: dict[str, str] = {}
    for key, word in (("mean_value", "mean"), ("scale_value", "scale"), ("std_value", "scale")):
        values = getattr(inputs, key)
        norms = [
            item_for(inputs.norm_type, index)
            for index in _input_indices(inputs)
            if item_for(values, index)
        ]
        if norms and all(norm and word not in norm for norm in norms):
            idle[key] = f"norm_type is {norms[0]}"
    if not images.src_dir and not calibration.preprocess_on:
        reason = "no images are read without src_dir or preprocess_on: true"
        idle |= dict.fromkeys(("transformers", "read_mode", "max_samples"), reason)
    elif not images.transformers:
        idle["read_mode"] = "there are no transformers"
    if calibration.preprocess_on:
        idle["cal_data_type"] = "preprocess_on is true, so cal_data_dir holds images"
    if calibration.calibration_type not in ("max", "percentile"):
        idle["max_percentile"] = "calibration_type is neither max nor percentile"
    settings = config.quantization_parameters
    if settings.effort == "fast" and calibration.calibration_type == "mix":
        idle["calibration_type"] = "mix needs a search, and effort is fast"
    if settings.quant_type == "dynamic":
        idle["calibration_type"] = "quant_type is dynamic, so ranges are found at run time"
    if settings.plan:
        decided = ("effort", "quant_type", "weight_granularity", "exclude", "calibration_type")
        idle |= dict.fromkeys((*decided, "max_percentile"), "plan replays saved choices")
    for key, reason in idle.items():
        if config.is_set(key):
            yield config.about(key, f"no effect, because {reason}.")
