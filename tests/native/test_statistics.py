"""Masks behave as independent coin flips. Every test is seeded, and allows five standard deviations."""

import numpy as np
import pytest

from tests.native.dropout_cases import kept, random_tensor, run_dropout

LIMIT = 5
KEYS = np.array([[11, 0, 0, 0]])


def assert_rate(flips, chance):
    assert abs(flips.mean() - chance) < LIMIT * np.sqrt(chance * (1 - chance) / flips.size)


def assert_uniform(symbols, kinds):
    """Pearson's chi-squared, which has the mean kinds - 1 and twice that variance. Too even a spread fails too."""
    expected = symbols.size / kinds
    statistic = ((np.bincount(symbols.ravel(), minlength=kinds) - expected) ** 2 / expected).sum()
    assert abs(statistic - (kinds - 1)) < LIMIT * np.sqrt(2 * (kinds - 1))


@pytest.mark.parametrize("ratio", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_keep_rate(backend, ratio):
    assert_rate(kept(backend, (2**19,), ratio, KEYS), 1 - ratio)


@pytest.mark.parametrize("axis", range(4))
def test_runs_of_neighbours_along_each_axis_are_uniform(backend, axis):
    assert_uniform(np.packbits(kept(backend, (16, 16, 16, 64), 0.5, KEYS), axis=axis), 256)


def test_no_lag_is_correlated(backend):
    flips = kept(backend, (2**17,), 0.5, KEYS)
    for lag in (*range(1, 18), 32, 64, 256, 4096):
        assert_rate(flips[lag:] == flips[:-lag], 0.5)


@pytest.mark.parametrize("field", range(4), ids=["seed", "row", "sample", "stream"])
def test_consecutive_values_of_each_field_are_independent(backend, field):
    keys = np.repeat(KEYS, 2048, axis=0)
    keys[:, field] = np.arange(2048)
    assert_uniform(np.packbits(kept(backend, (2048, 64), 0.5, keys), axis=0), 256)


def test_every_bit_of_every_field_gives_another_mask(backend):
    keys = np.repeat(KEYS, 257, axis=0)
    for bit in range(256):
        keys.view(np.uint64)[bit + 1, bit // 64] ^= np.uint64(1 << bit % 64)
    signs = np.where(kept(backend, (257, 1024), 0.5, keys), 1.0, -1.0)
    correlations = (signs @ signs.T)[np.triu_indices(257, 1)] / np.sqrt(1024)
    assert np.abs(correlations).max() < LIMIT + 1  # the largest of 33,000 pairs
    assert correlations.std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("sites", [range(8), [1 << shift for shift in range(7, 63, 7)]], ids=["small", "large"])
def test_sites_are_independent(backend, sites):
    assert_uniform(np.packbits([kept(backend, (2**14,), 0.5, KEYS, site=site) for site in sites], axis=0), 256)


def test_a_shared_draw_covers_its_axes_at_the_same_rate(backend):
    flips = kept(backend, (64, 256, 3, 3), 0.3, KEYS, shared_axes=[2, 3])
    assert (flips == flips[:, :, :1, :1]).all()
    assert_rate(flips[:, :, 0, 0], 0.7)


def test_alpha_keeps_the_mean_and_variance(backend):
    y = run_dropout(backend, random_tensor(2**18), 0.2, KEYS, variant="alpha")
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=LIMIT * np.sqrt(2 / y.size))
