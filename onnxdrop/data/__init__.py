"""Reading users' files into batches that fit a model, and writing results, both as streams."""

from onnxdrop.batch import Batch
from onnxdrop.data.labels import read_class_names, read_labels
from onnxdrop.data.source import Source
from onnxdrop.options.reading import ReadOptions
from onnxdrop.writers.results import write_results

__all__ = ["Batch", "ReadOptions", "Source", "read_class_names", "read_labels", "write_results"]
