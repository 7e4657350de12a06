"""check: the config against the model, the target and the folders. Writes nothing."""

from collections.abc import Callable, Iterator
from dataclasses import astuple

import onnx
import onnx_ir as ir

from quantline.config.inputs import resolve_inputs
from quantline.errors import QuantlineError, did_you_mean
from quantline.files import shown
from quantline.graph.editing import name_of
from quantline.graph.interface import declared_inputs, require_float32
from quantline.graph.io import load_model
from quantline.graph.standardize import as_runnable, opset_of, standardize
from quantline.quantize.selection import matches
from quantline.runtime.session import Session
from quantline.signature import InputSpec, shape_text
from quantline.stages.cache import Outcome
from quantline.stages.choices import read_plan
from quantline.stages.job import Job
from quantline.stages.preprocess import list_folders
from quantline.targets.schema import load_target


def check(job: Job) -> Outcome:
    config, path = job.config, job.config.model_parameters.onnx_model
    problems: list[str] = []

    def attempt(key: str, action: Callable[[], object]) -> None:
        try:
            action()
        except QuantlineError as error:
            problems.append(config.about(key, str(error)))

    models: list[ir.Model] = []
    attempt("onnx_model", lambda: models.append(_runnable_model(job)))
    attempt("target", lambda: setattr(job, "target", load_target(config.model_parameters.target)))
    attempt("src_dir" if config.is_set("src_dir") else "cal_data_dir", lambda: list_folders(config))
    if plan := config.quantization_parameters.plan:
        attempt("plan", lambda: read_plan(plan))
    if any(path.resolve() == output.resolve() for output in astuple(job.files)):
        problems.append(f"An output would replace {shown(path)}. Write it under another name.")
    for model in models:
        problems += (config.about("exclude", text) for text in _unknown_names(job, model))
        try:
            job.inputs = resolve_inputs(config, declared_inputs(model, path))
        except QuantlineError as error:
            problems.append(str(error))
    if problems:
        raise QuantlineError("\n".join(problems))
    inputs = "; ".join(map(_describe, job.inputs))
    return Outcome(summary=f"{path.name}, opset {opset_of(models[0])}, takes {inputs}")


def _runnable_model(job: Job) -> ir.Model:
    path = job.config.model_parameters.onnx_model
    model = load_model(path)
    require_float32(model, path)
    Session(as_runnable(model, path), shown(path), optimize=False)
    return model


def _unknown_names(job: Job, model: ir.Model) -> Iterator[str]:
    standardize(model)
    known = {name for node in model.graph.all_nodes() for name in (name_of(node), node.op_type)}
    for pattern in job.config.quantization_parameters.exclude:
        if not matches(pattern, known) and not onnx.defs.has(pattern):
            hint = did_you_mean(pattern, known, count=3) or " Use a name from the model, or a glob."
            yield f"{pattern!r} matches no node or operator type.{hint}"


def _describe(spec: InputSpec) -> str:
    shape = "of any shape" if spec.shape is None else shape_text(spec.shape)
    return f"{spec.name} {shape} {spec.train_type if spec.is_image else spec.dtype}"
