"""8-bit products and unsampled rows: what they save, and how far their answers are from 30 samples in float32."""

import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy import optimize, special

import onnxdrop
from benchmarks.monte_carlo import peers
from benchmarks.monte_carlo.adaptive import SITES, Batches, read_sst2
from benchmarks.timing import REST, print_table, race
from tests import real_models

CHEAP = {"precision": "int8", "sure": 0.995, "tolerance": 0.005}
PLACEMENTS = {"14 training sites": SITES, "20 default sites": None}
CACHE = Path(__file__).parents[2] / ".cache" / "benchmarks"
PHOTOS = 4


def int8(table: Path) -> None:
    """30 samples of every row, in both precisions."""
    batches, _ = read_sst2(table, 6)
    long = real_models.tokenize([" ".join(table.read_text("utf-8").split()[2:110])])
    texts = {"6 sentences": batches, f"1 row of {long['input_ids'].size} tokens": [(long, np.arange(1))]}
    jobs = [
        (f"DistilBERT, {name}, {what}", real_models.distilbert(), sites, rows)
        for name, sites in PLACEMENTS.items()
        for what, rows in texts.items()
    ]
    jobs += [(f"{name}, 1 photo", path, None, _photos(1)) for name, path in _image_models().items()]
    header = ["Job", "float32, s", "int8, s", "speed", "means move by, sd", "a row alone differs by, sd"]
    print_table(header, (_compare(*job) for job in jobs))


def cheapest(table: Path, most_rows: int | None) -> None:
    """All three shortcuts at once, in plain float32 passes."""
    header = ["Job", "plain passes", "rows sampled", "samples a row", "rows within 0.02", "log loss", "of 30 samples"]
    jobs = [
        (f"DistilBERT, {name}", real_models.distilbert(), sites, *read_sst2(table, most_rows if sites else 100))
        for name, sites in PLACEMENTS.items()
    ]
    jobs += [(name, path, None, _photos(PHOTOS), None) for name, path in _image_models().items()]
    print_table(header, (_cost(*job) for job in jobs))


def reference(model: Path, sites: str | None, batches: Batches, threads: int | None = None) -> np.ndarray:
    """The probabilities of 30 samples in float32. They are not timed and take minutes, so they are kept."""
    rows = b"".join(value.tobytes() for feeds, ids in batches for value in (*feeds.values(), ids))
    path = CACHE / f"{model.stem}-{hashlib.sha256(f'{sites}'.encode() + rows).hexdigest()[:16]}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, _fields(_sample(onnxdrop.MonteCarlo(model, sites=sites, threads=threads), batches), "probs"))
    return np.load(path)


def _compare(name: str, model: Path, sites: str | None, batches: Batches) -> list[str]:
    exact, reduced = (onnxdrop.MonteCarlo(model, sites=sites, precision=each) for each in ("exact", "int8"))
    results: dict[object, list] = {}

    def turn(mc: onnxdrop.MonteCarlo) -> Callable[[], None]:
        return lambda: results.update({mc: _sample(mc, batches)})

    times = race({"exact": turn(exact), "int8": turn(reduced)}, 2, rest=REST)
    moved = (_fields(results[reduced], "mean") - _fields(results[exact], "mean")) / _fields(results[exact], "std")
    feeds, ids = batches[0]
    twice = reduced.run({key: np.r_[value[:1], value[-1:]] for key, value in feeds.items()}, [ids[0], 10**6])["logits"]
    alone = reduced.run({key: value[:1] for key, value in feeds.items()}, ids[:1])["logits"]
    apart = np.abs((alone.mean[0] - twice.mean[0]) / alone.std[0]).max()
    seconds = [f"{each:.2f}" for each in times.values()]
    return [
        name,
        *seconds,
        f"{times['exact'] / times['int8']:.2f}",
        f"{np.sqrt(np.mean(moved**2)):.3f}",
        f"{apart:.1g}",
    ]


def _cost(name: str, model: Path, sites: str | None, batches: Batches, labels: np.ndarray | None) -> list[str]:
    wanted, plain, mc = (
        reference(model, sites, batches),
        peers.session(model),
        onnxdrop.MonteCarlo(model, sites=sites, **CHEAP),
    )
    # Loading, and the precision's check on the first four rows, are paid once and are left out.
    for feeds, _ in batches[:4]:
        mc.run({key: value[:4] for key, value in feeds.items()})
        plain.run(None, feeds)
    seconds, results = np.zeros(2), []
    # They take turns, so that a noisy machine slows both alike.
    for feeds, ids in batches:
        start = time.perf_counter()
        results.append(mc.run(feeds, ids)["logits"])
        middle = time.perf_counter()
        plain.run(None, feeds)
        seconds += middle - start, time.perf_counter() - middle
        time.sleep(REST)
    probs, used = _fields(results, "probs"), _fields(results, "samples_used")
    losses = ["-" if labels is None else f"{_calibrated_loss(each, labels):.4f}" for each in (probs, wanted)]
    near = np.mean(np.abs(probs - wanted).max(1) <= 0.02)
    figures = [f"{seconds[0] / seconds[1]:.2f}", f"{np.mean(used > 0):.0%}", f"{used.mean():.1f}", f"{near:.1%}"]
    return [f"{name}, {len(used)} rows", *figures, *losses]


def _calibrated_loss(probs: np.ndarray, labels: np.ndarray) -> float:
    """At the temperature that suits these rows best."""

    def loss(log: float) -> float:
        return -special.log_softmax(np.log(probs) / np.exp(log), 1)[np.arange(len(labels)), labels].mean()

    return optimize.minimize_scalar(loss, bounds=(-3, 3)).fun


def _sample(mc: onnxdrop.MonteCarlo, batches: Batches) -> list:
    return [mc.run(feeds, ids)["logits"] for feeds, ids in batches]


def _fields(estimates: Sequence, field: str) -> np.ndarray:
    return np.concatenate([getattr(each, field) for each in estimates])


def _image_models() -> dict[str, Path]:
    return {"ViT-B/16": real_models.vit(), "ResNet-50": real_models.resnet50()}


def _photos(count: int) -> Batches:
    """Crops of scikit-learn's two photos, scaled to -1 to 1."""
    from sklearn.datasets import load_sample_images

    photos = [np.pad(photo[::2, ::2], ((5, 5), (0, 0), (0, 0)), "edge") for photo in load_sample_images().images]
    crops = [photos[at % 2][:, 48 * (at // 2) :][:, :224] for at in range(count)]
    pixels = np.float32(crops).transpose(0, 3, 1, 2) / 127.5 - 1
    return [({"pixel_values": np.ascontiguousarray(pixels)}, np.arange(count))]
