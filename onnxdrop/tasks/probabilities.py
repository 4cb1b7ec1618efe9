"""Classification, of an output that already holds probabilities. Its results are called a classification's."""

from onnxdrop.tasks.classification import Classification


class Probabilities(Classification):
    holds_probabilities = True


TASK = Probabilities
