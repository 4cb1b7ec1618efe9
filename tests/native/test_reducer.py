"""The reducer's operators against the reference and against SciPy, on every backend."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from onnxruntime import OrtValue
from scipy import special, stats

from onnxdrop import schema
from onnxdrop.schema import Reading
from tests.native.backends import FLOATS, assert_same_bits
from tests.native.reducer_cases import FIELDS, NO_SUMS, Reducer, make_samples

each_reading = pytest.mark.parametrize("reading", Reading, ids=lambda reading: reading.name)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_layout = pytest.mark.parametrize("places", [1, 11], ids=["one place", "many places"])
# One of each kind of kernel.
each_kind = pytest.mark.parametrize("reading", [Reading.LOGITS, Reading.INDEPENDENT_LOGITS], ids=lambda r: r.name)

# Each is shared out in its own way, and is large enough for two threads.
LARGE = {
    "map": (19, 1, 5, 301),
    "few places": (3, 2, 1100, 3),
    "many groups": (9, 130, 7, 1),
    "many samples": (450, 2, 11, 1),
    "many classes": (3, 2, 4501, 1),
    "one class": (2, 1100, 1, 1),
}


@settings(max_examples=40)
@given(
    reading=st.sampled_from(Reading),
    shape=st.tuples(st.integers(1, 20), st.integers(1, 3), st.integers(1, 35), st.just(1) | st.integers(2, 35)),
    dtype=st.sampled_from(FLOATS),
    squares=st.integers(0, 1),
    checked=st.integers(0, 1),
    seed=st.integers(0, 1000),
)
def test_any_samples_give_what_the_reference_gives(backend, reading, shape, dtype, squares, checked, seed):
    Reducer(backend, reading, dtype, squares, checked).assert_as_defined(make_samples(reading, shape, dtype, seed))


@each_reading
@each_dtype
def test_every_size_around_the_vector_widths(backend, reading, dtype):
    reducer = Reducer(backend, reading, dtype)
    for size in (*range(1, 10), 15, 16, 17, 33):
        reducer.assert_as_defined(make_samples(reading, (3, 2, size, 1), dtype))
        reducer.assert_as_defined(make_samples(reading, (3, 2, 3, size), dtype))


@each_kind
@pytest.mark.parametrize("shape", LARGE.values(), ids=LARGE)
def test_each_way_of_sharing_out_the_work(backend, reading, shape):
    x, threaded = make_samples(reading, shape), Reducer(backend, reading, threads=2)
    threaded.assert_as_defined(x)
    alone = Reducer(backend, reading)
    for actual, expected in zip(threaded(x).values(), alone(x).values(), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("shape", [(20, 1, 40_001, 1), (5, 17, 1100, 1), (2, 1, 4200, 2)])
def test_more_classes_than_the_working_memory_holds(backend, shape):
    if not backend.on_host:
        pytest.skip("only the CPU's kernels have working memory")
    Reducer(backend, Reading.LOGITS, threads=2).assert_as_defined(make_samples(Reading.LOGITS, shape))


@each_reading
@pytest.mark.parametrize("shape", [(40, 17, 5, 1), (17, 3, 1030, 1), (18, 3, 4, 70)])
def test_neither_other_groups_nor_the_split_into_calls_change_a_bit(backend, reading, shape):
    x, reducer = make_samples(reading, shape), Reducer(backend, reading)
    together, sums = reducer.accumulate(x), NO_SUMS
    for part in np.split(x[:, -1:], [1, 1, 6]):
        sums = reducer.accumulate(part, sums)
    assert_same_bits(sums, together[-1:])
    for alone, among in zip(reducer.statistics(sums).values(), reducer.statistics(together).values(), strict=True):
        assert_same_bits(alone, among[-1:])


@each_kind
@pytest.mark.parametrize("shape", [*LARGE.values(), (0, 2, 3, 1)], ids=[*LARGE, "no samples"])
def test_one_buffer_can_be_both_the_old_and_the_new_sums(backend, reading, shape):
    x, reducer = make_samples(reading, shape), Reducer(backend, reading, threads=2)
    place = "cuda" if backend.device == "cuda" else "cpu"
    sums = OrtValue.ortvalue_from_numpy(reducer.accumulate(x[:0]), place)
    binding = reducer.adding.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_input("sums", sums)
    binding.bind_ortvalue_output("new", sums)
    for _ in range(2):
        reducer.adding.run_with_iobinding(binding)
    assert_same_bits(sums.numpy(), reducer.accumulate(x, reducer.accumulate(x)))


@each_kind
@each_layout
def test_a_group_whose_sums_are_zero_starts_again(backend, reading, places):
    x, reducer = make_samples(reading, (3, 2, 5, places)), Reducer(backend, reading)
    once = reducer.accumulate(x)
    sums = reducer.accumulate(x[::-1])
    sums[1] = 0
    assert_same_bits(reducer.accumulate(x, sums)[1], once[1])


@each_dtype
@each_layout
def test_logits_against_scipy(backend, dtype, places):
    x, reducer = make_samples(Reading.LOGITS, (30, 2, 21, places), dtype), Reducer(backend, Reading.LOGITS, dtype)
    result, wide = reducer(x), x.astype(np.float64)
    moments = {"mean": wide.mean(0), "variance": wide.var(0, ddof=1), "std": wide.std(0, ddof=1)}
    for name, expected in (moments | {"stderr": stats.sem(wide)}).items():
        np.testing.assert_allclose(result[name], expected, rtol=1e-12, atol=1e-15, err_msg=name)
    probs = special.softmax(wide, axis=2)
    entropy = stats.entropy(probs.mean(0), axis=1)[:, None]
    information = entropy - stats.entropy(probs, axis=2).mean(0)[:, None]
    fields = {"probs": probs.mean(0), "probs_stderr": stats.sem(probs), "entropy": entropy}
    for name, expected in (fields | {"mutual_information": information}).items():
        np.testing.assert_allclose(result[name], expected, rtol=2 * reducer.tolerance(x), err_msg=name)


def test_independent_logits_against_scipy(backend):
    x = np.linspace(-600, 600, 2401).reshape(1, 1, -1, 1) + np.array([0, 0.3]).reshape(2, 1, 1, 1)
    reducer = Reducer(backend, Reading.INDEPENDENT_LOGITS, np.float64, squares=0)
    probs, entropy = np.split(reducer.accumulate(x)[:, 1 + 3 * x.shape[2] :], 2, axis=1)
    np.testing.assert_allclose(probs, special.expit(x).sum(0), rtol=1e-14)
    expected = -sum(special.expit(side) * special.log_expit(side) for side in (x, -x))
    np.testing.assert_allclose(entropy, expected.sum(0), rtol=1e-14)


@pytest.mark.parametrize(("dtype", "widest", "tolerance"), [(np.float32, 69, 5e-6), (np.float64, 600, 1e-12)])
def test_small_probabilities_and_entropies_keep_their_digits(backend, dtype, widest, tolerance):
    x = np.stack([np.full(500, 0.37), 0.37 - np.linspace(0, widest, 500)]).astype(dtype)[None, None]
    *_, rare, entropy = Reducer(backend, Reading.LOGITS, dtype, squares=0).accumulate(x)[0]
    gap = np.diff(x[0, 0].astype(np.float64), axis=0)[0]
    np.testing.assert_allclose(rare, special.expit(gap), rtol=tolerance)
    expected = -sum(special.expit(side) * special.log_expit(side) for side in (gap, -gap))
    np.testing.assert_allclose(entropy, expected, rtol=tolerance)


@each_layout
def test_a_spread_far_below_the_mean(backend, places):
    x = 1e9 + 1e-3 * np.random.default_rng(0).standard_normal((200, 2, 5, places))
    result = Reducer(backend, Reading.VALUES, np.float64)(x)
    np.testing.assert_allclose(result["variance"], (x - 1e9).var(0, ddof=1), rtol=1e-12)
    np.testing.assert_allclose(result["mean"], 1e9 + (x - 1e9).mean(0), rtol=1e-15)


@each_reading
@each_layout
def test_equal_samples_have_no_spread(backend, reading, places):
    x = make_samples(reading, (1, 2, 7, places)).repeat(49, axis=0)
    result = Reducer(backend, reading)(x)
    np.testing.assert_array_equal(result["mean"], x[0])
    for name in ("variance", "std", "stderr", "mutual_information"):
        assert_same_bits(result[name], np.zeros_like(result[name]))


@each_reading
@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("checked", [0, 1])
def test_extreme_values(backend, reading, dtype, checked):
    values = [0, 1, -0.04, 1.1, -200, 3e38, -3e38, np.inf, -np.inf, np.nan]
    pairs = np.array(list(itertools.product(values, repeat=2)), dtype)
    # Each pair of classes, before itself and before its neighbours.
    x = np.stack([np.tile(pairs, (2, 1)), np.concatenate([pairs, np.roll(pairs, 1, axis=0)])])
    reducer = Reducer(backend, reading, dtype, checked=checked)
    reducer.assert_as_defined(x[..., None])
    reducer.assert_as_defined(x.transpose(0, 2, 1)[:, None])


@each_layout
def test_checked_probabilities_must_sum_to_one(backend, places):
    x = np.float32([[0.5, 0.54], [0.5, 0.56], [1.2, -0.2]])[None, :, :, None].repeat(places, axis=3)
    for checked, refused in ((0, [False, False, False]), (1, [False, True, True])):
        probs = Reducer(backend, Reading.PROBABILITIES, checked=checked)(x)["probs"]
        assert np.isnan(probs).all(axis=(1, 2)).tolist() == np.isnan(probs).any(axis=(1, 2)).tolist() == refused


@each_reading
def test_any_size_may_be_zero(backend, reading):
    reducer = Reducer(backend, reading)
    for shape in itertools.product((0, 2), (0, 2), (0, 3), (0, 1, 5)):
        reducer.assert_as_defined(make_samples(reading, shape))


def test_the_attributes_are_optional(backend):
    nodes = [
        helper.make_node(schema.ACCUMULATE, ["x", "sums"], ["new"], domain=schema.MC_DOMAIN),
        helper.make_node(schema.STATISTICS, ["new"], FIELDS, domain=schema.MC_DOMAIN),
    ]
    feeds = {"x": np.float32([1, 3]).reshape(2, 1, 1, 1), "sums": np.zeros((0, 7, 2))}
    outputs = backend.run(nodes, feeds, dict.fromkeys(FIELDS, float))
    assert [output.ravel().tolist() for output in outputs[:2] + outputs[4:]] == [[2], [2], [], [], [], [], []]


@pytest.mark.parametrize("shape", [(1, 3, 3, 4), (1, 2, 4, 4), (1, 2, 3, 1), (1, 0, 3, 4), (0, 2, 3, 0)])
def test_samples_must_keep_their_shape(backend, shape):
    reducer = Reducer(backend, Reading.LOGITS)
    sums = reducer.accumulate(np.zeros((1, 2, 3, 4), np.float32))
    message = "the output changes its shape from sample to sample, so it has no mean. Choose outputs of a fixed shape"
    with pytest.raises(Exception, match=message):
        reducer.accumulate(np.zeros(shape, np.float32), sums)


def test_wrong_ranks_and_planes_are_refused(backend):
    reducer = Reducer(backend, Reading.LOGITS)
    with pytest.raises(Exception, match=r"X must have the shape \[samples, .* but has \[2, 3\]"):
        reducer.accumulate(np.zeros((2, 3), np.float32))
    with pytest.raises(Exception, match=r"sums must have the shape \[groups, planes, places\], but has \[0\]"):
        reducer.accumulate(np.zeros((1, 1, 1, 1), np.float32), np.zeros(0))
    with pytest.raises(Exception, match=r"sums must have the shape .* but has \[1, 7\]"):
        reducer.statistics(np.zeros((1, 7)))
    for planes in (0, 1, 6, 8):
        with pytest.raises(Exception, match="sums must have 5 planes for each class and 2 more"):
            reducer.statistics(np.zeros((1, planes, 1)))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"reading": 7}, "reading must be from 0 to 6, but is 7"),
        ({"reading": -1}, "reading must be from 0 to 6, but is -1"),
        ({"squares": 2}, "squares must be from 0 to 1, but is 2"),
        ({"checked": 2}, "checked must be from 0 to 1, but is 2"),
        ({"checked": "yes"}, "the attribute checked must be an integer"),
    ],
)
def test_bad_attributes_are_refused(backend, attributes, message):
    with pytest.raises(Exception, match=message):
        Reducer(backend, **{"reading": Reading.LOGITS, **attributes})
