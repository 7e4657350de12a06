"""What `init` and `check MODEL` do: the jobs that need no calibration."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import onnx_ir as ir

from quantline.config.schema import PreprocessParameters
from quantline.config.starter import StarterData, starter_config
from quantline.data.archive import Archives
from quantline.data.checks import check_samples
from quantline.data.dataset import Dataset, ReadOptions
from quantline.data.decoding import read_rgb
from quantline.data.listing import (
    holds_images,
    input_folders,
    list_images,
    list_sequences,
    list_tensors,
    text_files,
)
from quantline.data.numpy_files import form_of
from quantline.data.sentences import is_place
from quantline.data.sounds import fixed_length, usual_rate
from quantline.data.steps import State
from quantline.data.tokens import is_cache_flag, token_roles
from quantline.errors import QuantlineError, advising
from quantline.files import shown, write_atomically
from quantline.graph.control_flow import flattened, is_entry
from quantline.graph.editing import name_of
from quantline.graph.interface import declared_inputs, fix_shapes, is_quantized, require_float32
from quantline.graph.io import load_model
from quantline.graph.retype import widen_float16
from quantline.graph.standardize import as_runnable, standardize, with_opset
from quantline.graph.state import cache_pairs, likely_state
from quantline.parallel import ordered_map
from quantline.prepare.simplify import simplified
from quantline.prepare.unfusing.rewrite import require_plain_layout, unfuse
from quantline.progress import Progress
from quantline.quantize.placement import place
from quantline.quantize.plan import Choices, NodePlan
from quantline.runtime.registry import get_runtime, own_runtime
from quantline.signature import InputSpec
from quantline.targets.conformance import unsupported, violations
from quantline.targets.schema import load_target
from quantline.verify.parsers import ask_tensorrt
from quantline.workflow.state import with_batch_axes


def write_starter_config(model_path: Path, data: Path | None, output: Path) -> list[str]:
    """Write a first config for a model, and return what the user has to do next."""
    if output.exists():
        raise QuantlineError(f"{shown(output)} exists, and is kept. Choose another name with -o.")
    model = _float_model(model_path)
    inputs = declared_inputs(model, model_path)
    caches = cache_pairs(model)
    state = {} if caches else likely_state(model)
    unfed = {*caches.values(), *state.values(), *(s.name for s in inputs if is_cache_flag(s))}
    fed = [spec for spec in inputs if spec.name not in unfed]
    found = replace(_examined(data, model_path, fed) if data else StarterData(None), state=state)
    needs_sizes = False
    if data and state and not (found.tokenizer or found.sample_rate or found.has_images):
        sequenced = with_batch_axes(model, fed, state.values())
        found = replace(found, are_sequences=_holds_sequences(data, inputs, sequenced, state))
    inputs = fed if found.tokenizer or found.sample_rate or found.are_sequences else inputs
    text = starter_config(model_path, inputs, found, _likely_metric(model, found), output.parent)
    if found.has_images and "\n  input_type_train" not in text:
        raise QuantlineError(
            f"{shown(data or output)} holds images, but {shown(model_path)} does not take one "
            "image of 1 or 3 channels. Give a folder of .npy files."
        )
    if data and not (found.tokenizer or found.sample_rate or found.are_sequences):
        needs_sizes = not _try_samples(data, inputs, found.has_images)
    write_atomically(output, text)
    steps = [] if data else ["Put 20 to 100 samples in calibration_data, or change cal_data_dir."]
    if needs_sizes:
        steps.append("Put sizes in place of ? in input_shape: raw files do not state theirs.")
    if found.has_images:
        steps.append("Check input_type_train, mean_value and std_value: they are guesses.")
    if found.tokenizer and not found.tokenizer.is_file():
        steps.append("Put the model's tokenizer.json beside it, or change tokenizer.")
    if found.sample_rate:
        steps.append(
            f"Check that the model was trained on {found.sample_rate} Hz, as sample_rate says."
        )
    if found.sample_rate and state:
        steps.append("Check state, and set frame_length and frame_step as your application does.")
    if found.are_sequences:
        steps.append("Check state: its pairs are guesses.")
    return [*steps, f"quantline convert {shown(output)}"]


def _examined(data: Path, model_path: Path, inputs: Sequence[InputSpec]) -> StarterData:
    """Find out what `data` holds, and refuse sentences or sounds that the model cannot take."""
    with Archives() as archives:
        if len(texts := text_files(archives.folder(data))) > 1:
            raise QuantlineError(
                f"{shown(data)} holds several text files: {', '.join(t.name for t in texts)}. "
                "Give the one with the sentences."
            )
        data = data / texts[0].name if texts else data
        if not (sequences := list_sequences([archives.folder(data)])):
            return StarterData(data, has_images=holds_images(archives.folder(data)))
        if not is_place(sequences.files[0]):
            rate = usual_rate(sequences.files)
            return StarterData(data, sample_rate=rate, frame_length=fixed_length(inputs))
    token_roles(inputs)
    # A model from the Hugging Face hub lies in onnx/, one folder below its tokenizer.
    near = [path.absolute().parent for path in (model_path, data)]
    places = [folder / "tokenizer.json" for folder in (*near, *(f.parent for f in near))]
    return StarterData(data, tokenizer=next(filter(Path.is_file, places), places[0]))


def _holds_sequences(
    data: Path, inputs: Sequence[InputSpec], fed: Sequence[InputSpec], state: Mapping[str, str]
) -> bool:
    """Tell sequences from single steps, which hold the state too. Refuse what is neither."""
    try:
        _try_samples(data, inputs, has_images=False)
    except QuantlineError as error:
        with advising([f"Nor does it hold single steps with their state: {error}"]):
            return _try_samples(data, fed, False, tuple(starmap(State, state.items())))
    return False


def _try_samples(
    data: Path, inputs: Sequence[InputSpec], has_images: bool, states: tuple[State, ...] = ()
) -> bool:
    """Refuse the files that `check` would. Return False if they need `input_shape` to be read."""
    with Archives() as archives:
        folder = archives.folder(data)
        if has_images:
            images = list_images(folder, PreprocessParameters().max_samples).files
            list(ordered_map(lambda path: read_rgb(path).size, images))
            return True
        folders = input_folders(folder, [spec.name for spec in inputs])
        columns = [list_tensors(folder).files for folder in folders]
        for spec, files in zip(inputs, columns, strict=True):
            if (spec.shape is None or None in spec.shape[1:]) and form_of(files[0]) == "raw":
                return False
        dataset = Dataset(
            inputs, columns, ReadOptions("", list, [None] * len(inputs), states=states)
        )
        check_samples(dataset.calibration_samples(), Progress())
    return True


def _likely_metric(model: ir.Model, data: StarterData) -> str:
    """Suggest a task from the first output, for the user to confirm."""
    output = model.graph.outputs[0]
    has_steps = len(output.shape or ()) == 3
    if data.tokenizer and cache_pairs(model):
        return "perplexity"
    if data.tokenizer and "logit" not in (output.name or "").lower():
        return "embedding"
    if has_steps and (data.tokenizer or data.sample_rate):
        return "tokens" if data.tokenizer else "ctc"
    return "top1"


def check_model(model_path: Path, target_name: str) -> tuple[bool, list[str]]:
    """Return whether the model is quantized, and what the target's runtime would not take of it."""
    target, model = load_target(target_name), load_model(model_path)
    if not is_quantized(model):
        return False, []
    faults, label = violations(model, target), shown(model_path)
    if faults:
        return True, faults
    if target.backend == "tensorrt":
        return True, ask_tensorrt(model)[1]
    if runtime := own_runtime(target, None) or (target.runs_in_onnxruntime and get_runtime()):
        runtime.open(as_runnable(model, model_path), label)
    return True, []


def preview_placement(model_path: Path, target_name: str) -> tuple[dict[str, NodePlan], list[str]]:
    """Return each node's precision before any search, and the operators that the target lacks."""
    target, model = load_target(target_name), _float_model(model_path)
    get_runtime().open(model, shown(model_path), optimize=False)
    fix_shapes(model, declared_inputs(model, model_path))
    target = target.but(integer_only=target.integer_only or target.prefers_integers)
    model = simplified(
        with_opset(model, target.min_opset),
        target.fusion_limit,
        integer_operators=target.operators if target.integer_only else None,
    )
    # A conversion mends its versions, its bytes and its float nodes where it can.
    lenient = {"max_opset": None, "max_ir_version": None, "bytes_at_ports_only": False}
    lacked = unsupported(model, target.but(prefers_integers=False, **lenient))
    model = flattened(model)
    planned = place(model, target, Choices()).nodes
    return {name_of(n): planned[name_of(n)] for n in model.graph if not is_entry(n)}, lacked


def _float_model(path: Path) -> ir.Model:
    model = load_model(path)
    require_plain_layout(model, path)
    standardize(model)
    widen_float16(model)
    require_float32(model, path)
    return unfuse(model).model
