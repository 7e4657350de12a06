"""check: the config against the model, the target and the folders. Writes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple

from quantline.config.inputs import resolve_inputs
from quantline.config.wishes import Wishes, resolve_wishes
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.interface import declared_inputs
from quantline.graph.standardize import opset_of
from quantline.runtime.session import Session
from quantline.signature import InputSpec, shape_text
from quantline.stages.cache import Outcome
from quantline.stages.choices import read_plan
from quantline.stages.compile import check_compiler
from quantline.stages.evaluation import check_evaluation
from quantline.stages.job import Job
from quantline.stages.preprocess import list_folders
from quantline.stages.source import load_source, unknown_names
from quantline.stages.target import configured_target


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

    job.wishes, job.inputs, source = Wishes(), [], None
    warnings: list[str] = []
    with collecting():
        job.config, job.wishes, warnings = resolve_wishes(config)
    with collecting("onnx_model"):
        loaded = load_source(job.config)
        Session(loaded.runnable, shown(path), optimize=False)
        source = loaded
    with collecting():
        job.target = configured_target(job.config, job.wishes)
        check_compiler(job.config, job.target)
    if source:
        job.node_names = source.node_names
        problems += unknown_names(source, config, job.wishes)
        with collecting():
            job.inputs = resolve_inputs(job.config, declared_inputs(source.model, path))
    if not job.config.uses_random_data:
        with collecting("src_dir" if config.is_set("src_dir") else "cal_data_dir"):
            list_folders(job)
    if plan := config.quantization_parameters.plan:
        with collecting("plan"):
            read_plan(plan)
    if any(output and path.resolve() == output.resolve() for output in astuple(job.files)):
        same = f"Both models are {shown(path)}. Give the float one, then the quantized one."
        problems.append(
            same
            if job.is_foreign
            else f"An output would replace {shown(path)}. Write it under another name."
        )
    if problems or not source:
        raise QuantlineError("\n".join(problems))
    check_evaluation(job)
    inputs = "; ".join(map(_describe, job.inputs))
    summary = f"{path.name}, opset {opset_of(source.model)}, takes {inputs}"
    return Outcome(summary=summary, warnings=warnings)


def _describe(spec: InputSpec) -> str:
    shape = "of any shape" if spec.shape is None else shape_text(spec.shape)
    runs_as = f" from {spec.runtime_type}" * (spec.runtime_type != spec.train_type)
    return f"{spec.name} {shape} {spec.train_type if spec.is_image else spec.dtype}{runs_as}"
