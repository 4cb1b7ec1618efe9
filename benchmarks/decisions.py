"""Telling unknown rows from known ones, and how `calibrate` and `drift` scale.

    python -m benchmarks.decisions [text] [modules] [images] [scale]

Needs the extras `test` and `real`.
"""

import argparse
import ast
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import onnxdrop
from benchmarks.timing import print_table
from tests import real_models
from tests.calibration import examples

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
KNOWN = ("asyncio", "email", "logging", "tkinter", "unittest", "xml")
UNKNOWN = ("importlib", "http", "multiprocessing", "urllib")
STDLIB = Path(sysconfig.get_path("stdlib"))
Feeds = dict[str, np.ndarray]


def text() -> None:
    """Which package of Python's standard library a docstring's first line is from."""
    packages = (_docstrings((STDLIB / package).rglob("*.py"))[:220] for package in (*KNOWN, *UNKNOWN))
    _of_texts({line: label for label, lines in enumerate(packages) for line in lines}, len(KNOWN))


def modules() -> None:
    """Which of 100 of its modules the line is from, with at most 24 lines of each. The other modules are unknown."""
    skipped = {"test", "tests", "idle_test", "site-packages", "lib2to3"}
    found = [_docstrings([path]) for path in sorted(STDLIB.rglob("*.py")) if skipped.isdisjoint(path.parts)]
    counts = Counter(line for lines in found for line in lines)
    own = ([line for line in lines if counts[line] == 1] for lines in found)
    large = [lines[:24] for lines in own if len(lines) >= 12]
    order = np.random.default_rng(0).permutation(len(large))
    _of_texts({line: label for label, at in enumerate(order) for line in large[at]}, 100)


def _of_texts(lines: dict[str, int], known: int) -> None:
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(ENCODER)(
        list(lines), padding="max_length", truncation=True, max_length=16, return_tensors="np"
    )
    feeds = {name: tokens[name].astype(np.int64) for name in ("input_ids", "attention_mask")}
    encoder = transformers.AutoModel.from_pretrained(ENCODER, attn_implementation="eager")

    def features(net: Any, ids: Any, mask: Any) -> Any:
        return (net(ids, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    _contest("MiniLM", encoder, features, feeds, np.array(list(lines.values())), known)


def images() -> None:
    """Handwritten digits, of which 0 to 5 are known."""
    import torch
    import transformers
    from sklearn.datasets import load_digits

    x, labels = load_digits(return_X_y=True)
    pixels = torch.nn.functional.interpolate(torch.tensor(x / 8 - 1).float().view(-1, 1, 8, 8), 64, mode="bilinear")
    encoder = transformers.ResNetModel.from_pretrained(real_models.RESNET)
    feeds = {"pixels": pixels.repeat(1, 3, 1, 1).numpy()}
    _contest("ResNet-50", encoder, lambda net, batch: net(batch).pooler_output.flatten(1), feeds, labels, 6)


def scale() -> None:
    random, lines = np.random.default_rng(0), []
    graph = "g (float[n, 32] x) => (float[n, 10] logits) { a = MatMul(x, w) h = Relu(a) logits = MatMul(h, v) }"
    w, v = random.normal(size=(32, 256)), random.normal(size=(256, 10)) / 8
    model = examples.build(graph, w=w, v=v)
    for rows in (10_000, 30_000, 100_000):
        x = random.normal(size=(rows, 32)).astype(np.float32)
        labels = (np.maximum(x @ w, 0) @ v + random.gumbel(size=(rows, 10))).argmax(axis=1)
        start = time.perf_counter()
        fitted = onnxdrop.calibrate(model, {"x": x}, labels, method="one-pass", risk=0.05)
        middle = time.perf_counter()
        onnxdrop.drift(model, {"x": x}, fitted)
        lines.append([f"{rows:,}", f"{middle - start:.2f}", f"{time.perf_counter() - middle:.2f}"])
    print_table(["rows", "calibrate (s)", "drift (s)"], lines)


def _docstrings(files: Iterable[Path]) -> list[str]:
    trees = (ast.parse(path.read_bytes()) for path in sorted(files))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef))
    lines = sorted({(ast.get_docstring(node) or "").partition("\n")[0] for node in nodes})
    return np.random.default_rng(0).permutation([line for line in lines if len(line.split()) >= 5]).tolist()


def _contest(
    name: str, encoder: Any, features: Callable[..., Any], feeds: Feeds, labels: np.ndarray, known: int
) -> None:
    """The rows of each known class are cut in three: to train a linear head, to calibrate, and to evaluate."""
    import torch
    from sklearn.linear_model import LogisticRegression

    order = np.random.default_rng(0).permutation(len(labels))
    by_class = order[np.argsort(labels[order], kind="stable")][: np.sum(labels < known)]
    train, fit, test = (by_class[start::3] for start in range(3))
    unknown = order[labels[order] >= known][: len(test)]

    def rows(chosen: np.ndarray) -> Feeds:
        return {key: values[chosen] for key, values in feeds.items()}

    class Net(torch.nn.Module):
        def __init__(self, weight: np.ndarray, bias: np.ndarray) -> None:
            super().__init__()
            self.encoder, self.head = encoder, torch.nn.Linear(*weight.shape[::-1])
            self.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})

        def forward(self, *inputs: Any) -> Any:
            return self.head(features(self.encoder, *inputs))

    with torch.no_grad():
        head = LogisticRegression(max_iter=2000).fit(
            features(encoder.eval(), *map(torch.tensor, rows(train).values())), labels[train]
        )
    with tempfile.TemporaryDirectory() as folder:
        path, axes = Path(folder, "net.onnx"), {key: {0: "batch"} for key in (*feeds, "logits")}
        example = tuple(map(torch.tensor, rows(train[:2]).values()))
        torch.onnx.export(
            Net(head.coef_, head.intercept_).eval(), example, path, input_names=list(feeds), output_names=["logits"],
            dynamic_axes=axes, dynamo=False,
        )  # fmt: skip
        scores, losses, plain = [], [], None
        for method, options in (("one-pass", {"method": "one-pass"}), ("MC", {"sites": "auto", "rate": 0.1})):
            fitted = onnxdrop.calibrate(path, rows(fit), labels[fit], **options)
            found = onnxdrop.evaluate(path, rows(test), labels[test], calibration=fitted, ood=rows(unknown))
            mc, some = fitted.monte_carlo(path), rows(test[:100])
            run, estimate = _fastest(lambda mc=mc, some=some: mc.run(some)["logits"])
            search, _ = _fastest(lambda fitted=fitted, estimate=estimate: fitted.apply(estimate))
            plain = plain or run
            for score, each in found.ood_scores.items():
                if method == "one-pass" or not score.startswith("one_pass"):
                    cost = f"{(run + search * (score == 'novelty')) / plain:.2f}"
                    scores.append(
                        [f"{method}: {score.rpartition('.')[2]}", each.auroc.text(), f"{each.answered.value:.0%}", cost]
                    )
            column = "one_pass_calibrated" if method == "one-pass" else "monte_carlo_calibrated"
            losses.append([method, *(getattr(found.metrics[key], column).text() for key in ("accuracy", "log_loss"))])
    print_table(
        [f"{name}, {len(test)} known and {len(unknown)} unknown rows", "AUROC", "unknown answered", "passes"], scores
    )
    print_table([name, "accuracy", "calibrated log loss"], losses)


def _fastest(call: Callable[[], Any]) -> tuple[float, Any]:
    times = []
    for _ in range(2):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


if __name__ == "__main__":
    parts = {part.__name__: part for part in (text, modules, images, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    for chosen in parser.parse_args().parts or parts:
        parts[chosen]()
