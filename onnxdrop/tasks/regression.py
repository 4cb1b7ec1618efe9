"""Plain values. Every other task adds to their moments."""

from onnxdrop.tasks.common.task import VALUES, Task


class Regression(Task):
    name = "regression"
    calibrator = VALUES


TASK = Regression
