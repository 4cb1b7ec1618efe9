"""A bad node or input is an error that names it, in the kernels and in the reference alike."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnxdrop import ops, schema
from onnxdrop.errors import InputError
from onnxdrop.reference import dropout as reference
from tests.native.backends import make_model
from tests.native.dropout_cases import feeds_for, random_keys, run_dropout

X = np.ones((4, 6), np.float32)


@pytest.mark.parametrize("build", [ops.dropout, ops.dropout_grad, ops.dropout_mask])
@pytest.mark.parametrize(
    ("shape", "keys", "where", "message"),
    [
        ((4, 6), (4,), {}, "keys must have the shape [R, 4], but has [4]."),
        ((4, 6), (2, 3), {}, "keys must have the shape [R, 4], but has [2, 3]."),
        ((4, 6), (3, 4), {}, "axis 0 of the shape [4, 6] cannot be split into 3 equal parts."),
        ((4, 6), (0, 4), {}, "axis 0 of the shape [4, 6] cannot be split into 0 equal parts."),
        ((4, 0), (3, 4), {}, "axis 0 of the shape [4, 0] cannot be split into 3 equal parts."),
        ((4, 6), (2, 4), {"batch_axis": 2}, "batch_axis names axis 2, but the tensor has the shape [4, 6]."),
        ((4, 6), (2, 4), {"batch_axis": -(2**63)}, "batch_axis names axis -9223372036854775808"),
        ((), (2, 4), {}, "batch_axis names axis 0, but the tensor has the shape []."),
        ((4, 6), (1, 4), {"shared_axes": [-3]}, "shared_axes names axis -3, but the tensor has the shape [4, 6]."),
        ((4, 6), (2, 4), {"shared_axes": [-2]}, "batch_axis 0 cannot be shared when there are 2 keys."),
    ],
)
def test_keys_and_axes_that_do_not_fit(backend, build, shape, keys, where, message):
    x, keys = np.ones(shape, np.float32), np.zeros(keys, np.int64)
    with pytest.raises(Exception, match=re.escape(message)):
        run_dropout(backend, x, 0.5, keys, build=build, **where)
    with pytest.raises(InputError, match=re.escape(message)):
        reference.dropout(x, 0.5, keys, True, **where)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((3,), "mask must have the shape [R, bytes], but has [3]."),
        ((2, 1), "mask must have the shape [2, 2], but has [2, 1]."),
        ((1, 4), "mask must have the shape [1, 3], but has [1, 4]."),
        ((3, 1), "cannot be split into 3 equal parts."),
    ],
)
def test_a_mask_that_does_not_fit(backend, shape, message):
    feeds = {**feeds_for(X, 0.5, random_keys(1)), "mask": np.zeros(shape, np.uint8)}
    with pytest.raises(Exception, match=re.escape(message)):
        backend.run([ops.dropout_apply("x", "ratio", "mask", "active", "y")], feeds, {"y": X.dtype})
    with pytest.raises(InputError, match=re.escape(message)):
        reference.dropout_apply(X, 0.5, feeds["mask"], True)


@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize("ratio", [1, 1.5, -0.25, np.nan, np.inf])
def test_a_ratio_outside_its_range(backend, ratio, active):
    if backend.on_host:
        with pytest.raises(Exception, match=f"ratio must be at least 0 and below 1, but is {ratio}"):
            run_dropout(backend, X, ratio, random_keys(1), active)
    else:
        assert np.isnan(run_dropout(backend, X, ratio, random_keys(1), active)).all()
        assert not run_dropout(backend, X, ratio, random_keys(1), active, build=ops.dropout_mask).any()


@pytest.mark.parametrize("name", ["ratio", "active"])
@pytest.mark.parametrize("size", [0, 2])
def test_a_scalar_that_is_none(backend, name, size):
    feeds = feeds_for(X, 0.5, random_keys(1))
    feeds[name] = np.resize(feeds[name], size)
    with pytest.raises(Exception, match=re.escape(f"{name} must be a scalar, but has the shape [{size}].")):
        backend.run([ops.dropout("x", "ratio", "keys", "active", "y")], feeds, {"y": X.dtype})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"variant": 3}, "variant must be 0 (inverted), 1 (classic) or 2 (alpha), but is 3."),
        ({"variant": "alpha"}, "the attribute variant must be an integer."),
        ({"site": 1.5}, "the attribute site must be an integer."),
        *(
            ({"shared_axes": value}, "the attribute shared_axes must be a list of integers.")
            for value in (1, 1.0, [1.0], "1", helper.make_tensor("axes", TensorProto.INT64, [1], [1]))
        ),
    ],
)
def test_a_bad_attribute_fails_at_load(backend, attributes, message):
    node = helper.make_node("Dropout", ["x", "ratio", "keys", "active"], ["y"], domain=schema.DOMAIN, **attributes)
    inputs = {name: value.dtype for name, value in feeds_for(X, 0.5, random_keys(1)).items()}
    with pytest.raises(Exception, match=re.escape(message)):
        backend.session(make_model([node], inputs, {"y": X.dtype}))


@pytest.mark.parametrize(
    "inputs", [["x", "ratio", "keys"], ["x", "", "keys", "active"], ["keys", "ratio", "keys", "active"]]
)
def test_missing_and_mistyped_inputs(backend, inputs):
    node = helper.make_node("Dropout", inputs, ["y"], domain=schema.DOMAIN)
    with pytest.raises(Exception, match="Dropout"):
        backend.run([node], feeds_for(X, 0.5, random_keys(1)), {"y": X.dtype})


def test_more_groups_of_axes_than_a_layout_holds(backend):
    with pytest.raises(Exception, match="at most 12 groups"):
        run_dropout(backend, np.ones([2] * 15, np.float32), 0.5, random_keys(1), shared_axes=range(0, 15, 2))
