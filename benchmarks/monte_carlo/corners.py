"""Graphs that the proof does not simply fold, and what it costs to start."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxdrop
from benchmarks.monte_carlo import peers
from benchmarks.timing import REST, print_table, race
from tests import gallery, real_models

_LAYERS = "h = MatMul({}, w) r = Relu(h) d = Dropout(r, rate, on) {} = MatMul(d, v)"
_GRAPHS = {
    "an unknown operator before the dropout": "m = com.microsoft.Trilu(x, far) " + _LAYERS.format("m", "logits"),
    "dropout in a Loop": f"""logits = Loop(two, "", x) <body = b (int64 i, bool c, float[N, 32] s) =>
        (bool k, float[N, 32] t) {{ k = Identity(c) {_LAYERS.format("s", "t")} }}>""",
    "dropout in an If that a flag decides": f"""logits = If(flag) <
        then_branch = a () => (float[N, 32] t) {{ {_LAYERS.format("x", "t")} }},
        else_branch = b () => (float[N, 32] u) {{ u = Neg(x) }}>""",
}


def fallbacks() -> None:
    print_table(("Graph", "Rows", "Plan", "onnxdrop, ms", "Loop, ms", "Ratio"), _fallbacks())


def _fallbacks() -> Iterator[tuple[object, ...]]:
    generator = np.random.default_rng(0)
    for name, nodes in _GRAPHS.items():
        model = onnx.parser.parse_model(
            f"""<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
            g (float[N, 32] x, bool flag) => (float[N, 32] logits)
            <float rate = {{0.1}}, bool on = {{1}}, int64 two = {{2}}, int64 far = {{-99999}}> {{ {nodes} }}"""
        )
        for weight, shape in (("w", (32, 128)), ("v", (128, 32))):
            values = generator.standard_normal(shape, np.float32) / 8
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
        mc, live = onnxdrop.MonteCarlo(model, peers.SAMPLES), peers.session(model, live=True)
        for rows in (1, 1000):
            feeds = {"x": generator.standard_normal((rows, 32), np.float32), "flag": np.array(True)}
            loop = peers.with_statistics(peers.tiled(live, feeds, 1))
            times = race({"ours": lambda mc=mc, feeds=feeds: mc.run(feeds), "loop": loop}, 3, 0.05, REST / 2).values()
            yield name, f"{rows:,}", mc.report.plan, *_compared(*times)


def merged_decoder() -> None:
    """PyTorch has dropout at the checkpoint's own sites, which are fewer, and all samples in one batch."""
    import torch
    from transformers import WhisperForConditionalGeneration

    feeds = real_models.whisper_inputs(24)
    mc = onnxdrop.MonteCarlo(real_models.whisper_decoder(), peers.SAMPLES, rate=0.02, outputs=["logits"])
    module = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dropout=0.02).train()

    def forward(ids: Any, states: Any) -> Any:
        return module.proj_out(module.model.decoder(input_ids=ids, encoder_hidden_states=states, use_cache=False)[0])

    given = {name: feeds[name] for name in ("input_ids", "encoder_hidden_states")}
    torch.manual_seed(0)
    times = race({"ours": lambda: mc.run(feeds), "torch": peers.in_torch(forward, given, peers.SAMPLES)}, 3, rest=REST)
    header = ("Whisper's merged decoder", "Plan", "onnxdrop, ms", "PyTorch, ms", "Ratio")
    print_table(header, [("24 tokens", mc.report.plan, *_compared(*times.values()))])


def starting() -> None:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 16))
    text, bert = {"input_ids": ids, "attention_mask": np.ones_like(ids)}, real_models.distilbert("train")
    photo = {"image": 255 * gallery.photo(512)}
    jobs: list[tuple[str, Path, peers.Feeds, dict[str, Any]]] = [
        ("ResNet-50", real_models.resnet50(), {"pixel_values": gallery.photo(224)}, {}),
        ("DistilBERT, 16 tokens", bert, text, {}),
        ("the same in int8", bert, text, {"precision": "int8"}),
        ("Whisper's decoder", real_models.whisper_decoder(), real_models.whisper_inputs(24), {"outputs": ["logits"]}),
        ("style transfer, 512 by 512, 2 samples", real_models.style_transfer(), photo, {"samples": 2}),
        ("the same at `--rate 0.01`", real_models.style_transfer(), photo, {"samples": 2, "rate": 0.01}),
    ]
    header = ("Model", "onnxruntime's load", "Constructor", "First call", "Later call", "First / (load + 2 later)")
    print_table(header, ((name, *_start(*job)) for name, *job in jobs))


def _start(path: Path, feeds: peers.Feeds, options: dict[str, Any]) -> list[str]:
    """Seconds. A later call is the fifth, as the first four may check the rate or the precision."""
    peers.session(path)  # This brings the file into memory.
    marks = [time.perf_counter()]
    peers.session(path)
    marks.append(time.perf_counter())
    mc = onnxdrop.MonteCarlo(path, **options)
    for _ in range(5):
        marks.append(time.perf_counter())
        mc.run(feeds)
    load, made, first, *_, later = np.diff([*marks, time.perf_counter()])
    return [f"{each:.2f}" for each in (load, made, first, later, first / (load + 2 * later))]


def _compared(ours: float, peer: float) -> tuple[str, str, str]:
    return f"{1000 * ours:,.2f}", f"{1000 * peer:,.2f}", f"{ours / peer:.2f}"
