"""What decoding adds to sampling, how the ways to pick rows compare, and the memory of a long pool.

python -m benchmarks.tasks [decoding] [loop] [pool] [--tasks TASK ...]

It needs the environment of `make test-real`.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.parser
import torch
from matplotlib import cbook
from sklearn.datasets import load_digits

import onnxdrop
from benchmarks.streaming import MODELS, SIZES, write_rows
from benchmarks.timing import print_table, run_measured
from onnxdrop.data import Batch, ReadOptions
from onnxdrop.engine.engine import Engine
from onnxdrop.engine.sampling import Run
from onnxdrop.options.keywords import spread
from onnxdrop.predict.acquisition import METHODS
from onnxdrop.predict.batching import cut
from onnxdrop.predict.loop import Loop, Stretch
from onnxdrop.predict.predictor import Predictor, Request
from onnxdrop.predict.survey import survey
from tests import gallery, real_models

SENTENCE = "Mary Shelley began Frankenstein in Geneva in 1816, where Lord Byron had proposed that each guest write. "
FIRST, STEP, ROUNDS, COPIES = 20, 20, 7, 5


def decoding(tasks: Collection[str]) -> Iterator[tuple[object, ...]]:
    """Sampling is the time inside the engine's sessions. All else counts as decoding, the reading of texts too."""
    photo = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    tagged = {"text": [SENTENCE * (1 + at % 3) for at in range(6)]}
    asked = {"question": ["Who wrote it?"] * 2, "context": [SENTENCE * 4, SENTENCE * 20]}
    detr = ReadOptions(preprocessor=real_models.DETR, image_size=(480, 400))
    jobs = (
        ("entities", "BERT", real_models.ner(), tagged, ReadOptions(tokenizer=real_models.NER)),
        ("answers", "DistilBERT", real_models.squad(), asked, ReadOptions(tokenizer=real_models.SQUAD)),
        ("boxes", "DETR", real_models.detr(), [photo], detr),
        ("boxes", "YOLOv8n", gallery.fetch("320n.onnx"), [photo] * 8, ReadOptions()),
    )
    for task, name, model, inputs, options in (job for job in jobs if job[0] in tasks):
        for sites in ("auto", "head")[: 1 if name == "YOLOv8n" else 2]:
            predictor = Predictor(model, {"task": task, "sites": sites, **spread(options)})
            source = predictor.open(inputs)
            predictor, _ = survey(predictor, source, Request())
            # An image is decoded whatever the task, so that is not timed.
            rows = list(source) if task == "boxes" else source
            _, *runs = (_timed(Loop(predictor), task, rows) for _ in range(4))
            sampling, rest = np.median(runs, axis=0)
            yield task, name, sites, f"{sampling:.2f}", f"{rest * 1e3:.0f}", f"{rest / sampling:.1%}"


def _timed(loop: Loop, task: str, batches: Iterable[Batch]) -> tuple[float, float]:
    """Seconds of sampling, and of all else. A detector's suppression is part of the rest."""
    spent = 0.0

    def clocked(function: Callable[..., object]) -> Callable[..., object]:
        def run(*arguments: object, **options: object) -> object:
            nonlocal spent
            start = time.perf_counter()
            result = function(*arguments, **options)
            spent += time.perf_counter() - start
            return result

        return run

    owner, names = (Run, ("estimates",)) if task == "boxes" else (Engine, ("estimate",))
    with mock.patch.multiple(owner, **{name: clocked(getattr(owner, name)) for name in names}):
        start = time.perf_counter()
        for batch in batches:
            for each in cut(loop.predictor.engine, batch, loop.notices):
                loop.run(each, Stretch())
        return spent, time.perf_counter() - start - spent


def trained(x: np.ndarray, y: np.ndarray, seed: int) -> onnx.ModelProto:
    """A hidden layer of 128, with dropout at 0.5 after it."""
    torch.manual_seed(seed)
    net = torch.nn.Sequential(
        torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Dropout(0.5), torch.nn.Linear(128, 10)
    )
    optimiser = torch.optim.Adam(net.parameters(), 0.01, weight_decay=1e-4)
    for _ in range(150):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(torch.tensor(x)), torch.tensor(y)).backward()
        optimiser.step()
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> net (float[n, 64] x) => (float[n, 10] logits) <float rate = {0.5}> '
        "{ h = Gemm<transB = 1>(x, p0, p1) a = Relu(h) d = Dropout(a, rate) logits = Gemm<transB = 1>(d, p2, p3) }"
    )
    for at, weights in enumerate(net.parameters()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.detach().numpy(), f"p{at}"))
    return model


def accuracies(method: str, seed: int, copies: int) -> list[float]:
    """After each round, on rows outside the pool. Copies differ by a little noise, so none is left out as equal."""
    generator, (x, y) = np.random.default_rng(seed), load_digits(return_X_y=True)
    order = generator.permutation(len(x))
    tested, pooled = order[:597], np.tile(order[597:], copies)
    x = np.float32(x / 16)
    pool = np.float32(x[pooled] + generator.normal(0, 0.02 * (copies > 1), (len(pooled), 64)))
    labelled, found = [row for digit in range(10) for row in np.flatnonzero(y[pooled] == digit)[: FIRST // 10]], []
    for turn in range(ROUNDS + 1):
        sampler = onnxdrop.MonteCarlo(trained(pool[labelled], y[pooled[labelled]], seed), seed=100 * seed + turn)
        found.append(np.mean(sampler.run_plain({"x": x[tested]})["logits"].argmax(1) == y[tested]))
        if method == "random":
            labelled += list(generator.choice(np.setdiff1d(np.arange(len(pool)), labelled), STEP, replace=False))
        else:
            labelled += [
                p["row"] for p in onnxdrop.select(sampler, {"x": pool}, STEP, method=method, skip=labelled).rows
            ]
    return found


def loop(seeds: int) -> Iterator[tuple[object, ...]]:
    """The mean accuracy over the rounds, and its lead over random choice with the standard error over the seeds."""
    torch.set_num_threads(1)
    chance = {}
    for method in ("random", *METHODS):
        cells = []
        for copies in (1, COPIES):
            runs = 100 * np.array([accuracies(method, seed, copies) for seed in range(seeds)])
            lead = (runs - chance.setdefault(copies, runs))[:, 1:].mean(1)
            error = lead.std(ddof=1) / np.sqrt(seeds)
            cells += [f"{runs[:, -1].mean():.1f}", "" if method == "random" else f"{lead.mean():+.1f} ± {error:.1f}"]
        yield method, *cells


def pool(folder: Path) -> Iterator[tuple[object, ...]]:
    """Every row differs from the others, in its first pixel."""
    for count in SIZES[1:]:
        path = folder / "pool.csv"
        with write_rows(folder / "rows.csv", count).open() as rows, path.open("w") as file:
            file.writelines(f"{at / count:.6f},{line.partition(',')[2]}" for at, line in enumerate(rows))
        for method in ("power", "batchbald"):
            command = [sys.executable, "-m", "onnxdrop.cli", "select", MODELS / "digits.onnx", path, "--method", method]
            seconds, peak = run_measured([*command, "-n", 100, "--seed", 0, "-o", folder / "picks.csv"])
            yield method, f"{count:,}", f"{peak / 2**20:.0f}", f"{seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["decoding", "loop", "pool"])
    parser.add_argument("--tasks", nargs="*", default=["entities", "answers", "boxes"], help="those of decoding")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "decoding" in arguments.parts:
            print_table(("Task", "Model", "Sites", "Sampling, s", "Decoding, ms", "Share"), decoding(arguments.tasks))
        if "loop" in arguments.parts:
            header = ("Method", "Last accuracy", "Lead over random", "With near copies", "Lead over random")
            print_table(header, loop(arguments.seeds))
        if "pool" in arguments.parts:
            print_table(("Method", "Rows", "Peak MiB", "Seconds"), pool(Path(folder)))


if __name__ == "__main__":
    main()
