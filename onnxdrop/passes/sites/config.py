"""The dropout that a config of transformers or timm states, as a rate for each kind of site."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from onnxdrop.errors import ModelError

Config = Mapping[str, Any]
# For each kind, the keys that may hold its rate, and last the rate where none does. The first that is set counts.
_Rates = Mapping[str, tuple[str | float, ...]]

# The ends of the names in a config's `architectures`.
SEQUENCES, TOKENS, SPANS = "SequenceClassification", "TokenClassification", "QuestionAnswering"
CHOICES, SPEECH, IMAGES, PIXELS = "MultipleChoice", "CTC", "ImageClassification", "SemanticSegmentation"


@dataclass(frozen=True)
class _Family:
    """
    Attributes:
        heads: the further rates of each task's head.
        encoder: the keys for its number of blocks, and `decoder` those for a decoder's.
        even_paths: stochastic depth has one rate in all blocks.
    """

    rates: _Rates
    heads: Mapping[str, _Rates] = field(default_factory=dict)
    encoder: tuple[str, ...] = ("num_hidden_layers",)
    decoder: tuple[str, ...] = ()
    even_paths: bool = False


def _at(kinds: str, *keys: str | float) -> dict[str, tuple[str | float, ...]]:
    return dict.fromkeys(kinds.split(), keys)


def _bert(kinds: str = "embedding attention-out ffn", usual: float = 0.1) -> dict[str, tuple[str | float, ...]]:
    return _at(kinds, "hidden_dropout_prob", usual) | _at("attention", "attention_probs_dropout_prob", usual)


def _bart(usual: float) -> _Rates:
    rest = _at("attention", "attention_dropout", 0) | _at("ffn-hidden", "activation_dropout", 0)
    return _at("embedding attention-out ffn", "dropout", usual) | rest


_HIDDEN: Final = ("hidden_dropout_prob", 0.1)
_CLASSIFIER: Final = ("classifier_dropout", *_HIDDEN)
_PATHS: Final = "attention-path ffn-path"
_HALVES: Final[dict[str, Any]] = {"encoder": ("encoder_layers",), "decoder": ("decoder_layers",)}

_ROBERTA: Final = _Family(
    _bert(),
    {SEQUENCES: _at("head-in head", *_CLASSIFIER), TOKENS: _at("head", *_CLASSIFIER), CHOICES: _at("head", *_HIDDEN)},
)
_DEBERTA: Final = _Family(
    _bert(),
    dict.fromkeys((SEQUENCES, CHOICES), _at("head-in", "pooler_dropout", 0) | _at("head", "cls_dropout", *_HIDDEN))
    | {TOKENS: _at("head", *_HIDDEN)},
)
_T5: Final = _Family(
    _at("embedding attention attention-out ffn-hidden ffn stack-out", "dropout_rate", 0.1),
    {SEQUENCES: _at("head-in head", "classifier_dropout", 0), TOKENS: _at("head", "classifier_dropout", 0)},
    encoder=("num_layers",),
    decoder=("num_decoder_layers", "num_layers"),
)
_BART: Final = _Family(_bart(0.1), {SEQUENCES: _at("head-in head", "classifier_dropout", 0)}, **_HALVES)
_VIT: Final = _Family(_bert(usual=0))
_CONVNEXT: Final = _Family(_at("ffn-path", "drop_path_rate", 0), encoder=("depths",))
_WAV2VEC2: Final = _Family(
    _at("feature-projection", "feat_proj_dropout", 0)
    | _at("embedding attention-out ffn", "hidden_dropout", 0.1)
    | _at("attention", "attention_dropout", 0.1)
    | _at("ffn-hidden", "activation_dropout", 0.1),
    {SPEECH: _at("head", "final_dropout", 0.1)},
)

# By `model_type`.
_FAMILIES: Final = {
    "albert": _Family(
        _bert("embedding attention-out", 0),
        dict.fromkeys((SEQUENCES, TOKENS, CHOICES), _at("head", "classifier_dropout_prob", 0.1)),
    ),
    "bart": _BART,
    "beit": _Family(_bert(usual=0) | _at(_PATHS, "drop_path_rate", 0.1)),
    "bert": _Family(_bert(), dict.fromkeys((SEQUENCES, TOKENS, CHOICES), _at("head", *_CLASSIFIER))),
    "camembert": _ROBERTA,
    "convnext": _CONVNEXT,
    "convnextv2": _CONVNEXT,
    "deberta": _DEBERTA,
    "deberta-v2": _DEBERTA,
    "deit": _VIT,
    "detr": _Family(_bart(0.1), **_HALVES),
    "dinov2": _Family(_bert("embedding", 0) | _at(_PATHS, "drop_path_rate", 0), even_paths=True),
    "distilbert": _Family(
        _at("embedding ffn", "dropout", 0.1) | _at("attention", "attention_dropout", 0.1),
        dict.fromkeys((SEQUENCES, CHOICES), _at("head", "seq_classif_dropout", 0.2))
        | {TOKENS: _at("head", "dropout", 0.1), SPANS: _at("head", "qa_dropout", 0.1)},
        encoder=("n_layers",),
    ),
    "electra": _Family(_bert(), {SEQUENCES: _at("head-in head", *_CLASSIFIER), TOKENS: _at("head", *_CLASSIFIER)}),
    "gpt2": _Family(
        _at("embedding", "embd_pdrop", 0.1)
        | _at("attention", "attn_pdrop", 0.1)
        | _at("attention-out ffn", "resid_pdrop", 0.1),
        {TOKENS: _at("head", "classifier_dropout", "hidden_dropout", 0.1)},
        encoder=("n_layer",),
    ),
    "hubert": _WAV2VEC2,
    "mobilenet_v2": _Family({}, {IMAGES: _at("head", "classifier_dropout_prob", 0.8)}, encoder=()),
    "modernbert": _Family(
        _at("embedding", "embedding_dropout", 0)
        | _at("attention attention-out", "attention_dropout", 0)
        | _at("ffn-hidden", "mlp_dropout", 0),
        dict.fromkeys((SEQUENCES, TOKENS, SPANS, CHOICES), _at("head", "classifier_dropout", 0)),
    ),
    "mpnet": _Family(
        _bert(), {SEQUENCES: _at("head-in head", *_HIDDEN)} | dict.fromkeys((TOKENS, CHOICES), _at("head", *_HIDDEN))
    ),
    "mt5": _T5,
    "roberta": _ROBERTA,
    "segformer": _Family(
        _bert("attention-out ffn-hidden ffn", 0) | _at(_PATHS, "drop_path_rate", 0.1),
        {PIXELS: _at("head", "classifier_dropout_prob", 0.1)},
        encoder=("depths",),
    ),
    "swin": _Family(_bert(usual=0) | _at("attention-path", "drop_path_rate", 0.1), encoder=("depths",)),
    "t5": _T5,
    "vit": _VIT,
    "wav2vec2": _WAV2VEC2,
    "whisper": _Family(_bart(0), **_HALVES),
    "xlm-roberta": _ROBERTA,
}
# By the start of timm's `architecture`. In any net of timm's, `drop_rate` is the head's.
_TIMM: Final[dict[str, _Rates]] = {
    "vit|deit": _at("embedding", "pos_drop_rate", 0)
    | _at("attention", "attn_drop_rate", 0)
    | _at("attention-out ffn-hidden ffn", "proj_drop_rate", 0)
    | _at(_PATHS, "drop_path_rate", 0),
    "convnext": _at("ffn-path", "drop_path_rate", 0),
}


@dataclass(frozen=True)
class Training:
    """How a model was trained, as far as its config says. Only rates above 0 are listed.

    Attributes:
        family: the config's name for the architecture.
        rates: by kind, without the head's.
        heads: for each task that the model may have, the rates of its head.
        encoder: the number of its blocks, if that is stated, and `decoder` a decoder's.
        labels: the number of classes.
        unplaced: the keys that state dropout whose sites are not known.
    """

    family: str
    rates: Mapping[str, float] = field(default_factory=dict)
    heads: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    encoder: int = 0
    decoder: int = 0
    even_paths: bool = False
    labels: int = 2
    is_task_stated: bool = True
    unplaced: tuple[str, ...] = ()


def training_of(config: Config) -> Training | None:
    """None if the config names no architecture."""
    if isinstance(config.get("architecture"), str):
        return _of_timm(config)
    if not isinstance(name := config.get("model_type"), str):
        return None
    if (family := _FAMILIES.get(name)) is None:
        return Training(name, unplaced=tuple(dict.fromkeys(_stated(config))))
    classes = config.get("architectures")
    stated = " ".join(map(str, classes)) if isinstance(classes, list) else ""
    heads = {task: _read(config, rates) for task, rates in family.heads.items() if f"For{task}" in stated or not stated}
    names = config.get("id2label")
    return Training(
        name,
        _read(config, family.rates),
        {task: rates for task, rates in heads.items() if rates},
        _blocks(config, family.encoder),
        _blocks(config, family.decoder),
        family.even_paths,
        labels=len(names) if isinstance(names, dict) else _blocks(config, ("num_labels",)) or 2,
        is_task_stated=bool(stated),
    )


def _of_timm(config: Config) -> Training:
    name, arguments = config["architecture"], config.get("model_args")
    given = {**config, **(arguments if isinstance(arguments, dict) else {})}
    rates = next((rates for start, rates in _TIMM.items() if re.match(start, name)), {})
    head = _read(given, _at("head", "drop_rate", 0))
    placed = {"drop_rate", *(keys[0] for keys in rates.values())}
    unplaced = tuple(key for key in dict.fromkeys(_stated(given)) if key not in placed)
    return Training(name, _read(given, rates), {IMAGES: head} if head else {}, unplaced=unplaced)


def _read(config: Config, rates: _Rates) -> dict[str, float]:
    found = {}
    for kind, (*keys, usual) in rates.items():
        key = next((key for key in map(str, keys) if config.get(key) is not None), None)
        rate: Any = usual if key is None else config[key]
        if not _is_number(rate) or not 0 <= rate < 1:
            raise ModelError(
                f"the model's config.json gives {key} as {rate!r:.40}, but a rate is a number from 0 to below 1. "
                "Correct it, or give --sites usual."
            )
        if rate:
            found[kind] = float(rate)
    return found


def _stated(config: Config) -> Iterator[str]:
    """The keys of any dropout, in the configs of a model's parts too. Skipping whole layers is no dropout."""
    pending = [config]
    while pending:
        for key, value in pending.pop().items():
            if isinstance(value, dict):
                pending += [value] * (key not in ("id2label", "label2id"))
            elif "drop" in key and "layerdrop" not in key and _is_number(value) and 0 < value < 1:
                yield key


def _blocks(config: Config, keys: tuple[str, ...]) -> int:
    """A net with stages lists the blocks of each."""
    value = next((config[key] for key in keys if config.get(key) is not None), 0)
    counts = value if isinstance(value, list) else [value]
    return sum(counts) if all(isinstance(count, int) for count in counts) else 0


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
