import cv2
import numpy as np
import pytest
import skimage.transform

from projects import photo
from quantline import transformers as t

IMAGE = photo(0, 30, 45)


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
    ],
)
def test_misuse_names_the_remedy(action, remedy):
    with pytest.raises(ValueError, match=remedy):
        action()
