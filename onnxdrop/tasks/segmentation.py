"""One class for each pixel."""

from onnxdrop.tasks.classification import Classification
from onnxdrop.tasks.common.task import PIXELS


class Segmentation(Classification):
    name = "segmentation"
    labelled_by = PIXELS


TASK = Segmentation
