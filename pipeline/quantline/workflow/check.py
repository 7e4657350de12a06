"""The check stage: resolves a config into a `Request`, or lists its problems. It writes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantline.config.load import in_brief
from quantline.config.overrides import Overrides, resolve_overrides
from quantline.config.schema import Config
from quantline.data.listing import Listing
from quantline.errors import QuantlineError, advising
from quantline.files import shown
from quantline.graph.fixed_inputs import deciding_inputs
from quantline.graph.standardize import opset_of
from quantline.quantize.saved_plan import read_plan
from quantline.runtime.registry import get_runtime
from quantline.search.aim import aim_of
from quantline.signature import InputSpec, shape_text
from quantline.targets.schema import Target
from quantline.workflow.cache import Outcome
from quantline.workflow.compile import check_compiler, check_steps
from quantline.workflow.evaluate import check_evaluation
from quantline.workflow.files import OutputFiles
from quantline.workflow.inputs import endangered, given_paths
from quantline.workflow.preprocess import list_samples
from quantline.workflow.request import Context, Request
from quantline.workflow.source import BadInputValue, load_source, unknown_names
from quantline.workflow.state import Ports, resolve_ports, state_advice
from quantline.workflow.target import as_planned, configured_target, for_opset


def check(
    context: Context, given: Config, files: OutputFiles, is_external: bool
) -> tuple[Request, Outcome]:
    path, problems = given.model_parameters.onnx_model, list[str]()
    runtime = get_runtime(given.model_parameters.custom_op_library)

    @contextmanager
    def collecting(key: str | None = None) -> Iterator[None]:
        """Note a problem and go on, so that all of them are told at once."""
        try:
            yield
        except QuantlineError as error:
            is_blamed = not key or isinstance(error, BadInputValue)
            problems.append(str(error) if is_blamed else given.about(key or "", str(error)))

    config, overrides, warnings = given, Overrides(), list[str]()
    ports, sample_files, source, plan = Ports(), list[Listing](), None, None
    target: Target | None = None
    with collecting():
        config, overrides, warnings = resolve_overrides(given)
    with collecting("onnx_model"):
        loaded = load_source(config)
        runtime.open(loaded.runnable, shown(path), optimize=False)
        source = loaded
    with collecting():
        target = configured_target(config, overrides)
        check_compiler(config, target)
    advice = state_advice(config, source.model) if source else []
    if source:
        problems += unknown_names(source, given, overrides)
        with collecting(), advising(advice if config.is_set("input_name") else ()):
            ports = resolve_ports(config, source)
    if target and not is_external:
        with collecting():
            check_steps(config, target, ports)
    inputs = ports.inputs
    if not config.uses_random_data:
        with (
            collecting("src_dir" if config.is_set("src_dir") else "cal_data_dir"),
            advising(advice),
        ):
            sample_files = list_samples(config, inputs, context.archives)
    if plan_path := config.quantization_parameters.plan:
        with collecting("plan"):
            plan = read_plan(plan_path)
    if plan and target and plan.least_opset > (target.max_opset or plan.least_opset):
        message = f"it needs opset {plan.least_opset}, above the cap. Remove it to search again."
        problems.append(given.about("plan", message))
    if not is_external:
        problems += endangered(config, files, given_paths(given, with_weights=bool(source)))
        if files.quantized.suffix.lower() != ".onnx" and files.quantized.exists():
            output = shown(files.quantized)
            problems.append(f"{output} exists and is no .onnx file. Choose another output.")
    elif path.resolve() == files.quantized.resolve():
        problems += [f"Both models are {shown(path)}. Give the float one, then the quantized one."]
    if problems or not (source and target):
        raise QuantlineError(in_brief(problems, "The config"))
    target = for_opset(target, opset_of(source.model))
    checked, file = [source], source.runnable if isinstance(source.runnable, Path) else None
    request = Request(
        config=config,
        files=files,
        target=as_planned(target, plan) if plan else target,
        runtime=runtime,
        ports=ports,
        advice=tuple(advice),
        deciding_inputs=tuple(deciding_inputs(source.model)),
        source=lambda: checked.pop() if checked else load_source(config),
        model_to_run=lambda: file or load_source(config).runnable,
        node_names=source.node_names,
        sample_files=tuple(sample_files),
        overrides=overrides,
        aim=aim_of(config, overrides, any(state.accumulates for state in ports.states)),
        saved_plan=plan,
        is_external=is_external,
    )
    if config.value("min_speedup") and not (request.target.runs_here or is_external):
        message = (
            f"no effect, because this machine's timings say nothing about {target.name}. "
            "`quantline explore` shows how much of the work each plan keeps in integers."
        )
        warnings.append(config.about("min_speedup", message))
    check_evaluation(context, request, source)
    takes = "; ".join(map(_describe, inputs))
    summary = f"{path.name}, opset {opset_of(source.model)}, takes {takes}"
    return request, Outcome(summary=summary, warnings=warnings + advice)


def _describe(spec: InputSpec) -> str:
    shape = "of any shape" if spec.shape is None else shape_text(spec.shape)
    runs_as = f" from {spec.runtime_type}" * (spec.runtime_type != spec.train_type)
    return f"{spec.name} {shape} {spec.train_type if spec.is_image else spec.dtype}{runs_as}"
