"""The table of quantizers, and the command that runs each."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.cache import ModelFolder
from quantline.targets.schema import built_in_targets


@dataclass(frozen=True)
class Tool:
    name: str
    program: Literal["quantline", "onnxruntime_peer", "nncf_peer"]
    options: tuple[str, ...] = ()
    transformer_options: tuple[str, ...] = ()
    avoids_saturation: bool = False
    in_openvino: bool = False
    only_for: str | None = None  # by default, it runs on this model alone

    @property
    def is_peer(self) -> bool:
        return self.program != "quantline"

    def command(self, folder: ModelFolder, is_transformer: bool) -> list[str]:
        output = folder.quantized_model(self.name)
        arguments: list[str | Path]
        if self.is_peer:
            module = f"benchmarks.tools.{self.program}"
            arguments = [module, folder.folded_model, folder.calibration.root, output]
        else:
            arguments = ["quantline", "quantize", folder.float_model, "-o", output]
            for samples in folder.calibration.input_folders():
                arguments += ["-c", f"{samples.name};{samples}"]
        arguments += self.options + (self.transformer_options if is_transformer else ())
        return [sys.executable, "-m", *map(str, arguments)]


TOOLS = {
    tool.name: tool
    for tool in (
        Tool("quantline", "quantline"),
        Tool("quantline-fast", "quantline", ("--effort", "fast")),
        Tool("ort-minmax", "onnxruntime_peer", ("minmax",)),
        Tool("ort-minmax-7bit", "onnxruntime_peer", ("minmax", "--7bit"), avoids_saturation=True),
        Tool("ort-percentile", "onnxruntime_peer", ("percentile",)),
        Tool("ort-dynamic", "onnxruntime_peer", ("dynamic",)),
        Tool("ort-dynamic-7bit", "onnxruntime_peer", ("dynamic", "--7bit"), avoids_saturation=True),
        Tool("nncf", "nncf_peer", transformer_options=("--transformer",)),
        Tool("nncf-7bit", "nncf_peer", ("--7bit",), ("--transformer",), avoids_saturation=True),
        *(
            Tool(
                f"target-{name}",
                "quantline",
                ("--target", name),
                in_openvino=name == "openvino",
                only_for="resnet18",
            )
            for name in built_in_targets()
            if name != "cpu"
        ),
        Tool(
            "nncf-openvino",
            "nncf_peer",
            (),
            ("--transformer",),
            in_openvino=True,
            only_for="resnet18",
        ),
    )
}


def default_tools(model: str, kernels_saturate: bool) -> list[Tool]:
    return [
        tool
        for tool in TOOLS.values()
        if tool.only_for in (None, model) and (kernels_saturate or not tool.avoids_saturation)
    ]
