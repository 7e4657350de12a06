"""Keys that are set and change nothing, or that seem to contradict each other."""

import re
from collections.abc import Iterator

from quantline.config.consistency import input_indices, item_for
from quantline.config.schema import Config
from quantline.data.sentences import is_text

_DECIDED_BY_A_PLAN = (
    *("effort", "quant_type", "weight_granularity", "exclude"),
    *("calibration_type", "max_percentile", "per_channel"),
    *("run_on_cpu", "run_on_bpu", "node_info", "optimization", "quant_config"),
    *("set_node_data_type", "activation_dtype", "weight_dtype"),
)
_READ_BY = {
    "decoder": ("detections", "map"),
    "score_threshold": ("binary", "masks", "detections", "map"),
    "vocabulary": ("ctc", "tokens", "top1", "top5"),
}


def find_ignored_keys(config: Config) -> Iterator[str]:
    """Yield a warning for each key that is ignored or contradicted."""
    ignored = _inputs(config) | _samples(config) | _quantization(config) | _evaluation(config)
    for key, reason in ignored.items():
        if config.is_set(key):
            yield config.about(key, f"no effect, because {reason}.")
    if not config.searches or config.quantization_parameters.plan:
        message = "it is checked, but does not steer, because this config runs no search."
        yield from (config.about(key, message) for key in config.budgets if key not in ignored)
    made = _colours_made(config)
    if made and config.input_parameters.input_type_train == ("bgr" if made == "rgb" else "rgb",):
        message = f"these make {made} samples, unlike input_type_train. Correct one of the two."
        yield config.about("transformers", message)
    if "lstm_batch_last" in config.calibration_parameters.optimization:
        yield config.about("optimization", "no effect for lstm_batch_last, a vendor's layout.")


def _colours_made(config: Config) -> str | None:
    """Return rgb or bgr, as the transformers leave the colours, if they only ever swap them."""
    settings = config.preprocess_parameters
    names = [step.name for step in settings.transformers]
    swaps = sum(name in ("RGB2BGR", "BGR2RGB") for name in names)
    converts = any(re.search(":|YUV|NV12|GRAY|Channel", name) for name in names)
    if not (config.reads_images and names) or converts:
        return None
    return ("rgb", "bgr")[(swaps + (settings.read_mode == "opencv")) % 2]


def _inputs(config: Config) -> dict[str, str]:
    inputs, ignored = config.input_parameters, {}
    indices = input_indices(inputs)
    for key, word in (("mean_value", "mean"), ("scale_value", "scale"), ("std_value", "scale")):
        values = getattr(inputs, key)
        norms = [item_for(inputs.norm_type, index) for index in indices if item_for(values, index)]
        if norms and all(norm and word not in norm for norm in norms):
            ignored[key] = f"norm_type is {norms[0]}"
    runtime_types = {
        item_for(inputs.input_type_rt, index) or item_for(inputs.input_type_train, index)
        for index in indices
    }
    if runtime_types == {"nv12"}:
        ignored["input_layout_rt"] = "nv12 has one layout, [N, H·3/2, W]"
    if "bt601_video" in inputs.input_space_and_range and not runtime_types & {"nv12", "yuv444"}:
        ignored["input_space_and_range"] = "no input runs as yuv444 or nv12"
    normalizes = inputs.mean_value or inputs.scale_value or inputs.std_value
    if config.calibration_parameters.cal_data_normalized and not normalizes:
        ignored["cal_data_normalized"] = "neither mean_value nor scale_value is set"
    return ignored


def _samples(config: Config) -> dict[str, str]:
    calibration = config.calibration_parameters
    ignored: dict[str, str] = {}
    calibrates_on = () if config.uses_random_data else calibration.cal_data_dir
    evaluates_on = config.evaluation_parameters.data_dir
    if not any(map(is_text, (*calibrates_on, *evaluates_on))):
        ignored["tokenizer"] = "neither cal_data_dir nor data_dir is a text file"
    may_be_sound = not (config.reads_images or all(map(is_text, calibrates_on)))
    if not may_be_sound and all(map(is_text, evaluates_on)):
        ignored["sample_rate"] = "neither cal_data_dir nor data_dir holds sound files"
    has_rate = bool(config.preprocess_parameters.sample_rate)
    if "sample_rate" in ignored or not has_rate:
        reason = "it cuts sound files, which need sample_rate and a folder of them"
        ignored |= dict.fromkeys(("frame_length", "frame_step"), reason)
    reads_sequences = any(map(is_text, calibrates_on)) or (may_be_sound and has_rate)
    if any(map(is_text, calibrates_on)):
        ignored["cal_data_type"] = "cal_data_dir holds sentences"
    if not config.reads_images:
        reason = "no images are read without src_dir or preprocess_on: true"
        may_evaluate_images = not all(map(is_text, evaluates_on))
        chain = () if may_evaluate_images else ("transformers", "read_mode")
        ignored |= dict.fromkeys(chain, reason)
        if not reads_sequences:
            ignored["max_samples"] = "it limits images, sentences and sound files, not tensors"
    elif not config.preprocess_parameters.transformers:
        ignored |= dict.fromkeys(("read_mode", "cal_data_normalized"), "there are no transformers")
    if calibration.preprocess_on:
        ignored["cal_data_type"] = "preprocess_on is true, so cal_data_dir holds images"
    if calibration.calibration_type == "skip":
        reason = "calibration_type is skip, so the samples are random"
        ignored |= dict.fromkeys(("cal_data_dir", "src_dir", "cal_data_type"), reason)
    return ignored


def _evaluation(config: Config) -> dict[str, str]:
    settings, ignored = config.evaluation_parameters, {}
    if settings.metric == "detections":
        ignored["labels"] = "detections compares with the float model's boxes, unlike map"
    if not settings.data_dir:
        ignored["labels"] = "there is no data_dir to evaluate on"
    for key, readers in _READ_BY.items():
        if settings.metric and settings.metric not in readers:
            ignored[key] = f"metric is {settings.metric}; it is for {', '.join(readers)}"
    if config.uses_random_data and not settings.data_dir:
        reason = "calibration_type is skip, and random samples hold no decisions"
        ignored |= dict.fromkeys(("metric", "min_agreement", *_READ_BY), reason)
    return ignored


def _quantization(config: Config) -> dict[str, str]:
    model, calibration = config.model_parameters, config.calibration_parameters
    settings, method, ignored = config.quantization_parameters, calibration.calibration_type, {}
    if model.march and config.target_name != "bpu":
        ignored["march"] = f"target is {model.target}"
    if method not in ("max", "percentile") and not calibration.quant_config:
        ignored["max_percentile"] = "calibration_type is neither max nor percentile"
    if settings.effort != "fast" and method in ("skip", "load"):
        ignored["effort"] = f"calibration_type {method} leaves nothing to search"
    elif settings.effort != "fast" and "run_fast" in calibration.optimization:
        ignored["effort"] = "optimization has run_fast"
    if calibration.per_channel and method == "load":
        ignored["per_channel"] = "calibration_type load keeps the trained scales"
    if settings.effort == "fast" and method == "mix":
        ignored["calibration_type"] = "mix needs a search, and effort is fast"
    if settings.quant_type == "dynamic" and method not in ("skip", "load"):
        ignored["calibration_type"] = "quant_type is dynamic, so ranges are found at run time"
    if settings.plan:
        ignored |= dict.fromkeys(_DECIDED_BY_A_PLAN, "plan replays saved choices")
        if method in ("skip", "load"):  # these say where the scales come from
            del ignored["calibration_type"]
    if not config.is_integer:
        still_work = {"exclude", "run_on_cpu", *["calibration_type"] * (method == "skip")}
        keys = (key for key in (*_DECIDED_BY_A_PLAN, "plan") if key not in still_work)
        ignored = {key: why for key, why in ignored.items() if key == "march"}
        ignored |= dict.fromkeys(keys, f"precision is {settings.precision}")
    return ignored
