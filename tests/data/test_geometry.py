import cv2
import numpy as np
import pytest
from PIL import Image

import quantline_transformers as t
from quantline import QuantlineError
from quantline.data.geometry import Placement, placement
from quantline.data.images import ImageReader
from quantline.signature import InputSpec

pytestmark = pytest.mark.filterwarnings("error")

LETTERBOX = t.PadResizeTransformer(320)
CROP = [t.ShortSideResizeTransformer(256), t.CenterCropTransformer(224)]


class Own(t.Transformer):
    __hash__ = None

    def __init__(self, function):
        self.function = function

    def run_transform(self, data):
        return self.function(data)


def reader(*chain, mode="opencv"):
    return ImageReader(InputSpec("x", np.dtype("f"), None), mode, list(chain))


def saved(folder, width=640, height=480, box=(0, 0, 1, 1), **options):
    image = Image.new("RGB", (width, height))
    image.paste((255, 255, 255), box)
    image.save(path := folder / f"{width}x{height}.png", **options)
    return path


def padded(mode):
    return Own(lambda image: np.pad(image, ((70, 90), (0, 0), (0, 0)), mode))


@pytest.mark.parametrize("mode", ["opencv", "skimage"])
@pytest.mark.parametrize(
    ("size", "chain", "scale", "offset"),
    [
        ((640, 480), [LETTERBOX, t.HWC2CHWTransformer()], (0.5, 0.5), (0, 40)),
        ((333, 500), [LETTERBOX], (213 / 333, 0.64), (53, 0)),
        ((50, 40), [LETTERBOX], (6.4, 6.4), (0, 32)),
        ((2000, 100), [LETTERBOX], (0.16, 0.16), (0, 152)),
        ((640, 480), [t.PadResizeTransformer(320, 114, "bottom_right")], (0.5, 0.5), (0, 0)),
        ((640, 480), [t.PadTransformer(128, 320)], (0.5, 0.5), (0, 0)),
        ((640, 480), CROP, (341 / 640, 256 / 480), (-58, -16)),
        ((640, 480), [t.CenterCropTransformer(100)], (1, 1), (-270, -190)),
        ((640, 480), [t.ResizeTransformer((96, 160))], (0.25, 0.2), (0, 0)),
        ((640, 480), [t.PILResizeTransformer((24, 32), "cubic")], (0.05, 0.05), (0, 0)),
        ((640, 480), [t.WarpAffineTransformer(320, 0.5)], (0.25, 0.25), (80, 100)),
        (
            (640, 480),
            [t.LongSideCropTransformer(), t.ResizeTransformer(224, "opencv")],
            (224 / 480, 224 / 480),
            (-80 * 224 / 480, 0),
        ),
        ((640, 480), [padded("reflect")], (1, 1), (0, 70)),
        ((640, 480), [padded("edge")], (1, 1), (0, 70)),
    ],
)
def test_common_chains_are_exact(tmp_path, mode, size, chain, scale, offset):
    found = placement(reader(*chain, mode=mode), saved(tmp_path, *size))
    assert (found.width, found.height, found.scale, found.offset) == (*size, scale, offset)


@pytest.mark.parametrize(
    "colours",
    [
        t.RGB2GRAYTransformer("HWC"),
        t.BGR2YUV444_128Transformer("HWC"),
        t.BGR2NV12Transformer("HWC"),
        Own(lambda image: 255 - image),
        Own(lambda image: (image / 255) ** 2.2),
        Own(lambda image: (image - image.mean()) / image.std()),
        Own(lambda image: cv2.equalizeHist(image[:, :, 0].astype(np.uint8))),
    ],
)
@pytest.mark.parametrize("chain", [[LETTERBOX], CROP])
def test_a_change_of_colours_moves_nothing(tmp_path, chain, colours):
    path, box = saved(tmp_path, box=(0, 0, 300, 300)), np.array([[20, 50, 200, 210]])
    found, plain = (placement(reader(*chain, *more), path) for more in ([colours], []))
    np.testing.assert_allclose(found.to_original(box), plain.to_original(box), atol=0.5)


@pytest.mark.parametrize(
    "chain",
    [
        [t.WarpAffineTransformer((300, 416), 1.13)],
        [
            t.PaddedCenterCropTransformer(),
            t.PILResizeTransformer(333),
            t.CenterCropTransformer(300),
        ],
        [t.ResizeTransformer((700, 900), "opencv", interpolation="nearest")],
    ],
)
def test_marked_pixels_map_back(tmp_path, chain):
    box = (200, 150, 390, 301)
    path, source = saved(tmp_path, 611, 457, box), reader(*chain)
    mark, corners = source.read([path])[0, :, :, 0] / 255, []
    for profile in (mark.max(axis=0), mark.max(axis=1)):
        centre = np.average(np.arange(len(profile)) + 0.5, weights=profile)
        corners.append([centre - profile.sum() / 2, centre + profile.sum() / 2])
    mapped = placement(source, path).to_original(np.transpose(corners).reshape(1, 4))
    np.testing.assert_allclose(mapped, [box], atol=0.5)


@pytest.mark.parametrize(
    ("layout", "shape"), [("NCHW", (2, 3, 96, 160)), ("NHWC", (1, 96, 160, 3))]
)
def test_without_a_chain_the_upright_image_is_stretched(tmp_path, layout, shape):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    spec = InputSpec("x", np.dtype("f"), shape, "rgb", train_layout=layout)
    found = placement(ImageReader(spec, "opencv", []), saved(tmp_path, 480, 640, exif=exif))
    assert found == Placement(640, 480, (0.25, 0.2), (0, 0), 160, 96)


def test_boxes_are_cut_at_the_edges(tmp_path):
    found, box = placement(reader(LETTERBOX), saved(tmp_path)), np.array([[10, 30, 330, 100]])
    assert found.to_original(box).tolist() == [[20, 0, 640, 120]]
    assert found.to_original(box, clip=False).tolist() == [[20, -20, 660, 120]]


def test_each_size_is_measured_once(tmp_path):
    calls = []
    source = reader(Own(lambda image: calls.append(1) or image))
    first, count = placement(source, saved(tmp_path).rename(tmp_path / "a.png")), len(calls)
    assert (placement(source, saved(tmp_path)), len(calls)) == (first, count)
    assert placement(source, saved(tmp_path, 64, 48)).input_width == 64


def shaken():
    random = np.random.default_rng(0)
    return lambda image: image[:, random.integers(100) :][:, :200]


@pytest.mark.parametrize(
    "function",
    [
        np.fliplr,
        np.flipud,
        np.rot90,
        lambda image: image.transpose(1, 0, 2),
        lambda image: cv2.warpAffine(image, cv2.getRotationMatrix2D((160, 160), 2, 1), (320, 320)),
        lambda image: image[:, (np.linspace(0, 1, 320) ** 1.2 * 319).astype(int)],
        lambda image: image.reshape(160, 160, 12),
        np.zeros_like,
        shaken(),
    ],
)
def test_other_chains_are_refused(tmp_path, function):
    with pytest.raises(QuantlineError, match=r"Cannot map boxes back to .*640x480.png.* Remove"):
        placement(reader(LETTERBOX, Own(function)), saved(tmp_path))
