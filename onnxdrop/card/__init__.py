"""What a model states about itself. Each source of facts has a file, whose `card_of` gives all that it states."""

from typing import Any, Final
from weakref import WeakKeyDictionary

from onnxdrop.card import beside, graph, metadata
from onnxdrop.card.config import config_of
from onnxdrop.card.facts import ModelCard
from onnxdrop.model_io import Model

__all__ = ["ModelCard", "config_of", "stated_card", "training_config"]

_CARDS: Final[WeakKeyDictionary[Model, ModelCard]] = WeakKeyDictionary()


def stated_card(model: Model) -> ModelCard:
    """What is in the model's own file counts before what lies beside it."""
    if model not in _CARDS:
        _CARDS[model] = graph.card_of(model).over(metadata.card_of(model)).over(beside.card_of(model))
    return _CARDS[model]


def training_config(model: Model) -> dict[str, Any]:
    """What tells of the dropout that it was trained with: its config, or else the family that its own file states."""
    detector = stated_card(model).detector
    return config_of(model) or ({"model_type": detector.family} if detector and detector.family else {})
