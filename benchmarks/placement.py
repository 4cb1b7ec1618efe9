"""What onnxruntime's CUDA provider leaves on the CPU, and which nodes copy between the host and the GPU.

It only loads sessions, so the stand-ins of tests/cuda/standin serve as well as a GPU.

Usage: python -m benchmarks.placement [MODEL ...]
"""

import argparse
import contextlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx

import onnxdrop
from benchmarks.timing import print_table
from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.runtime import runner
from onnxdrop.runtime.placement import left_on_cpu
from onnxdrop.runtime.providers import CPU, CUDA, EXACT, FLOAT16, TF32
from tests import gallery, real_models

PRECISIONS = (EXACT, TF32, FLOAT16)
_TEXTS = dict.fromkeys(("input_ids", "attention_mask"), np.ones((2, 16), np.int64))
_OWN = {
    "DistilBERT": (real_models.distilbert, _TEXTS),
    "ResNet-50": (real_models.resnet50, {"pixel_values": np.ones((2, 3, 224, 224), np.float32)}),
    "U-Net": (real_models.unet, {"image": np.ones((2, 1, 32, 32), np.float32)}),
    "DETR": (real_models.detr, {"pixel_values": np.ones((1, 3, 96, 128), np.float32)}),
}
MODELS = (*_OWN, *gallery.PACKAGES)


@dataclass
class Listing:
    """Of all the sessions of a job.

    Attributes:
        data: the operators on the CPU that read data.
        sizes: the number of other nodes there, which work out sizes.
        once: the copy nodes of the part that runs once, as "up" or "down". `each_step` has those of the sampled part.
    """

    data: set[str] = field(default_factory=set)
    sizes: int = 0
    once: Counter[str] = field(default_factory=Counter)
    each_step: Counter[str] = field(default_factory=Counter)


def copies(nodes: flow.Nodes) -> Counter[str]:
    ways = {"MemcpyFromHost": "up", "MemcpyToHost": "down"}
    return Counter(ways[node.op_type] for node in flow.nested(nodes) if node.op_type in ways)


def load_placed(load: Callable[..., Any], model: Any, options: Any, *others: Any, **named: Any) -> tuple[Any, Any]:
    """A session, and its graph with the copies that onnxruntime has put in."""
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder) / "placed.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        return load(model, options, *others, **named), onnx.load(path, load_external_data=False).graph


@contextlib.contextmanager
def listed() -> Iterator[Listing]:
    """Lists the CUDA sessions that the engine opens in the block."""
    listing, load = Listing(), runner.InferenceSession

    def load_listed(data: bytes, options: Any, providers: list[Any], **named: Any) -> Any:
        if providers == [CPU]:
            return load(data, options, providers, **named)
        session, placed = load_placed(load, data, options, providers, **named)
        found = left_on_cpu(session, onnx.load_from_string(data).graph)
        parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name != CUDA)
        listing.sizes += sum(node.op_type not in found for part in parts for node in part.get_nodes())
        listing.data |= found
        is_step = any(node.op_type == schema.ACCUMULATE for node in placed.node)
        (listing.each_step if is_step else listing.once).update(copies(placed.node))
        return session

    with mock.patch.object(runner, "InferenceSession", load_listed):
        yield listing


def list_job(source: Any, feeds: dict[str, Any], precision: str, **options: Any) -> Listing:
    with listed() as listing:
        sampler = onnxdrop.MonteCarlo(source, device="cuda", precision=precision, rate=0.1, **options)
        sampler.predictor.engine.layout(feeds)
    return listing


def list_model(name: str, precision: str) -> Listing:
    fetch, feeds = _OWN[name] if name in _OWN else (partial(gallery.fetch, name), gallery.inputs(name))
    return list_job(fetch(), feeds, precision)


def _cells(listing: Listing) -> tuple[str, ...]:
    counts = (", ".join(f"{n} {way}" for way, n in sorted(each.items())) for each in (listing.once, listing.each_step))
    return ", ".join(sorted(listing.data)) or "none", str(listing.sizes), *(each or "none" for each in counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"by default all of {', '.join(MODELS)}")
    names = parser.parse_args().models or MODELS
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)!r}. See --help.")
    table = []
    for name in names:
        alike: dict[tuple[str, ...], list[str]] = {}
        for precision in PRECISIONS:
            try:
                alike.setdefault(_cells(list_model(name, precision)), []).append(precision)
            except (onnxdrop.OnnxdropError, MemoryError) as error:
                print(f"SKIPPED {name} in {precision}: {error}\n")
        table += [[name, "all" if len(alike) == 1 else ", ".join(each), *cells] for cells, each in alike.items()]
    print_table(["Model", "Precision", "Data on the CPU", "Size nodes", "Copies, once", "Copies, each step"], table)


if __name__ == "__main__":
    main()
