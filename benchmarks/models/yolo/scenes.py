"""Drawn shapes on textured backgrounds, with their boxes."""

from dataclasses import dataclass

import cv2
import numpy as np

_CIRCLE = np.linspace(0, 2 * np.pi, 40, endpoint=False)
_NEAR, _FAR = 0.33, 0.67
_CROSS_HALF = np.array([(_NEAR, 0), (_FAR, 0), (_FAR, _NEAR), (1, _NEAR), (1, _FAR), (_FAR, _FAR)])

# One outline per class, filling the unit square.
OUTLINES = (
    (1 + np.stack([np.cos(_CIRCLE), np.sin(_CIRCLE)], axis=1)) / 2,
    np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
    np.array([(0.5, 0), (1, 1), (0, 1)]),
    np.concatenate([_CROSS_HALF, 1 - _CROSS_HALF]),
)
SMALLEST, LARGEST = 16, 88
PIXELS_PER_ATTEMPT = 3200
LEAST_CONTRAST = 150


@dataclass(frozen=True)
class Scene:
    image: np.ndarray  # [3, side, side] in [0, 1]
    boxes: np.ndarray  # [shapes, 4]: left, top, right, bottom in pixels
    classes: np.ndarray  # [shapes]


def draw_scene(random: np.random.Generator, side: int) -> Scene:
    tint = random.uniform(30, 225, 3) + random.uniform(-30, 30, (5, 5, 3))
    canvas = cv2.resize(tint.astype(np.uint8), (side, side), interpolation=cv2.INTER_CUBIC)
    for _ in range(side // 50):  # clutter, so that not every edge belongs to a shape
        start, end = random.integers(0, side, (2, 2)).tolist()
        cv2.line(canvas, start, end, random.integers(0, 256, 3).tolist(), 1, cv2.LINE_AA)

    boxes: list[np.ndarray] = []
    classes: list[int] = []
    for _ in range(side * side // PIXELS_PER_ATTEMPT):
        size = SMALLEST * (LARGEST / SMALLEST) ** random.random() * random.uniform(0.8, 1.2, 2)
        corner = random.uniform(0, side - size)
        box = np.concatenate([corner, corner + size])
        if any(np.all(box[:2] < other[2:]) and np.all(other[:2] < box[2:]) for other in boxes):
            continue
        boxes.append(box)
        classes.append(int(random.integers(len(OUTLINES))))
        outline = np.rint(corner + OUTLINES[classes[-1]] * size).astype(np.int32)
        cv2.fillPoly(canvas, [outline], _colour_unlike(tint.mean(axis=(0, 1)), random), cv2.LINE_AA)

    planes = canvas.transpose(2, 0, 1).astype(np.float32) / 255
    planes += 0.02 * random.standard_normal(planes.shape, np.float32)
    return Scene(planes.clip(0, 1), np.array(boxes, np.float32), np.array(classes))


def _colour_unlike(background: np.ndarray, random: np.random.Generator) -> list[int]:
    while True:
        colour = random.integers(0, 256, 3)
        if np.abs(colour - background).sum() >= LEAST_CONTRAST:
            return colour.tolist()
