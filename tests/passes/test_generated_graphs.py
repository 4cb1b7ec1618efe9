"""Random nests of If, Loop, Scan and functions, with Dropout anywhere in them."""

import itertools

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import onnxdrop
from onnxdrop.errors import ModelError
from tests.passes.graphs import X, checked, op_types, parse, run

# The last is a graph input, fed with false: its dropouts must stay, and do nothing.
SWITCHES = ("", ", r", ", r, no", ", zero, yes", ", r, off", ", r, switch")
SHARED = "r, zero, yes, no, off, switch, n"


class Writer:
    """Writes the text of a model whose data are all float[4]."""

    def __init__(self, random):
        self.random, self.numbers = random, itertools.count()
        self.functions, self.switchable = [], 0

    def name(self):
        return f"v{next(self.numbers)}"

    def block(self, visible, depth, outputs=1):
        """Some nodes, and the names of tensors that they define, the last one first."""
        visible, lines, own = list(visible), [], []
        for _ in range(self.random.randint(outputs, outputs + 3)):
            own.append(self.name())
            lines.append(self.node(own[-1], visible, depth))
            visible.append(own[-1])
        return "\n".join(lines), [own[-1], *self.random.sample(own[:-1], outputs - 1)]

    def node(self, y, visible, depth):
        a, b = visible[-1], self.random.choice(visible)
        kind = self.random.choice(
            ["plain", "dropout", "dropout", "mask"] + ["If", "Loop", "Scan", "call"] * (depth > 0)
        )
        if kind == "plain":
            return f"{y} = Sub({a}, {b})" if a != b else f"{y} = Sin({a})"
        if kind in ("dropout", "mask"):
            switch = self.random.choice(SWITCHES)
            self.switchable += switch == SWITCHES[-1]
            if kind == "dropout":
                return f"{y} = Dropout({b}{switch})"
            return f"{y}d, {y}m = Dropout({b}{switch}) {y} = Where({y}m, {y}d, r)"
        if kind == "If":
            branches = [
                f"g() => (float[4] {out}) {{ {text} }}"
                for text, (out,) in (self.block(visible, depth - 1) for _ in "ab")
            ]
            condition = self.random.choice(["yes", "switch"])
            return f"{y} = If({condition}) <then_branch = {branches[0]}, else_branch = {branches[1]}>"
        if kind == "call":
            # Its names are those of the main graph on purpose.
            text, (out,) = self.block(["x"], depth - 1)
            self.functions.append(f"def F{y}(x, {SHARED}) => ({out}) {{ {text} }}")
            return f"{y}c = f.F{y}({a}, {SHARED}) {y} = f.F{y}({y}c, {SHARED})"
        # The body's input may hide a name from outside.
        state = self.random.choice([self.name(), b])
        text, (out,) = self.block([*visible, state], depth - 1)
        if kind == "Loop":
            signature = f"(int64 {y}i, bool {y}c, float[4] {state}) => (bool {y}k, float[4] {out})"
            return f'{y} = Loop(n, "", {a}) <body = g{signature} {{ {y}k = Identity({y}c) {text} }}>'
        signature = f"(float[4] {state}, float {y}e) => (float[4] {out})"
        return f"{y} = Scan({a}, {b}) <num_scan_inputs = 1, body = g{signature} {{ {text} }}>"


@st.composite
def models(draw):
    writer = Writer(draw(st.randoms(use_true_random=True)))
    text, outputs = writer.block(["x"], draw(st.integers(1, 3)), draw(st.integers(1, 3)))
    model = parse(f"""(float[4] x, bool switch) => ({", ".join(f"float[4] {name}" for name in outputs)})
        <float r = {{0.5}}, float zero = {{0}}, bool yes = {{1}}, bool no = {{0}}, int64 n = {{2}}>
        {{ off = Not(yes) {text} }} {" ".join(writer.functions)}""")
    return model, writer.switchable


def interface(model):
    return model.graph.input, model.graph.output, [(each.input, each.output) for each in model.functions]


@settings(max_examples=80)
@given(models())
def test_strip_removes_exactly_the_dead_and_keeps_the_results(case):
    model, switchable = case
    stripped = checked(onnxdrop.strip(model).model)
    assert op_types(stripped).count("Dropout") == switchable
    assert interface(stripped) == interface(model)
    assert onnxdrop.strip(stripped).model == stripped
    np.testing.assert_array_equal(run(stripped, x=X, switch=False), run(model, x=X, switch=False))


@settings(max_examples=40)
@given(models(), st.sets(st.sampled_from(["keys", "ratio"])))
def test_enable_is_undone_by_its_switch_and_by_strip(case, inputs):
    model, _ = case
    assume("Dropout" in op_types(model))
    try:
        first = onnxdrop.enable(model, sites="existing", inputs=["keys", "ratio", "active"]).model
    except ModelError as error:
        assume("no dropout reaches" not in str(error))
        raise
    result = onnxdrop.enable(first, sites="existing", inputs=[*inputs, "active"])
    feeds = {"keys": np.ones((1, 4), np.int64), "ratio": np.float32([site.rate for site in result.report.sites])}
    expected = run(model, x=X, switch=False)
    off = run(checked(result.model), x=X, switch=False, active=False, **{name: feeds[name] for name in inputs})
    np.testing.assert_array_equal(off, expected)

    undone = checked(onnxdrop.strip(result.model, force=True).model)
    assert b"onnxdrop" not in undone.SerializeToString()
    assert interface(undone) == interface(model)
    np.testing.assert_array_equal(run(undone, x=X, switch=False), expected)
