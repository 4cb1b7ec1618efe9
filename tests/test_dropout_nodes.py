import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import onnxdrop
from onnxdrop import ops
from onnxdrop.errors import OptionError
from onnxdrop.reference.evaluator import OPERATORS
from tests.native.backends import make_model


@pytest.mark.parametrize("build", [ops.dropout, ops.dropout_grad, ops.dropout_mask, ops.dropout_apply])
def test_every_attribute_is_written(build):
    def attributes(**given):
        return {each.name: helper.get_attribute_value(each) for each in build(*"abcde", **given).attribute}

    assert attributes() == {"site": 0, "batch_axis": 0, "shared_axes": [], "variant": 0}
    given = attributes(site=np.int64(-7), batch_axis=1, shared_axes=np.array([2, -1]), variant="alpha")
    assert given == {"site": -7, "batch_axis": 1, "shared_axes": [2, -1], "variant": 2}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.dropout(*"abcde", variant="gaussian"), "variant must be one of inverted, classic, alpha"),
        (lambda: ops.dropout(*"abcde", site=2**63), "site must be an integer"),
        (lambda: ops.dropout(*"abcde", batch_axis=1.0), "batch_axis must be an integer"),
        (lambda: ops.dropout(*"abcde", shared_axes=[1.5]), "each of shared_axes must be an integer"),
        (lambda: ops.dropout(*"abcde", shared_axes=1), "shared_axes must be a sequence"),
        (lambda: ops.dropout("a", "", *"cde"), "no optional inputs"),
        (lambda: ops.seed("a", seed=-1), "seed must be an integer from 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(OptionError, match=message):
        call()


def test_the_reference_evaluator_runs_what_the_library_does():
    where = {"site": 3, "batch_axis": 1, "shared_axes": [0], "variant": "alpha"}
    nodes = [
        ops.seed("seed", seed=1),
        helper.make_node("Add", ["offsets", "seed"], ["keys"]),
        ops.dropout("x", "ratio", "keys", "active", "y", **where),
        ops.dropout_grad("x", "ratio", "keys", "active", "dx", **where),
        ops.dropout_mask("x", "ratio", "keys", "active", "mask", **where),
        ops.dropout_apply("x", "ratio", "mask", "active", "applied", **where),
    ]
    x = np.arange(120, dtype=np.float32).reshape(3, 4, 10)
    feeds = {"x": x, "ratio": np.array(0.5, x.dtype), "offsets": np.eye(2, 4, dtype=np.int64), "active": np.array(True)}
    outputs = {"y": x.dtype, "dx": x.dtype, "mask": np.uint8, "applied": x.dtype}
    model = make_model(nodes, {name: value.dtype for name, value in feeds.items()}, outputs)
    evaluator = ReferenceEvaluator(model, new_ops=OPERATORS)
    session = onnxdrop.InferenceSession(model.SerializeToString())
    for _ in range(2):
        for ours, theirs in zip(evaluator.run(None, feeds), session.run(None, feeds), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
