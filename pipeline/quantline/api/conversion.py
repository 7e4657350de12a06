"""Conversions, from a YAML file or from options."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from quantline.config.load import config_from_options, load_config
from quantline.config.schema import Config
from quantline.data.scratch import scratch_folder
from quantline.errors import QuantlineError
from quantline.files import is_tflite, lock_for, naming_paths
from quantline.progress import Progress
from quantline.report.result import Result
from quantline.workflow.files import OutputFiles
from quantline.workflow.runner import new_run

_FOLDER_KEYS = ("working_dir", "output_model_file_prefix", "debug_mode", "log_level")
_COMPILER_KEYS = ("backend", "arch", "c_array", "tune")


def convert(
    config: str | os.PathLike[str],
    *,
    overrides: Iterable[str] = (),
    until: str = "report",
    force: bool = False,
) -> Result:
    """Convert the model that a YAML file describes.

    `overrides` are `section.key=value` strings, `until` names the last stage to run, and `force`
    ignores cached stages. Bad input raises `QuantlineError`.
    """
    return convert_config(Path(config), overrides, until, force, Progress())


@naming_paths()
def convert_config(
    path: Path, overrides: Iterable[str], until: str, force: bool, progress: Progress
) -> Result:
    with new_run(*load_config(path, overrides), progress, force=force) as run:
        return run.until(until)


def check_config(path: Path, overrides: Iterable[str], progress: Progress) -> list[str]:
    """Validate the config, the model and the samples without writing; return the warnings."""
    config, warnings = load_config(path, overrides)
    if config.preprocess_parameters.src_dir:
        config = config.reading_images_directly()
    with new_run(config, warnings, progress) as run:
        return run.validate("preprocess")


def write_samples(
    path: Path, overrides: Iterable[str], force: bool, progress: Progress
) -> list[str]:
    config, warnings = load_config(path, overrides)
    if not config.preprocess_parameters.src_dir:
        message = "missing, so there is nothing to write. Add the folder of images to read."
        raise QuantlineError(config.about("src_dir", message))
    with new_run(config, warnings, progress, force=force) as run:
        return list(run.until("preprocess").warnings)


@naming_paths()
def convert_options(
    options: Mapping[str, object],
    output: Path,
    progress: Progress,
    notes: Iterable[str] = (),
    overrides: Iterable[str] = (),
) -> Result:
    """Convert from flat config keys, keeping only the model, its plan and its report."""
    config, warnings = config_without_folder(options, overrides)
    beside = OutputFiles.under(output.absolute().parent, output.stem)
    with scratch_folder() as scratch:
        files = replace(
            OutputFiles.under(scratch, "model"),
            quantized=output.absolute(),
            lock=lock_for(output),
            plan=beside.plan,
            input_steps=beside.input_steps,
            output_steps=beside.output_steps,
            report=beside.report,
        )
        with new_run(config, [*notes, *warnings], progress, files) as run:
            return run.until("report")


def config_without_folder(
    options: Mapping[str, object], overrides: Iterable[str] = ()
) -> tuple[Config, list[str]]:
    """Build a config for a temporary folder, and warn of each key that needs a lasting one."""
    config, warnings = config_from_options(options, overrides)
    message = "no effect, because only `quantline convert` keeps a working folder."
    ignored = filter(config.is_set, _FOLDER_KEYS + _COMPILER_KEYS)
    return config, warnings + [config.about(key, message) for key in ignored]


def verify_model(
    options: Mapping[str, object],
    quantized: Path,
    prefix: Path,
    progress: Progress,
    overrides: Iterable[str] = (),
) -> Result:
    """Write the report for any tool's model, as `<prefix>_report.json` and `.html`."""
    if is_tflite(quantized) and options.get("target") in (None, "cpu"):
        options = {**options, "target": "tflite"}
    config, warnings = config_without_folder(options, overrides)
    files = OutputFiles.under(prefix.absolute().parent, prefix.name)
    files = replace(files, quantized=quantized.absolute())
    with new_run(config, warnings, progress, files, is_external=True) as run:
        return run.until("report")
