"""MobileNetV2 and MobileNetV3, from the weights that timm publishes."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)
FIRST_HARD_SWISH_STAGE = 3


class MobileNet(torch.nn.Module):
    """Each layer's sizes are read from its weight. A V3 has a bias in its head, and a V2 none."""

    def __init__(self, repository: str) -> None:
        super().__init__()
        self.weights = load_file(Path(hf_hub_download(repository, "model.safetensors")))
        self.is_v3 = "conv_head.bias" in self.weights

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        x = self.activate(self.normalize(self.conv(pixel_values, "conv_stem", 2), "bn1"))
        for stage, stride in enumerate(STAGE_STRIDES):
            index = 0
            while self.has(name := f"blocks.{stage}.{index}", "bn1"):
                x = self.block(x, name, stage, 1 if index else stride)
                index += 1
        if self.is_v3:
            x = self.activate(self.conv(functional.adaptive_avg_pool2d(x, 1), "conv_head"))
        else:
            x = self.activate(self.normalize(self.conv(x, "conv_head"), "bn2"))
            x = functional.adaptive_avg_pool2d(x, 1)
        classifier = (self.weights[f"classifier.{part}"] for part in ("weight", "bias"))
        return {"logits": functional.linear(x.flatten(1), *classifier)}

    def block(self, x: Tensor, name: str, stage: int, stride: int) -> Tensor:
        if self.has(name, "conv"):
            return self.activate(self.normalize(self.conv(x, f"{name}.conv"), f"{name}.bn1"))
        expands = self.has(name, "conv_pwl")
        *inner, last = ("conv_pw", "conv_dw", "conv_pwl") if expands else ("conv_dw", "conv_pw")
        y = x
        for number, layer in enumerate(inner, 1):
            y = self.conv(y, f"{name}.{layer}", stride if layer == "conv_dw" else 1)
            y = self.activate(self.normalize(y, f"{name}.bn{number}"), stage)
        if self.has(name, "se.conv_reduce"):
            narrow = self.conv(functional.adaptive_avg_pool2d(y, 1), f"{name}.se.conv_reduce")
            y = y * functional.hardsigmoid(self.conv(narrow.relu(), f"{name}.se.conv_expand"))
        y = self.normalize(self.conv(y, f"{name}.{last}"), f"{name}.bn{len(inner) + 1}")
        return x + y if x.shape == y.shape else y

    def has(self, block: str, layer: str) -> bool:
        return f"{block}.{layer}.weight" in self.weights

    def conv(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        groups, padding = int(x.shape[1]) // int(weight.shape[1]), int(weight.shape[-1]) // 2
        return functional.conv2d(x, weight, bias, stride, padding, groups=groups)

    def normalize(self, x: Tensor, name: str) -> Tensor:
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(self.weights[f"{name}.{part}"] for part in parts))

    def activate(self, x: Tensor, stage: int = FIRST_HARD_SWISH_STAGE) -> Tensor:
        if not self.is_v3:
            return functional.hardtanh(x, 0, 6)
        return functional.hardswish(x) if stage >= FIRST_HARD_SWISH_STAGE else x.relu()
