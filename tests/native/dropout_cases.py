"""Running the dropout operators on a backend, beside their definitions."""

import numpy as np

from onnxdrop import ops, schema
from onnxdrop.reference import dropout as reference
from tests.native.backends import assert_same_bits


def feeds_for(x, ratio, keys, active=True):
    return {"x": x, "ratio": np.array(ratio, np.float32), "keys": np.array(keys, np.int64), "active": np.array(active)}


def random_keys(count, seed=0):
    return np.random.default_rng(seed).integers(-(2**63), 2**63, (count, 4), np.int64)


def random_tensor(shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(1).standard_normal(shape, np.float32)).astype(dtype)


def run_dropout(backend, x, ratio, keys, active=True, build=ops.dropout, **attributes):
    node = build("x", "ratio", "keys", "active", "y", **attributes)
    dtype = np.uint8 if build is ops.dropout_mask else x.dtype
    return backend.run([node], feeds_for(x, ratio, keys, active), {"y": dtype})[0]


def kept(backend, shape, ratio, keys, **attributes):
    return run_dropout(backend, np.ones(shape, np.float32), ratio, keys, **attributes) != 0


def check_against_reference(backend, x, ratio, keys, active=True, threads=1, variant="inverted", **where):
    """Every one of the four operators must give its definition's bits."""
    nodes = [
        ops.dropout("x", "ratio", "keys", "active", "y", variant=variant, **where),
        ops.dropout_grad("x", "ratio", "keys", "active", "dx", variant=variant, **where),
        ops.dropout_mask("x", "ratio", "keys", "active", "mask", variant=variant, **where),
        ops.dropout_apply("x", "ratio", "mask", "active", "applied", variant=variant, **where),
    ]
    outputs = {"y": x.dtype, "dx": x.dtype, "mask": np.uint8, "applied": x.dtype}
    y, dx, mask, applied = backend.run(nodes, feeds_for(x, ratio, keys, active), outputs, threads)

    stored = {"variant": schema.VARIANTS.index(variant), **where}
    assert_same_bits(mask, reference.dropout_mask(x, ratio, keys, active, **stored))
    assert_same_bits(y, reference.dropout(x, ratio, keys, active, **stored))
    linear = reference.dropout_apply(x, ratio, mask, active, **stored)
    assert_same_bits(dx, linear)
    assert_same_bits(applied, linear)
