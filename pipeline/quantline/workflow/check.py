"""check: the config against the model, the target and the folders. Writes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantline.config.inputs import resolve_inputs
from quantline.config.overrides import Overrides, resolve_overrides
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.interface import declared_inputs
from quantline.graph.io import open_model, weight_files
from quantline.graph.standardize import opset_of
from quantline.runtime.onnxruntime import Session
from quantline.signature import InputSpec, shape_text
from quantline.workflow.cache import Outcome
from quantline.workflow.choices import read_plan
from quantline.workflow.compile import check_compiler
from quantline.workflow.evaluate import check_evaluation
from quantline.workflow.preprocess import list_folders
from quantline.workflow.request import Job
from quantline.workflow.source import load_source, unknown_names
from quantline.workflow.target import configured_target


def check(job: Job) -> Outcome:
    config, path = job.config, job.config.model_parameters.onnx_model
    problems: list[str] = []

    @contextmanager
    def collecting(key: str | None = None) -> Iterator[None]:
        """So that all problems are told at once."""
        try:
            yield
        except QuantlineError as error:
            problems.append(config.about(key, str(error)) if key else str(error))

    job.wishes, job.inputs, source = Overrides(), [], None
    warnings: list[str] = []
    with collecting():
        job.config, job.wishes, warnings = resolve_overrides(config)
    with collecting("onnx_model"):
        loaded = load_source(job.config)
        declared = declared_inputs(loaded.model, path)
        Session(loaded.runnable, shown(path), optimize=False)
        source = loaded
    with collecting():
        job.target = configured_target(job.config, job.wishes)
        check_compiler(job.config, job.target)
    if source:
        job.node_names = source.node_names
        problems += unknown_names(source, config, job.wishes)
        with collecting():
            job.inputs = resolve_inputs(job.config, declared)
    if not job.config.uses_random_data:
        with collecting("src_dir" if config.is_set("src_dir") else "cal_data_dir"):
            list_folders(job)
    if plan := config.quantization_parameters.plan:
        with collecting("plan"):
            read_plan(plan)
    problems += _overwritten_inputs(job, bool(source))
    if problems or not source:
        raise QuantlineError("\n".join(problems))
    check_evaluation(job)
    inputs = "; ".join(map(_describe, job.inputs))
    summary = f"{path.name}, opset {opset_of(source.model)}, takes {inputs}"
    return Outcome(summary=summary, warnings=warnings)


def _overwritten_inputs(job: Job, model_is_readable: bool) -> Iterator[str]:
    config, path = job.config, job.config.model_parameters.onnx_model
    if job.is_external:
        if path.resolve() == job.files.quantized.resolve():
            yield f"Both models are {shown(path)}. Give the float one, then the quantized one."
        return
    given = [path, *(weight_files(open_model(path)) if model_is_readable else ())]
    calibration = config.calibration_parameters
    others = (
        config.evaluation_parameters.labels,
        calibration.quant_config,
        *calibration.cal_data_dir,
    )
    outputs = {output.resolve() for output in job.files.all()}
    for item in (*given, *others):
        if isinstance(item, Path) and item.resolve() in outputs:
            yield f"An output would replace {shown(item)}. Write it under another name."
    if job.files.quantized.suffix.lower() != ".onnx" and job.files.quantized.exists():
        yield f"{shown(job.files.quantized)} exists and is no .onnx file. Choose another output."


def _describe(spec: InputSpec) -> str:
    shape = "of any shape" if spec.shape is None else shape_text(spec.shape)
    runs_as = f" from {spec.runtime_type}" * (spec.runtime_type != spec.train_type)
    return f"{spec.name} {shape} {spec.train_type if spec.is_image else spec.dtype}{runs_as}"
