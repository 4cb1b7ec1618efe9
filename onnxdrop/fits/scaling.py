"""Turning a model's probabilities into calibrated ones, by the form that does best on rows that it was not fitted to.

Probabilities come as [rows, heads, classes] and labels as [rows, heads]. A classifier has one head, and a multilabel
output has one of two classes for each label.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from onnxdrop.fits.descent import minimise
from onnxdrop.fits.fit import Ints
from onnxdrop.graph.flow import Tape
from onnxdrop.tasks.common.estimate import Floats

COLDEST, HOTTEST = 0.01, 100.0
# Keeps a probability of exactly 0 from costing an infinite loss.
PROBABILITY_FLOOR: Final = 1e-30
# A one-logit head's other class is 1 - p, which is mere rounding below this. Both classes and both methods share it.
ONE_LOGIT_FLOOR: Final = 1e-12
# A fit rests on the wrong answers. With fewer, biases can explain each of them away.
FEW_ERRORS: Final = 10
_FOLDS: Final = 4
# The forms are compared on about so many values, and the winner is fitted to about so many.
_COMPARED_VALUES, _FITTED_VALUES, _FEWEST_COMPARED = 1 << 16, 1 << 20, 400
# The standard deviation of the prior on a bias, which holds that of a class with few rows near 0.
_BIAS_PRIOR: Final = 2.0
# On average over the classes. With fewer, biases are mostly noise, and slow to try.
_ROWS_FOR_A_BIAS: Final = 5
_FIRST_SHARE: Final = 0.01
# The limits of log(1 / temperature), log(offset) and logit(blend).
_LOWEST, _HIGHEST = np.array([-math.log(HOTTEST), -20, -20]), np.array([-math.log(COLDEST), 0, 0])


class Scaling(NamedTuple):
    """(1 - blend) * softmax(log(p + offset) / temperature + bias) + blend / classes. The defaults change nothing.

    The offset gives a class with no vote a chance, and the blend allows for labels that are wrong at any confidence.
    """

    temperature: float = 1.0
    bias: tuple[float, ...] | None = None
    offset: float | None = None
    blend: float | None = None

    def parameters(self) -> dict[str, ArrayLike]:
        """Those of `write_scores`."""
        found: dict[str, ArrayLike] = {"temperature": self.temperature}
        if self.bias is not None:
            found["bias"] = self.bias
        if self.offset is not None and self.blend is not None:
            found |= {"offset": self.offset, "blend": self.blend}
        return found

    def log_probs(self, probs: Floats) -> Floats:
        logits = np.log(probs + (self.offset or 0)) / self.temperature
        found = _log_softmax(logits if self.bias is None else logits + np.reshape(self.bias, probs.shape[1:]))
        return np.log((1 - self.blend) * np.exp(found) + self.blend / probs.shape[2]) if self.blend else found

    def describe(self) -> str:
        if self == Scaling():
            return "no fit, as none did better on rows that were left out of it"
        parts = [f"temperature {self.temperature:.3g}"]
        if self.offset is not None:
            parts += [f"offset {self.offset:.2g}", f"blend {self.blend:.2g}"]
        return ", ".join(parts) + " and a bias for each class" * (self.bias is not None)


def write_scores(tape: Tape, probs: str, given: Mapping[str, str], axis: int) -> str:
    """Minus `Scaling.log_probs`, for positive probabilities with their classes on the last axis, `axis`."""
    op, number = tape.op, partial(tape.constant, dtype=np.float64)
    logits = op(
        "Div", op("Log", op("Add", probs, given["offset"]) if "offset" in given else probs), given["temperature"]
    )
    if "bias" in given:
        logits = op("Add", logits, given["bias"])
    # Exact for the winning class too: sure rows must not all tie, and a threshold can be as small as 1e-20.
    gaps = op("Sub", tape.reduce("ReduceMax", logits, axis, keep=True), logits)
    losers = op("Sign", gaps)
    ties = op("Sub", tape.reduce("ReduceSum", op("Sub", number(1), losers), axis, keep=True), number(1))
    others = op("Add", tape.reduce("ReduceSum", op("Mul", op("Exp", op("Neg", gaps)), losers), axis, keep=True), ties)
    # log(1 + others), with the rounding of that sum taken back out.
    total = op("Add", others, number(1))
    lost = op("Div", op("Sub", others, op("Sub", total, number(1))), total)
    scores = op("Add", gaps, op("Add", op("Log", total), lost))
    if "blend" not in given:
        return scores
    even = op("Div", given["blend"], op("Cast", tape.size(probs, axis), to=TensorProto.DOUBLE))
    kept = op("Mul", op("Exp", op("Neg", scores)), op("Sub", number(1), given["blend"]))
    return op("Neg", op("Log", op("Add", kept, even)))


def choose_scaling(probs: Floats, labels: Ints, owner: Ints) -> Scaling:
    """By cross-validation over the rows in `owner`, which has one for each prediction. `probs` are positive.

    From the simplest form on, each replaces the best so far if its log loss is lower, if that or its Brier score is
    clearly lower, and if its Brier score is no higher than that of no fit. Clearly is by a standard error, or by two
    to replace another fit.
    """
    order = np.random.default_rng(0).permutation(len(labels))
    for_bias = _ROWS_FOR_A_BIAS * probs.shape[2]
    is_affordable = for_bias <= min(len(labels), _FITTED_VALUES // probs[0].size)
    some = order[: max(_COMPARED_VALUES // probs[0].size, _FEWEST_COMPARED, for_bias if is_affordable else 0)]
    rows = np.unique(owner[some], return_inverse=True)[1]
    losses = partial(_cross_validated, probs=probs[some], labels=labels[some], rows=rows)
    best: _Form = _no_fit
    plain = least = losses(best)
    has_errors = np.count_nonzero(probs[some].argmax(axis=2) != labels[some]) >= FEW_ERRORS
    forms: tuple[_Form, ...] = (*_FORMS, *_FORMS_WITH_BIAS) if has_errors and is_affordable else _FORMS
    if np.isin(probs[some], (PROBABILITY_FLOOR, ONE_LOGIT_FLOOR)).any():
        # Without an offset, what becomes of an exact 0 rests on the floor. So those forms come last.
        forms = tuple(sorted(forms, key=lambda form: form not in (_votes, _votes_and_bias)))
    for form in forms if rows.max() + 1 >= _FOLDS else ():
        found = losses(form)
        gains = (least - found).mean(axis=1)
        errors = (least - found).std(axis=1, ddof=1) / math.sqrt(found.shape[1])
        is_clear = (gains > (1 if best is _no_fit else 2) * errors).any()
        if gains[0] > 0 and is_clear and found[1].mean() <= plain[1].mean():
            best, least = form, found
    most = np.sort(order[: max(_FITTED_VALUES // probs[0].size, len(some))])
    return best(probs[most], labels[most])


def all_right(logits: Floats, labels: Ints) -> bool:
    return bool((of_labels(logits, labels) == logits.max(axis=-1)).all())


def of_labels(table: Floats, labels: Ints) -> Floats:
    """Each label's entry on the last axis."""
    return np.take_along_axis(table, labels[..., None], -1)[..., 0]


def fit_temperature(logits: Floats, labels: Ints) -> float:
    """The temperature of least log loss, or 1 when no row is wrong: the loss would then fall all the way to 0."""
    if all_right(logits, labels):
        return 1.0
    gaps = logits - logits.max(axis=-1, keepdims=True)
    true_gap = of_labels(gaps, labels).mean()
    # The loss is convex in the inverse temperature: Newton's method, with bisection when a step leaves the bracket.
    low, high, inverse = 1 / HOTTEST, 1 / COLDEST, 1.0
    for _ in range(100):
        probs = np.exp(gaps * inverse)
        probs /= probs.sum(axis=-1, keepdims=True)
        expected = (probs * gaps).sum(axis=-1)
        slope = float(expected.mean() - true_gap)
        curvature = float(((probs * gaps**2).sum(axis=-1) - expected**2).mean())
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        step = inverse - slope / curvature if curvature > 0 else 0.0
        previous, inverse = inverse, step if low <= step <= high else math.sqrt(low * high)
        if abs(inverse - previous) <= 1e-10 * inverse:
            break
    return 1 / inverse


def fit_jointly(probs: Floats, labels: Ints, *, bias: bool, votes: bool) -> Scaling:
    """A temperature with a bias, with the offset and blend that suit `votes`, or with all, for least log loss."""
    if all_right(probs, labels):
        return Scaling()
    is_true, count, classes = labels[..., None] == np.arange(probs.shape[2]), labels.size, probs.shape[2]
    # The search moves a rare class's bias in longer steps, as the loss hardly feels it.
    strides = bias * np.sqrt(count / (is_true.sum(axis=0) + _BIAS_PRIOR**-2))
    plain_logs = np.log(probs)

    def read(point: Floats) -> tuple[float, float, float, Floats]:
        inverse, offset, odds = np.exp(np.clip(point[:3], _LOWEST, _HIGHEST)).tolist()
        return inverse, votes * offset, votes * odds / (1 + odds), strides * point[3:].reshape(strides.shape)

    def loss_and_slope(point: Floats) -> tuple[float, Floats]:
        inverse, offset, blend, biases = read(point)
        logs = np.log(probs + offset) if votes else plain_logs
        scaled = _log_softmax(inverse * logs + biases)
        own = of_labels(scaled, labels) + math.log1p(-blend)
        blended = np.logaddexp(own, math.log(blend / classes)) if votes else own
        share = np.exp(own - blended)
        pull = share[..., None] * (np.exp(scaled) - is_true)
        by_offset = inverse * offset * (pull / (probs + offset)).sum() if votes else 0
        slopes = np.array([inverse * (pull * logs).sum(), by_offset, (share + blend - 1).sum()])
        slopes[(point[:3] < _LOWEST) | (point[:3] > _HIGHEST)] = 0
        by_bias = strides * (pull.sum(axis=0) + biases / _BIAS_PRIOR**2)
        loss = np.square(biases / _BIAS_PRIOR).sum() / 2 - blended.sum()
        return float(loss) / count, np.append(slopes, by_bias) / count

    start = np.zeros(3 + strides.size)
    start[:3] = 0 if votes else -math.log(fit_temperature(plain_logs, labels)), *[math.log(_FIRST_SHARE)] * 2
    inverse, offset, blend, biases = read(minimise(loss_and_slope, start))
    temperature = min(max(1 / inverse, COLDEST), HOTTEST)
    return Scaling(temperature, tuple(biases.ravel().tolist()) if bias else None, offset or None, blend or None)


_Form = Callable[[Floats, Ints], Scaling]


def _no_fit(probs: Floats, labels: Ints) -> Scaling:
    return Scaling()


def _temperature(probs: Floats, labels: Ints) -> Scaling:
    return Scaling(fit_temperature(np.log(probs), labels))


_votes: Final[_Form] = partial(fit_jointly, bias=False, votes=True)
_bias: Final[_Form] = partial(fit_jointly, bias=True, votes=False)
_votes_and_bias: Final[_Form] = partial(fit_jointly, bias=True, votes=True)
_FORMS: Final[tuple[_Form, ...]] = (_temperature, _votes)
_FORMS_WITH_BIAS: Final = (_bias, _votes_and_bias)


def _cross_validated(form: _Form, probs: Floats, labels: Ints, rows: Ints) -> Floats:
    """[2, rows]: each row's log loss and Brier score, summed over its predictions, under a fit on other rows."""
    found = np.empty(probs.shape)
    for fold in range(_FOLDS):
        own = rows % _FOLDS == fold
        found[own] = form(probs[~own], labels[~own]).log_probs(probs[own])
    true = of_labels(found, labels)
    brier = np.exp(2 * found).sum(axis=2) - 2 * np.exp(true)
    return np.stack([np.bincount(rows, each.sum(axis=1)) for each in (-true, brier)])


def _log_softmax(logits: Floats) -> Floats:
    gaps = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(gaps - np.log(np.exp(gaps).sum(axis=-1, keepdims=True)))
