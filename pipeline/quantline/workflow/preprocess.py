"""The preprocess stage: writes samples from images if asked, then checks and splits all samples."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from quantline.config.consistency import item_for
from quantline.config.plugins import is_reference, source_digest
from quantline.config.schema import Config
from quantline.data.archive import Archives
from quantline.data.checks import check_samples
from quantline.data.dataset import STRETCHED, Dataset, ReadOptions
from quantline.data.limits import require_affordable
from quantline.data.listing import Listing, input_folders, list_images, list_sequences, list_tensors
from quantline.data.random import random_shape, random_sources
from quantline.data.samples import Sample, Split, batches, in_batches, split_samples, typical_first
from quantline.data.steps import Stepping
from quantline.data.tokens import is_cache_flag
from quantline.data.writer import SampleFolder
from quantline.errors import QuantlineError, advising
from quantline.files import digest, file_digest, shown
from quantline.signature import InputSpec, shape_text
from quantline.workflow.cache import Outcome, code_digest
from quantline.workflow.request import Context, Request


@dataclass(frozen=True)
class Preprocessed:
    inputs: Sequence[InputSpec]  # with the samples' sizes, if the target needs fixed ones
    samples: Split
    sample_notes: Sequence[str]  # what is wrong with the samples
    batch: int = 1  # how many of the user's files, rows or sentences a fixed batch joins
    others: Sequence[InputSpec] = ()  # as in `Ports`, and with fixed sizes like `inputs`


def preprocess(context: Context, request: Request) -> tuple[Preprocessed, Outcome]:
    is_random = request.config.uses_random_data
    with advising(request.advice):
        split, notes, outcome = (
            _draw_samples(request) if is_random else _read_samples(context, request)
        )
    outcome.warnings += () if is_random else _steady_inputs(request, split)
    inputs, joined = list(request.inputs), _joined_in_a_sample(request, split)
    for index, spec in enumerate(inputs if request.target.static_graph else ()):
        if spec.shape is None or None in spec.shape:
            shape = _only_shape(spec, split, request.target.name)
            inputs[index] = replace(spec, shape=shape)
            outcome.warnings.append(
                f"{request.target.name} needs fixed shapes, so {spec.name} is {shape_text(shape)}, "
                "as in the samples. Set input_shape to confirm that."
            )
    others = request.ports.others
    if others and request.target.static_graph:
        step = split.fit[0].first_step()
        others = [replace(s, shape=step[s.name].shape) if s.name in step else s for s in others]
    if (batch := request.config.input_parameters.input_batch) > 1:
        with request.config.blaming("input_batch"):  # only a sample tells the dynamic sizes
            for name, array in split.fit[0].feed().items():
                require_affordable(name, (batch, *array.shape[1:]))
        split = in_batches(split, batch)
    return Preprocessed(tuple(inputs), split, tuple(notes), joined, tuple(others)), outcome


def _joined_in_a_sample(request: Request, split: Split) -> int:
    if request.config.preprocess_parameters.src_dir and not request.config.uses_random_data:
        # Each written file holds a whole batch of the user's images.
        return read_options(request).image_reader(request.inputs[0]).batch_size
    return max((len(paths) for _, paths in split.fit[0].parts[0]), default=1)


def list_samples(config: Config, inputs: Sequence[InputSpec], archives: Archives) -> list[Listing]:
    """List the files that the calibration samples come from, for each input."""
    images = config.preprocess_parameters
    given = [images.src_dir] if images.src_dir else config.calibration_parameters.cal_data_dir
    folders = list(map(archives.folder, given))
    if not config.reads_images and (sequences := list_sequences(folders, images.max_samples)):
        return [sequences] * len(inputs)
    if len(folders) == 1 and not images.src_dir and inputs:
        folders = input_folders(folders[0], [spec.name for spec in inputs])
    if config.reads_images:
        return [list_images(folder, images.max_samples) for folder in folders]
    return [list_tensors(folder) for folder in folders]


def sample_names(split: Split) -> list[object]:
    """Return all that a report may call the samples by. Their digests hold only their values."""
    return [(s.path.name, [(item.name, item.text) for item in s.items]) for s in split.all()]


def preprocessing_key(config: Config) -> object:
    """Return all that decides how a file becomes a sample, for data that is not read ahead."""
    settings = config.preprocess_parameters
    own = [step.name for step in settings.transformers if is_reference(step.name)]
    read = settings.model_dump(mode="json"), config.input_parameters.state
    return read, [source_digest(name, config.folder) for name in own]


def read_options(request: Request, for_calibration: bool = False) -> ReadOptions:
    """`cal_data_type` is binding for calibration. Other data may have a type of its own."""
    config, images = request.config, request.config.preprocess_parameters
    raw_types = config.calibration_parameters.cal_data_type
    return ReadOptions(
        images.read_mode,
        lambda: [call.build(config.folder) for call in images.transformers],
        [item_for(raw_types, index) for index in range(len(request.inputs))],
        raw_types_may_differ=not for_calibration,
        tokenizer=images.tokenizer,
        sample_rate=images.sample_rate,
        one_length=request.target.static_graph or config.input_parameters.input_batch > 1,
        states=request.ports.states,
        cache_flag=next(filter(is_cache_flag, request.ports.others), None),
        frame_length=images.frame_length,
        frame_step=images.frame_step,
    )


def _steady_inputs(request: Request, split: Split) -> Iterator[str]:
    """Suggest input_values for each input that picks a branch, and is the same in all samples."""
    for spec in request.inputs:
        if spec.name in request.deciding_inputs and None not in (spec.shape or ()):
            sources = (source for sample in split.all() for source in sample.parts[0])
            arrays = (r.read(paths) for r, paths in sources if r.spec.name == spec.name)
            first = next(arrays).astype(spec.dtype).ravel()
            if first.size and all((array == first[0]).all() for array in chain([first], arrays)):
                setting = json.dumps({spec.name: first[0].item()}, ensure_ascii=False)
                yield (
                    f"{spec.name!r} picks a branch of the model, and is the same in all samples. "
                    f"If it always is, set `input_values: {setting}`. The other branch is then "
                    "dropped, which makes the model smaller and faster."
                )


def _only_shape(spec: InputSpec, split: Split, target_name: str) -> tuple[int, ...]:
    shapes = {
        step[spec.name].shape
        for sample in split.all()
        for step in sample.stepping.steps(sample.original_feeds()[0])
    }
    if len(shapes) > 1:
        raise QuantlineError(
            f"{target_name} needs fixed shapes, but the samples of {spec.name!r} differ in size. "
            "Give them one size."
        )
    return shapes.pop()


def _draw_samples(request: Request) -> tuple[Split, list[str], Outcome]:
    drawn = enumerate(random_sources(request.inputs))
    stepping = Stepping(request.ports.states)
    samples = [
        Sample([part], digest(request.inputs, n) + stepping.digest_suffix, (), stepping)
        for n, part in drawn
    ]
    warnings = [
        f"{spec.name} has dynamic axes, so its random samples are "
        f"{shape_text(random_shape(spec))}. Set input_shape for another size."
        for spec in request.inputs
        if spec.shape is None or None in spec.shape[1:]
    ]
    outcome = Outcome(summary=f"{len(samples)} random samples", warnings=warnings)
    return split_samples({sample.digest: sample for sample in samples}), [], outcome


def _read_samples(context: Context, request: Request) -> tuple[Split, list[str], Outcome]:
    images = request.config.preprocess_parameters
    folders = request.config.calibration_parameters.cal_data_dir
    warnings = list(dict.fromkeys(n for listing in request.sample_files for n in listing.notes))
    columns = [listing.files for listing in request.sample_files]
    options, cached = read_options(request, for_calibration=True), False
    if images.src_dir:
        spec = request.inputs[0]
        raw_type = options.raw_types[0] or ("float32" if spec.is_image else spec.dtype.name)
        written, cached = _write_samples(context, request, options, raw_type)
        columns = [written]
        options = replace(options, raw_types=[None if written[0].suffix == ".npy" else raw_type])
        if others := len(list_tensors(folders[0]).files) - len(written):
            warnings.append(f"{others} other file(s) in cal_data_dir are kept, but not used.")
        warnings += [STRETCHED] * (not images.transformers)
    dataset = Dataset(request.inputs, columns, options)
    samples = dataset.calibration_samples()
    checked = check_samples(samples, context.progress)
    split = split_samples(checked.samples)
    if dataset.has_sequences:
        split, folders = typical_first(split, checked.sizes), folders[:1]
        if request.config.is_set("cal_data_type") and not dataset.sentences:
            message = "no effect, because cal_data_dir holds sound files."
            warnings.append(request.config.about("cal_data_type", message))
    elif not request.config.reads_images:
        warnings += _unused_sound_keys(request.config)
    place = f"{'written to' if images.src_dir else 'in'} {'; '.join(map(shown, folders))}"
    outcome = Outcome(
        summary=f"{len(checked.samples)} samples {place}",
        warnings=warnings + dataset.notes + checked.notes,
        cached=cached,
    )
    return split, checked.notes, outcome


def _unused_sound_keys(config: Config) -> list[str]:
    """Warn of keys that the config alone could not tell to be idle, now that tensors are found."""
    if not config.preprocess_parameters.sample_rate:
        return []
    for_sound = ("sample_rate", "frame_length", "frame_step")
    keys = ("max_samples", *for_sound * (not config.evaluation_parameters.data_dir))
    message = "no effect, because cal_data_dir holds no sound files."
    return [config.about(key, message) for key in keys if config.is_set(key)]


def _write_samples(
    context: Context, request: Request, options: ReadOptions, raw_type: str
) -> tuple[list[Path], bool]:
    """Return the written files, and whether they were up to date already."""
    config, spec, images = request.config, request.inputs[0], request.sample_files[0].files
    settings = config.preprocess_parameters
    folder = SampleFolder(config.calibration_parameters.cal_data_dir[0])
    recipe = digest(
        code_digest(),
        [(path.name, file_digest(path)) for path in images],
        settings.model_dump(mode="json", include={"read_mode", "transformers"}),
        [source_digest(s.name, config.folder) for s in settings.transformers if ":" in s.name],
        (spec.shape, spec.train_type, spec.train_layout, raw_type),
    )
    cached = not context.cache.force and folder.holds(recipe)
    if not cached:
        reader = options.image_reader(spec)
        folder.write(reader, batches(images, reader.batch_size), raw_type, recipe, context.progress)
    return folder.files, cached
