"""Matching the config's input keys with the inputs that the model declares."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from quantline.config.consistency import item_for
from quantline.config.schema import Config
from quantline.config.values import if_decimal_comma
from quantline.data.limits import require_affordable, require_batch
from quantline.errors import QuantlineError, did_you_mean
from quantline.signature import InputSpec, Shape, fits, layout_of, shape_text


class _Mismatch(Exception):
    """A key that does not fit the model. Its arguments are the key and a message."""


def resolve_inputs(
    config: Config, declared: Sequence[InputSpec], unfed: Collection[str] = ()
) -> list[InputSpec]:
    """Return the model's inputs as configured, in the order of `input_name`.

    No samples feed the `unfed` ones, so the keys with a value for each input may leave them out.
    """
    ordered = _in_config_order(config, declared, unfed)
    _check_counts(config, ordered, [spec for spec in ordered if spec.name not in unfed])
    resolved, problems, shapes = [], [], config.input_parameters.input_shape
    for index, spec in enumerate(ordered):
        try:
            is_fed = spec.name not in unfed
            fixed = item_for(shapes, index) if is_fed or len(shapes) > 1 else None
            sized = replace(spec, shape=_shape(spec, fixed))
            resolved.append(_resolve(config, index, sized) if is_fed else sized)
        except _Mismatch as mismatch:
            problems.append(config.about(*mismatch.args))
    if problems:
        raise QuantlineError("\n".join(problems))
    _check_sizes(config, [spec for spec in resolved if spec.name not in unfed])
    return resolved + [spec for spec in declared if spec not in ordered]


def _check_sizes(config: Config, inputs: Sequence[InputSpec]) -> None:
    batch, reading = config.input_parameters.input_batch, config.preprocess_parameters
    joins_files = config.reads_images or reading.tokenizer or reading.sample_rate
    for spec in inputs:
        with config.blaming("input_shape" if config.is_set("input_shape") else "onnx_model"):
            require_affordable(spec.name, spec.shape)
            if joins_files and spec.shape and len(spec.shape) > 1:
                require_batch(spec.shape[0] or 1)
        with config.blaming("input_batch"):
            require_batch(batch)
            if batch > 1 and spec.shape:
                require_affordable(spec.name, (batch, *spec.shape[1:]))


def _in_config_order(
    config: Config, declared: Sequence[InputSpec], unfed: Collection[str]
) -> list[InputSpec]:
    by_name, keys = {spec.name: spec for spec in declared}, config.input_parameters
    lists_all = len(declared) in map(len, keys.per_input.values())
    names = keys.input_name or [name for name in by_name if lists_all or name not in unfed]
    listed = f"Its inputs are: {'; '.join(by_name)}."
    problems = [
        f"the model has no input {name!r}.{did_you_mean(name, by_name)} {listed}"
        for name in names
        if name not in by_name
    ] or [
        f"the input {name!r} is left out. Add it, with its samples."
        for name in by_name
        if name not in names and name not in unfed
    ]
    if problems:
        raise QuantlineError("\n".join(config.about("input_name", text) for text in problems))
    return [by_name[name] for name in names]


def _check_counts(config: Config, listed: Sequence[InputSpec], inputs: Sequence[InputSpec]) -> None:
    per_input = dict.fromkeys(config.input_parameters.per_input, listed)
    per_input |= dict.fromkeys(("cal_data_dir", "cal_data_type"), inputs)
    problems = [
        config.about(
            key,
            f"{count} given for the model's {len(specs)} input(s): "
            f"{'; '.join(spec.name for spec in specs)}. Give one for each input, separated by `;`.",
        )
        for key, specs in per_input.items()
        if (count := len(config.value(key))) not in (0, 1, len(specs))  # type: ignore[arg-type]
    ]
    if config.preprocess_parameters.src_dir and len(inputs) > 1:
        message = "this feeds one input only. Fill each cal_data_dir yourself."
        problems.append(config.about("src_dir", message))
    if problems:
        raise QuantlineError("\n".join(problems))


def _shape(spec: InputSpec, fixed: Shape | None) -> Shape | None:
    if fixed is None or (fixed, spec.shape) == ((1,), ()):
        return spec.shape
    if spec.shape is not None and len(fixed) == len(spec.shape):
        fixed = tuple(size or own for size, own in zip(fixed, spec.shape, strict=True))
    if spec.shape is not None and not fits(fixed, spec.shape):
        raise _Mismatch(
            "input_shape",
            f"{shape_text(fixed)} does not fit {spec.name!r}, which is {shape_text(spec.shape)}. "
            "Only dynamic axes (?) can be set; for another size, export the model again.",
        )
    return fixed


def _resolve(config: Config, index: int, spec: InputSpec) -> InputSpec:
    keys = config.input_parameters
    shape = _one_of_a_batch(spec.shape, spec.name, keys.input_batch)
    train_type = item_for(keys.input_type_train, index) or "featuremap"
    runtime_type = item_for(keys.input_type_rt, index) or train_type
    layout = item_for(keys.input_layout_train, index) or layout_of(shape)
    runtime_layout = item_for(keys.input_layout_rt, index) or layout
    norm = item_for(keys.norm_type, index) or "data_mean_and_scale"
    if keys.has_images and train_type == "featuremap":  # a lone value is meant for the images
        lone = [k for k in ("mean_value", "scale_value", "std_value") if len(getattr(keys, k)) == 1]
        keys = keys.model_copy(update=dict.fromkeys(lone, ()))
    std = item_for(keys.std_value, index) or ()
    scale = item_for(keys.scale_value, index) or tuple(1 / value for value in std)
    spec = replace(
        spec,
        shape=shape,
        train_type=train_type,
        runtime_type=runtime_type,
        train_layout=layout,
        runtime_layout=layout if runtime_type == "nv12" else runtime_layout,
        video_range=item_for(keys.input_space_and_range, index) == "bt601_video",
        mean=(item_for(keys.mean_value, index) or ()) if "mean" in norm else (),
        scale=scale if "scale" in norm else (),
    )
    if (spec.mean or spec.scale) and _samples_are_normalized(config):
        spec = replace(spec, samples_are_normalized=True)
    _check_layout(spec)
    _check_channel_values(spec, "mean_value", spec.mean)
    written = (std or scale) if spec.scale else ()  # only these show a decimal comma
    _check_channel_values(spec, "std_value" if std else "scale_value", written)
    return spec


def _one_of_a_batch(shape: Shape | None, name: str, batch: int) -> Shape | None:
    if batch == 1:
        return shape
    if not shape or shape[0] not in (1, None):
        raise _Mismatch(
            "input_batch",
            f"this needs inputs whose first axis is 1, but {name!r} is "
            f"{'of unknown shape' if shape is None else shape_text(shape)}. "
            "Remove the key, or start input_shape with 1.",
        )
    return 1, *shape[1:]


def _samples_are_normalized(config: Config) -> bool:
    """Follow cal_data_normalized; unset, it holds for nash chips, whose toolchain expects it."""
    if config.reads_images and not config.preprocess_parameters.transformers:
        return False
    is_nash = config.target_name == "bpu" and "nash" in (config.model_parameters.march or "")
    stated = config.calibration_parameters.cal_data_normalized
    return is_nash and not config.reads_images if stated is None else stated


def _check_layout(spec: InputSpec) -> None:
    if not spec.is_image and not spec.runtime_order:
        return
    if spec.shape is None or len(spec.shape) != 4:
        raise _Mismatch(
            "input_type_train" if spec.is_image else "input_layout_rt",
            f"this needs an input of four axes, which {spec.name!r} is not. "
            "Remove the key, or set input_shape if the model declares no shape.",
        )
    channels = 1 if spec.train_type == "gray" else 3
    if spec.is_image and spec.shape[spec.channel_axis] not in (None, channels):
        raise _Mismatch(
            "input_type_train",
            f"{spec.train_type} has {channels} channel(s), but {spec.name!r} is "
            f"{shape_text(spec.shape)} in {spec.train_layout}. "
            "Correct this key or input_layout_train.",
        )
    sides = spec.shape[2:] if spec.train_layout == "NCHW" else spec.shape[1:3]
    if spec.runtime_type == "nv12" and any(side and side % 2 for side in sides):
        raise _Mismatch(
            "input_type_rt",
            f"nv12 needs an even height and width, but {spec.name!r} is {shape_text(spec.shape)}. "
            "Use yuv444, or export the model at an even size.",
        )


def _check_channel_values(spec: InputSpec, key: str, values: Sequence[float]) -> None:
    if values and spec.dtype.kind != "f":
        raise _Mismatch(key, f"{spec.name!r} takes {spec.dtype}, not floats. Leave it unset there.")
    if len(values) <= 1:
        return
    channels = spec.shape[spec.channel_axis] if spec.shape and len(spec.shape) > 1 else 1
    if spec.is_image:
        channels = 1 if spec.train_type == "gray" else 3
    if channels not in (None, len(values)):
        raise _Mismatch(
            key,
            f"{len(values)} values for the {channels} channel(s) of {spec.name!r} in "
            f"{spec.train_layout}. Give one for each channel, or one for all."
            + if_decimal_comma(values),
        )
