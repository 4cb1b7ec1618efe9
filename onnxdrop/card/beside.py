"""What the files beside a model state."""

from onnxdrop.card.facts import ModelCard
from onnxdrop.model_io import Model


def card_of(model: Model) -> ModelCard:
    return ModelCard()
