"""What the files beside a model state: the configs of transformers, timm and sentence-transformers."""

import re
from collections.abc import Sequence
from typing import Any, Final

from onnxdrop.card import evidence, sentences
from onnxdrop.card.config import config_of, is_among_strangers, is_timm
from onnxdrop.card.facts import ANY_PAIR, CLASS_SCORES, NAMED_PAIR, ModelCard
from onnxdrop.card.labels import as_names, timm_names
from onnxdrop.graph.detectors import DetectorFacts
from onnxdrop.model_io import Model
from onnxdrop.model_io.choosing import base_name

_SCORES_CLASSES: Final = re.compile(r"For\w*(Classification|SemanticSegmentation)")
# The tags of words outside an entity, and of those that begin or continue one.
_ENTITY_TAG: Final = re.compile(r"O|[BI]-.+")


def card_of(model: Model) -> ModelCard:
    if not model.neighbours.folders or is_among_strangers(model):
        return ModelCard()
    config = config_of(model)
    architecture = str(config.get("architectures"))
    names = timm_names(config) if is_timm(config) else as_names(config.get("id2label"))
    reading = _text_reading(model, config, architecture, names) | _image_reading(model, config)
    if "ForObjectDetection" in architecture:
        # Its scores may have one more column, for the background.
        return ModelCard(class_names=names, task="boxes", detector=DetectorFacts(), reading=reading)
    if "ForQuestionAnswering" in architecture:
        return ModelCard(task="answers", reading=reading)
    if names and not evidence.has_classes(model.source, len(names)):
        # The export has another head, or none.
        return ModelCard(reading=reading)
    problem = _problem_type(model, config, architecture, names)
    finds_entities = "ForTokenClassification" in architecture and any(map(_ENTITY_TAG.fullmatch, names or ()))
    return ModelCard(
        # The one name of a single score says nothing, unless it is that of a label which may apply.
        class_names=names if len(names or ()) > 1 or problem == "multi_label_classification" else None,
        task="entities" if finds_entities else None,
        problem_type=problem,
        reading=reading,
    )


def _problem_type(model: Model, config: dict[str, Any], architecture: str, names: Sequence[str] | None) -> str | None:
    activation = sentences.activation(model, config) if len(names or ()) == 1 else None
    if activation in ("Identity", "Sigmoid"):
        return "regression" if activation == "Identity" else CLASS_SCORES
    if isinstance(stated := config.get("problem_type"), str):
        return stated
    # transformers saves no names for two classes that have none.
    is_scored = names or evidence.has_classes(model.source, 2)
    return CLASS_SCORES if is_scored and (_SCORES_CLASSES.search(architecture) or is_timm(config)) else None


def _text_reading(
    model: Model, config: dict[str, Any], architecture: str, names: Sequence[str] | None
) -> dict[str, Any]:
    """Whether the tokenizer's vocabulary is the model's shows once it is loaded."""
    file = model.neighbours.find("tokenizer.json") or model.neighbours.find("vocab.txt")
    if not file or not evidence.token_inputs(model.source):
        return {}
    reading = {"tokenizer": str(file.parent), **sentences.reading(model)}
    if sentences.activation(model, config) or "entailment" in map(str.lower, names or ()):
        reading["pairs"] = ANY_PAIR
    elif "ForSequenceClassification" in architecture and len(names or ()) == 1:
        reading["pairs"] = NAMED_PAIR
    return reading


def _image_reading(model: Model, config: dict[str, Any]) -> dict[str, Any]:
    """No graph can contradict a processor, so something else must tie it to this model."""
    neighbours, inputs = model.neighbours, evidence.picture_inputs(model.source)
    if not inputs:
        return {}
    if is_timm(config):
        return {"preprocessor": str(neighbours.find("config.json"))}
    is_own = model.path is not None and base_name(model.path.name) == "model"
    if not (config or is_own or any(value.name == "pixel_values" for value in inputs)):
        return {}
    if "image_processor" in neighbours.mapping("processor_config.json"):
        return {"preprocessor": str(neighbours.find("processor_config.json"))}
    # Speech models keep their feature extractors under the same name.
    steps = neighbours.mapping("preprocessor_config.json")
    if steps.keys().isdisjoint(("size", "image_mean", "do_resize", "image_processor_type")):
        return {}
    return {"preprocessor": str(neighbours.find("preprocessor_config.json"))}
