"""Removes what earlier runs made from other inputs, where this run did not get to rebuild it.

The stage cache knows a stage's inputs exactly, but only once the stages before it have run. So each
product in the working folder also has a *basis*: a few hashes that any command can work out.
A basis may cover more than its product depends on, but never less.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from quantline.config.plugins import files_digest, is_reference
from quantline.config.schema import BUDGETS, SECTION_OF, TASK_BUDGETS, Config
from quantline.data.dump import remove_dump
from quantline.data.samples import Split
from quantline.files import digest, file_digest, without_outputs, write_atomically
from quantline.graph.io import data_file, model_digest, output_digest
from quantline.workflow.builds import built_files, remove_builds
from quantline.workflow.cache import StageCache
from quantline.workflow.files import OutputFiles
from quantline.workflow.inputs import given_paths, paths_of
from quantline.workflow.preprocess import sample_names

_Basis = dict[str, str]
_BASIS = TypeAdapter(_Basis)
# Keys that change no result, or that count by the model and the samples which they lead to.
_NEVER = ("working_dir", "log_level", "onnx_model", "cal_data_dir", "src_dir", "debug_mode")
_DATA = ("data_dir", "labels", "vocabulary")
_BUILD = ("arch", "c_array", "tune")
_AIM = (*BUDGETS, "min_sqnr_db", "min_cosine", "metric", "decoder", "score_threshold")
_CERTAIN = ("model", "samples", "files")  # the parts that a mistyped key cannot have changed


@dataclass(frozen=True)
class _Product:
    stage: str  # that makes it
    files: list[Path]
    rests_on: list[Path]  # outputs; its own too, where a run may be killed before it is confirmed
    ignores: tuple[str, ...] = ()  # keys
    reads_data: bool = False  # `data_dir` and its labels
    has_names: bool = False  # of samples


@dataclass
class Ledger:
    """`config` is as the user wrote it. `samples` is set once they have been read."""

    config: Config
    files: OutputFiles
    cache: StageCache
    samples: Split | None = None
    _confirmed: set[str] = field(default_factory=set)
    _hashes: dict[object, str] = field(default_factory=dict)

    def confirm(self, stage: str) -> None:
        """Note that the stage's products are up to date, and what they were made from."""
        for name, product in self._products().items():
            if product.stage == stage and (name != "dump" or self.config.value("debug_mode")):
                basis = self._basis(product)
                if not self.config.evaluation_parameters.data_dir:
                    basis.pop("data", None)  # it says nothing of any data
                if basis != self._recorded(name):
                    write_atomically(self._record(name), _BASIS.dump_json(basis))
                self._confirmed.add(name)

    def remove_stale(self, after_failure: bool = False) -> list[Path]:
        """Delete the products whose basis has changed, and return the files that are gone."""
        products = self._products()
        present = [name for name, p in products.items() if any(map(os.path.lexists, p.files))]
        stale = [
            name
            for name in present
            if name not in self._confirmed and not self._holds(name, products[name], after_failure)
        ]
        if not stale:
            return []
        given = {path.resolve() for path in given_paths(self.config)}
        shared = {path for name in present if name not in stale for path in products[name].files}
        before = [p for name in stale for p in products[name].files if os.path.lexists(p)]
        for name in reversed(stale):  # a report goes before the model that it describes
            self._remove(name, [p for p in products[name].files if p not in shared], given)
        return [path for path in dict.fromkeys(before) if not os.path.lexists(path)]

    def _remove(self, name: str, paths: list[Path], given: Collection[Path]) -> None:
        files = self.files
        if name == "compiled":
            remove_builds(files)  # the check stage has refused any input among them
        elif name == "dump":
            if not any(path.is_relative_to(files.fed_samples.resolve()) for path in given):
                remove_dump(files.fed_samples, files.fed_index)
        else:
            for path in paths:
                if path.is_file() and path.resolve() not in given:
                    path.unlink()
                    if path.suffix in (".onnx", ".pb"):
                        data_file(path).unlink(missing_ok=True)
        if name == "tradeoff":
            with suppress(OSError):  # it holds the plan that is replayed, or the user's files
                files.tradeoff_plan(1).parent.rmdir()
        self._record(name).unlink(missing_ok=True)

    def _products(self) -> dict[str, _Product]:
        f, cached = self.files, self.cache.record
        floats = [f.original, f.optimized]
        models, for_later = [*floats, f.quantized], _BUILD + _AIM
        scores = [cached("evaluate"), f.tflite]  # the report and `evaluate` share them
        in_report = scores if self.config.evaluation_parameters.data_dir else []
        statistics = [f.statistics, f.hessians, f.memo, cached("calibrate")]
        steps = [f.input_steps, f.output_steps, f.with_port_nodes]
        return {
            "prepared": _Product(
                "prepare", [*floats, f.fused, f.stem, cached("prepare")], floats, for_later
            ),
            "statistics": _Product("calibrate", statistics, [*floats, f.statistics], for_later),
            "dump": _Product("calibrate", [f.fed_samples, f.fed_index], [], has_names=True),
            "tradeoff": _Product("explore", f.tradeoff_files(), [], (*_BUILD, "plan"), True),
            "quantized": _Product(
                "quantize", [f.quantized, f.plan, *steps, cached("quantize")], models, _BUILD
            ),
            "measured": _Product("verify", [cached("verify")], models, _BUILD, has_names=True),
            "compiled": _Product("compile", built_files(f), models),
            "evaluation": _Product(
                "evaluate", [f.evaluation, cached("evaluate_float"), *scores], models, _BUILD, True
            ),
            "report": _Product("report", [f.page, f.report, *in_report], models, (), True, True),
        }

    def _holds(self, name: str, product: _Product, after_failure: bool) -> bool:
        then, now = self._recorded(name), self._basis(product)
        if name == "dump" and not (after_failure or self.config.value("debug_mode")):
            return False
        # A point of the trade-off is built with its plan, in place of the settings that found it.
        if after_failure or (name == "tradeoff" and self.config.value("plan")):
            now = {part: now[part] for part in _CERTAIN if part in now}
        return bool(then) and all(then[part] == now[part] for part in then.keys() & now.keys())

    def _basis(self, product: _Product) -> _Basis:
        config, ignored = self.config, _NEVER + _DATA + product.ignores
        keys = [key for key in SECTION_OF if key not in ignored]
        is_steered = any(key in keys for key in TASK_BUDGETS if key in config.budgets)
        basis = {
            "model": self._model,
            "files": digest([path.is_file() and self._hash(path) for path in product.rests_on]),
            "settings": digest(
                self.cache.environment(),
                {key: self._setting(key) for key in keys},
                config.vendor_keys if product.stage == "compile" else None,
                self._data if is_steered else None,
            ),
        }
        if self.samples:
            basis["samples"] = digest([sample.digest for sample in self.samples.all()])
        if self.samples and product.has_names:
            basis["names"] = digest(sample_names(self.samples))
        return basis | ({"data": self._data} if product.reads_data else {})

    def _hash(self, output: Path) -> str:
        """Hash each version of an output once. A new one comes by a rename, with its own inode."""
        key = output, (state := output.stat()).st_ino, state.st_mtime_ns
        if key not in self._hashes:
            self._hashes[key] = output_digest(output)
        return self._hashes[key]

    def _setting(self, key: str) -> object:
        """Return the key's value, with its files and code by their content."""
        config, value = self.config, self.config.value(key)
        if paths := paths_of(config, key):
            return [path.is_file() and file_digest(path) for path in paths]
        steps = config.preprocess_parameters.transformers * (key == "transformers")
        names = [step.name for step in steps] + [str(value)] * (key in ("metric", "decoder"))
        return value, [files_digest(name, config.folder) for name in names if is_reference(name)]

    @cached_property
    def _model(self) -> str:
        return model_digest(self.config.model_parameters.onnx_model)

    @cached_property
    def _data(self) -> str:
        """Go by sizes and dates, as hashing a large data set would hold `infer` up."""
        paths = [path for key in _DATA for path in paths_of(self.config, key)]
        return digest([(path, *_states(_on_disk(path), set())) for path in paths])

    def _record(self, name: str) -> Path:
        return self.files.records / f"{name}_basis.json"

    def _recorded(self, name: str) -> _Basis:
        with suppress(FileNotFoundError, ValidationError):
            return _BASIS.validate_json(self._record(name).read_bytes())
        return {}


def _on_disk(path: Path) -> Path:
    """Return the zip for a path such as `data.zip/input`."""
    return next(filter(os.path.isfile, path.parents), path)


def _states(path: Path, visited: set[Path]) -> Iterator[tuple[str, int, int]]:
    with suppress(OSError):  # whoever reads it says what is wrong
        if not path.is_dir():
            yield str(path), (state := path.stat()).st_size, state.st_mtime_ns
        elif path.resolve() not in visited:
            visited.add(path.resolve())
            for inner in without_outputs(path, sorted(path.iterdir())):
                yield from () if inner.name.startswith(".") else _states(inner, visited)
