"""Reading users' files into batches that fit a model, and writing results, both as streams."""

from onnxdrop.data.labels import read_class_names, read_labels
from onnxdrop.data.options import ReadOptions
from onnxdrop.data.source import Batch, Source
from onnxdrop.writers.results import write_results

__all__ = ["Batch", "ReadOptions", "Source", "read_class_names", "read_labels", "write_results"]
