"""Floats as text with nine significant digits, which tell any two float32 apart.

Python spells one number at a time, and slowly. So the numbers are rounded as an array, and msgspec gives each its
shortest spelling.
"""

from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

_DIGITS: Final = 9
# These are exact, so a whole number divided by one is the float nearest to the decimal.
_POWERS: Final = np.array([float(10**exponent) for exponent in range(23)])


def spelled(table: NDArray[np.float64], delimiter: str) -> list[str]:
    """Each row's numbers, joined by `delimiter`."""
    with np.errstate(all="ignore"):
        decimals = _DIGITS - 1 - np.floor(np.log10(np.abs(table) + (table == 0)))
        scales = _POWERS.take(decimals.astype(np.intp), mode="clip")
        rounded = np.rint(table * scales) / scales
    rows = rounded.tolist()
    for row, column in np.argwhere(~((decimals >= 0) & (decimals < len(_POWERS)))).tolist():
        rows[row][column] = msgspec.Raw(b"%.*g" % (_DIGITS, table[row, column]))
    text = msgspec.json.encode(rows).decode()
    if (rounded == np.rint(rounded)).any():
        text = text.replace(".0,", ",").replace(".0]", "]")
    lines = [line[2:] for line in text[:-2].split("]")]
    return lines if delimiter == "," else [line.replace(",", delimiter) for line in lines]
