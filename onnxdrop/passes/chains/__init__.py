"""Recognising dropout that an exporter has spelled out in random operators.

A uniform draw is cut into a mask. From there each tensor is `slope * x + offset`, with one pair of numbers for the
mask's zeros and one for its ones. The chain is dropout if those numbers become the inverted or the alpha variant's, in
whatever order the arithmetic is written. That must hold for each trial value of a rate that is fed, and a training flag
may turn it all into `x`. A chain is left alone if anything else uses the draw, or if nothing scales the mask, as then
it may be masking that the model needs.
"""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from onnxdrop.graph.reach import element_readers
from onnxdrop.graph.trials import FLAGS, Numbers, Trials
from onnxdrop.graph.view import Node, Value
from onnxdrop.passes.chains.draws import Cut, cut_of, shared_axes
from onnxdrop.passes.chains.terms import Term, follow, selector
from onnxdrop.passes.found import CHAIN, DEAD, LIVE, DropoutInfo, Found, kind_of, state_of
from onnxdrop.reference.dropout import SELU_FLOOR

RANDOM_OPS: Final = ("RandomUniformLike", "RandomUniform", "Bernoulli")

# bfloat16 constants have 8 bits.
_TOLERANCE: Final = 2**-7
_MOST_SOURCES: Final = 32


def match(random: Node, trials: Trials) -> list[Found]:
    """The dropouts that use the draw of `random`: usually one, or none."""
    cut = cut_of(random, trials)
    if cut is None:
        return []
    terms = follow(cut.mask, trials)
    whole: dict[Value, tuple[Found, Term]] = {}
    for y, readings in terms.items():
        for x, term in readings.items():
            if x is not None and x not in terms and (found := _dropout(cut, y, term, trials)):
                whole.setdefault(y, (found, term))

    def only_copies(found: Found, term: Term) -> bool:
        """Whether an earlier tensor is the same dropout, and this one takes nothing else from the mask."""
        sources = {value for value in found.node.inputs if value in term.masked}
        earlier = whole.get(sources.pop()) if len(sources) == 1 else None
        return earlier is not None and earlier[0].switch == found.switch

    ends = {y: each for y, each in whole.items() if not only_copies(*each)}
    inside = {value for y, (_, term) in ends.items() for value in term.masked - {y}}
    known = inside | ends.keys()

    def stays_inside(value: Value) -> bool:
        holder = selector(value)
        if value.pinned and (holder is None or holder.outputs[0] not in known):
            return False
        return all(known.issuperset(node.outputs) for node in element_readers(value))

    return [found for y, (found, _) in ends.items() if y not in inside] if all(map(stays_inside, inside)) else []


def _dropout(cut: Cut, y: Value, term: Term, trials: Trials) -> Found | None:
    node = y.producer
    if node is None or term.entry is None or (finished := _finish(term, cut.ones)) is None:
        return None
    variant, keep, on = finished
    switch = rate = ratio = None
    if not on.all():
        if term.switch is None or not y.scope.lies_in(term.switch[0].scope):
            return None
        switch = term.switch[0], bool(term.switch[1][on][0])
    if len(set(keep)) == 1:
        ratio = round(1 - float(keep[0]), 6)
    elif (rate := _rate(cut.level, keep, y, trials)) is None:
        return None
    x = term.entry[0].inputs[term.entry[1]]
    shared = shared_axes(cut.random, term.moves, x, trials)
    if shared is None:
        return None
    if switch is not None:
        state, reason = state_of("its switch", trials.constants.of(switch[0]), ratio == 0, off_when=not switch[1])
    else:
        state, reason = (DEAD, "its ratio is 0") if ratio == 0 else (LIVE, f"its {cut.random.op} draws on every run")
    info = DropoutInfo(node.label, node.scope.place, CHAIN, kind_of(shared, variant), ratio, state, reason)
    return Found(info, node, term.entry, cut.random, shared, variant, rate, switch)


def _finish(term: Term, ones: Numbers) -> tuple[str, Numbers, NDArray[np.bool_]] | None:
    """If `term` is a whole dropout: its variant, and for each trial the share that it keeps and whether it is on."""

    def equals(numbers: Numbers, *wanted: Numbers | float) -> NDArray[np.bool_]:
        table = np.stack(np.broadcast_arrays(*wanted), axis=-1)
        return np.asarray(np.isclose(numbers, table, rtol=_TOLERANCE, atol=0).all(axis=1))

    # A mask's ones most often mark what is kept, but may mark what is dropped.
    for keep, order in ((ones, [0, 1]), (1 - ones, [1, 0])):
        if not ((keep > 0) & (keep <= 1)).all():
            continue
        numbers = np.concatenate([term.slope[:, order], term.offset[:, order]], axis=1)
        # At a low rate the tolerance alone would take an unscaled mask for a scaled one.
        scaled = (numbers[:, 1] != 1) | (keep == 1)
        alpha = 1 / np.sqrt((SELU_FLOOR**2 * (1 - keep) + 1) * keep)
        for variant, on in (
            ("inverted", scaled & equals(numbers, 0, 1 / keep, 0, 0)),
            ("alpha", equals(numbers, 0, alpha, -SELU_FLOOR * alpha * keep, SELU_FLOOR * alpha * (1 - keep))),
        ):
            flagged = (on == FLAGS).all() or (on != FLAGS).all()
            if on.all() or (flagged and (numbers[~on] == [1, 1, 0, 0]).all()):
                return variant, keep, on
    return None


def _rate(level: Value, keep: Numbers, y: Value, trials: Trials) -> tuple[Value, bool] | None:
    """The nearest source of `level` that is the ratio or its complement, and that the chain's end can read."""
    sources = [level]
    for _, value in zip(range(_MOST_SOURCES), sources, strict=False):
        node = value.producer
        numbers = trials.fill(value) if y.scope.lies_in(value.scope) else None
        # A tensor that the number only fills is no scalar.
        if numbers is not None and not (node and node.is_standard("Expand", "Tile")):
            for is_ratio, wanted in ((True, 1 - keep), (False, keep)):
                if np.allclose(numbers, wanted, rtol=_TOLERANCE):
                    return value, is_ratio
        sources += node.inputs if node else ()
    return None
