"""Build a BGR-input ONNX ResNet-18 from timm's published weights, without PyTorch."""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

REPOSITORY = "timm/resnet18.a1_in1k"
WEIGHTS_FILE = "model.safetensors"
BATCH_NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


class ResNetBuilder:
    """Collects nodes and the weights they read. Each method returns its output's name."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, name: str, inputs: list[str], **attributes: object) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def conv_norm(self, source: str, conv: str, norm: str, stride: int) -> str:
        size = self.weights[f"{conv}.weight"].shape[-1]
        geometry = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        features = self.add("Conv", conv, [source, f"{conv}.weight"], **geometry)
        parameters = [f"{norm}.{part}" for part in BATCH_NORM_PARAMETERS]
        return self.add("BatchNormalization", norm, [features, *parameters])

    def block(self, source: str, name: str, stride: int) -> str:
        branch = self.conv_norm(source, f"{name}.conv1", f"{name}.bn1", stride)
        branch = self.add("Relu", f"{name}.act1", [branch])
        branch = self.conv_norm(branch, f"{name}.conv2", f"{name}.bn2", 1)
        if stride != 1:
            source = self.conv_norm(source, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.add("Relu", f"{name}.act2", [self.add("Add", f"{name}.add", [branch, source])])


def build(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    # The weights were trained on RGB; reversing the first layer's input channels makes it BGR.
    weights = {**weights, "conv1.weight": weights["conv1.weight"][:, ::-1]}
    net = ResNetBuilder(weights)
    x = net.add("Relu", "act1", [net.conv_norm("data", "conv1", "bn1", 2)])
    x = net.add("MaxPool", "maxpool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer in range(1, 5):
        x = net.block(x, f"layer{layer}.0", stride=1 if layer == 1 else 2)
        x = net.block(x, f"layer{layer}.1", stride=1)
    x = net.add("Flatten", "flatten", [net.add("GlobalAveragePool", "global_pool", [x])])
    net.add("Gemm", "fc", [x, "fc.weight", "fc.bias"], transB=1)
    net.nodes[-1].output[0] = "logits"

    used = [name for node in net.nodes for name in node.input if name in weights]
    classes = len(weights["fc.bias"])
    graph = helper.make_graph(
        net.nodes,
        "resnet18",
        [helper.make_tensor_value_info("data", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", classes])],
        [numpy_helper.from_array(np.ascontiguousarray(weights[name]), name) for name in used],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"source": REPOSITORY, "license": "Apache-2.0"})
    onnx.checker.check_model(model, full_check=True)
    return model


def download() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, WEIGHTS_FILE))
    except Exception as error:  # the hub client raises many unrelated types
        print(
            f"Could not download {REPOSITORY}: {error}\n"
            "Check the connection and run this again, or set HF_ENDPOINT to a mirror, or fetch\n"
            f"https://huggingface.co/{REPOSITORY}/resolve/main/{WEIGHTS_FILE} by other means\n"
            f"and run: RESNET_WEIGHTS=path/to/{WEIGHTS_FILE} samples/resnet/00_init.sh",
            file=sys.stderr,
        )
        raise SystemExit(2) from None


def main() -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--weights", type=Path, help=f"a local copy of {WEIGHTS_FILE}")
    arguments = parser.parse_args()

    weights = arguments.weights or download()
    try:
        model = build(load_file(weights))
    except (OSError, SafetensorError, KeyError) as error:
        parser.error(f"{weights} is not {REPOSITORY}'s {WEIGHTS_FILE} ({error}). Fetch it again.")
    partial = arguments.output.with_suffix(".partial")
    partial.write_bytes(model.SerializeToString())
    partial.replace(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
