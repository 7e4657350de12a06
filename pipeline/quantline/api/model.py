"""A model that a program calibrates, quantizes and compiles step by step.

Each step runs the same stages as a config does, in a temporary working folder that the steps share.
"""

import copy
import os
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from quantline.api.compiling import compile_model
from quantline.api.conversion import config_without_folder
from quantline.config.compat.forge import ignored_options, parse_target
from quantline.data.in_memory import save_dataset
from quantline.data.samples import Sample
from quantline.errors import QuantlineError
from quantline.files import naming_paths, shown, write_atomically
from quantline.graph.interface import declared_inputs, quantized_node
from quantline.graph.io import load_model, save_model
from quantline.graph.standardize import opset_of, standardize
from quantline.prepare.simplify import simplified
from quantline.progress import Progress
from quantline.report.schema import Report
from quantline.runtime.compilers.tensorrt import partition
from quantline.runtime.registry import get_runtime
from quantline.targets.schema import load_target
from quantline.workflow.cleanup import cleaned_up_alone
from quantline.workflow.files import OutputFiles
from quantline.workflow.runner import Run, new_run

_Path = str | os.PathLike[str]
# The samples are stored in the model's input order, and these would read them otherwise.
_FIXED_KEYS = ("onnx_model", "input_name", "cal_data_dir", "src_dir", "preprocess_on")


class _Stored:
    """A temporary folder that lasts as long as any copy of a model refers to it."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="quantline-")
        self.path = Path(self._folder.name)

    def __deepcopy__(self, memo: object) -> "_Stored":
        return self  # its files never change, or are a cache that goes by content


@dataclass(frozen=True)
class _State:
    source: _Stored  # holds model.onnx
    origin: Path | None
    is_quantized: bool
    work: _Stored = field(default_factory=_Stored)  # the stage cache, with the statistics
    samples: _Stored | None = None
    checked_on: Sequence[Sample] = ()  # read from `samples`, to check the clean-up
    calibrations: int = 0
    use_cuda: bool = False
    for_tensorrt: bool = False
    report: Report | None = None

    @property
    def default_target(self) -> str:
        return "tensorrt" if self.for_tensorrt else "cpu"


@naming_paths()
def from_onnx(model: onnx.ModelProto | _Path) -> "Model":
    """Take a model, or its file. Later changes to either do not reach the result."""
    source, origin = _Stored(), None
    path = source.path / "model.onnx"
    if isinstance(model, onnx.ModelProto):
        write_atomically(path, model.SerializeToString())
    elif isinstance(model, str | os.PathLike):
        origin = Path(model).resolve()
        save_model(load_model(origin), path)
    else:
        raise QuantlineError(
            f"from_onnx takes an onnx.ModelProto or a path, not a {type(model).__name__}. "
            "Export the model to ONNX first."
        )
    return Model(_State(source, origin, quantized_node(load_model(path)) is not None))


class Model:
    """An ONNX model, made by `from_onnx`. Methods change it in place; `copy` keeps a state."""

    def __init__(self, state: _State) -> None:
        self._state = state

    @property
    def operators(self) -> dict[str, int]:
        """The count of each operator type, with constants and batch norms folded."""
        model = load_model(self._path)
        if not self._state.is_quantized:  # nothing is shipped, so the clean-up needs no check
            standardize(model)
            model = simplified(model, opset_of(model))
        return dict(Counter(node.op_type for node in model.graph.all_nodes()))

    @property
    def report(self) -> Report | None:
        """What `quantize` measured, with the fields of `_report.json`."""
        return self._state.report

    def copy(self) -> "Model":
        return copy.copy(self)

    def calibrate(
        self, dataset: object, reset: bool = True, use_cuda: bool = False, *, max_samples: int = 200
    ) -> None:
        """Take up to `max_samples` from an iterable or indexable data set, and run them.

        Items are arrays, objects with `__array__`, tuples in input order, or dicts by input name.
        With `reset=False` they add to the earlier ones.
        """
        self._require_float("calibrate")
        if max_samples < 1:
            raise QuantlineError(f"max_samples is {max_samples}. Give 1 or more.")
        state, samples = self._state, _Stored()
        if state.samples and not reset:
            shutil.copytree(state.samples.path, samples.path, dirs_exist_ok=True)
        inputs = declared_inputs(load_model(self._path), Path("the model"))
        save_dataset(dataset, inputs, samples.path, max_samples, f"item{state.calibrations}")
        state = replace(
            state,
            work=_Stored(),
            samples=samples,
            calibrations=state.calibrations + 1,
            use_cuda=use_cuda,
        )
        with _new_run(state, {"target": state.default_target}, _Stored()) as run:
            _warn(run.until("calibrate").warnings)
        self._state = replace(state, checked_on=run.preprocessed.samples.fit)

    def quantize(
        self,
        activation_dtype: str | None = None,
        kernel_dtype: str | None = None,
        bias_dtype: str | None = None,
        per_channel: bool | None = None,
        calib_method: str | None = None,
        quant_type: str = "any",
        *,
        target: _Path | None = None,
        **keys: object,
    ) -> None:
        """Search, quantize and verify. What is left None is the target's or the search's choice.

        `quant_type` is `static`, `dynamic`, or `any`: the search's choice if there are samples,
        else dynamic. `keys` are further keys of the config, such as `effort` or `exclude`.
        """
        self._require_float("quantize")
        if fixed := [key for key in keys if key.strip().lower() in _FIXED_KEYS]:
            raise QuantlineError(
                f"quantize() does not take {fixed[0]}: the model comes from from_onnx, and its "
                "samples from calibrate. Remove the key, or use quantline.convert."
            )
        state, kind = self._state, str(quant_type).lower()
        if state.samples and any(key.strip().lower() == "state" for key in keys):
            raise QuantlineError(
                "state needs sequences, and calibrate() takes single steps. Save each sequence "
                "as a .npy file, and use quantline.convert."
            )
        if kind not in ("static", "dynamic", "any"):
            raise QuantlineError(f"quant_type is {quant_type!r}. Use static, dynamic or any.")
        name = os.fspath(target or state.default_target)
        table = load_target(name)
        has_dynamic = any(rule.dynamic for rule in table.layers.values())
        if state.samples is None and (kind == "static" or (kind == "any" and not has_dynamic)):
            raise QuantlineError("Static quantization needs ranges. Call calibrate(dataset) first.")
        if bias_dtype not in (None, table.weights.bias):
            _warn([f"bias_dtype: no effect, as {table.name} takes a bias in {table.weights.bias}."])
        granularity = "channel" if per_channel else "tensor"
        options = {
            "target": name,
            "activation_dtype": activation_dtype,
            "weight_dtype": kernel_dtype,
            "weight_granularity": None if per_channel is None else granularity,
            "calibration_type": calib_method if state.samples else "skip",
            "quant_type": "dynamic" if state.samples is None else None if kind == "any" else kind,
        }
        given, folder = {k: v for k, v in options.items() if v is not None} | keys, _Stored()
        with _new_run(state, given, folder) as run:
            run.until("report")
        report = run.report
        verdict = f"The quantized model is {report.verdict}: {report.verdict_reason}."
        _warn([*run.warnings, *report.missed_limits, *[verdict] * (report.verdict != "good")])
        self._state = replace(state, source=folder, work=folder, is_quantized=True, report=report)

    def partition_for_tensorrt(self) -> None:
        """Make TensorRT the back end for `cuda`. What it cannot run stays in onnxruntime."""
        parts = partition(self._graph()[0])
        left = [name for part in parts if not part.supported for name in part.nodes]
        if left:
            _warn([f"TensorRT cannot run {len(left)} node(s), first {left[0]}; onnxruntime will."])
        self._state = replace(self._state, for_tensorrt=True)

    def save(self, path: _Path) -> None:
        """Write the model as it is now. The file that it came from is never replaced."""
        with naming_paths():
            is_source = Path(path).resolve() == self._state.origin
        if is_source:
            raise QuantlineError(f"{shown(Path(path))} is the model's source. Choose another name.")
        graph, notes = self._graph()
        save_model(graph, Path(path))
        _warn(notes)

    def compile(
        self,
        target: str | Mapping[str, object] = "llvm",
        host: str | None = None,
        output_path: _Path = "./compile_output",
        opt_level: int | None = None,
        *,
        force_overwrite: bool = False,
        backend: str | None = None,
        arch: str | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        tune: float | None = None,
        **forge_options: object,
    ) -> Path:
        """Write a folder that `quantline.load` runs, and return its path.

        For TensorRT, a calibrated model is compiled in int8 without a call to `quantize`.
        `shapes` fixes dynamic axes, which TVM and TensorRT need. `tune` is the seconds to spend on
        searching for the tile sizes of TVM's CPU kernels.
        """
        name, own_arch, notes = parse_target(target)
        notes += ignored_options({"host": host, **forge_options})
        model, state = self, self._state
        if state.for_tensorrt and name in ("cuda", "tensorrt"):
            backend = backend or "tensorrt"
        elif state.for_tensorrt:
            raise QuantlineError(
                f"The model is partitioned for TensorRT, so compile it for cuda, not {name}."
            )
        if state.samples and not state.is_quantized:
            if "tensorrt" in (backend, name):
                model = self.copy()
                model.quantize(target="tensorrt")
                self._state = replace(state, report=model.report)
            else:
                notes.append(
                    "The model is calibrated but not quantized, so it is compiled in float."
                )
        graph, cleanup_notes = model._graph()
        compiled = compile_model(
            graph,
            name,
            Path(output_path),
            source=state.origin,
            backend=backend,
            arch=arch or own_arch,
            force=force_overwrite,
            opt_level=opt_level,
            shapes={name: tuple(shape) for name, shape in shapes.items()} if shapes else None,
            tune=tune,
        )
        _warn([*notes, *cleanup_notes, *compiled.notes])
        if not compiled.ok:
            raise QuantlineError(
                f"{shown(compiled.path)} is wrong: {compiled.check}. Use another back end."
            )
        return compiled.path

    @property
    def _path(self) -> Path:
        return self._state.source.path / "model.onnx"

    def _graph(self) -> tuple[ir.Model, list[str]]:
        """Return the model as it would be saved now, and any warning about its clean-up."""
        model = load_model(self._path)
        if self._state.is_quantized:
            return model, []
        standardize(model)
        return cleaned_up_alone(model, get_runtime(), self._state.checked_on)

    def _require_float(self, action: str) -> None:
        if self._state.is_quantized:
            raise QuantlineError(
                f"The model is quantized already, so {action}() cannot follow. Call it on a copy() "
                "taken before quantize(), or on the float model."
            )


def _new_run(
    state: _State, options: Mapping[str, object], result: _Stored
) -> AbstractContextManager[Run]:
    """Start a run that writes the quantized model into `result`, if it gets that far."""
    given: dict[str, object] = {"onnx_model": state.source.path / "model.onnx"}
    if state.samples:
        given["cal_data_dir"] = sorted(state.samples.path.iterdir(), key=lambda p: int(p.name))
    if state.use_cuda:
        given["calibration_device"] = "cuda"
    files = OutputFiles.under(state.work.path, "model")
    files = replace(files, quantized=result.path / "model.onnx", compiled=None)
    return new_run(*config_without_folder(given | dict(options)), Progress(), files)


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)
