"""The text of a first config for a model."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quantline.signature import InputSpec, layout_of, shape_text


@dataclass(frozen=True)
class StarterData:
    """The user's samples. With none of the other fields set, they are tensors."""

    path: Path | None
    has_images: bool = False
    tokenizer: Path | None = None
    sample_rate: int | None = None
    state: Mapping[str, str] = field(default_factory=dict)  # that the model seems to have
    frame_length: int | None = None  # if the model fixes it
    are_sequences: bool = False  # of tensors, which then hold no state


def starter_config(
    model: Path, inputs: Sequence[InputSpec], data: StarterData, metric: str, folder: Path
) -> str:
    """Return a commented config. Its paths start at `folder`, where it will be saved."""
    is_picture = len(inputs) == 1 and _channels(inputs[0]) in (1, 3)
    lines = [
        "# Convert with: quantline convert <this file>. Relative paths start at its folder.",
        "# For completion in editors, run `quantline schema > schema.json` here, and make the",
        "# first line a comment that reads `yaml-language-server: $schema=schema.json`.",
        "",
        "model_parameters:",
        f"  onnx_model: {_path(model, folder)}",
        "  target: cpu",
        "  working_dir: model_output",
        f"  output_model_file_prefix: {_quoted(model.stem)}",
        "",
        "input_parameters:",
        f"  input_name: [{', '.join(_quoted(spec.name) for spec in inputs)}]",
        *(f"  # {_quoted(spec.name)} is {spec.dtype}, {_shape(spec)}" for spec in inputs),
    ]
    if all(spec.shape for spec in inputs):
        lines += [
            "  # Put sizes in place of ? to fix dynamic axes. Raw samples need all but the first.",
            f"  input_shape: {_quoted('; '.join(map(_shape, inputs)))}",
        ]
    if data.state:  # tensors may as well be single steps, which hold the state themselves
        is_needed = data.sample_rate or data.tokenizer or data.are_sequences
        lines += [
            "  # CHECK IT: each of these outputs seems to feed that input on the next step.",
            f"  {'# ' * (not is_needed)}state: {json.dumps(data.state)}",
        ]
    if is_picture:
        lines += _image_lines(inputs[0], data.has_images)
    if data.tokenizer:
        lines += ["", "preprocess_parameters:", f"  tokenizer: {_path(data.tokenizer, folder)}"]
    if data.sample_rate:
        lines += [
            "",
            "preprocess_parameters:",
            "  # CHECK IT: this is the files' rate, and it must be the one used in training.",
            f"  sample_rate: {data.sample_rate}",
        ]
    if data.sample_rate and data.state:
        lines += [
            "  # The samples of sound that one step takes, and those from its start to the next.",
            f"  frame_length: {data.frame_length or ''}".rstrip(),
            "  frame_step:  # as frame_length, unless the frames overlap",
        ]
    lines += ["", "calibration_parameters:", *_data_lines(inputs, data, folder)]
    lines += [
        "",
        "quantization_parameters:",
        "  effort: default  # fast, default or max",
        "  # min_sqnr_db: 20  # exit 3 below it",
        "  # exclude: [Softmax]  # names, globs or operator types to leave in float",
        "",
        "evaluation_parameters:",
        "  # The task whose decisions must be kept: top1, top5, binary, embedding, tokens, ctc,",
        "  # perplexity, masks or detections.",
        f"  # metric: {metric}",
    ]
    return "\n".join(lines) + "\n"


def _image_lines(spec: InputSpec, active: bool) -> list[str]:
    is_gray, layout = _channels(spec) == 1, layout_of(spec.shape)
    mean, std = ("0", "255") if is_gray else ("123.675 116.28 103.53", "58.395 57.12 57.375")
    keys = [
        f"input_type_train: {'gray' if is_gray else 'rgb  # or bgr'}",
        f"input_layout_train: {layout}",
        *([] if is_gray else ["input_type_rt: rgb  # or bgr, yuv444, nv12"]),
        f"mean_value: {mean}",
        f"std_value: {std}",
    ]
    usual = "0-1 pixels" if is_gray else "the ImageNet convention"
    return [
        "  # With these keys the model takes uint8 pixels and normalizes them itself.",
        f"  # CHECK THEM: a model does not say how it was trained, and they assume {usual}.",
        *(f"  {key}" if active else f"  # {key}" for key in keys),
    ]


def _data_lines(inputs: Sequence[InputSpec], data: StarterData, folder: Path) -> list[str]:
    key = f"  cal_data_dir: {_path(data.path, folder) if data.path else 'calibration_data'}"
    if data.tokenizer or data.sample_rate:
        holds = "sentences" if data.tokenizer else "sound files"
        return [f"  # 20 or more {holds}. max_samples limits how many are read.", key]
    holds = "images" if data.has_images else "samples, one .npy, .npz or raw file each"
    lines = [f"  # 20 to 100 {holds}."]
    if len(inputs) > 1:
        advice = "Use a subfolder named after each input, or .npz files keyed by input name."
        lines.append(f"  # {advice}")
    lines.append(key)
    if data.has_images:
        advice = "stretches them; a `transformers` list is more faithful"
        lines.append(f"  preprocess_on: true  # {advice}")
    return lines


def _channels(spec: InputSpec) -> int | None:
    if spec.shape is None or len(spec.shape) != 4:
        return None
    return spec.shape[1 if layout_of(spec.shape) == "NCHW" else 3]


def _shape(spec: InputSpec) -> str:
    return "of any shape" if spec.shape is None else shape_text(spec.shape)


def _path(path: Path, folder: Path) -> str:
    try:
        return _quoted(Path(os.path.relpath(path.absolute(), folder.absolute())).as_posix())
    except ValueError:  # another drive
        return _quoted(path.absolute().as_posix())


def _quoted(text: str) -> str:
    """Quote text for YAML, which reads JSON strings."""
    return json.dumps(text, ensure_ascii=not text.isprintable())
