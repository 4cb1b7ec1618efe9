"""Large outputs are drawn a few at a time and reduced together, which changes no result."""

import numpy as np
import pytest

from onnxdrop.engine import executors
from onnxdrop.engine.buffered import BufferedExecutor
from onnxdrop.engine.plan import Plan
from tests.mc.graphs import INDEPENDENT, by_position, model, normal, row_by_row
from tests.mc.test_plans import assert_same, sampled


def buffered(monkeypatch, pairs):
    monkeypatch.setattr(executors, "is_buffered", lambda program, _: program.plan.kind == "folded")
    monkeypatch.setattr(Plan, "cached_pairs", pairs)


@pytest.mark.parametrize("name", [name for name, (_, plan) in INDEPENDENT.items() if plan == "folded"])
@pytest.mark.parametrize(("pairs", "samples"), [(1, 3), (1, 13), (4, 13)])
def test_each_row_gets_its_own_samples(monkeypatch, name, pairs, samples):
    buffered(monkeypatch, pairs)
    source, feeds = INDEPENDENT[name][0], {"x": normal(4, 4, 6)}
    assert_same(sampled(by_position(source, samples=samples), feeds), row_by_row(source, feeds, samples))


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.1}, {"sure": 0.3}, {"threads": 3}], ids=str)
def test_the_statistics_of_a_map_are_those_of_any_batch(monkeypatch, options):
    text = "g (float[N,8,H,W] x) => (float[N,21,H,W] logits) { d = Dropout(x) logits = Conv(d, w) }"
    source, feeds = (
        model(text, w=(21, 8, 1, 1)),
        {"x": normal(9, 8, 64, 48) * np.float32(np.arange(9) % 3)[:, None, None, None]},
    )
    mc = by_position(source, 25, **options)
    found, plain = mc.run(feeds)["logits"], mc.run_plain({"x": feeds["x"][1:2]})["logits"]
    assert {type(each) for each in mc.predictor.engine._executors._executors.values()} == {BufferedExecutor}
    mc.run(feeds)

    monkeypatch.setattr(executors, "is_buffered", lambda *_: False)
    other = by_position(source, 25, **options)
    np.testing.assert_allclose(plain, other.run_plain(feeds)["logits"][1:2], atol=1e-5)
    for field, values in other.run(feeds)["logits"].fields().items():
        np.testing.assert_allclose(getattr(found, field), values, atol=1e-5, err_msg=field)


@pytest.mark.parametrize("rows", [1, 3])
def test_threads_that_take_whole_runs_of_a_convolutional_net_change_no_bit(rows):
    text = """g (float[N,16,H,W] x) => (float[N,2,1,1] logits) {
        d = Dropout(x) c = Conv(d, w) r = Relu(c) e = Dropout(r) m = GlobalAveragePool(e) logits = Conv(m, v)
    }"""
    source, feeds = model(text, w=(16, 16, 3, 3), v=(2, 16, 1, 1)), {"x": normal(rows, 16, 48, 48)}
    one, three = (by_position(source, 25, threads=threads) for threads in (1, 3))
    wanted, found = (each.run(feeds, keep_samples=True)["logits"] for each in (one, three))
    assert [each._lanes for each in three.predictor.engine._executors._executors.values()] == [3]
    np.testing.assert_array_equal(found.samples, wanted.samples)
