"""Each tensor that is computed from a mask, as `slope * x + offset`."""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np
from onnx import TensorProto

from onnxdrop.graph.reach import element_readers
from onnxdrop.graph.trials import FLAGS, Numbers, Trials
from onnxdrop.graph.view import Node, Value

ARITHMETIC: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}
_MOVES: Final = ("Expand", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_FLOATS: Final = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_MOST_STEPS: Final = 1024
_MOST_FACTORS: Final = 4
_ZEROS: Final = np.zeros((len(FLAGS), 2))


@dataclass(frozen=True)
class Term:
    """`slope * x + offset`. Each array has a row for each trial, and columns for the mask's zeros and ones.

    Attributes:
        entry: a node that reads x, and the position of that input.
        masked: the tensors from the mask to this one.
        moves: the nodes that rearranged the mask before it met x.
        switch: the training flag as it was last read, and its value in each trial.
    """

    slope: Numbers
    offset: Numbers
    entry: tuple[Node, int] | None = None
    masked: frozenset[Value] = frozenset()
    moves: tuple[Node, ...] = ()
    switch: tuple[Value, Numbers] | None = None


# A tensor's term for each tensor that x may be, the nearest first: a factor before the mask may be the dropout's or the
# model's. The key is None until x has come in.
Readings = dict[Value | None, Term]


def follow(mask: Value, trials: Trials) -> dict[Value, Readings]:
    """The tensors that have a term."""
    terms: dict[Value, Readings] = {mask: {None: Term(_ZEROS, _ZEROS + np.arange(2), masked=frozenset([mask]))}}
    pending = deque([mask])
    # A node is worked out again whenever one of its inputs has been, as that input may have passed for data before.
    for _ in range(_MOST_STEPS):
        if not pending:
            return terms
        value = pending.popleft()
        for node in (*element_readers(value), *filter(None, [selector(value)])):
            if not node.outputs or any(each.used for each in node.outputs[1:]):
                continue
            y = node.outputs[0]
            if readings := _step(node, terms, trials):
                terms[y] = {x: replace(term, masked=term.masked | {y}) for x, term in readings.items()}
            elif terms.pop(y, None) is None:
                continue
            if y not in pending:
                pending.append(y)
    return {}


def selector(value: Value) -> Node | None:
    """The If whose first output is `value` in one of its branches."""
    holder = value.scope.holder
    return holder if holder and holder.branches() and value.scope.outputs[:1] == [value] else None


def casts_to_float(node: Node) -> bool:
    return node.is_standard("Identity") or (node.is_standard("Cast") and node.literal("to") in _FLOATS)


def unscaled(value: Value, trials: Trials) -> Iterator[tuple[Node, int, Numbers]]:
    """Where each tensor is read that `value` is a multiple of, the nearest first, and the factor."""
    factor = np.ones(len(FLAGS))
    for _ in range(_MOST_FACTORS):
        node, index = value.producer, 0
        if node is None or not node.is_standard("Identity", "Mul", "Div") or not node.inputs:
            return
        if node.op != "Identity":
            number = trials.fill(node.input(1))
            if number is None and node.op == "Mul" and node.input(1):
                number, index = trials.fill(node.input(0)), 1
            if number is None:
                return
            with np.errstate(all="ignore"):
                factor = ARITHMETIC[node.op](factor, number)
        yield node, index, factor
        value = node.inputs[index]


def _step(node: Node, terms: dict[Value, Readings], trials: Trials) -> Readings:
    if node.is_standard("Cast", "CastLike", "Identity", "Neg", "Not", *_MOVES):
        pairs = terms.get(node.inputs[0], {}).items()
        return {x: result for x, term in pairs if (result := _unary(node, term, x is not None))}
    operands: list[tuple[Value, tuple[Node, int] | None]] = [(each, (node, at)) for at, each in enumerate(node.inputs)]
    selects = node.is_standard("Where", "If")
    if not selects and not node.is_standard(*ARITHMETIC):
        return {}
    operands += [(body.outputs[0], None) for body in node.branches() or () if body.outputs]
    if len(operands) != 2 + selects:
        return {}
    choices = [terms.get(value) or _outside(value, entry, trials) for value, entry in operands]
    if selects and trials.constants.number(flag := node.inputs[0]) is not None:
        # A flag that is fixed is tried both ways too: the dropout behind it is then dead, or live.
        choices[0] = {None: Term(_ZEROS, _ZEROS + FLAGS[:, None], switch=(flag, FLAGS * 1.0))}
    readings: Readings = {}
    for picked in itertools.product(*(each.items() for each in choices)):
        data, parts = zip(*picked, strict=True)
        if len(xs := set(data) - {None}) < 2 and (term := _combine(node, parts, [x is not None for x in data])):
            readings.setdefault(next(iter(xs), None), term)
    return readings


def _outside(value: Value, entry: tuple[Node, int] | None, trials: Trials) -> Readings:
    """An operand that does not come from the mask: a number, or data."""
    readings: Readings = {}
    if (numbers := trials.fill(value)) is not None:
        flagged = (numbers[FLAGS] != numbers[~FLAGS]).all()
        readings[None] = Term(_ZEROS, _ZEROS + numbers[:, None], switch=(value, numbers) if flagged else None)
    # An input of unknown rank has trial values, and may still be the data.
    if numbers is None or len(set(numbers)) > 1:
        readings[value] = Term(_ZEROS + 1, _ZEROS, entry)
        for node, index, factor in unscaled(value, trials):
            readings[node.inputs[index]] = Term(_ZEROS + factor[:, None], _ZEROS, (node, index))
    return readings


def _unary(node: Node, term: Term, has_data: bool) -> Term | None:
    if node.op in ("Identity", "Neg"):
        return term if node.op == "Identity" else replace(term, slope=-term.slope, offset=-term.offset)
    # Once x is in, a cast or a move would change the result. Before, only 0 and 1 survive every type.
    if has_data:
        return None
    if node.op in _MOVES:
        return replace(term, moves=(*term.moves, node))
    if not casts_to_float(node) and not np.isin(term.offset, (0, 1)).all():
        return None
    return replace(term, offset=1 - term.offset) if node.op == "Not" else term


def _combine(node: Node, parts: Sequence[Term], has_data: Sequence[bool]) -> Term | None:
    left, right = parts[-2:]
    masked = [each for each in parts if each.masked]
    # Two copies of a mask that were moved in different ways no longer agree element by element.
    if len({tuple(_moved_how(move) for move in each.moves if move.op != "Expand") for each in masked}) != 1:
        return None
    with np.errstate(all="ignore"):
        if node.op not in ARITHMETIC:
            if has_data[0] or (node.op == "If" and parts[0].masked):
                return None
            chosen = parts[0].offset != 0
            slope, offset = np.where(chosen, left.slope, right.slope), np.where(chosen, left.offset, right.offset)
        else:
            apply = ARITHMETIC[node.op]
            offset = apply(left.offset, right.offset)
            if node.op in ("Add", "Sub"):
                slope = apply(left.slope, right.slope)
            elif not has_data[1]:
                slope = apply(left.slope, right.offset)
            elif node.op == "Mul" and not has_data[0]:
                slope = left.offset * right.slope
            else:
                return None
    return Term(
        slope,
        offset,
        left.entry or right.entry,
        frozenset().union(*(each.masked for each in masked)),
        masked[0].moves,
        next((each.switch for each in parts if each.switch), None),
    )


def _moved_how(move: Node) -> object:
    return tuple(move.literal("perm") or ()) if move.op == "Transpose" else move
