"""What the files of sentence-transformers state."""

from dataclasses import dataclass
from typing import Any, Final

from onnxdrop.card import evidence
from onnxdrop.card.config import is_among_strangers
from onnxdrop.graph.facts import declared_shape
from onnxdrop.model_io import Model

# The switches of older configs, in the order in which the package joins their vectors.
_SWITCHES: Final = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    """How the vectors of a text's tokens become one.

    Attributes:
        width: of a token's vector.
        modes: the vectors of several are joined.
        unknown: a further step, which onnxdrop cannot take.
    """

    width: int | None
    modes: tuple[str, ...]
    normalises: bool
    unknown: str | None


def pooling_of(model: Model) -> Pooling | None:
    listed = model.neighbours.json("modules.json")
    modules = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    kinds = [str(each.get("type")).rpartition(".")[2] for each in modules]
    if "Pooling" not in kinds or not evidence.token_inputs(model.source) or is_among_strangers(model):
        return None
    file = f"{modules[kinds.index('Pooling')].get('path')}/config.json"
    config = model.neighbours.mapping(file)
    stated = config.get("pooling_mode") or [
        mode for key, mode in _SWITCHES.items() if config.get(f"pooling_mode_{key}")
    ]
    modes = tuple(map(str, stated if isinstance(stated, list) else [stated])) or ("mean",)
    unknown = [f"a module {kind}" for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")]
    unknown += [f"the pooling {mode}" for mode in modes if mode not in _SWITCHES.values()]
    if not config:
        unknown.append(f"the pooling in {file}, which is missing")
    if _prompt(model) and not config.get("include_prompt", True):
        unknown.append("a pooling that leaves out the prompt")
    width = config.get("embedding_dimension") or config.get("word_embedding_dimension")
    return Pooling(width, modes, "Normalize" in kinds, next(iter(unknown), None))


def reading(model: Model) -> dict[str, Any]:
    """The options under which texts are read as the package reads them."""
    config, options = model.neighbours.mapping("sentence_bert_config.json"), dict[str, Any]()
    if isinstance(length := config.get("max_seq_length"), int) and length > 0:
        shapes = (declared_shape(value) or () for value in evidence.token_inputs(model.source))
        options["max_length"] = min(
            [length, *(size for shape in shapes for size in shape[1:] if isinstance(size, int))]
        )
    if config.get("do_lower_case"):
        options["lower_case"] = True
    if prompt := _prompt(model):
        options["prompt"] = prompt
    return options


def activation(model: Model, config: dict[str, Any]) -> str | None:
    """The class of PyTorch that a cross-encoder applies to its scores, in any of the places where it was stored."""
    own, inner = model.neighbours.mapping("config_sentence_transformers.json"), config.get("sentence_transformers")
    places = (own, inner if isinstance(inner, dict) else {})
    stated = [*(each.get("activation_fn") for each in places), config.get("sbert_ce_default_activation_function")]
    return next((each.rpartition(".")[2] for each in stated if isinstance(each, str)), None)


def _prompt(model: Model) -> str | None:
    config = model.neighbours.mapping("config_sentence_transformers.json")
    prompts = config.get("prompts")
    found = prompts.get(str(config.get("default_prompt_name"))) if isinstance(prompts, dict) else None
    return found if isinstance(found, str) else None
