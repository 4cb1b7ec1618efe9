"""Real models for tests and benchmarks. Each function exports or downloads once, and returns the cached path.

A file holds its own weights, and takes any batch size and sequence length. Treat it as read-only.
"""

import itertools
import tempfile
import warnings
from pathlib import Path

from tests.torch_export import export, export_text, export_vision

CACHE = Path(__file__).parents[1] / ".cache" / "models"

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "Xenova/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
GPT2 = "distilbert/distilgpt2"
NER = "dslim/bert-base-NER"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
DETR = "facebook/detr-resnet-50"
WHISPER = "Xenova/whisper-tiny"
# The checkpoint's rates are 0, which would leave nothing in a training export to compare with.
VIT_RATES = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}

_NARROW = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {**_NARROW, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
_WIDE = {"intermediate_size": 32}
_HALVES = {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
SHRUNKEN_TEXT = {
    "bert": ("BertModel", {**_TEXT, **_WIDE}),
    "gpt2": ("GPT2LMHeadModel", _TEXT),
    "electra": ("ElectraForSequenceClassification", {**_TEXT, **_WIDE, "embedding_size": 8}),
    "t5": ("T5EncoderModel", {**_TEXT, "d_kv": 8, "d_ff": 32, "feed_forward_proj": "gated-gelu"}),
    "llama": ("LlamaForCausalLM", {**_TEXT, **_WIDE, "num_key_value_heads": 1, "attention_dropout": 0.1}),
    "neox": ("GPTNeoXForCausalLM", {**_TEXT, **_WIDE, "attention_dropout": 0.1, "hidden_dropout": 0.1}),
    "bart": ("BartForConditionalGeneration", {**_TEXT, **_HALVES, "attention_dropout": 0.1, "activation_dropout": 0.1}),
}
SHRUNKEN_VISION = {
    "vit": ("ViTForImageClassification", {**_NARROW, **_WIDE, **VIT_RATES, "image_size": 32}),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}),
    "convnext": ("ConvNextForImageClassification", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "segformer": (
        "SegformerForImageClassification",
        {**VIT_RATES, "depths": [1, 1, 1, 1], "hidden_sizes": [4, 4, 10, 8], "drop_path_rate": 0.0},
    ),
    "swin": (
        "SwinForImageClassification",
        {
            **VIT_RATES,
            "image_size": 32,
            "embed_dim": 8,
            "depths": [2, 1],
            "num_heads": [1, 2],
            "window_size": 4,
            "drop_path_rate": 0.0,
        },
    ),
}

SENTENCES = (
    "A warm, clever film that earns every one of its tears.",
    "It is not bad, but it is not good either.",
    "Two hours that I will never get back.",
    "Strange.",
)


def distilbert(mode="eval", exporter="torchscript"):
    """input_ids, attention_mask: int64 [batch, length] -> logits [batch, 2]."""
    return _cached(
        f"distilbert-{mode}-{exporter}",
        lambda path: export_text(torch_distilbert(), "logits", path, mode, exporter),
    )


def torch_distilbert():
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT, attn_implementation="eager")


def minilm(quantized=False):
    """input_ids, attention_mask, token_type_ids: int64 [batch, length] -> last_hidden_state [batch, length, 384]."""
    from huggingface_hub import hf_hub_download

    hf_hub_download(MINILM, "config.json")
    return Path(hf_hub_download(MINILM, "onnx/model_quantized.onnx" if quantized else "onnx/model.onnx"))


def minilm_train():
    """A training export of the checkpoint that `minilm` was made from. It has no token_type_ids."""

    def write(path):
        from transformers import AutoModel

        model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", attn_implementation="eager")
        export_text(model, "last_hidden_state", path, "train")

    return _cached("minilm-train", write)


def resnet50():
    """pixel_values: float32 [batch, 3, 224, 224] -> logits [batch, 1000]."""

    def write(path):
        from transformers import AutoModelForImageClassification

        export_vision(AutoModelForImageClassification.from_pretrained(RESNET), 224, path)

    return _cached("resnet50", write)


def vit(mode="eval"):
    """pixel_values: float32 [batch, 3, 224, 224] -> logits [batch, 1000]."""

    def write(path):
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(VIT, **(VIT_RATES if mode == "train" else {}))
        export_vision(model, 224, path, mode)

    return _cached("vit" if mode == "eval" else "vit-train", write)


def distilgpt2(mode="eval"):
    """input_ids, attention_mask: int64 [batch, length] -> logits [batch, length, 50257]."""

    def write(path):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager", use_cache=False)
        export_text(model, "logits", path, mode)

    return _cached("distilgpt2" if mode == "eval" else "distilgpt2-train", write)


def ner():
    """input_ids, attention_mask: int64 [batch, length] -> logits [batch, length, 9]."""

    def write(path):
        from transformers import AutoModelForTokenClassification

        export_text(AutoModelForTokenClassification.from_pretrained(NER, attn_implementation="eager"), "logits", path)

    return _cached("ner", write)


def squad():
    """input_ids, attention_mask: int64 [batch, length] -> start_logits, end_logits [batch, length]."""

    def write(path):
        from transformers import AutoModelForQuestionAnswering

        model = AutoModelForQuestionAnswering.from_pretrained(SQUAD, attn_implementation="eager")
        export_text(model, ("start_logits", "end_logits"), path)

    return _cached("squad", write)


def detr():
    """pixel_values: float32 [batch, 3, height, width] -> logits [batch, 100, 92], pred_boxes [batch, 100, 4]."""

    def write(path):
        import torch
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        # The checkpoint's backbone is timm's ResNet-50, which transformers has too, under other names.
        names = {
            "model.conv1": "model.embedder.embedder.convolution",
            "model.bn1": "model.embedder.embedder.normalization",
        }
        names |= {f"model.layer{at + 1}": f"model.encoder.stages.{at}.layers" for at in range(4)}
        for at, (old, new) in itertools.product(range(3), [("conv", "convolution"), ("bn", "normalization")]):
            names |= {f".{old}{at + 1}.": f".layer.{at}.{new}.", f"downsample.{int(old == 'bn')}": f"shortcut.{new}"}
        weights = load_file(hf_hub_download(DETR, "model.safetensors"))
        for old, new in names.items():
            weights = {key.replace(old, new): values for key, values in weights.items()}
        config = DetrConfig(backbone_config=ResNetConfig(out_indices=[1, 2, 3, 4]), num_labels=91)
        model, loaded = DetrForObjectDetection.from_pretrained(
            None, config=config, state_dict=weights, attn_implementation="eager", output_loading_info=True
        )
        assert not loaded["missing_keys"]

        class Detector(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = model

            def forward(self, pixel_values):
                found = self.model(pixel_values=pixel_values)
                return found.logits, found.pred_boxes

        examples, axes = {"pixel_values": torch.zeros(2, 3, 96, 128)}, {0: "batch", 2: "height", 3: "width"}
        export(Detector(), examples, ("logits", "pred_boxes"), path, axes=axes)

    return _cached("detr", write)


def shrunken(family, mode="eval", exporter="torchscript", opset=None):
    """A narrow, randomly initialised model of a family in SHRUNKEN_TEXT or SHRUNKEN_VISION, with two blocks or stages.

    Text models read token ids below 64, and image models read [batch, 3, 32, 32].
    """

    def write(path):
        import torch
        import transformers

        torch.manual_seed(0)
        name, settings = {**SHRUNKEN_TEXT, **SHRUNKEN_VISION}[family]
        build = getattr(transformers, name)
        model = build(build.config_class(attn_implementation="eager", **settings))
        if family in SHRUNKEN_VISION:
            export_vision(model, 32, path, mode, exporter, opset)
        else:
            export_text(
                model,
                "last_hidden_state" if name.endswith(("BertModel", "EncoderModel")) else "logits",
                path,
                mode,
                exporter,
                opset,
            )

    return _cached(f"shrunken-{family}-{mode}-{exporter}-{opset or 'default'}", write)


def torch_unet(channels, widths, classes, example=None):
    """A seeded U-Net. With an `example`, its norms hold that image's statistics, so that every level has a say."""
    import torch
    from torch import nn

    def block(inputs, width):
        layers = [
            (nn.Conv2d(n, width, 3, padding=1), nn.BatchNorm2d(width, momentum=1), nn.ReLU()) for n in (inputs, width)
        ]
        return nn.Sequential(*layers[0], *layers[1])

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList(map(block, [channels, *widths], widths))
            self.merge = nn.ModuleList(block(2 * width, width) for width in widths[:-1])
            self.up = nn.ModuleList(nn.ConvTranspose2d(deep, width, 2, 2) for width, deep in itertools.pairwise(widths))
            self.head = nn.Conv2d(widths[0], classes, 1)

        def forward(self, image):
            skips = [self.down[0](image)]
            for down in self.down[1:]:
                skips.append(down(nn.functional.max_pool2d(skips[-1], 2)))
            deep = skips.pop()
            for merge, up in zip(self.merge[::-1], self.up[::-1], strict=True):
                deep = merge(torch.cat([skips.pop(), up(deep)], 1))
            return self.head(deep)

    torch.manual_seed(0)
    net = UNet()
    if example is not None:
        net(torch.from_numpy(example))
    return net


def unet(exporter="torchscript"):
    """A randomly initialised U-Net of two levels. image: float32 [batch, 1, 32, 32] -> logits [batch, 3, 32, 32]."""

    def write(path):
        import torch

        export(torch_unet(1, (8, 16), 3), {"image": torch.zeros(2, 1, 32, 32)}, "logits", path, exporter=exporter)

    return _cached(f"unet-{exporter}", write)


def wide_unet(width, example):
    """The path of a U-Net of four levels, the first this wide, for images like `example`, and what makes its module."""

    def module():
        return torch_unet(example.shape[1], [width << level for level in range(4)], 4, example)

    def write(path):
        import torch

        export(module(), {"image": torch.from_numpy(example)}, "logits", path)

    return _cached(f"unet-{width}-wide", write), module


def style_transfer():
    """The net of Johnson et al. (2016), randomly initialised. image: float32 [batch, 3, height, width] -> styled."""

    def write(path):
        import torch
        from torch import nn

        def conv(inputs, width, side, stride=1):
            return nn.Conv2d(inputs, width, side, stride, side // 2, padding_mode="reflect")

        def layer(inputs, width, side=3, stride=1):
            return nn.Sequential(conv(inputs, width, side, stride), nn.InstanceNorm2d(width, affine=True), nn.ReLU())

        class Residual(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Sequential(layer(128, 128), layer(128, 128)[:2])

            def forward(self, x):
                return x + self.body(x)

        torch.manual_seed(0)
        down = [layer(3, 32, 9), layer(32, 64, stride=2), layer(64, 128, stride=2)]
        up = [each for width in (64, 32) for each in (nn.Upsample(scale_factor=2), layer(2 * width, width))]
        net = nn.Sequential(*down, *(Residual() for _ in range(5)), *up, conv(32, 3, 9))
        export(net, {"image": torch.zeros(2, 3, 64, 64)}, "styled", path, axes={0: "batch", 2: "height", 3: "width"})

    return _cached("style-transfer", write)


def whisper_decoder():
    """Two decoders in one If, which `use_cache_branch` decides. See `whisper_inputs`."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(WHISPER, "onnx/decoder_model_merged.onnx"))


def whisper_inputs(tokens, past=0):
    """Made-up audio states. With `past` tokens, the cached branch runs."""
    import numpy as np

    generator = np.random.default_rng(0)
    feeds = {
        "input_ids": np.array([[50258, 50259, 50359, 50363, *range(400, 400 + tokens)][:tokens]]),
        "encoder_hidden_states": generator.standard_normal((1, 1500, 384), np.float32),
        "use_cache_branch": np.array([past > 0]),
    }
    for layer, (part, length) in itertools.product(range(4), [("decoder", past), ("encoder", 1500 * (past > 0))]):
        for name in ("key", "value"):
            feeds[f"past_key_values.{layer}.{part}.{name}"] = generator.standard_normal((1, 6, length, 64), np.float32)
    return feeds


def lstm(mode="eval"):
    """A randomly initialised classifier with two LSTM layers. tokens: int64 [batch, length] below 64 -> logits."""

    def write(path):
        import torch
        from torch import nn

        class Classifier(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.drop = nn.Embedding(64, 12), nn.Dropout(0.1)
                self.lstm, self.head = nn.LSTM(12, 16, 2, batch_first=True), nn.Linear(16, 3)

            def forward(self, tokens):
                states, _ = self.lstm(self.drop(self.embed(tokens)))
                return self.head(self.drop(states[:, -1]))

        torch.manual_seed(0)
        examples = {"tokens": torch.zeros(2, 5, dtype=torch.int64)}
        export(Classifier(), examples, "logits", path, mode, axes={0: "batch", 1: "length"})

    return _cached(f"lstm-{mode}", write)


def sklearn_mlp():
    """An MLP trained on the digits. X: float32 [batch, 64] -> output_label, and output_probability from a ZipMap."""

    def write(path):
        from skl2onnx import to_onnx
        from sklearn.datasets import load_digits
        from sklearn.neural_network import MLPClassifier

        x, y = load_digits(return_X_y=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = MLPClassifier((48, 24), max_iter=30, learning_rate_init=0.005, random_state=0).fit(x, y)
        path.write_bytes(to_onnx(model, x[:1].astype("float32")).SerializeToString())

    return _cached("sklearn-mlp", write)


def tokenize(sentences=SENTENCES, name=DISTILBERT, inputs=("input_ids", "attention_mask")):
    """Right-padded int64 arrays by input name, from the tokenizer of the model `name`."""
    import numpy as np
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    # The SST-2 checkpoint has no tokenizer.json; it uses the vocabulary of the model that it was tuned from.
    source = "distilbert/distilbert-base-uncased" if name == DISTILBERT else name
    tokenizer = Tokenizer.from_file(hf_hub_download(source, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(list(sentences))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {key: np.array([getattr(each, fields[key]) for each in encodings], np.int64) for key in inputs}


def _cached(name, write):
    path = CACHE / f"{name}.onnx"
    if path.exists():
        return path
    from filelock import FileLock

    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                write(Path(folder) / path.name)
                (Path(folder) / path.name).replace(path)
    return path
