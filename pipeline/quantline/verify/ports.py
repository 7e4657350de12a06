"""Describes a model's inputs and outputs, and draws the images that it is fed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from quantline import io_quant
from quantline.data.samples import Sample
from quantline.metrics.pictures import as_jpeg, picture_of, reduced
from quantline.signature import InputSpec
from quantline.verify.results import Port, Thumbnail

_COUNT, _SIDE = 6, 160


def thumbnails(specs: Sequence[InputSpec], samples: Sequence[Sample]) -> Iterator[Thumbnail]:
    """Decode pictures from the very arrays that were fed, so that a wrong layout shows."""
    for sample in samples[:_COUNT]:
        feed = sample.first_step()
        for spec in specs:
            if found := picture_of(spec, feed[spec.name]):
                yield Thumbnail(
                    input=spec.name,
                    sample=sample.path.name,
                    jpeg_base64=as_jpeg(reduced(found[0], _SIDE)),
                    caption=found[1],
                )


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
