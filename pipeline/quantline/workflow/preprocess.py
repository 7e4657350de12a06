"""preprocess: writes samples from images if asked, then checks and splits all samples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantline.config.consistency import item_for
from quantline.config.plugins import source_digest
from quantline.config.schema import Config
from quantline.data.checks import check_samples
from quantline.data.images import ImageReader
from quantline.data.listing import Listing, input_folders, list_images, list_tensors, pair_up
from quantline.data.random import random_shape, random_sources
from quantline.data.samples import Sample, Sources, in_batches, split_samples
from quantline.data.tensors import TensorReader
from quantline.data.writer import SampleFolder
from quantline.errors import QuantlineError
from quantline.files import digest, file_digest, shown
from quantline.signature import InputSpec, shape_text
from quantline.workflow.cache import Outcome, code_digest
from quantline.workflow.request import Job


def list_folders(job: Job) -> list[Listing]:
    """The files that the samples come from, for each input."""
    images = job.config.preprocess_parameters
    given = [images.src_dir] if images.src_dir else job.config.calibration_parameters.cal_data_dir
    folders = list(map(job.archives.folder, given))
    if len(folders) == 1 and not images.src_dir and job.inputs:
        folders = input_folders(folders[0], [spec.name for spec in job.inputs])
    if job.config.reads_images:
        return [list_images(folder, images.max_samples) for folder in folders]
    return [list_tensors(folder) for folder in folders]


def preprocess(job: Job) -> Outcome:
    outcome = _draw_samples(job) if job.config.uses_random_data else _read_samples(job)
    if job.target.static_graph:
        outcome.warnings += _fix_axes(job)
    if (batch := job.config.input_parameters.input_batch) > 1:
        job.samples = in_batches(job.samples, batch)
    return outcome


def _fix_axes(job: Job) -> list[str]:
    """For a target without dynamic axes, the samples say what size is meant."""
    open_inputs = [spec for spec in job.inputs if spec.shape is None or None in spec.shape]
    warnings = []
    for spec in open_inputs:
        shapes = {
            reader.read(paths).shape
            for sample in job.samples.all()
            for reader, paths in sample.parts[0]
            if reader.spec.name == spec.name
        }
        if len(shapes) > 1:
            raise QuantlineError(
                f"{job.target.name} needs fixed shapes, but the samples of {spec.name!r} differ in "
                "size. Give them one size."
            )
        shape = shapes.pop()
        job.inputs[job.inputs.index(spec)] = replace(spec, shape=shape)
        warnings.append(
            f"{job.target.name} needs fixed shapes, so {spec.name} is {shape_text(shape)}, as in "
            "the samples. Set input_shape to confirm that."
        )
    return warnings


def _draw_samples(job: Job) -> Outcome:
    drawn = random_sources(job.inputs)
    samples = [Sample([sources], digest(job.inputs, n)) for n, sources in enumerate(drawn)]
    job.samples = split_samples({sample.digest: sample for sample in samples})
    warnings = [
        f"{spec.name} has dynamic axes, so its random samples are "
        f"{shape_text(random_shape(spec))}. Set input_shape for another size."
        for spec in job.inputs
        if spec.shape is None or None in spec.shape[1:]
    ]
    return Outcome(summary=f"{len(drawn)} random samples", warnings=warnings)


def _read_samples(job: Job) -> Outcome:
    config, calibration = job.config, job.config.calibration_parameters
    listings = list_folders(job)
    warnings = list(dict.fromkeys(note for listing in listings for note in listing.notes))
    files = [listing.files for listing in listings]
    raw_types: Sequence[str | None] = calibration.cal_data_type
    action, cached = "in", False
    if config.preprocess_parameters.src_dir:
        raw_type = item_for(raw_types, 0) or _written_type(job.inputs[0])
        written, cached = _write_samples(job, files[0], raw_type)
        files, raw_types, action = (
            [written],
            [raw_type] * (written[0].suffix != ".npy"),
            "written to",
        )
        if others := len(list_tensors(calibration.cal_data_dir[0]).files) - len(written):
            warnings.append(f"{others} other file(s) in cal_data_dir are kept, but not used.")

    if calibration.preprocess_on:
        sources = _image_sources(job, files)
    else:
        readers = [
            TensorReader(spec, files[index], item_for(raw_types, index), len(job.inputs) == 1)
            for index, spec in enumerate(job.inputs)
        ]
        warnings += [note for reader in readers for note in reader.notes]
        sources = [
            [(reader, (path,)) for reader, path in zip(readers, paths, strict=True)]
            for paths in pair_up(files)
        ]
    if config.reads_images and not config.preprocess_parameters.transformers:
        warnings.append(
            "Images were stretched to the input's size. "
            "Listing the transformers used in training is more faithful."
        )
    survey = check_samples(sources, job.progress)
    job.samples, job.sample_notes = split_samples(survey.samples), list(survey.notes)
    folders = "; ".join(map(shown, calibration.cal_data_dir))
    summary = f"{len(survey.samples)} samples {action} {folders}"
    return Outcome(summary=summary, warnings=warnings + survey.notes, cached=cached)


def _written_type(spec: InputSpec) -> str:
    return "float32" if spec.is_image else spec.dtype.name


def _image_reader(config: Config, spec: InputSpec) -> ImageReader:
    settings = config.preprocess_parameters
    return ImageReader(
        spec, settings.read_mode, [step.build(config.folder) for step in settings.transformers]
    )


def _image_sources(job: Job, files: Sequence[Sequence[Path]]) -> list[Sources]:
    readers = [_image_reader(job.config, spec) for spec in job.inputs]
    columns = zip(readers, zip(*pair_up(files), strict=True), strict=True)
    batches = [reader.batches(images) for reader, images in columns]
    return [list(zip(readers, paths, strict=True)) for paths in zip(*batches, strict=False)]


def _write_samples(job: Job, images: Sequence[Path], raw_type: str) -> tuple[list[Path], bool]:
    """The written files, and whether they were already up to date."""
    spec, settings = job.inputs[0], job.config.preprocess_parameters
    folder = SampleFolder(job.config.calibration_parameters.cal_data_dir[0])
    recipe = digest(
        code_digest(),
        [(path.name, file_digest(path)) for path in images],
        settings.model_dump(mode="json", include={"read_mode", "transformers"}),
        [source_digest(s.name, job.config.folder) for s in settings.transformers if ":" in s.name],
        (spec.shape, spec.train_type, spec.train_layout, raw_type),
    )
    cached = not job.cache.force and folder.holds(recipe)
    if not cached:
        reader = _image_reader(job.config, spec)
        folder.write(reader, reader.batches(images), raw_type, recipe, job.progress)
    return folder.files, cached
