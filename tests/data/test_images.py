import struct
import sys
import warnings
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from projects import photo
from quantline import QuantlineError
from quantline.data.decoding import read_rgb
from quantline.data.images import ImageReader
from quantline.parallel import ordered_map
from quantline.signature import InputSpec
from quantline.transformers import Transformer

pytestmark = pytest.mark.filterwarnings("error")

RGB = photo(0)
GRAY = RGB[:, :, 0]
GRAY_AS_RGB = np.dstack([GRAY] * 3)
DEEP = RGB.astype(np.uint16) * 257


@pytest.mark.parametrize("suffix", ["png", "BMP", "tif", "webp", "JPG"])
def test_each_format_under_a_non_ascii_path(tmp_path, suffix):
    path = tmp_path / f"校准 é.{suffix}"
    Image.fromarray(RGB).save(path, lossless=True)
    expected = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)[:, :, ::-1]
    np.testing.assert_allclose(read_rgb(path), np.int32(expected), atol=1)


@pytest.mark.parametrize(
    ("array", "mode", "suffix", "expected", "tolerance"),
    [
        (GRAY, "L", "png", GRAY_AS_RGB, 0),
        (np.dstack([GRAY, GRAY // 2]), "LA", "png", GRAY_AS_RGB, 0),
        (np.dstack([RGB, GRAY // 2]), "RGBA", "png", RGB, 0),
        (np.dstack([255 - RGB, 0 * GRAY]), "CMYK", "tif", RGB, 0),
        (np.dstack([255 - RGB, 0 * GRAY]), "CMYK", "jpg", RGB, 3),
    ],
)
def test_eight_bit_modes(tmp_path, array, mode, suffix, expected, tolerance):
    path = tmp_path / f"image.{suffix}"
    options = {"quality": 100} if suffix == "jpg" else {}
    Image.frombytes(mode, GRAY.shape[::-1], array.tobytes()).save(path, **options)
    np.testing.assert_allclose(read_rgb(path), np.int32(expected), atol=tolerance)


def test_a_palette_with_transparency(tmp_path):
    palette = photo(1, 16, 16).reshape(256, 3)
    image = Image.fromarray(GRAY)
    image.putpalette(palette.tobytes())
    image.save(tmp_path / "image.png", transparency=bytes(range(256)))
    np.testing.assert_array_equal(read_rgb(tmp_path / "image.png"), palette[GRAY], strict=True)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("array", "expected"), [(DEEP[:, :, 0], GRAY_AS_RGB), (DEEP[:, :, ::-1], RGB)]
)
def test_16_bit_as_opencv_writes_it(tmp_path, suffix, array, expected):
    cv2.imwrite(str(tmp_path / f"image.{suffix}"), array)
    np.testing.assert_array_equal(read_rgb(tmp_path / f"image.{suffix}"), expected, strict=True)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("form", ["gray", "contig", "separate"])
@pytest.mark.parametrize(
    "array",
    [DEEP, np.float32(RGB / 255), np.float32(RGB), RGB / 255, np.float16(RGB / 255)],
    ids=["uint16", "float32", "float32 to 255", "float64", "float16"],
)
def test_deep_rotated_tiffs(tmp_path, byteorder, form, array):
    path, stored = tmp_path / "image.tif", np.rot90(array)
    options = {"byteorder": byteorder, "extratags": [(274, "H", 1, 6)]}
    if form == "gray":
        tifffile.imwrite(path, stored[:, :, 0], **options)
    else:
        stored = stored.transpose(2, 0, 1) if form == "separate" else stored
        tifffile.imwrite(path, stored, photometric="rgb", planarconfig=form, **options)
    np.testing.assert_array_equal(read_rgb(path), GRAY_AS_RGB if form == "gray" else RGB)


@pytest.mark.parametrize(
    "value", [np.float32("nan"), np.float32(4000), np.float32(-1), np.int32(1e6)]
)
def test_a_tiff_on_no_known_scale_is_refused(tmp_path, value):
    tifffile.imwrite(tmp_path / "depth.tif", np.full((8, 8), value))
    with pytest.raises(QuantlineError, match=r"depth\.tif.*must be 0–1 or 0–255"):
        read_rgb(tmp_path / "depth.tif")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_exif_orientations(tmp_path, suffix, mode):
    image, path = Image.fromarray(RGB).convert(mode), tmp_path / f"image.{suffix}"
    image.save(path)
    stored = read_rgb(path)
    turned = stored.swapaxes(0, 1)
    upright = [
        view[rows, columns]
        for view in (stored, turned)
        for rows, columns in (np.s_[:, :], np.s_[:, ::-1], np.s_[::-1, ::-1], np.s_[::-1, :])
    ]
    for orientation, expected in enumerate(upright, 1):
        exif = Image.Exif()
        exif[274] = orientation
        image.save(path, exif=exif)
        np.testing.assert_array_equal(read_rgb(path), expected)


def empty_png(path, width, height):
    """A header that claims this size, and no pixels."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), b"IDAT"]
    body = b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


@pytest.mark.parametrize("size", [(20_000, 10_001), (100_000, 100_000)])
def test_over_200_megapixels_is_refused_from_the_header(tmp_path, size):
    with pytest.raises(QuantlineError, match=r"huge\.png is over 200 megapixels"):
        read_rgb(empty_png(tmp_path / "huge.png", *size))


def test_a_float_tiff_over_200_megapixels_is_refused(tmp_path):
    path = tmp_path / "huge.tif"
    tifffile.imwrite(path, np.float32(RGB), photometric="rgb")
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages.first.tags[tag].overwrite(15_000)
    with pytest.raises(QuantlineError, match="over 200 megapixels"):
        read_rgb(path)


def test_200_megapixels_reach_the_decoder_without_a_warning(tmp_path):
    with pytest.raises(QuantlineError, match="truncated"):
        read_rgb(empty_png(tmp_path / "large.png", 20_000, 10_000))


@pytest.fixture
def png(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "cat.png")
    return tmp_path / "cat.png"


def test_parallel_reads_leave_global_settings_as_they_were(png):
    before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    assert len(list(ordered_map(read_rgb, [png] * 200))) == 200
    assert before == (Image.MAX_IMAGE_PIXELS, warnings.filters)


@pytest.mark.parametrize(
    ("train_type", "code", "channels"),
    [("yuv444", cv2.COLOR_RGB2YCrCb, [0, 2, 1]), ("gray", cv2.COLOR_RGB2GRAY, [0])],
)
def test_stretching_gives_the_training_colours(png, train_type, code, channels):
    spec = InputSpec("x", np.dtype("float32"), (1, len(channels), 12, 8), train_type, train_type)
    small = cv2.resize(RGB, (8, 12), interpolation=cv2.INTER_AREA)
    expected = np.float32(np.atleast_3d(cv2.cvtColor(small, code))[:, :, channels])
    result = ImageReader(spec, "skimage", []).read([png])
    np.testing.assert_allclose(result, expected.transpose(2, 0, 1)[None], atol=1, strict=True)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda data: {}["gain"], "KeyError: 'gain'"),
        (lambda data: sys.exit(1), "SystemExit"),
        (lambda data: None, "return one from run_transform"),
        (lambda data: "done", "return one from run_transform"),
    ],
)
def test_a_failing_user_transformer_is_named_with_the_file(png, action, cause):
    class Mine(Transformer):
        def run_transform(self, data):
            return action(data)

    reader = ImageReader(InputSpec("x", np.dtype("float32"), None), "skimage", [Mine()])
    with pytest.raises(QuantlineError, match=rf"cat\.png: Mine: .*{cause}"):
        reader.read([png])
