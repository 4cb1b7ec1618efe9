import numpy as np
import pytest

from onnxdrop.origins import image_inputs, images_in
from onnxdrop.signature import InputSpec

IMAGE = InputSpec("image", np.dtype("f"), ("n", 3, 8, 6), 0)
OTHERS = [
    InputSpec("pixel_mask", np.dtype("q"), ("n", 8, 6), 0),
    InputSpec("anchors", np.dtype("f"), (1, 9, 4), None),
    InputSpec("kernel", np.dtype("f"), (2, 3, 3, 3), None, optional=True),
    InputSpec("size", np.dtype("f"), None, 0),
]


@pytest.mark.parametrize("other", OTHERS, ids=lambda spec: spec.name)
def test_an_earlier_input_is_not_taken_for_the_image(other):
    feeds = {spec.name: np.ones([2 if size == "n" else size for size in spec.shape or "n"]) for spec in (other, IMAGE)}
    assert image_inputs([other, IMAGE]) == [IMAGE]
    assert images_in(feeds, [other, IMAGE]).shape == (2, 3, 8, 6)


@pytest.mark.parametrize(
    ("shape", "row_axis", "wanted"),
    [((3, 8, 6), None, (1, 3, 8, 6)), ((3, 2, 8, 6), 1, (2, 3, 8, 6)), ((2, 8, 6), 0, None), ((2, 8), 0, None)],
)
def test_images_come_rows_first_and_a_batch_of_sequences_is_none(shape, row_axis, wanted):
    found = images_in({"x": np.ones(shape)}, [InputSpec("x", np.dtype("f"), None, row_axis)])
    assert (None if found is None else found.shape) == wanted


@pytest.mark.parametrize("shape", [(5, 4), (5, 8, 6)])
def test_an_input_that_the_rows_share_is_not_their_image(shape):
    specs = [InputSpec("x", np.dtype("f"), None, 0), OTHERS[1]]
    assert images_in({"x": np.ones(shape), "anchors": np.ones((1, 9, 4))}, specs) is None


@pytest.mark.parametrize(
    ("shape", "other"), [((3, "h", "w"), OTHERS[3]), (("h", "w", 3), OTHERS[3]), (None, OTHERS[0])]
)
def test_an_unknown_rank_counts_for_less_than_colour_and_more_than_a_mask(shape, other):
    image = InputSpec("image", np.dtype("f"), shape, None)
    assert image_inputs([other, image]) == [image]
