"""How a calibrated method fares in each group of rows. Its guarantees hold over all rows, and not in each group."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from onnxdrop.calibration.examples import Examples
from onnxdrop.calibration.label_sample import LabelSample
from onnxdrop.errors import InputError, OptionError
from onnxdrop.evaluation.scoring import Scored
from onnxdrop.signature import Array

MOST_GROUPS: Final = 1000


@dataclass(frozen=True)
class Group:
    """The errors are error rates, or a regressor's RMSE. A figure is None if it has no rows to go by."""

    rows: int
    coverage: float | None
    error: float
    answered: float
    answered_error: float | None


def column_cells(by: str, examples: Examples) -> Array:
    """`by` was the first of the columns to keep."""
    if not examples.kept:
        raise OptionError(f"--by names the column {by!r}, but the rows are not in a table. Leave it out.")
    if by not in examples.kept and set(by) & set(",:"):
        raise OptionError(f"--by takes one column, but is {by!r}. Join them in one column, or evaluate once for each.")
    return next(iter(examples.kept.values()))


def check_groups(cells: Array, rows: int) -> Array:
    """As text."""
    if cells.shape != (rows,):
        raise InputError(f"by must give a group for each of the {rows} rows, but has the shape {list(cells.shape)}.")
    if (count := len(set(cells.tolist()))) > MOST_GROUPS:
        raise InputError(f"--by gives {count:,} groups, over the limit of {MOST_GROUPS:,}. Name a column with fewer.")
    return np.array([str(cell).strip() for cell in cells.tolist()], object)


def groups(cells: Array, scored: Scored, sample: LabelSample | None) -> dict[str, Group]:
    """With pixels or tokens, each figure is a mean over the group's rows of a share of those."""
    assert scored.covered is not None
    assert scored.abstain is not None
    names, places = np.unique(cells[sample.rows] if sample else cells, return_inverse=True)
    answered, power = ~scored.abstain, 1 if scored.classes else 0.5
    shares = (np.nan_to_num(scored.covered), ~np.isnan(scored.covered), scored.risk, answered, scored.risk * answered)
    columns = (np.ones(len(places)), *(sample.by_row(each) if sample else each for each in shares))
    sums = zip(names, *(np.bincount(places, each).tolist() for each in columns), strict=True)
    return {
        name: Group(
            int(rows),
            covered / known if known else None,
            (risk / rows) ** power,
            kept / rows,
            (left / kept) ** power if kept else None,
        )
        for name, rows, covered, known, risk, kept, left in sums
    }
