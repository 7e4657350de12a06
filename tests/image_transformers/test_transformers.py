import cv2
import numpy as np
import pytest
import skimage.color
import skimage.transform
from PIL import Image

from projects import photo
from quantline import transformers as t
from quantline.config.chain import parse_chain
from quantline_transformers.base import REGISTRY

IMAGE = photo(0, 30, 45)
EVEN = photo(0, 30, 44)
UNIT = np.float32(EVEN / 255)
PORTRAIT = photo(2, 45, 30)


def apply(transformer, array=IMAGE):
    (result,) = transformer([array])
    return result


@pytest.mark.parametrize(("shape", "size"), [((30, 45), (20, 30)), ((45, 30), (30, 20))])
@pytest.mark.parametrize(
    ("name", "flag"), [("", cv2.INTER_LINEAR), ("INTER_CUBIC", cv2.INTER_CUBIC)]
)
def test_short_side_resize_matches_opencv(shape, size, name, flag):
    image = photo(1, *shape).astype(np.float32)
    result = apply(t.ShortSideResizeTransformer(20, interpolation=name), image)
    np.testing.assert_array_equal(result, cv2.resize(image, size[::-1], interpolation=flag))


@pytest.mark.parametrize("order", [0, 1, 3])
def test_resize_matches_scikit_image(order):
    expected = skimage.transform.resize(IMAGE / 255, (12, 17), order=order)
    result = apply(t.ResizeTransformer((12, 17), method=order), IMAGE / 255)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_nearest_resizing_of_integers_makes_no_new_values():
    stripes = np.tile(np.uint8([0, 200])[None, :, None], (30, 20, 1))
    result = apply(t.ResizeTransformer((12, 17), method=0), stripes)
    assert set(np.unique(result)) == {0, 200}
    expected = skimage.transform.resize(stripes, (12, 17), order=0, preserve_range=True)
    np.testing.assert_array_equal(result, expected)


def test_resize_by_opencv_keeps_a_lone_channel_and_can_give_uint8():
    result = apply(t.ResizeTransformer((12, 17), "opencv", data_type="uint8"), IMAGE[:, :, :1])
    assert result.dtype == np.uint8
    np.testing.assert_array_equal(result, cv2.resize(IMAGE[:, :, 0], (17, 12))[:, :, None])


@pytest.mark.parametrize(
    ("transformer", "expected"),
    [
        (t.CenterCropTransformer(20), IMAGE[5:25, 12:32].astype(np.float32)),
        (t.HWC2CHWTransformer(), np.moveaxis(IMAGE, 2, 0)),
        (t.CHW2HWCTransformer(), np.moveaxis(IMAGE, 0, 2)),
        (t.TransposeTransformer((1, 0, 2)), IMAGE.swapaxes(0, 1)),
        (t.RGB2BGRTransformer("HWC"), cv2.cvtColor(IMAGE, cv2.COLOR_RGB2BGR)),
        (t.BGR2RGBTransformer("hwc"), cv2.cvtColor(IMAGE, cv2.COLOR_BGR2RGB)),
        (t.ScaleTransformer(2), np.float32(IMAGE * 2.0)),
        (t.AddTransformer(-128), np.float32(IMAGE - 128.0)),
        (t.NormalizeTransformer(4), np.float32(IMAGE / 4)),
        (t.MeanTransformer([1, 2, 3], "HWC"), np.float32(IMAGE - [1.0, 2, 3])),
        (t.MeanTransformer(np.array([1.0, 2, 3]), "HWC"), np.float32(IMAGE - [1.0, 2, 3])),
        (t.ReduceChannelTransformer("HWC"), IMAGE[:, :, :1]),
        (t.PaddedCenterCropTransformer(), np.float32(IMAGE[2:28, 9:35])),  # ⌊30 · 224/256⌋ = 26
        (t.LongSideCropTransformer(), np.float32(IMAGE[:, 7:37])),
        (t.ShortLongResizeTransformer(20, 40), np.float32(cv2.resize(IMAGE, (30, 20)))),
        (t.ShortLongResizeTransformer(20, 24), np.float32(cv2.resize(IMAGE, (24, 16)))),
    ],
)
def test_values_and_types(transformer, expected):
    np.testing.assert_array_equal(apply(transformer), expected, strict=True)


def test_a_subclass_maps_a_list_to_a_new_list():
    class Invert(t.Transformer):
        def run_transform(self, data):
            return 255 - data

    images = [IMAGE, IMAGE[:5]]
    result = Invert()(images)
    assert images[0] is IMAGE
    assert [int(image[0, 0, 0]) for image in result] == [255 - IMAGE[0, 0, 0]] * 2


@pytest.mark.parametrize(
    ("action", "remedy"),
    [
        (lambda: apply(t.CenterCropTransformer(40)), "put a resize before"),
        (lambda: apply(t.RGB2BGRTransformer()), "set data_format"),
        (lambda: apply(t.CenterCropTransformer(2), IMAGE.transpose(2, 0, 1)), "before HWC2CHW"),
        (lambda: t.ScaleTransformer(2)(IMAGE), "list of images"),
        (lambda: t.ResizeTransformer(0), "positive integer"),
        (lambda: t.ResizeTransformer(8, interpolation="cubic"), "needs mode opencv"),
        (lambda: t.ResizeTransformer(8, interpolation=cv2.INTER_NEAREST), "needs mode opencv"),
        (lambda: t.ShortSideResizeTransformer(8, interpolation=9), r"cubic \(2\)"),
        (lambda: t.PILResizeTransformer(8, "area"), r"cubic \(3\)"),
        (lambda: t.ShortSideResizeTransformer((8, 9)), "one positive integer"),
        (lambda: t.ShortLongResizeTransformer(9, 8), "swap them"),
        (lambda: t.PaddedCenterCropTransformer(crop_pad=-1), "0 or more"),
        (lambda: t.PadResizeTransformer(8, pad_position="top"), "boundary, bottom_right"),
        (lambda: t.PadResizeTransformer(8, np.nan), "gray level"),
        (lambda: t.WarpAffineTransformer(8, 0), "positive number"),
        (lambda: apply(t.PadTransformer(), IMAGE[None]), "list of HWC arrays"),
        (lambda: apply(t.ReduceChannelTransformer()), "set data_format"),
        (lambda: apply(t.RGB2GRAYTransformer()), "set data_format"),
        (lambda: apply(t.YUVTransformer("RGB"), IMAGE[:, :, :1]), "colour image"),
        (lambda: apply(t.RGB2NV12Transformer("HWC", "opencv")), "even height and width"),
        (lambda: t.NV12ToYUV444Transformer((3, 4)), "even height and width"),
        (lambda: apply(t.NV12ToYUV444Transformer((4, 2)), np.ones((3, 4))), "set target_size"),
        (lambda: apply(t.F32ToS8Transformer(), np.full((1, 1, 1), 255.0)), "Add with value -128"),
        (lambda: apply(t.F32ToU8Transformer(), IMAGE - 128.0), "use F32ToS8"),
        (lambda: apply(t.F32ToU8Transformer(), IMAGE * np.nan), "span nan"),
    ],
)
def test_misuse_names_the_remedy(action, remedy):
    with pytest.raises(ValueError, match=remedy):
        action()


@pytest.mark.parametrize(
    "cubic", [cv2.INTER_CUBIC, "2", "bicubic", "cv2.INTER_CUBIC", Image.Resampling.BICUBIC]
)
def test_spellings_of_an_interpolation(cubic):
    expected = cv2.resize(IMAGE, (30, 20), interpolation=cv2.INTER_CUBIC)
    result = apply(t.ShortSideResizeTransformer(20, "uint8", cubic))
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    "name", ["NEAREST", "LINEAR", "CUBIC", "AREA", "LANCZOS4", "LINEAR_EXACT", "NEAREST_EXACT"]
)
def test_each_opencv_interpolation_by_name_and_by_constant(name):
    flag = getattr(cv2, f"INTER_{name}")
    for given in (name, flag):
        result = apply(t.ResizeTransformer((13, 17), "opencv", interpolation=given))
        np.testing.assert_array_equal(result, cv2.resize(IMAGE, (17, 13), interpolation=flag))


@pytest.mark.parametrize("resample", Image.Resampling)
def test_pil_resize_matches_pillow(resample):
    expected = np.float32(Image.fromarray(IMAGE).resize((17, 12), resample))
    for given in (resample, resample.value, f"Image.{resample.name}"):
        result = apply(t.PILResizeTransformer((12, 17), given))
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("white", [1, 255])
def test_pil_resize_sets_the_short_side_and_keeps_the_scale_of_floats(white):
    expected = np.float32(Image.fromarray(PORTRAIT).resize((20, 30), Image.Resampling.BILINEAR))
    result = apply(t.PILResizeTransformer(20), PORTRAIT / 255 * white)
    np.testing.assert_allclose(result * 255 / white, expected, atol=1.01)


@pytest.mark.parametrize(
    ("size", "box"),
    [(22, (11.5, 4, 33.5, 26)), ((10, 21), (12, 10, 33, 20)), ((34, 45), (0, -2, 45, 32))],
)
def test_pil_center_crop_matches_pillow(size, box):
    expected = np.float32(Image.fromarray(IMAGE).crop(box))
    np.testing.assert_array_equal(apply(t.PILCenterCropTransformer(size)), expected, strict=True)


def test_long_side_crop_keeps_half_of_a_portraits_excess():
    np.testing.assert_array_equal(apply(t.LongSideCropTransformer(), PORTRAIT), PORTRAIT[4:41])


@pytest.mark.parametrize(
    ("transformer", "image", "size", "borders", "value"),
    [
        (t.PadResizeTransformer((21, 24)), IMAGE, (24, 16), (2, 3, 0, 0), 127),
        (t.PadResizeTransformer(24, 114), PORTRAIT, (16, 24), (0, 0, 4, 4), 114),
        (t.PadResizeTransformer(24, 0, "bottom_right"), IMAGE, (24, 16), (0, 8, 0, 0), 0),
        (t.PadResizeTransformer(22), UNIT, (22, 15), (3, 4, 0, 0), 127 / 255),
        (t.PadResizeTransformer(22, 0.5), UNIT, (22, 15), (3, 4, 0, 0), 0.5),
        (t.PadResizeTransformer(22), UNIT * 255, (22, 15), (3, 4, 0, 0), 127),
        (t.PadResizeTransformer(22), EVEN * 0, (22, 15), (3, 4, 0, 0), 127),
        (t.PadTransformer(10, 24), IMAGE, (24, 16), (0, 4, 0, 6), 0),
        (t.PadTransformer(8, 24), PORTRAIT, (16, 24), (0, 0, 0, 0), 0),
    ],
)
def test_padding_matches_opencv(transformer, image, size, borders, value):
    resized = cv2.resize(image, size)
    expected = cv2.copyMakeBorder(resized, *borders, cv2.BORDER_CONSTANT, value=[value] * 3)
    np.testing.assert_array_equal(apply(transformer, image), np.float32(expected), strict=True)


def test_warp_affine_centres_the_image_and_zooms_about_its_centre():
    framed = apply(t.WarpAffineTransformer((40, 45), 1))
    np.testing.assert_array_equal(framed, np.pad(IMAGE, [(5, 5), (0, 0), (0, 0)]))
    halved = apply(t.WarpAffineTransformer((15, 22), 1), UNIT)
    np.testing.assert_allclose(halved, cv2.resize(UNIT, (22, 15)), atol=1e-6)
    matrix = cv2.getRotationMatrix2D((21.5, 14.5), 0, 2)
    zoomed = apply(t.WarpAffineTransformer((30, 44), 2), UNIT)
    np.testing.assert_allclose(zoomed, cv2.warpAffine(UNIT, matrix, (44, 30)), atol=1e-6)


def arranged(rgb, order, layout):
    pixels = rgb if order == "RGB" else rgb[:, :, ::-1]
    return pixels if layout == "HWC" else pixels.transpose(2, 0, 1)


def full_range(rgb):
    """OpenCV's YCrCb is full-range BT.601, with V before U and chroma about 0.5 for floats."""
    yuv = cv2.cvtColor(np.float32(rgb), cv2.COLOR_RGB2YCrCb)[:, :, [0, 2, 1]]
    return yuv + np.array([0, 127.5, 127.5])


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("order", ["RGB", "BGR"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GRAY", cv2.cvtColor(np.float32(IMAGE), cv2.COLOR_RGB2GRAY)[:, :, None]),
        ("YUV444", full_range(IMAGE)),
        ("YUV444_128", full_range(IMAGE) - 128),
        ("YUVBT601VIDEO", skimage.color.rgb2ycbcr(IMAGE)),
    ],
)
def test_colour_matches_opencv_and_scikit_image(order, layout, name, expected):
    transformer = getattr(t, f"{order}2{name}Transformer")(layout)
    result = apply(transformer, arranged(IMAGE, order, layout))
    expected = np.float32(arranged(expected, "RGB", layout))
    np.testing.assert_allclose(result, expected, atol=0.06, strict=True)


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_yuv_finds_the_channel_axis(order, layout):
    result = apply(t.YUVTransformer(order), arranged(IMAGE, order, layout))
    np.testing.assert_allclose(result, arranged(full_range(IMAGE), "RGB", layout), atol=0.06)


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_nv12_in_both_modes(order, layout):
    convert, source = getattr(t, f"{order}2NV12Transformer"), arranged(EVEN, order, layout)
    full, video = (apply(convert(layout, mode), source) for mode in ("rgb_calc", "opencv"))
    assert full.shape == video.shape == ((45, 44, 1) if layout == "HWC" else (1, 45, 44))
    assert full.dtype == video.dtype == np.uint8
    yuv = full_range(EVEN)
    chroma = cv2.resize(yuv[:, :, 1:], (22, 15), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(full.ravel(), np.append(yuv[:, :, 0], chroma), atol=0.56)
    i420 = cv2.cvtColor(EVEN, cv2.COLOR_RGB2YUV_I420)
    np.testing.assert_array_equal(
        cv2.cvtColor(video.reshape(45, 44), cv2.COLOR_YUV2RGB_NV12),
        cv2.cvtColor(i420, cv2.COLOR_YUV2RGB_I420),
    )


@pytest.mark.parametrize("shape", [(12,), (3, 4), (1, 3, 4), (3, 4, 1)])
@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_nv12_to_yuv444_repeats_chroma(shape, layout):
    planes = np.float32([[[0, 1, 2, 3], [4, 5, 6, 7]], [[8, 8, 10, 10]] * 2, [[9, 9, 11, 11]] * 2])
    frame = np.arange(12, dtype=np.uint8).reshape(shape)
    result = apply(t.NV12ToYUV444Transformer((2, 4), layout), frame)
    expected = planes if layout == "CHW" else planes.transpose(1, 2, 0)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("transformer", "values", "expected"),
    [
        (t.F32ToU8Transformer(), [-9, 1.4, 1.6, 270], np.uint8([0, 1, 2, 255])),
        (t.F32ToU8Transformer(), [0, 1], np.uint8([0, 1])),
        (t.F32ToS8Transformer(), [-140, -1.6, 1.4, 127.5], np.int8([-128, -2, 1, 127])),
    ],
)
def test_casts_round_and_saturate(transformer, values, expected):
    result = apply(transformer, np.float32([[values]]))
    np.testing.assert_array_equal(result[0, 0], expected, strict=True)


@pytest.mark.parametrize(
    "transformer",
    [
        t.RGB2YUV444Transformer("HWC"),
        t.BGR2YUVBT601VIDEOTransformer("HWC"),
        t.YUVTransformer("RGB"),
        t.RGB2NV12Transformer("HWC"),
        t.F32ToU8Transformer(),
        t.F32ToS8Transformer(),
        t.CenterCropTransformer(8, "uint8"),
        t.ResizeTransformer(8, data_type="uint8"),
        t.ShortSideResizeTransformer(8, "uint8"),
    ],
)
def test_steps_that_need_0_to_255_refuse_0_to_1_but_not_black(transformer):
    with pytest.raises(ValueError, match="Scale with scale_value 255"):
        apply(transformer, UNIT)
    np.testing.assert_array_equal(apply(transformer, UNIT * 0), apply(transformer, EVEN * 0))


# As a config gives them: all text.
PARAMETERS = {
    "Add": {"value": "1"},
    "CenterCrop": {"crop_size": ["30", "44"]},
    "Mean": {"means": ["1", "2", "3"]},
    "NV12ToYUV444": {"target_size": ["30", "44"]},
    "Normalize": {"std": "2"},
    "PILCenterCrop": {"size": "8"},
    "PILResize": {"size": "8", "interpolation": "3"},
    "PadResize": {"target_size": ["8", "9"], "pad_value": "114", "pad_position": "BOTTOM_RIGHT"},
    "Resize": {"target_size": ["30", "44"]},
    "Scale": {"scale_value": "1"},
    "ShortLongResize": {"short_size": "30", "long_size": "44"},
    "ShortSideResize": {"short_size": "30", "interpolation": "area"},
    "Transpose": {"order": ["0", "1", "2"]},
    "WarpAffine": {"input_shape": ["8", "9"], "scale": "1.5"},
    "YUV": {"color_sequence": "bgr"},
}


@pytest.mark.parametrize("name", sorted(REGISTRY))
def test_each_is_public_builds_from_a_config_and_leaves_its_input_alone(name, tmp_path):
    (step,) = parse_chain([{name: PARAMETERS.get(name)}])
    transformer = step.build(tmp_path)
    assert type(transformer) is getattr(t, f"{name}Transformer")
    source = UNIT * 100
    if name == "NV12ToYUV444":
        source = apply(t.RGB2NV12Transformer("HWC"), source)
    elif hasattr(transformer, "axis"):
        source = source.transpose(2, 0, 1)
    source.flags.writeable = False
    result = apply(transformer, source)
    assert result.ndim == 3
    assert not np.shares_memory(result, source)
