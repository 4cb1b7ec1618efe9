"""The models and inputs of the whole jobs, in PyTorch and in ONNX, with dropout at onnxdrop's default sites."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tests import real_models, torch_export

RATE = 0.1


@dataclass(frozen=True)
class Job:
    """`forward` maps the inputs to logits through `module`. Where dropout starts late, `once` is the part before it."""

    path: Path
    feeds: dict[str, NDArray[Any]]
    module: nn.Module
    forward: Callable[..., torch.Tensor]
    once: Callable[..., torch.Tensor] | None = None


def distilbert(path: Path, small: bool) -> Job:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    if small:
        sizes = {"vocab_size": 64, "dim": 64, "hidden_dim": 64, "n_layers": 1, "n_heads": 2}
        model = DistilBertForSequenceClassification(DistilBertConfig(attn_implementation="eager", **sizes))
    else:
        model = real_models.torch_distilbert()
    torch_export.export_text(model, "logits", path)
    model.set_attn_implementation("sdpa")
    # The one default site that the model was not trained with.
    for layer in model.distilbert.transformer.layer:
        layer.attention.out_lin = nn.Sequential(layer.attention.out_lin, nn.Dropout(RATE))
    rng, (rows, length) = np.random.default_rng(0), (3, 16) if small else (32, 128)
    mask = (np.arange(length) < rng.integers(length // 2, length, (rows, 1))).astype(np.int64)
    feeds = {"input_ids": rng.integers(1, model.config.vocab_size, mask.shape) * mask, "attention_mask": mask}
    return Job(path, feeds, model.train(), lambda ids, mask: model(input_ids=ids, attention_mask=mask).logits)


def resnet(path: Path, small: bool) -> Job:
    from transformers import ResNetConfig, ResNetForImageClassification

    if small:
        model = ResNetForImageClassification(ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]))
    else:
        model = ResNetForImageClassification.from_pretrained(real_models.RESNET)
    shape = (3, 3, 32, 32) if small else (64, 3, 224, 224)
    torch_export.export_vision(model, shape[-1], path)
    head = nn.Sequential(nn.Dropout(RATE), model.classifier)
    return Job(path, {"pixel_values": _noise(shape)}, model.eval(), head, lambda x: model.resnet(x).pooler_output)


class UNet(nn.Module):
    """Its weights are random, and scaled so that the signal lasts through every level."""

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()

        def block(inputs: int, width: int) -> nn.Module:
            layers = [(nn.Conv2d(n, width, 3, padding=1), nn.ReLU(), nn.Dropout2d(RATE)) for n in (inputs, width)]
            for convolution, *_ in layers:
                nn.init.kaiming_normal_(convolution.weight)
            return nn.Sequential(*layers[0], *layers[1])

        self.down = nn.ModuleList(map(block, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def unet(path: Path, small: bool) -> Job:
    model, shape = (UNet([16, 32], 4), (3, 3, 8, 8)) if small else (UNet([32, 64, 128, 256], 4), (8, 3, 128, 128))
    torch_export.export(model, {"image": torch.zeros(2, *shape[1:])}, "logits", path)
    return Job(path, {"image": _noise(shape)}, model.train(), model)


def _noise(shape: tuple[int, ...]) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def build(name: str, folder: Path, small: bool) -> Job:
    torch.manual_seed(0)
    return {"distilbert": distilbert, "resnet-50": resnet, "u-net": unet}[name](folder / f"{name}.onnx", small)
