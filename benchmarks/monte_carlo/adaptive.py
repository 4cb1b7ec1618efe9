"""Adaptive sampling on SST-2: what it saves, and how far its answers are from those of 30 samples."""

import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import onnxdrop
from benchmarks.timing import print_table
from tests import real_models

SITES = "attention=0.1,ffn=0.1,embedding=0.1,head=0.2"
TOLERANCE = 0.005
FIELDS = ("probs", "std", "entropy", "mutual_information", "samples_used")


# Rows of one length, and their numbers.
Batches = list[tuple[dict[str, np.ndarray], np.ndarray]]


def read_sst2(table: Path, most_rows: int | None) -> tuple[Batches, np.ndarray]:
    """The batches, and the labels in their order. `table` has a header, then a sentence, a tab and a label a line."""
    sentences, labels = zip(*(line.split("\t") for line in table.read_text("utf-8").splitlines()[1:]), strict=True)
    tokens = real_models.tokenize(sentences[:most_rows])
    by_length = defaultdict(list)
    for row, length in enumerate(tokens["attention_mask"].sum(1)):
        by_length[length].append(row)
    batches = [
        ({name: value[rows, :length] for name, value in tokens.items()}, np.array(rows))
        for length, rows in by_length.items()
    ]
    return batches, np.array(labels, np.int64)[np.concatenate(list(by_length.values()))]


def sst2(table: Path, most_rows: int | None) -> None:
    batches, truth = read_sst2(table, most_rows)
    model = real_models.distilbert()
    samplers = [onnxdrop.MonteCarlo(model, sites=SITES, tolerance=each) for each in (None, TOLERANCE)]
    for each in samplers:
        each.run(real_models.tokenize(["A warm-up."]))
    seconds, parts = np.zeros(2), ([], [])
    # They take turns, so that a noisy machine slows both alike.
    for feeds, rows in batches:
        for index, each in enumerate(samplers):
            start = time.perf_counter()
            parts[index].append(each.run(feeds, rows)["logits"])
            seconds[index] += time.perf_counter() - start
    fixed, adaptive = ({name: np.concatenate([getattr(p, name) for p in each]) for name in FIELDS} for each in parts)

    def summary(result: dict[str, np.ndarray], took: float) -> list[str]:
        probs = result["probs"]
        near = np.abs(probs - fixed["probs"]).max(1) <= 0.02
        means = (probs.max(1), result["std"], result["entropy"], result["mutual_information"])
        return [
            f"{took:.1f}",
            f"{seconds[0] / took:.2f}",
            f"{result['samples_used'].mean():.1f}",
            f"{near.mean():.1%}",
            f"{(probs.argmax(1) == truth).mean():.1%}",
            f"{-np.log(probs[np.arange(len(truth)), truth]).mean():.4f}",
            *(f"{each.mean():.4f}" for each in means),
        ]

    names = ["seconds", "speed", "samples a row", "rows within 0.02", "accuracy", "log loss"]
    names += [f"mean {each}" for each in ("top probability", "std of the logits", "entropy", "mutual information")]
    print_table(
        [f"DistilBERT, {len(truth)} rows of SST-2", "30 samples", f"--tolerance {TOLERANCE}"],
        zip(names, summary(fixed, seconds[0]), summary(adaptive, seconds[1]), strict=True),
    )
