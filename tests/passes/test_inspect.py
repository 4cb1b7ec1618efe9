import numpy as np
import onnxruntime
import pytest

import onnxdrop
from onnxdrop.passes.inspect import inspect
from tests.passes.graphs import CONSTANTS, parse

FUNCTION = "def F(v, r, t) => (w) { w = Dropout(v, r, t) }"
BRANCHES = "y = If(s) <then_branch = p() => (float[99] o) { %s }, else_branch = q() => (float[99] o) { o = Neg(x) }>"


@pytest.mark.parametrize(
    "body",
    [
        "{ a = Neg(x) d = Dropout(a, r, yes) y = Neg(d) }",
        "{ d = Dropout(x, r, yes) y = Neg(d) }",
        "{ a = Neg(x) y = Dropout(a, r, yes) }",
        "{ a = Neg(x) d, m = Dropout(a, r, yes) y = Neg(d) }",
        "{ a = Neg(x) d, m = Dropout(a, r, yes) y = Where(m, d, d) }",
        "{ a = Neg(x) d = Dropout(a, r, s) y = Neg(d) }",
        "{ a = Neg(x) t = And(s, s) d = Dropout(a, r, t) y = Neg(d) }",
        "{ a = Neg(x) t = Not(no) d = Dropout(a, r, t) y = Neg(d) }",
        "{ a = Neg(x) d = f.F(a, r, yes) y = Neg(d) }" + FUNCTION,
        "{ d = f.F(x, r, yes) y = Neg(d) }" + FUNCTION,
        "{ a = Neg(x) y = f.F(a, r, yes) }" + FUNCTION,
        "{" + BRANCHES % "a = Neg(x) d = Dropout(a, r, yes) o = Neg(d)" + "}",
        "{ a = Neg(x) " + BRANCHES % "d = Dropout(a, r, yes) o = Neg(d)" + "}",
    ],
)
def test_the_warning_matches_what_onnxruntime_does(body):
    model = parse(f"(float[99] x, bool s) => (float[99] y) {CONSTANTS} {body}")
    feeds = {"x": np.ones(99, np.float32), "s": np.array(True)}
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert bool(inspect(model).deleted_by_onnxruntime) == y.all()


def test_no_warning_for_dead_or_enabled_dropout():
    model = parse("(float[4] x) => (float[4] y) { a = Neg(x) d = Dropout(a) y = Neg(d) }")
    for source, state in ((model, "dead"), (onnxdrop.enable(model).model, "live")):
        found = inspect(source)
        assert ([each.state for each in found.dropouts], found.deleted_by_onnxruntime) == ([state], ())
