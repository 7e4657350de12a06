"""A detector's raw output, made by hand."""

import numpy as np


def anchors(*rows):
    """[1, 20, 4 + 3] from centre, size, class and score."""
    table = np.zeros((1, 20, 7), np.float32)
    for n, (*box, index, score) in enumerate(rows):
        table[0, n, :4], table[0, n, 4 + index] = box, score
    return table


SCENE = (
    (20, 20, 10, 10, 0, 0.9),
    (21, 20, 10, 10, 0, 0.8),  # IoU 9/11 with the first
    (20, 20, 10, 10, 1, 0.7),
    (60, 60, 20, 10, 2, 0.2),
)
