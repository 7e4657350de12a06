"""Trains the detector on fresh scenes at every step, and exports it."""

import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.models.yolo.network import Decoder
from benchmarks.models.yolo.scenes import OUTLINES, Scene, draw_scene

# The network is convolutional, so it can learn on small scenes and run on large ones.
TRAINING_SIDE = 128
BATCH = 8
LEARNING_RATE = 4e-3
BOX_WEIGHT = 3.0
# Longer sides in pixels that each stride answers for. They overlap, to leave no size in doubt.
SIZES_BY_STRIDE = {8: (0, 40), 16: (30, 80), 32: (60, 1000)}


def train(network: type[Decoder], steps: int, seed: int) -> Decoder:
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    detector = network(len(OUTLINES), TRAINING_SIDE).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(detector.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.1)
    for step in range(1, steps + 1):
        loss = _loss(detector, [draw_scene(random, TRAINING_SIDE) for _ in range(BATCH)])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"  training step {step} of {steps}: loss {loss.item():.2f}", flush=True)
    return detector.eval()


def export(detector: Decoder, side: int, input_name: str, destination: Path) -> None:
    detector.set_image_side(side)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            detector,
            (torch.zeros(1, 3, side, side),),
            str(destination),
            input_names=[input_name],
            output_names=["detections"],
            opset_version=17,
            dynamo=False,
        )


def _loss(detector: Decoder, scenes: list[Scene]) -> Tensor:
    images = torch.from_numpy(np.stack([scene.image for scene in scenes]))
    first, last, logits = detector.corners_and_logits(
        images.contiguous(memory_format=torch.channels_last)
    )
    boxes = torch.cat([first, last], dim=1) * detector.strides
    matches = [_match(detector, scene, index) for index, scene in enumerate(scenes)]
    image, anchor, true_class, true_box = (torch.cat(part) for part in zip(*matches, strict=True))

    overlap = _iou(boxes[image, :, anchor], true_box)
    # A score learns its box's IoU, so that suppression keeps the best box.
    targets = torch.zeros_like(logits)
    targets[image, true_class, anchor] = overlap.detach()
    class_loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    return class_loss / len(anchor) + BOX_WEIGHT * (1 - overlap).mean()


def _match(detector: Decoder, scene: Scene, index: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Pairs each shape with the four anchors around its centre, at the strides for its size."""
    boxes, strides = torch.from_numpy(scene.boxes), detector.strides
    centres = (boxes[:, :2, None] + boxes[:, 2:, None]) / 2
    chosen = (centres / strides - detector.centres).abs().amax(dim=1) < 1
    size = (boxes[:, 2:] - boxes[:, :2]).amax(dim=1, keepdim=True)
    for stride, (smallest, largest) in SIZES_BY_STRIDE.items():
        chosen &= (strides != stride) | ((smallest <= size) & (size < largest))
    shape, anchor = chosen.nonzero(as_tuple=True)
    classes = torch.from_numpy(scene.classes)
    return torch.full_like(anchor, index), anchor, classes[shape], boxes[shape]


def _iou(boxes: Tensor, others: Tensor) -> Tensor:
    sides = torch.minimum(boxes[:, 2:], others[:, 2:]) - torch.maximum(boxes[:, :2], others[:, :2])
    shared = sides.clamp(min=0).prod(dim=1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1) + (others[:, 2:] - others[:, :2]).prod(dim=1)
    return shared / (areas - shared)
