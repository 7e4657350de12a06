"""The user's files that a config names, which no run may replace or delete."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from quantline.config.schema import SECTION_OF, Config
from quantline.files import shown
from quantline.graph.io import weight_files
from quantline.workflow.builds import built_files
from quantline.workflow.files import OutputFiles


def paths_of(config: Config, key: str) -> list[Path]:
    value = config.value(key)
    if key == "target" and (path := Path(config.target_name)).is_absolute():
        return [path]
    return [p for p in (value if isinstance(value, tuple) else [value]) if isinstance(p, Path)]


def given_paths(config: Config, with_weights: bool = True) -> list[Path]:
    named = [path for key in SECTION_OF if key != "working_dir" for path in paths_of(config, key)]
    return named + (weight_files(config.model_parameters.onnx_model) if with_weights else [])


def endangered(config: Config, files: OutputFiles, given: Iterable[Path]) -> Iterator[str]:
    """Name each of the `given` paths that a conversion would write to."""
    outputs = {path.resolve() for path in (*files.all(), *built_files(files))}
    dump = files.fed_samples.resolve() if config.model_parameters.debug_mode else None
    for path in dict.fromkeys(given):
        if path.resolve() in outputs or (dump and path.resolve().is_relative_to(dump)):
            yield f"An output would replace {shown(path)}. Write it under another name."
