"""Each task as a user would write it, with NumPy and onnxruntime, for a model whose standard Dropout is live.

python benchmarks/ways/by_hand.py TASK MODEL COPIES INPUT OUTPUT [TOKENIZER]

It imports nothing of onnxdrop, checks nothing, and computes in float32.
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

SAMPLES = 30
Columns = Mapping[str, Any]


class ByHand:
    """`copies` samples go into one run. With 1, that is the usual loop."""

    def __init__(self, task: str, model: str, copies: int, tokenizer: str | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=["EliminateDropout"]
        )
        self._task, self.copies = task, copies
        self._inputs = [value.name for value in self._session.get_inputs()]
        if tokenizer:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(tokenizer)
            self._tokenizer.enable_padding()

    def __call__(self, columns: Columns) -> dict[str, Any]:
        """A column for each field."""
        if self._task == "entities":
            return self._entities(list(columns["text"]))
        if self._task == "answers":
            return self._answers(list(zip(columns["question"], columns["context"], strict=True)))
        if self._task == "boxes":
            return {"objects": [_objects(self.draw({self._inputs[0]: x[None]})[0][:, 0]) for x in columns["images"]]}
        return self.statistics(columns)

    def rows(self, columns: Columns) -> list[dict[str, Any]]:
        fields = {name: each if isinstance(each, list) else each.tolist() for name, each in self(columns).items()}
        return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]

    def draw(self, feeds: Columns) -> list[np.ndarray]:
        """[samples, rows, ...] for each output."""
        batch = {name: np.concatenate([feeds[name]] * self.copies) for name in self._inputs}
        runs = [self._session.run(None, batch) for _ in range(SAMPLES // self.copies)]
        return [np.concatenate(each).reshape(SAMPLES, -1, *each[0].shape[1:]) for each in zip(*runs, strict=True)]

    def statistics(self, feeds: Columns) -> dict[str, np.ndarray]:
        samples = self.draw(feeds)[-1]
        variance = samples.var(0, ddof=1)
        std = np.sqrt(variance)
        fields = {"mean": samples.mean(0), "variance": variance, "std": std, "stderr": std / SAMPLES**0.5}
        if self._task == "regression":
            return fields
        if self._task == "embedding":
            unit = samples / np.linalg.norm(samples, axis=-1, keepdims=True)
            return fields | {"angular_spread": np.arccos(np.linalg.norm(unit.mean(0), axis=-1).clip(0, 1))}
        if self._task == "multilabel":
            probs = 1 / (1 + np.exp(-samples))
            mean = probs.mean(0)
            entropy, expected = _surprise(mean) + _surprise(1 - mean), _surprise(probs) + _surprise(1 - probs)
            decided = {"prediction": mean > 0.5, "confidence": np.maximum(mean, 1 - mean)}
        else:
            axis = -3 if self._task == "segmentation" else -1
            probs = samples if self._task == "probabilities" else _softmax(samples, axis)
            mean = probs.mean(0)
            entropy, expected = _surprise(mean).sum(axis), _surprise(probs).sum(axis)
            decided = {"prediction": mean.argmax(axis), "confidence": mean.max(axis)}
        return fields | decided | {"probs": mean, "entropy": entropy, "mutual_information": entropy - expected.mean(0)}

    def encode(self, texts: list[Any]) -> tuple[list[Any], dict[str, np.ndarray]]:
        encoded = self._tokenizer.encode_batch(texts)
        ids, mask = (np.array([getattr(each, name) for each in encoded]) for name in ("ids", "attention_mask"))
        return encoded, {"input_ids": ids, "attention_mask": mask}

    def _entities(self, texts: list[str]) -> dict[str, Any]:
        """Class 0 is no entity, and an even class goes on with the one before."""
        encoded, feeds = self.encode(texts)
        fields, lists = self.statistics(feeds), []
        for row, (text, tokens) in enumerate(zip(texts, encoded, strict=True)):
            found: list[dict[str, Any]] = []
            for at, (start, end) in enumerate(tokens.offsets):
                label = int(fields["prediction"][row, at])
                if label and label % 2 == 0 and found:
                    found[-1]["text"] = text[found[-1]["start"] : end]
                elif label and end > start:
                    scores = {name: float(fields[name][row, at]) for name in ("confidence", "mutual_information")}
                    found.append({"text": text[start:end], "start": start, "label": label, **scores})
            lists.append(found)
        return {"entities": lists}

    def _answers(self, pairs: list[tuple[str, str]]) -> dict[str, Any]:
        encoded, feeds = self.encode(pairs)
        logits, lists = self.draw(feeds), []
        for row, ((_, context), tokens) in enumerate(zip(pairs, encoded, strict=True)):
            inside = np.flatnonzero([part == 1 for part in tokens.sequence_ids])
            starts, ends = (_softmax(each[:, row, inside], -1) for each in logits)
            spans = np.tril(np.triu(starts.T @ ends / SAMPLES), 14)
            found = []
            for first, last in zip(*np.unravel_index(np.argsort(-spans, None)[:5], spans.shape), strict=True):
                text = context[tokens.offsets[inside[first]][0] : tokens.offsets[inside[last]][1]]
                spread = (starts[:, first] * ends[:, last]).std()
                found.append({"text": text, "probability": float(spans[first, last]), "std": float(spread)})
            lists.append(found)
        return {"answers": lists}


def _softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _surprise(probs: np.ndarray) -> np.ndarray:
    return -probs * np.log(np.maximum(probs, 1e-30))


def _objects(samples: np.ndarray) -> list[dict[str, Any]]:
    """From YOLOv8's [samples, 4 + classes, candidates]: the best candidates by their mean scores, suppressed once."""
    means = samples[:, 4:].mean(0)
    (likely,) = (means.max(0) > 0.25).nonzero()
    found = samples[:, :, likely[np.argsort(-means[:, likely].max(0))]].swapaxes(1, 2)
    drawn = np.concatenate([found[..., :2] - found[..., 2:4] / 2, found[..., :2] + found[..., 2:4] / 2], 2)
    boxes, labels = drawn.mean(0), found[..., 4:].mean(0).argmax(1)
    areas, left, objects = (boxes[:, 2:] - boxes[:, :2]).prod(1), np.ones(len(boxes), bool), []
    while left.any():
        best = left.argmax()
        shared = (np.minimum(boxes[:, 2:], boxes[best, 2:]) - np.maximum(boxes[:, :2], boxes[best, :2])).clip(0).prod(1)
        left &= (labels != labels[best]) | (shared / (areas + areas[best] - shared) <= 0.7)
        own = found[:, best, 4 + labels[best]]
        doubts = [_surprise(each) + _surprise(1 - each) for each in (own.mean(), own)]
        fields = {"box": boxes[best], "box_std": drawn[:, best].std(0), "probs": found[:, best, 4:].mean(0)}
        fields |= {"share": (own > 0.25).mean(), "mutual_information": doubts[0] - doubts[1].mean()}
        objects.append({name: values.tolist() for name, values in fields.items()})
    return objects


def main(task: str, model: str, copies: str, source: str, output: str, tokenizer: str | None = None) -> None:
    sampler = ByHand(task, model, int(copies), tokenizer)
    if source.endswith(".npz"):
        columns = dict(np.load(source))
    else:
        rows = list(map(json.loads, Path(source).read_text().splitlines()))
        columns = {name: [row[name] for row in rows] for name in rows[0]}
    if output.endswith(".npz"):
        np.savez(output, **sampler(columns))
    else:
        Path(output).write_text("".join(json.dumps(row) + "\n" for row in sampler.rows(columns)))


if __name__ == "__main__":
    main(*sys.argv[1:])
