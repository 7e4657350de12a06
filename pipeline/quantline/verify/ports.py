"""Describes a model's inputs and outputs, and draws the images that it is fed."""

import base64
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from quantline import io_quant
from quantline.data.samples import Sample
from quantline.signature import Array, InputSpec
from quantline.verify.results import Port, Thumbnail
from quantline_transformers import bt601

_COUNT, _SIDE = 6, 160


def thumbnails(specs: Sequence[InputSpec], samples: Sequence[Sample]) -> Iterator[Thumbnail]:
    """Decode pictures from the very arrays that were fed, so that a wrong layout shows."""
    from PIL import Image

    for sample in samples[:_COUNT]:
        feed = sample.feed()
        for spec in specs:
            if found := _picture(spec, spec.decoded(feed[spec.name])):
                image, stream = Image.fromarray(found[0]), io.BytesIO()
                image.thumbnail((_SIDE, _SIDE))
                image.save(stream, "JPEG", quality=80)
                encoded = base64.b64encode(stream.getvalue()).decode()
                yield Thumbnail(
                    input=spec.name, sample=sample.path.name, jpeg_base64=encoded, caption=found[1]
                )


def _picture(spec: InputSpec, batch: Array) -> tuple[Array, str] | None:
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


def ports(
    model: Path, specs: Sequence[InputSpec], has_removed_nodes: bool
) -> tuple[list[Port], list[Port]]:
    interface, by_name = io_quant.read(model), {spec.name: spec for spec in specs}

    def port(tensor: io_quant.Tensor, spec: InputSpec | None) -> Port:
        plain = Port.model_validate(tensor, from_attributes=True)
        if spec is None or not spec.is_image:
            return plain
        is_yuv = spec.runtime_type in ("nv12", "yuv444")
        levels = "16-235" if is_yuv and spec.video_range else "0-255"
        layout = "N, H·3/2, W" if spec.runtime_type == "nv12" else spec.runtime_layout
        # Pixels are fed as they are, whatever scale their normalization may read as.
        image = {
            "content": f"{spec.runtime_type} pixels, {levels}",
            "scale": None,
            "zero_point": None,
        }
        return plain.model_copy(update=image | {"layout": None if has_removed_nodes else layout})

    inputs = [port(tensor, by_name.get(tensor.name)) for tensor in interface.inputs]
    return inputs, [port(tensor, None) for tensor in interface.outputs]
