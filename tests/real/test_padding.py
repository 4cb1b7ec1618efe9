"""Images that keep their shape, and are padded."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from onnxdrop.data import ReadOptions, Source
from onnxdrop.data.preprocess import Preprocessing
from onnxdrop.errors import InputError, OptionError
from onnxdrop.signature import InputSpec

SIDES = st.integers(1, 300)


def read(path, shape, **options):
    spec = InputSpec("x", np.dtype("f"), shape, 0)
    (batch,) = Source([path], [spec], ReadOptions(image_scale=1, **options))
    return batch.inputs["x"][0], batch.origins[0]


@pytest.fixture
def wide(tmp_path):
    Image.new("RGB", (200, 50), (10, 20, 30)).save(tmp_path / "a.png")
    return tmp_path / "a.png"


@pytest.mark.parametrize(
    ("shape", "options", "height", "top", "fill"),
    [
        ((1, 3, 64, 64), {"image_pad": "centre"}, 64, 24, 114),
        ((1, 3, 64, 64), {"image_pad": "centre", "image_stride": 32}, 64, 24, 114),
        ((1, 3, 64, 64), {"image_pad": "top-left", "image_fill": 0}, 64, 0, 0),
        ((1, 3, "h", "w"), {"image_pad": "centre", "image_size": 64, "image_stride": 32}, 32, 8, 114),
    ],
)
def test_where_the_image_lies(shape, options, height, top, fill, wide):
    pixels, frame = read(wide, shape, **options)
    wanted = np.full((3, height, 64), fill)
    wanted[:, top : top + 16] = np.reshape([10, 20, 30], (3, 1, 1))
    np.testing.assert_array_equal(pixels, wanted)
    np.testing.assert_allclose(frame.objects(np.array([16, top + 8, 99, 99])), [50, 25, 200, 50])


@given(SIDES, SIDES, st.sampled_from(["centre", "top-left", "stretch"]), st.sampled_from([None, 32]))
def test_the_frame_leads_back_to_the_images_corners(height, width, pad, stride):
    steps = Preprocessing(size=(96, 128), pad=pad, stride=stride)
    pixels = steps.pixels(Image.new("L", (width, height), 255))[..., 0]
    rows, columns = np.nonzero(pixels == 255)
    left, top, right, bottom = steps.seen(height, width)
    across = left + np.array([columns.min(), columns.max() + 1]) * (right - left) / pixels.shape[1]
    down = top + np.array([rows.min(), rows.max() + 1]) * (bottom - top) / pixels.shape[0]
    np.testing.assert_allclose([*across, *down], [0, width, 0, height], atol=1e-9)
    assert not np.remainder(pixels.shape, 32).any()


def test_padding_that_cannot_be_done(wide):
    with pytest.raises(InputError, match="Give --image-size"):
        read(wide, (1, 3, "h", "w"), image_pad="centre")
    for options in ({"image_pad": "left"}, {"image_fill": 256}, {"image_stride": 0}):
        with pytest.raises(OptionError):
            ReadOptions(**options)
