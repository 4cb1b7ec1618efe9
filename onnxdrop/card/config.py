"""The config.json beside a model, if it is that model's."""

from typing import Any, Final

from onnx import ModelProto

from onnxdrop.card import evidence
from onnxdrop.model_io import Model

# The first of these that a config has is the length of an axis of some weight.
_WIDTHS: Final = ("hidden_size", "dim", "d_model", "n_embd", "num_features", "hidden_sizes")
# A smaller vocabulary is that of a speech model's head, which an export may leave out.
_LEAST_VOCABULARY: Final = 1000


def config_of(model: Model) -> dict[str, Any]:
    """The config of transformers or of timm. It is empty if there is none, or if the graph contradicts it."""
    config = _described(model)
    return config if config and _fits(config, model.source) else {}


def is_among_strangers(model: Model) -> bool:
    """Whether the config beside it is another model's, as the other files there must then be."""
    return bool(_described(model)) and not config_of(model)


def is_timm(config: dict[str, Any]) -> bool:
    """Its older configs hold the members of `pretrained_cfg` themselves."""
    return "pretrained_cfg" in config or {"architecture", "input_size"} <= config.keys()


def _described(model: Model) -> dict[str, Any]:
    config = model.neighbours.mapping("config.json")
    return config if is_timm(config) or not config.keys().isdisjoint(("model_type", "architectures")) else {}


def _fits(config: dict[str, Any], proto: ModelProto) -> bool:
    lengths = evidence.weight_lengths(proto)
    width = next((config[key] for key in _WIDTHS if config.get(key)), None)
    width = width[-1] if isinstance(width, list) else width
    if isinstance(width, int) and width not in lengths:
        return False
    vocabulary = config.get("vocab_size")
    # BEiT's vocabulary is one of image patches, which only its pretraining has.
    if isinstance(vocabulary, int) and "num_channels" not in config:
        # The encoder of a speech or an image model is a file of its own, with no vocabulary.
        is_part = config.get("is_encoder_decoder") and not evidence.token_inputs(proto)
        return vocabulary < _LEAST_VOCABULARY or vocabulary in lengths or bool(is_part)
    return not (is_timm(config) or "num_channels" in config) or bool(evidence.picture_inputs(proto))
