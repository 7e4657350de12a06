"""`Request`: all that the user asks for, and the `Context` in which the stages answer it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantline.config.overrides import Overrides
from quantline.config.schema import Config
from quantline.data.archive import Archives
from quantline.data.listing import Listing
from quantline.export.tflite.flatbuffer import has_schema
from quantline.progress import Progress
from quantline.quantize.plan import Plan
from quantline.runtime.protocol import Loadable, Runtime
from quantline.runtime.registry import own_runtime
from quantline.search.aim import Aim
from quantline.signature import InputSpec
from quantline.targets.schema import TFLITE_BACKENDS, BackendName, Target
from quantline.workflow.cache import StageCache
from quantline.workflow.files import OutputFiles
from quantline.workflow.source import Source
from quantline.workflow.state import Ports


@dataclass(frozen=True)
class Request:
    """The check stage resolves it once, from a YAML file, flags or the Python API alike."""

    config: Config  # with the keys that other keys imply
    files: OutputFiles
    target: Target  # narrowed to the types that the config or the saved plan picks
    runtime: Runtime
    ports: Ports
    advice: Sequence[str]  # on state, which may also explain why the samples do not fit
    deciding_inputs: Sequence[str]  # whose value alone picks a branch
    source: Callable[[], Source]  # the first call hands over what was checked; later ones load it
    model_to_run: Callable[[], Loadable]  # the user's own
    node_names: frozenset[str]  # of the user's own file
    sample_files: Sequence[Listing]  # for each input; none for random samples
    overrides: Overrides
    aim: Aim
    saved_plan: Plan | None  # to replay in place of a search
    is_external: bool  # `files.quantized` is another tool's model, which is only verified

    @property
    def inputs(self) -> Sequence[InputSpec]:
        """Those that the samples feed."""
        return self.ports.inputs

    @property
    def has_state(self) -> bool:
        return bool(self.ports.states)

    @property
    def has_own_operators(self) -> bool:
        """Whether what is shipped is a folder for onnxruntime, which may use its own operators."""
        is_for_cpu = self.target.runs_in_onnxruntime and self.backend == "onnxruntime"
        return is_for_cpu and self.keeps_folder

    @property
    def keeps_folder(self) -> bool:
        """Whether there is a working folder to compile into, and not just a scratch one."""
        return self.files.in_working_dir

    @property
    def backend(self) -> BackendName | None:
        return self.config.compiler_parameters.backend or self.target.backend

    @property
    def own_runtime(self) -> Runtime | None:
        """What the quantized models are measured in, if not in `runtime`."""
        return own_runtime(self.target, self.backend)

    @property
    def writes_tflite(self) -> bool:
        return self.backend in TFLITE_BACKENDS and self.config.is_integer and has_schema()

    @property
    def signed_pixels(self) -> tuple[str, ...]:
        """The images that the .tflite file takes as int8. The ONNX model takes them as uint8."""
        is_asked = self.config.quantization_parameters.input_dtype == "int8"
        is_written = is_asked and self.writes_tflite and self.keeps_folder
        return tuple(spec.name for spec in self.inputs if is_written and spec.is_image)

    @property
    def reaches_all_layers(self) -> bool:
        return self.saved_plan.choices.reaches_all_layers if self.saved_plan else True

    @property
    def rearranges_channels(self) -> bool:
        """Whether channels may be reordered and added. A saved plan knows what it was made for."""
        if self.saved_plan:
            return self.saved_plan.choices.rearranges_channels
        config = self.config
        shows_tensors = config.imports_qat or config.model_parameters.layer_out_dump
        return config.is_integer and self.target.runs_in_onnxruntime and not shows_tensors


@dataclass(frozen=True)
class Context:
    """The services that a stage may use. None of them changes its result."""

    progress: Progress
    cache: StageCache
    archives: Archives
