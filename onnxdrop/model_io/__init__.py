"""Loading, saving and hashing models without copying their weights."""

from onnxdrop.model_io.loading import Source, load
from onnxdrop.model_io.locating import default_output, locate
from onnxdrop.model_io.model import Model
from onnxdrop.model_io.saving import save

__all__ = ["Model", "Source", "default_output", "load", "locate", "save"]
