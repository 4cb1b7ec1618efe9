"""Thirty samples of one input, and of many rows of a small model."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxdrop
from benchmarks.monte_carlo import peers
from benchmarks.timing import REST, print_table, race
from tests import real_models, torch_export

DIGITS = Path(__file__).parents[2] / "models" / "digits.onnx"
IMAGE = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
OURS, PLAIN, LOOP = "onnxdrop", "one plain pass", "onnxruntime loop"
SPLIT = "onnxruntime, split and tiled by hand"


def vgg() -> None:
    import torch

    features, classifier = _vgg16()
    whole = torch.nn.Sequential(features, classifier)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vgg16.onnx")
        torch_export.export(whole, {"pixel_values": torch.zeros(1, 3, 224, 224)}, "logits", path, "train")
        model = onnx.load(path)
    mc = onnxdrop.MonteCarlo(model, peers.SAMPLES)
    close = {OURS: lambda: mc.run(IMAGE), PLAIN: peers.plain(model, IMAGE), SPLIT: peers.split(model, IMAGE)}
    far = {
        LOOP: peers.tiled(peers.session(model, live=True), IMAGE, 1),
        "PyTorch loop": peers.in_torch(whole, IMAGE, 1),
        "PyTorch loop, features cached as in Baal": peers.in_torch(classifier, IMAGE, 1, once=features),
    }
    _compare("VGG-16, dropout in the classifier", close, far, rounds=15)


def resnet() -> None:
    path = real_models.resnet50()
    mc = onnxdrop.MonteCarlo(path, peers.SAMPLES, sites="head", rate=0.2)
    live = peers.with_head_dropout(onnx.load(path), 0.2)
    close = {OURS: lambda: mc.run(IMAGE), PLAIN: peers.plain(path, IMAGE), SPLIT: peers.split(live, IMAGE)}
    _compare("ResNet-50, --sites head", close, {LOOP: peers.tiled(peers.session(live, True), IMAGE, 1)}, rounds=31)


def distilbert() -> None:
    """The peers get the faster of the two exporters' files, and the best of several tile sizes."""
    mc = onnxdrop.MonteCarlo(real_models.distilbert("train"), peers.SAMPLES)
    live = [peers.session(real_models.distilbert("train", each), live=True) for each in torch_export.EXPORTERS]
    module = real_models.torch_distilbert().train()
    for tokens, tiles, rounds in ((16, (10, 15, 30), 9), (142, (3, 6, 15), 3)):
        ids = np.random.default_rng(0).integers(1000, 30000, (1, tokens))
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        passes = race({str(i): lambda i=i, feeds=feeds: live[i].run(None, feeds) for i in range(len(live))}, rest=REST)
        best = live[int(min(passes, key=passes.__getitem__))]
        trial = race({str(copies): peers.tiled(best, feeds, copies) for copies in tiles}, 1)
        copies = int(min(trial, key=trial.__getitem__))
        close = {
            OURS: lambda feeds=feeds: mc.run(feeds),
            PLAIN: peers.plain(real_models.distilbert(), feeds),
            LOOP: peers.tiled(best, feeds, 1),
            f"onnxruntime, tiled by hand ({copies} at a time)": peers.tiled(best, feeds, copies),
        }
        far = {"PyTorch, tiled": peers.in_torch(module, feeds, copies)}
        _compare(f"DistilBERT, {len(mc.report.sites)} sites, {tokens} tokens", close, far, rounds)


def digits() -> None:
    rows = np.loadtxt(DIGITS.with_suffix(".csv"), np.float32, delimiter=",")
    mc = onnxdrop.MonteCarlo(DIGITS, peers.SAMPLES)
    live = peers.session(peers.switched_on(onnx.load(DIGITS)), live=True)
    for count, copies in ((10_000, 1), (1, peers.SAMPLES)):
        feeds = {"x": np.resize(rows, (count, 64))}
        close = {
            OURS: lambda feeds=feeds: mc.run(feeds),
            PLAIN: peers.plain(DIGITS, feeds),
            f"{LOOP}, NumPy statistics": peers.with_statistics(peers.tiled(live, feeds, 1)),
        }
        if copies > 1:
            close["onnxruntime, tiled, NumPy statistics"] = peers.with_statistics(peers.tiled(live, feeds, copies))
        _compare(f"Digits, {count:,} row{'s' * (count > 1)}", close, {}, rounds=9)


def segmentation(side: int = 128) -> None:
    """The statistics are most of the work here. The bare runs draw the samples on onnxdrop's Dropout, and keep none."""
    rng = np.random.default_rng(0)
    shape = f"{side},{side}"
    graph = f"g (float[N,16,{shape}] x) => (float[N,21,{shape}] logits) {{ d = Dropout(x) logits = Conv(d, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((21, 16, 1, 1), np.float32), "w"))
    feeds = {"x": rng.standard_normal((1, 16, side, side), np.float32)}
    mc = onnxdrop.MonteCarlo(model, peers.SAMPLES)
    bare = onnxdrop.InferenceSession(onnxdrop.enable(model).model.SerializeToString())
    exported = onnxdrop.InferenceSession(onnxdrop.mc_export(model).model.SerializeToString())
    close = {
        OURS: lambda: mc.run(feeds),
        "its export": lambda: exported.run(None, feeds),
        PLAIN: peers.plain(model, feeds),
        "30 bare runs, no statistics": lambda: [bare.run(None, feeds) and None for _ in range(peers.SAMPLES)],
    }
    _compare(f"A 21-class map of {side} by {side}", close, {}, rounds=5)


def _compare(title: str, close: Mapping[str, peers.Call], far: Mapping[str, peers.Call], rounds: int) -> None:
    """Contestants that are `far` behind are timed once, after a warm-up."""
    times = race(close, rounds, least=0.1, rest=REST) | race(far, 1, rest=REST)
    lines = (
        [name, f"{1000 * each:,.{0 if each > 0.1 else 1 if each > 0.003 else 3}f}"]
        + [f"{each / times[base]:.2f}" for base in (PLAIN, OURS)]
        for name, each in times.items()
    )
    print_table([title, "ms", "plain passes", "times onnxdrop's"], lines)


def _vgg16() -> tuple[Any, Any]:
    """The architecture's two halves, with random weights: they take as long as trained ones."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers: list[nn.Module] = []
    channels = 3
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    hidden = [each for size in (25088, 4096) for each in (nn.Linear(size, 4096), nn.ReLU(), nn.Dropout(0.5))]
    return nn.Sequential(*layers, nn.Flatten()), nn.Sequential(*hidden, nn.Linear(4096, 1000))
