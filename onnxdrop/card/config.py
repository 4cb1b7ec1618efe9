"""The config.json beside a model, if it is that model's."""

from typing import Any, Final

from onnx import ModelProto

from onnxdrop.model_io import Model, external

# Each is the length of an axis of some weight.
_SIZES: Final = ("hidden_size", "dim", "d_model", "n_embd", "num_features")


def config_of(model: Model) -> dict[str, Any]:
    """The config of transformers or of timm. It is empty if there is none, or if the graph contradicts it."""
    config = model.neighbours.mapping("config.json")
    is_known = not config.keys().isdisjoint(("model_type", "architectures", "pretrained_cfg"))
    return config if is_known and _fits(config, model.source) else {}


def _fits(config: dict[str, Any], proto: ModelProto) -> bool:
    lengths = {length for tensor in external.tensors(proto) for length in tensor.dims}
    stated = [config[key] for key in _SIZES if isinstance(config.get(key), int)]
    return not stated or stated[0] in lengths
