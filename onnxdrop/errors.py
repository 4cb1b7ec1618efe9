"""The one family of errors that a user can cause and cure.

A message gives the place, what was expected, what came, and the way out.
"""

__all__ = ["InputError", "ModelError", "OnnxdropError", "OptionError", "OutputError", "SetupError"]


class OnnxdropError(Exception):
    """Base class of every error that onnxdrop raises on purpose."""


class ModelError(OnnxdropError):
    """The model cannot be read, rewritten or run."""


class RunError(ModelError):
    """The graph failed while it ran, or its results do not fit together."""


class NotANumberError(ModelError):
    """The model gives NaN for some row."""


class NanRowError(NotANumberError):
    """That row is known, and the others could still be run."""


class InputError(OnnxdropError, ValueError):
    """The data given to a model cannot be read, or does not fit it."""


class RowError(InputError):
    """One row is at fault, and the others could still be run."""


class OptionError(OnnxdropError, ValueError):
    """An argument has a value that is never valid. The command line exits with status 2."""


class OutputError(OnnxdropError):
    """A result cannot be written."""


class SetupError(OnnxdropError):
    """A library, device or optional extra is missing or broken."""


class GpuMemoryError(SetupError, MemoryError):
    """Not even the smallest batch fits."""
