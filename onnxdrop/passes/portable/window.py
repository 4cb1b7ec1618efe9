"""WindowSparse's forward pass in standard operators.

A loop over the rows slices each one's window out of the weights. It does only the window's arithmetic, and holds one
window at a time, where a gather of all windows would hold rows x window x window values and as many indices.
"""

from typing import Final

import numpy as np

from onnxdrop import schema
from onnxdrop.passes.portable.definition import Definition

_CONSTANTS: Final = {
    "ZERO": np.int64(0),
    "FIRST": np.array([0], np.int64),
    "SECOND": np.array([1], np.int64),
    "FLAT": np.array([-1], np.int64),
    "BEYOND": np.int64(2**40),
    "TRUE": np.True_,
}

_BODY: Final = """
    height = Constant <value_int: int = @output_window> ()
    heights = Reshape (height, FLAT)
    shape = Shape (X)
    count = Gather (shape, ZERO)
    counts = Gather (shape, FIRST)
    widths = Gather (shape, SECOND)
    extent = Concat <axis = 0> (heights, widths)
    top = Unsqueeze (output_start, SECOND)
    left = Unsqueeze (input_start, SECOND)
    given = Concat <axis = 1> (top, left)
    # Slice would count a negative start from the end. Any bad start gives a short window, which Reshape refuses.
    negative = Less (given, ZERO)
    corners = Where (negative, BEYOND, given)
    rows = Loop (count, TRUE) <body = row (int64 n, bool going) => (bool again, y) {
        again = Identity (going)
        corner = Gather (corners, n)
        end = Add (corner, extent)
        clipped = Slice (W, corner, end)
        window = Reshape <allowzero = 1> (clipped, extent)
        x = Gather (X, n)
        product = MatMul (window, x)
        first = Gather (corner, FIRST)
        last = Gather (end, FIRST)
        bias = Slice (B, first, last)
        y = Add (product, bias)
    }>
    result = Concat <axis = 0> (counts, heights)
    Y = Reshape <allowzero = 1> (rows, result)
"""

DEFINITIONS: Final = (
    Definition(
        schema.SPARSE_DOMAIN,
        schema.WINDOW_SPARSE,
        14,
        "<output_window> (X, W, input_start, output_start, B) => (Y)",
        _BODY,
        _CONSTANTS,
    ),
)
