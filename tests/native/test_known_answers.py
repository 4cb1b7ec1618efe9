"""Masks are a stored format: a model and its keys must give these answers for ever. docs/operators.md lists them."""

import numpy as np
import pytest

from onnxdrop import ops, schema
from onnxdrop.reference import dropout as reference
from onnxdrop.reference.philox import part_keys, philox, seed_value
from tests.native.backends import make_model
from tests.native.dropout_cases import run_dropout

EXTREME = [-1, 2**40, -(2**63), 2**63 - 1]
MASKS = [
    ((20,), 0.5, [[0, 0, 0, 0]], {}, ["cd0e0d"]),
    ((2, 3, 5), 0.25, [[1, 2, 3, 4]], {"site": 5}, ["f7bb873e"]),
    ((3, 2, 9), 0.5, [[7, 0, 0, 0], [7, 1, 0, 0]], {"batch_axis": 1}, ["9caa6f01", "b5559b03"]),
    ((2, 4, 2, 2), 0.5, [[7, 0, 0, 0], [7, 0, 1, 0]], {"shared_axes": [2, 3]}, ["f00f", "ff0f"]),
    ((2, 2, 2, 2, 3), 0.1, [EXTREME], {"site": -2}, ["ffff5ffbfeff"]),
    ((2, 3, 2, 1, 1, 4), 0.5, [[1, 2, 3, 4]], {"shared_axes": [1]}, ["ffffff848484"]),
]
VALUES = {
    "inverted": [2, 0, 6, 8],
    "classic": [1, 0, 3, 4],
    "alpha": [1.665598750114441, -0.7791938781738281, 3.438408374786377, 4.324813365936279],
}
SEEDS_OF_42 = [8643895580192075859, 6033254488940945703, -6302966023474904539]


# The three Philox4x32-10 vectors of Random123's kat_vectors.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_published_philox_vectors(counter, key, expected):
    assert [int(word) for word in philox(counter, key)] == expected


def test_the_native_generator_gives_the_published_zero_vector(backend):
    (value,) = backend.run([ops.seed("value", seed=0)], {}, {"value": np.int64})
    assert int(value) % 2**64 == 0xE169C58D_6627E8D5


@pytest.mark.parametrize(
    ("fields", "site", "expected"),
    [
        ([0, 0, 0, 0], 0, [0xF5CCFD50, 0x37332E63]),
        ([1, 2, 3, 4], 5, [0x44B77659, 0x30276865]),
        (EXTREME, -2, [0xC74A48B1, 0xCBA01555]),
    ],
)
def test_part_keys(fields, site, expected):
    assert [int(word[0]) for word in part_keys([fields], site)] == expected


@pytest.mark.parametrize(("shape", "ratio", "keys", "where", "expected"), MASKS)
def test_masks(backend, shape, ratio, keys, where, expected):
    x = np.zeros(shape, np.float32)
    native = run_dropout(backend, x, ratio, keys, build=ops.dropout_mask, **where)
    for mask in (native, reference.dropout_mask(x, ratio, keys, True, **where)):
        assert [row.tobytes().hex() for row in mask] == expected


@pytest.mark.parametrize("variant", VALUES)
def test_values(backend, variant):
    x, keys = np.float32([1, 2, 3, 4]), [[0, 0, 0, 0]]
    assert run_dropout(backend, x, 0.5, keys, variant=variant).tolist() == VALUES[variant]
    assert reference.dropout(x, 0.5, keys, True, variant=schema.VARIANTS.index(variant)).tolist() == VALUES[variant]


@pytest.mark.parametrize(
    ("ratio", "expected"), [(0, 0), (2**-17, 0), (3 * 2**-17, 2), (0.1, 6554), (0.5, 32768), (1 - 2**-24, 65535)]
)
def test_thresholds(ratio, expected):
    assert reference.threshold(ratio) == expected


def test_a_seeded_sequence_starts_again_in_each_session(backend):
    assert [int(seed_value(42, run)) for run in range(3)] == SEEDS_OF_42
    for _ in range(2):
        session = backend.session(make_model([ops.seed("value", seed=42)], {}, {"value": np.int64}))
        assert [session.run(None, {})[0].tolist() for _ in range(3)] == SEEDS_OF_42


def test_unseeded_nodes_repeat_in_no_run_and_no_session(backend):
    # Two equal nodes with no inputs invite both constant folding and merging.
    model = make_model([ops.seed("a"), ops.seed("b")], {}, {"a": np.int64, "b": np.int64})
    sessions = [backend.session(model) for _ in range(3)]
    assert len({int(value) for session in sessions for _ in range(5) for value in session.run(None, {})}) == 30
