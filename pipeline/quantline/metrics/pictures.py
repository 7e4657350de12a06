"""Pictures of what a model was fed, with its decisions drawn on them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from quantline.metrics.boxes import Boxes
from quantline.signature import Array, InputSpec
from quantline_transformers import bt601

SIDE = 320
_SHARED, _UNSHARED = (40, 200, 90), (255, 40, 40)  # by both models, or by this one alone


def picture_of(spec: InputSpec, fed: Array) -> tuple[Array, str] | None:
    """Decode the first image of a batch as RGB, and say how it was read."""
    batch = spec.decoded(fed)
    if batch.ndim != 4 or not batch.size or batch.shape[spec.channel_axis] not in (1, 3):
        return None
    pixels = np.moveaxis(batch, spec.channel_axis, -1)[0].astype(np.float64)
    caption = f"read as {spec.runtime_type}, {spec.runtime_layout}"
    caption = "read as nv12" if spec.runtime_type == "nv12" else caption
    if not spec.is_image:
        low, high = pixels.min(), pixels.max()
        pixels = 255 * (pixels - low) / ((high - low) or 1)
        order = "gray" if pixels.shape[2] == 1 else "RGB"
        caption = f"a featuremap from {low:.3g} to {high:.3g}, stretched and shown as {order}"
    elif spec.train_type == "bgr":
        pixels = pixels[:, :, ::-1]
    elif spec.train_type == "yuv444":
        matrix, offset = bt601.rgb_to_yuv(video_range=False)
        pixels = (pixels - offset) @ np.linalg.inv(matrix).T
    rgb = np.broadcast_to(np.clip(np.rint(pixels), 0, 255), (*pixels.shape[:2], 3))
    return np.ascontiguousarray(rgb, np.uint8), caption


def reduced(pixels: Array, side: int = SIDE) -> Image.Image:
    image = Image.fromarray(pixels)
    image.thumbnail((side, side))
    return image


def as_jpeg(image: Image.Image) -> str:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=80)
    return base64.b64encode(stream.getvalue()).decode()


def with_boxes(pixels: Array, boxes: Boxes, is_shared: Array) -> Image.Image:
    """Draw boxes whose corners are in the picture's pixels."""
    image = reduced(pixels)
    pen, factor = ImageDraw.Draw(image), image.width / pixels.shape[1]
    for index in np.argsort(~is_shared, kind="stable"):  # the changed ones go on top
        corners = np.clip(boxes.corners[index] * factor, 0, np.tile(image.size, 2) - 1)
        (left, top), (right, bottom) = np.sort(corners.reshape(2, 2), axis=0).tolist()
        colour = _SHARED if is_shared[index] else _UNSHARED
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        text = f"{boxes.classes[index]}: {boxes.scores[index]:.0%}"
        pen.rectangle(pen.textbbox((left + 2, top + 1), text), fill=colour)
        pen.text((left + 2, top + 1), text, fill="black")
    return image


def with_mask(pixels: Array, mask: Array, is_shared: Array) -> Image.Image:
    """Tint the pixels of a mask, which may be coarser than the picture."""
    image = reduced(pixels)
    for region, colour, opacity in ((mask & is_shared, _SHARED, 90), (~is_shared, _UNSHARED, 255)):
        cover = Image.fromarray(region.astype(np.uint8) * np.uint8(opacity))
        image.paste(colour, mask=cover.resize(image.size, Image.Resampling.BOX))
    return image
