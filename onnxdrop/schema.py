"""Names of domains, operators, attributes and tensors. Stored models hold them, so they never change."""

import enum
from typing import Final

DOMAIN: Final = "ai.onnxdrop"
SPARSE_DOMAIN: Final = "ai.onnxdrop.sparse"
MC_DOMAIN: Final = "ai.onnxdrop.mc"
DOMAIN_VERSION: Final = 1
STANDARD_DOMAINS: Final = ("", "ai.onnx")

DROPOUT: Final = "Dropout"
DROPOUT_GRAD: Final = "DropoutGrad"
DROPOUT_MASK: Final = "DropoutMask"
DROPOUT_APPLY: Final = "DropoutApply"
SEED: Final = "Seed"
# The operators whose inputs are (X, ratio, keys, active).
KEYED_OPS: Final = (DROPOUT, DROPOUT_GRAD, DROPOUT_MASK)

SITE: Final = "site"
BATCH_AXIS: Final = "batch_axis"
SHARED_AXES: Final = "shared_axes"
VARIANT: Final = "variant"
# A variant's position is the value of its attribute.
VARIANTS: Final = ("inverted", "classic", "alpha")

WINDOW_SPARSE: Final = "WindowSparse"
WINDOW_SPARSE_GRAD: Final = "WindowSparseGrad"
WINDOW_SPARSE_ACCUMULATE: Final = "WindowSparseAccumulate"
INPUT_WINDOW: Final = "input_window"
OUTPUT_WINDOW: Final = "output_window"

ACCUMULATE: Final = "Accumulate"
STATISTICS: Final = "Statistics"
# The outputs of Statistics.
STATISTICS_FIELDS: Final = (
    *("mean", "variance", "std", "stderr"),
    *("probs", "probs_stderr", "entropy", "mutual_information", "angular_spread"),
)

QUANTIZE_ROWS: Final = "QuantizeRows"
RESCALE: Final = "Rescale"
MULTIPLY_LEVELS: Final = "MultiplyLevels"

CONVOLVE: Final = "Convolve"
CONVOLVE_LEVELS: Final = "ConvolveLevels"
CONVOLVE_CHANNELS: Final = "ConvolveChannels"
POOL_MAXIMUM: Final = "PoolMaximum"
RESAMPLE: Final = "Resample"
CHANNELS_LAST: Final = "ChannelsLast"
CHANNELS_FIRST: Final = "ChannelsFirst"


class Reading(enum.IntEnum):
    """The reducer's attribute `reading`: what the samples hold along the axis of the classes."""

    VALUES = 0
    DIRECTIONS = 1
    LOGITS = 2
    PROBABILITIES = 3
    INDEPENDENT_LOGITS = 4
    INDEPENDENT_PROBABILITIES = 5
    INDEPENDENT_LOG_PROBABILITIES = 6

    @property
    def is_independent(self) -> bool:
        """Each value is the chance of a yes or no of its own."""
        return self >= Reading.INDEPENDENT_LOGITS


# Every tensor and node that a pass adds starts with this, so that it can be found and taken out again.
PREFIX: Final = "onnxdrop."
KEYS: Final = "onnxdrop.keys"
RATIO: Final = "onnxdrop.ratio"
ACTIVE: Final = "onnxdrop.active"
# The optional input of a model whose outputs are the statistics.
SEED_INPUT: Final = "onnxdrop.seed"
# In an export that takes photos: what leads x1, y1, x2, y2 back to their pixels. A scale, a shift, and two limits.
FRAME: Final = "onnxdrop.frame"

# What a map covers of its input. Calibrations hold these.
WHOLE_IMAGE, CENTRE = "image", "centre"
# The caller has not said, and the model has convolutions that take a margin off.
EITHER: Final = "either"
