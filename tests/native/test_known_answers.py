"""Masks are a stored format: a model and its keys must give the answers in docs/operators.md for ever."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from onnxdrop import ops, schema
from onnxdrop.reference import dropout as reference
from onnxdrop.reference.philox import part_keys, philox, seed_value
from tests.native.backends import make_model
from tests.native.dropout_cases import run_dropout

PAGE = (Path(__file__).parents[2] / "docs/operators.md").read_text(encoding="utf-8")


def answers(heading):
    """The rows of the table under a heading, whose cells are Python expressions."""
    section = PAGE.split(f"\n### {heading}\n")[1].split("\n#")[0]
    rows = [row for row in section.splitlines() if re.fullmatch(r"(\| `[^`]+` )+\|", row)]
    assert rows
    return [[eval(cell) for cell in re.findall("`(.+?)`", row)] for row in rows]


@pytest.fixture(scope="module")
def page():
    """The functions that the page defines."""
    names = {}
    exec(PAGE.split("\n## The mask\n\n```python\n")[1].split("```")[0], names)
    return SimpleNamespace(**names)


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
def test_published_philox_vectors(page, counter, key, expected):
    assert list(page.philox(*counter, *key)) == expected
    assert [int(word) for word in philox(counter, key)] == expected


def test_the_native_generator_gives_the_published_zero_vector(backend):
    (value,) = backend.run([ops.seed("value", seed=0)], {}, {"value": np.int64})
    assert int(value) % 2**64 == 0xE169C58D_6627E8D5


@pytest.mark.parametrize(("fields", "site", "expected"), answers("Keys"))
def test_part_keys(page, fields, site, expected):
    assert [int(word[0]) for word in part_keys([fields], site)] == list(page.part_key(*fields, site)) == expected


@pytest.mark.parametrize(("shape", "ratio", "keys", "site", "axis", "shared", "expected"), answers("Masks"))
def test_masks(backend, page, shape, ratio, keys, site, axis, shared, expected):
    x, where = np.zeros(shape, np.float32), {"site": site, "batch_axis": axis, "shared_axes": shared}
    part = np.split(x, len(keys), axis)[0].shape
    written = [
        [page.is_kept(index, part, shared, page.part_key(*fields, site), ratio) for index in np.ndindex(part)]
        for fields in keys
    ]
    for mask in (
        run_dropout(backend, x, ratio, keys, build=ops.dropout_mask, **where),
        reference.dropout_mask(x, ratio, keys, True, **where),
        np.packbits(written, axis=1, bitorder="little"),
    ):
        assert [row.tobytes().hex() for row in mask] == expected


@pytest.mark.parametrize(("variant", "expected"), answers("Values"))
def test_values(backend, variant, expected):
    x, keys = np.float32([1, 2, 3, 4]), [[0, 0, 0, 0]]
    assert run_dropout(backend, x, 0.5, keys, variant=variant).tolist() == expected
    assert reference.dropout(x, 0.5, keys, True, variant=schema.VARIANTS.index(variant)).tolist() == expected


@pytest.mark.parametrize(("ratio", "expected"), answers("Thresholds"))
def test_thresholds(page, ratio, expected):
    assert reference.threshold(ratio) == page.threshold(float(np.float32(ratio))) == expected


@pytest.mark.parametrize(("seed", "expected"), answers("Seeds"))
def test_a_seeded_sequence_starts_again_in_each_session(backend, page, seed, expected):
    for definition in (seed_value, page.seed_value):
        assert [int(definition(seed, run)) for run in range(len(expected))] == expected
    for _ in range(2):
        session = backend.session(make_model([ops.seed("value", seed=seed)], {}, {"value": np.int64}))
        assert [session.run(None, {})[0].tolist() for _ in expected] == expected


def test_unseeded_nodes_repeat_in_no_run_and_no_session(backend):
    # Two equal nodes with no inputs invite both constant folding and merging.
    model = make_model([ops.seed("a"), ops.seed("b")], {}, {"a": np.int64, "b": np.int64})
    sessions = [backend.session(model) for _ in range(3)]
    assert len({int(value) for session in sessions for _ in range(5) for value in session.run(None, {})}) == 30
