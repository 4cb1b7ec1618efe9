"""Whether a model knows anything of its labels. Labels that are shifted, or named in another order, look as if not."""

from collections.abc import Callable
from typing import Final

import numpy as np

from onnxdrop.errors import InputError
from onnxdrop.fits.classifier import scores
from onnxdrop.fits.fit import Labels, Raw
from onnxdrop.notices import Notice
from onnxdrop.signature import Array

_MOST_ROWS, _SHUFFLES = 4096, 200
# The agreement must lie so many standard deviations above that of shuffled labels, unless few rows show a strong one.
_DEVIATIONS, _STRONG = 2.5, 0.4
# With one or two examples of a class, a good model and a blind one look alike.
_WIDEST_SPREAD: Final = 0.35
# Labels of one class must be right this much more often than a guess.
_LUCK: Final = 1.25
# A class's mean rank, which runs from -0.5 to 0.5, is below chance past this and past so many standard errors.
_BELOW_CHANCE, _FAR = 0.08, 4
_ADVICE: Final = "Check that the labels are in the rows' order or share their --id-column, and"


def check_classes(plain: Raw, labels: Labels, unit: str) -> None:
    """By the ranks of the scores, since a model of a rare class may well predict the common one for every row."""
    rows = _some_rows(len(labels))
    table, truth = -scores(plain.take(rows)), labels[rows]
    present, truth = np.unique(truth, return_inverse=True)
    ranks, positions = _centred_ranks(table[:, present]), np.arange(len(truth))
    sizes = np.bincount(truth)
    best = (sizes * (len(truth) - sizes)).sum() / (2 * len(truth))
    advice = f"{_ADVICE} that their classes are in the model's: --class-names gives that order."
    if len(present) == 1:
        knows_nothing = np.mean(table.argmax(axis=1) == present[0]) < _LUCK / table.shape[1]
    else:
        knows_nothing = not _may_know(lambda order: ranks[positions, truth[order]].sum() / best, len(truth))
    if knows_nothing:
        raise InputError(
            f"the model's scores rank the labels of the {unit} no better than chance. {advice} If they are right, a "
            "weak model needs more of them."
        )
    # Two classes that were swapped lie far below chance, and the others can make up for that.
    own = np.bincount(truth, ranks[positions, truth]) / sizes
    if len(below := present[own < -np.maximum(_BELOW_CHANCE, _FAR / np.sqrt(12 * sizes))]) > 1:
        raise InputError(
            f"the model's scores rank the {unit} of the classes {below[0]} and {below[1]} worse than chance. {advice}"
        )


def check_labels(plain: Raw, labels: Labels) -> None:
    """For a multilabel output."""
    rows = _some_rows(len(labels))
    predicted, truth = _centred_ranks(plain.center[rows]), _centred_ranks(labels[rows])
    advice = f"{_ADVICE} that their columns or names are in the model's: --class-names gives that order."
    if not _ranks_agree(predicted, truth):
        raise InputError(f"the model's scores rank the labels no better than chance. {advice}")
    # In standard deviations, how well each output ranks each label. Two that were swapped fit each other's.
    scales = np.outer(np.linalg.norm(truth, axis=0), np.linalg.norm(predicted, axis=0)) / np.sqrt(len(rows))
    fits = truth.T @ predicted / np.where(scales > 0, scales, 1)
    lost = np.flatnonzero((fits.max(axis=1) > 2 * _DEVIATIONS) & (fits.diagonal() < fits.max(axis=1) / 2))
    if len(swapped := lost[np.isin(fits[lost].argmax(axis=1), lost)]) > 1:
        raise InputError(
            f"label {swapped[0]} goes with the model's output {fits[swapped[0]].argmax()} far better than with its "
            f"own (both counting from 0). {advice}"
        )


def check_values(plain: Raw, labels: Labels) -> list[Notice]:
    rows = _some_rows(len(labels))
    if not _ranks_agree(_centred_ranks(plain.center[rows]), _centred_ranks(labels[rows])):
        raise InputError(
            f"the model's values rank the labels no better than chance. {_ADVICE} that their columns are in the "
            "order of the model's targets."
        )
    if np.mean((labels - plain.center) ** 2) > labels.var(axis=0).mean():
        return [Notice("label-units", "the model predicts the labels worse than their mean does. Check their units.")]
    return []


def _some_rows(count: int) -> Array:
    return np.random.default_rng(0).permutation(count)[:_MOST_ROWS]


def _centred_ranks(table: Array) -> Array:
    """In each column, from -0.5 to 0.5. Equal values share one."""
    ranks = np.empty(table.shape)
    for at, column in enumerate(table.T):
        ordered = np.sort(column)
        ranks[:, at] = np.searchsorted(ordered, column, "left") + np.searchsorted(ordered, column, "right")
    return ranks / (2 * len(table)) - 0.5


def _ranks_agree(predicted: Array, truth: Array) -> bool:
    best = np.square(truth).sum()
    return not best or _may_know(lambda order: (predicted * truth[order]).sum() / best, len(truth))


def _may_know(agreement: Callable[[Array], float], rows: int) -> bool:
    """`agreement` is 1 at best and about 0 by chance, for the labels in some order."""
    found, generator = agreement(np.arange(rows)), np.random.default_rng(0)
    if found >= _STRONG:
        return True
    spread = np.std([agreement(generator.permutation(rows)) for _ in range(_SHUFFLES)])
    return bool(spread > _WIDEST_SPREAD or found > _DEVIATIONS * spread)
