"""The class that Ray runs, called as Ray calls it. tests/real/test_ray.py runs it on a cluster."""

import numpy as np
import pytest

import onnxdrop
from onnxdrop.cells import objects
from onnxdrop.errors import InputError
from tests.predict.models import linear, tagger


def test_rows_of_different_lengths_keep_their_places_and_ids(tmp_path):
    sampler = onnxdrop.MonteCarlo(tagger(tmp_path), 8)
    tokens, ids = [np.array(row) for row in ([1, 2], [3], [4, 5])], np.array([70, 5, 31])
    result = onnxdrop.ray.Sampler(sampler, row_ids="key")({"key": ids, "input_ids": objects(tokens)})
    assert result["key"].tolist() == [70, 5, 31]
    assert "input_ids" not in result
    for row, key, found in zip(tokens, ids, result["logits.std"], strict=True):
        np.testing.assert_allclose(found, sampler.run({"input_ids": row[None]}, [key])["logits"].std[0], atol=1e-5)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": np.ones((2, 3))}, "no column 'row'"),
        ({"row": np.arange(2)}, "no column 'x'"),
        ({"row": np.ones(2), "x": np.ones((2, 3))}, "whole numbers"),
        ({"row": np.arange(2), "x": np.ones((2, 4))}, r"'x' expects float32 \[n, 3\], but .* \[2, 4\]"),
    ],
)
def test_a_batch_that_does_not_fit(tmp_path, batch, message):
    with pytest.raises(InputError, match=message):
        onnxdrop.ray.Sampler(onnxdrop.MonteCarlo(linear(tmp_path, 2)))(batch)
