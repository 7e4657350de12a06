"""BT.601 colour and NV12 packing, on arrays whose last axis holds the channels."""

import numpy as np

from quantline_transformers.base import Array

LUMA = np.array([0.299, 0.587, 0.114])


def rgb_to_yuv(video_range: bool) -> tuple[Array, Array]:
    """Return the matrix and offset of yuv = matrix · rgb + offset, all on a scale of 0–255."""
    red, _, blue = np.eye(3)
    matrix = np.stack([LUMA, (blue - LUMA) / 1.772, (red - LUMA) / 1.402])
    if video_range:  # luma in 16–235, chroma in 16–240
        return matrix * [[219], [224], [224]] / 255, np.array([16.0, 128, 128])
    return matrix, np.array([0.0, 128, 128])


def check_even(height: int, width: int) -> None:
    if height % 2 or width % 2:
        raise ValueError(
            f"NV12 needs an even height and width, not {height}x{width}; resize first."
        )


def pack_nv12(yuv: Array) -> Array:
    """Pack […, H, W, 3] as […, H·3/2, W]: luma, then each 2×2 block's mean U and V in turn."""
    *batch, height, width, _ = yuv.shape
    check_even(height, width)
    blocks = yuv[..., 1:].reshape(*batch, height // 2, 2, width // 2, 2, 2)
    chroma = blocks.mean(axis=(-4, -2)).reshape(*batch, height // 2, width)
    return np.concatenate([yuv[..., 0], chroma], axis=-2)


def unpack_nv12(nv12: Array) -> Array:
    """Unpack […, H·3/2, W] to […, H, W, 3], repeating chroma 2×2."""
    *batch, rows, width = nv12.shape
    height = rows * 2 // 3
    chroma = nv12[..., height:, :].reshape(*batch, height // 2, width // 2, 2)
    chroma = chroma.repeat(2, axis=-3).repeat(2, axis=-2)
    return np.concatenate([nv12[..., :height, :, None], chroma], axis=-1)
