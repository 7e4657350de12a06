"""preprocess: writes samples from images if asked, then checks and splits all samples."""

from collections.abc import Sequence
from pathlib import Path

from quantline.config.consistency import item_for
from quantline.config.schema import Config
from quantline.data.images import ImageReader
from quantline.data.listing import Listing, list_images, list_tensors, pair_up
from quantline.data.samples import split_samples
from quantline.data.survey import Sources, survey_samples
from quantline.data.tensors import TensorReader
from quantline.data.writer import SampleFolder
from quantline.files import digest, file_digest, shown
from quantline.signature import InputSpec
from quantline.stages.cache import Outcome, code_digest
from quantline.stages.job import Job


def list_folders(config: Config) -> list[Listing]:
    """The files that the samples come from, for each input."""
    images, calibration = config.preprocess_parameters, config.calibration_parameters
    if images.src_dir or calibration.preprocess_on:
        folders = [images.src_dir] if images.src_dir else calibration.cal_data_dir
        return [list_images(folder, images.max_samples) for folder in folders]
    return [list_tensors(folder) for folder in calibration.cal_data_dir]


def preprocess(job: Job) -> Outcome:
    config, calibration = job.config, job.config.calibration_parameters
    listings = list_folders(config)
    warnings = [note for listing in listings for note in listing.notes]
    files = [listing.files for listing in listings]
    raw_types: Sequence[str | None] = calibration.cal_data_type
    action, cached = "in", False
    if config.preprocess_parameters.src_dir:
        raw_type = item_for(raw_types, 0) or _written_type(job.inputs[0])
        written, cached = _write_samples(job, files[0], raw_type)
        files, raw_types, action = [written], [raw_type], "written to"
        if others := len(list_tensors(calibration.cal_data_dir[0]).files) - len(written):
            warnings.append(f"{others} other file(s) in cal_data_dir are kept, but not used.")

    if calibration.preprocess_on:
        sources = _image_sources(job, files)
    else:
        readers = [
            TensorReader(spec, files[index], item_for(raw_types, index))
            for index, spec in enumerate(job.inputs)
        ]
        warnings += [note for reader in readers for note in reader.notes]
        sources = [
            [(reader, (path,)) for reader, path in zip(readers, paths, strict=True)]
            for paths in pair_up(files)
        ]
    reads_images = calibration.preprocess_on or config.preprocess_parameters.src_dir
    if reads_images and not config.preprocess_parameters.transformers:
        warnings.append(
            "Images were stretched to the input's size. "
            "Listing the transformers used in training is more faithful."
        )
    survey = survey_samples(sources, job.progress)
    job.samples = split_samples(survey.samples)
    folders = "; ".join(map(shown, calibration.cal_data_dir))
    summary = f"{len(survey.samples)} samples {action} {folders}"
    return Outcome(summary=summary, warnings=warnings + survey.notes, cached=cached)


def _written_type(spec: InputSpec) -> str:
    return "float32" if spec.is_image else spec.dtype.name


def _image_reader(config: Config, spec: InputSpec) -> ImageReader:
    settings = config.preprocess_parameters
    return ImageReader(spec, settings.read_mode, [step.build() for step in settings.transformers])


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
        (spec.shape, spec.train_type, spec.train_layout, raw_type),
    )
    cached = not job.cache.force and folder.holds(recipe)
    if not cached:
        reader = _image_reader(job.config, spec)
        folder.write(reader, reader.batches(images), raw_type, recipe, job.progress)
    return folder.files, cached
