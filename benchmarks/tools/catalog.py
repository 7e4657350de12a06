"""The table of quantizers, and the command that runs each."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.cache import ModelFolder
from benchmarks.models.catalog import Benchmark
from quantline.targets.schema import built_in_targets

_EMBEDDERS = ("minilm", "distilbert", "whisper", "dinov2")
_FOR_BOARDS = ("resnet18", "mobilenetv2", "mobilenetv3", "yolo", "ocr-det")
# Each min_agreement, and the models that get it by default. None is all of them.
_BUDGETS = {90: ("detr", "ocr-rec"), 95: None, 98: ()}


@dataclass(frozen=True)
class Tool:
    name: str
    program: Literal["quantline", "onnxruntime_peer", "nncf_peer", "litert_peer"]
    options: tuple[str, ...] = ()
    transformer_options: tuple[str, ...] = ()
    avoids_saturation: bool = False
    runtime: Literal["onnxruntime", "openvino", "litert"] = "onnxruntime"
    only_for: tuple[str, ...] | None = None  # by default, it runs on these models alone
    knows_task: bool = False  # it is told what the model decides

    @property
    def is_peer(self) -> bool:
        return self.program != "quantline"

    def output(self, folder: ModelFolder) -> Path:
        path = folder.quantized_model(self.name)
        return path.with_suffix(".tflite") if self.program == "litert_peer" else path

    def command(self, folder: ModelFolder, benchmark: Benchmark) -> list[str]:
        output = self.output(folder)
        arguments: list[str | Path]
        if self.is_peer:
            module = f"benchmarks.tools.{self.program}"
            is_tflite = self.program == "litert_peer"
            source = folder.float_model.with_suffix(".tflite") if is_tflite else folder.folded_model
            arguments = [module, source, folder.calibration.root, output]
        else:
            arguments = ["quantline", "quantize", folder.float_model, "-o", output]
            for samples in folder.calibration.input_folders():
                arguments += ["-c", f"{samples.name};{samples}"]
        if self.knows_task and self.is_peer:
            arguments += ["--benchmark", benchmark.name]
        elif self.knows_task:
            arguments += ["--set", f"metric={benchmark.metric}"]
        arguments += self.options + (self.transformer_options if benchmark.is_transformer else ())
        return [sys.executable, "-m", *map(str, arguments)]


TOOLS = {
    tool.name: tool
    for tool in (
        Tool("quantline", "quantline"),
        Tool("quantline-fast", "quantline", ("--effort", "fast")),
        Tool("quantline-task", "quantline", only_for=_EMBEDDERS, knows_task=True),
        *(
            Tool(
                f"quantline-{least}",
                "quantline",
                ("--set", f"min_agreement={least}"),
                only_for=models,
                knows_task=True,
            )
            for least, models in _BUDGETS.items()
        ),
        Tool("quantline-1.7x", "quantline", ("--set", "min_speedup=1.7"), only_for=("whisper",)),
        Tool("ort-minmax", "onnxruntime_peer", ("minmax",)),
        Tool("ort-minmax-7bit", "onnxruntime_peer", ("minmax", "--7bit"), avoids_saturation=True),
        Tool("ort-percentile", "onnxruntime_peer", ("percentile",)),
        Tool("ort-dynamic", "onnxruntime_peer", ("dynamic",)),
        Tool("ort-dynamic-7bit", "onnxruntime_peer", ("dynamic", "--7bit"), avoids_saturation=True),
        Tool("nncf", "nncf_peer", transformer_options=("--transformer",)),
        Tool("nncf-7bit", "nncf_peer", ("--7bit",), ("--transformer",), avoids_saturation=True),
        *(
            Tool(
                f"nncf-{least}",
                "nncf_peer",
                ("--min-agreement", str(least)),
                ("--transformer",),
                only_for=models,
                knows_task=True,
            )
            for least, models in _BUDGETS.items()
        ),
        *(
            Tool(
                f"target-{name}",
                "quantline",
                ("--target", name),
                runtime="openvino" if name == "openvino" else "onnxruntime",
                only_for=("resnet18",),
            )
            for name in built_in_targets()
            if name not in ("cpu", "tflite", "ethos-u")
        ),
        Tool(
            "nncf-openvino",
            "nncf_peer",
            (),
            ("--transformer",),
            runtime="openvino",
            only_for=("resnet18",),
        ),
        Tool(
            "tflite",
            "quantline",
            ("--target", "tflite"),
            runtime="litert",
            only_for=("ocr-rec", "minilm"),
        ),
        Tool(
            "tflite-integer",
            "quantline",
            ("--target", "tflite", "--set", "integer_only=true"),
            runtime="litert",
            only_for=_FOR_BOARDS,
        ),
        Tool("ai-edge-quantizer", "litert_peer", runtime="litert", only_for=_FOR_BOARDS),
    )
}


def default_tools(model: str, kernels_saturate: bool) -> list[Tool]:
    return [
        tool
        for tool in TOOLS.values()
        if model in (tool.only_for if tool.only_for is not None else [model])
        and (kernels_saturate or not tool.avoids_saturation)
    ]
