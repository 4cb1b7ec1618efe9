"""Narrow models of each family whose config `--sites trained` reads, with random weights and a rate for each key."""

import json
import zlib
from pathlib import Path
from unittest import mock

import numpy as np

from tests import real_models, torch_export

_NARROW = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_TEXT = {**_NARROW, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
_HALVES = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 3, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
_HALVES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
_TOKENS = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, "decoder_start_token_id": 0}
_T5 = {**_TOKENS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 3, "num_heads": 2}
_DISTILBERT = {"vocab_size": 64, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}
_DEBERTA = {**_TEXT, "pooler_hidden_size": 16, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
_IMAGES = {**_NARROW, "image_size": 32, "patch_size": 16}
_STAGES = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 1]}
_SPEECH = {**_NARROW, "conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "mask_time_prob": 0.0}
_SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}

# By a name of ours: the class in transformers, and its config.
FAMILIES = {
    "bert": ("BertForSequenceClassification", _TEXT),
    "bert-bare": ("BertModel", _TEXT),
    "bert-words": ("BertForMaskedLM", _TEXT),
    "bert-spans": ("BertForQuestionAnswering", _TEXT),
    "roberta": ("RobertaForSequenceClassification", _TEXT),
    "camembert": ("CamembertForSequenceClassification", _TEXT),
    "xlm-roberta": ("XLMRobertaForTokenClassification", _TEXT),
    "distilbert": ("DistilBertForSequenceClassification", _DISTILBERT),
    "distilbert-spans": ("DistilBertForQuestionAnswering", _DISTILBERT),
    "distilbert-tokens": ("DistilBertForTokenClassification", _DISTILBERT),
    "mpnet": ("MPNetForSequenceClassification", _TEXT),
    "electra": ("ElectraForSequenceClassification", {**_TEXT, "embedding_size": 8}),
    "albert": ("AlbertForSequenceClassification", {**_TEXT, "embedding_size": 8}),
    "deberta": ("DebertaForTokenClassification", _DEBERTA),
    "deberta-v2": ("DebertaV2ForSequenceClassification", {**_DEBERTA, "position_biased_input": False}),
    "modernbert": ("ModernBertForSequenceClassification", {**_TEXT, "cls_token_id": 0, "sep_token_id": 2}),
    "bart": ("BartForSequenceClassification", {**_TOKENS, **_HALVES}),
    "t5": ("T5ForConditionalGeneration", _T5),
    "t5-first-word": ("T5ForConditionalGeneration", _T5),
    "t5-encoder": ("T5EncoderModel", {**_T5, "feed_forward_proj": "gated-gelu"}),
    "mt5": ("MT5ForTokenClassification", _T5),
    "gpt2": ("GPT2ForTokenClassification", {**_TOKENS, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "vit": ("ViTForImageClassification", _IMAGES),
    "deit": ("DeiTForImageClassificationWithTeacher", _IMAGES),
    "beit": ("BeitForImageClassification", {**_IMAGES, "num_hidden_layers": 3, "use_relative_position_bias": True}),
    "dinov2": ("Dinov2ForImageClassification", _IMAGES),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    ),
    "convnext": ("ConvNextForImageClassification", _STAGES),
    "convnextv2": ("ConvNextV2ForImageClassification", _STAGES),
    "mobilenet_v2": ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.1, "tf_padding": False}),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {"depths": [1, 1, 1, 1], "hidden_sizes": [4, 4, 10, 8], "decoder_hidden_size": 8},
    ),
    "detr": ("DetrForObjectDetection", {**_HALVES, "backbone_config": _RESNET, "num_queries": 5}),
    "wav2vec2": ("Wav2Vec2ForCTC", _SPEECH),
    "hubert": ("HubertForCTC", {**_SPEECH, "do_stable_layer_norm": True, "feat_extract_norm": "layer"}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**_TOKENS, **_HALVES, "num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
    ),
}


def module_of(name, attention="eager"):
    """The model in eval mode, as a module that takes `inputs_of(name)` in order and returns one tensor."""
    import torch
    import transformers

    torch.manual_seed(0)
    build, settings = getattr(transformers, FAMILIES[name][0]), FAMILIES[name][1]
    usual = build.config_class(**settings).to_dict()
    keys = [key for key, value in usual.items() if "drop" in key and not isinstance(value, bool)]
    rates = {key: 0.0 if "layerdrop" in key else (5 + zlib.crc32(key.encode()) % 300) / 1000 for key in keys}
    config = build.config_class(**{**settings, **rates}, num_labels=3 - name.endswith("spans"), use_cache=False)
    config.architectures, config._attn_implementation = [build.__name__], attention
    return wrapped(randomised(build(config)), list(inputs_of(name)), starts_decoder=name == "t5-first-word")


def wrapped(model, names, starts_decoder=False):
    import torch

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *given):
            inputs = dict(zip(names, given, strict=True))
            if starts_decoder:
                inputs["decoder_input_ids"] = torch.zeros(given[0].shape[0], 1, dtype=torch.int64)
            found = self.model(**inputs)
            return found[next(key for key in ("logits", "start_logits", "last_hidden_state") if key in found)]

    return Wrapped().eval()


def inputs_of(name):
    generator, (build, settings) = np.random.default_rng(0), FAMILIES[name]
    ids = generator.integers(3, 64, (2, 7))
    if name == "whisper":
        return {"input_features": generator.standard_normal((2, 8, 20), np.float32), "decoder_input_ids": ids}
    if build.endswith("CTC"):
        return {"input_values": generator.standard_normal((2, 100), np.float32)}
    if "vocab_size" not in settings:
        return {"pixel_values": generator.standard_normal((2, 3, 32, 32), np.float32)}
    mask = np.ones_like(ids)
    ids[:, 4], mask[1, 5:] = 2, 0
    return {"input_ids": ids, "attention_mask": mask} | ({"decoder_input_ids": ids[:, :4]} if name == "t5" else {})


def folder_of(name, exporter="torchscript", attention="eager"):
    """It holds model.onnx and config.json."""
    return cached(f"{name}-{exporter}-{attention}", lambda: module_of(name, attention), inputs_of(name), exporter)


def cached(name, make_module, inputs, exporter="torchscript", axes=None):
    import torch

    folder = real_models.CACHE / "trained" / name

    def write(path):
        module, examples = make_module(), {key: torch.from_numpy(values) for key, values in inputs.items()}
        if exporter == "dynamo":
            rows = (tuple({0: "batch"} for _ in examples),)
            names = {"input_names": list(examples), "output_names": ["y"]}
            torch.onnx.export(module, tuple(examples.values()), dynamic_shapes=rows, verbose=False, **names).save(path)
        else:
            torch_export.export(module, examples, "y", path, axes=axes)
        (folder / "config.json").write_text(json.dumps(module.model.config.to_dict()))

    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model.onnx").exists():
        write(folder / "unfinished")
        (folder / "unfinished").replace(folder / "model.onnx")
    return folder


def beside_its_config(path, name, folder):
    """A folder with this model and the config of the checkpoint `name`."""
    from huggingface_hub import hf_hub_download

    (folder / "model.onnx").symlink_to(path)
    (folder / "config.json").symlink_to(hf_hub_download(name, "config.json"))
    return folder


def marked_by_pytorch(module, inputs):
    """The output in train mode with a fixed pattern in each dropout's place, and their rates.

    Those of stochastic depth are negative. The pattern varies along the last axis, so no layer commutes with it.
    """
    import torch

    rates = []

    def mark(x, p=0.5, training=True, inplace=False):
        rates.extend([p] * bool(p))
        return x * (1 + p * torch.arange(x.shape[-1]).cos())

    for name, each in module.train().named_modules():
        if type(each).__name__.endswith("DropPath"):
            each.forward = lambda x, each=each: mark(x, -each.drop_prob)
        elif name.endswith("pos_dropout"):
            # DeBERTa's is on weights, which an export has folded into others.
            each.p = 0
        elif isinstance(each, torch.nn.BatchNorm2d):
            each.eval()
    with torch.no_grad(), mock.patch("torch.nn.functional.dropout", mark):
        return module(*map(torch.from_numpy, inputs.values())).numpy(), rates


def randomised(model):
    """Biases and layer scales start at or near 0, which would hide on which side of them a dropout lies."""
    for weights in (each.data for each in model.parameters()):
        weights.normal_(0.5, 0.3) if weights.ndim == 1 else weights.normal_(0, weights[0].numel() ** -0.5)
    return model


_ALL_RATES = {"pos_drop_rate": 0.1, "attn_drop_rate": 0.15, "proj_drop_rate": 0.05, "drop_path_rate": 0.25}
TIMM = {
    "resnet10t": {"channels": (8, 8, 8, 8)},
    "vit_tiny_patch16_224": {"img_size": 32, "embed_dim": 12, "depth": 3, **_ALL_RATES},
    "convnext_tiny": {"depths": (1, 1, 2, 1), "dims": (8, 8, 8, 16), "drop_path_rate": 0.25},
}


def write_timm_folders(root):
    """Each also holds what `marked_by_pytorch` gives for the inputs of "vit"."""
    import timm
    import torch
    from timm.models._hub import save_config_for_hf

    timm.layers.set_fused_attn(False)
    torch.manual_seed(0)
    for name, settings in TIMM.items():
        arguments, inputs, folder = {"drop_rate": 0.2, **settings}, inputs_of("vit"), Path(root, name)
        model = randomised(timm.create_model(name, num_classes=3, **arguments))
        folder.mkdir()
        examples = {key: torch.from_numpy(values) for key, values in inputs.items()}
        torch_export.export(model, examples, "logits", folder / "model.onnx")
        save_config_for_hf(model, folder / "config.json", model_args=arguments)
        np.savez(folder / "marked.npz", *marked_by_pytorch(model, inputs))
