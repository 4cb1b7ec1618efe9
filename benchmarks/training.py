"""Training with onnxdrop's dropout beside PyTorch's own: one layer, and whole transformers."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.timing import print_table, race, run_measured
from onnxdrop.torch import Dropout, replace_dropout

RATE = 0.1
THREADS = 2
VOCABULARY = 1000
OURS = "onnxdrop"
Layer = Callable[[Tensor], Tensor]

TENSORS: dict[str, Callable[[], Tensor]] = {
    "2^8": lambda: torch.randn(2**8),
    "2^12": lambda: torch.randn(2**12),
    "2^16": lambda: torch.randn(2**16),
    "2^20": lambda: torch.randn(2**20),
    "[32, 512, 7, 7]": lambda: torch.randn(32, 512, 7, 7),
    "the same, channels last": lambda: torch.randn(32, 512, 7, 7).to(memory_format=torch.channels_last),
    "[8, 197, 768], bfloat16": lambda: torch.randn(8, 197, 768).bfloat16(),
}


def saved_bytes(layer: Layer, x: Tensor) -> int:
    sizes = []

    def count(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        layer(x)
    return sum(sizes)


def layer_rows() -> Iterator[Sequence[str]]:
    ours, theirs = Dropout(RATE), nn.Dropout(RATE)
    layers: dict[str, Layer] = {
        OURS: ours,
        "module": theirs,
        "native": lambda x: torch.native_dropout(x, RATE, True)[0],
    }

    def step(layer: Layer, x: Tensor) -> object:
        return torch.autograd.grad(layer(x), x, x)

    # The first step loads libraries, and would pass for a slow one.
    step(ours, torch.ones(1, requires_grad=True))
    for name, make in TENSORS.items():
        x, cells = make().requires_grad_(), [name]
        for threads in (1, THREADS):
            torch.set_num_threads(threads)
            seconds = race({key: functools.partial(step, layer, x) for key, layer in layers.items()}, rounds=15)
            cells += [f"{seconds[OURS] * 1e6:,.0f}"]
            cells += [f"{seconds[peer] / seconds[OURS]:.2f}x" for peer in ("module", "native")]
        yield *cells, f"{saved_bytes(ours, x):,}", f"{saved_bytes(theirs, x):,}"


def print_layers() -> None:
    columns = ("step (µs)", "faster than nn.Dropout", "than native_dropout")
    timings = [f"{threads} thread(s): {column}" for threads in (1, THREADS) for column in columns]
    print_table(("Tensor", *timings, "Bytes kept", "by nn.Dropout"), layer_rows())


@dataclass(frozen=True)
class Transformer:
    is_bert: bool
    layers: int
    width: int
    heads: int
    batch: int
    length: int

    def build(self) -> nn.Module:
        """From token ids to each token's scores."""
        if self.is_bert:
            import transformers

            config = transformers.BertConfig(
                vocab_size=VOCABULARY,
                hidden_size=self.width,
                num_hidden_layers=self.layers,
                num_attention_heads=self.heads,
                intermediate_size=4 * self.width,
            )
            return transformers.BertForMaskedLM(config)
        layer = nn.TransformerEncoderLayer(self.width, self.heads, 4 * self.width, RATE, batch_first=True)
        encoder = nn.TransformerEncoder(layer, self.layers)
        return nn.Sequential(nn.Embedding(VOCABULARY, self.width), encoder, nn.Linear(self.width, VOCABULARY))

    def trainer(self, swapped: bool) -> Callable[[], None]:
        torch.manual_seed(0)
        model = replace_dropout(self.build()) if swapped else self.build()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        tokens, labels = torch.randint(VOCABULARY, (2, self.batch, self.length))

        def step() -> None:
            optimizer.zero_grad()
            scores = model(tokens).logits if self.is_bert else model(tokens)
            nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten()).backward()
            optimizer.step()

        return step


TRANSFORMERS = {
    "PyTorch's, tiny": Transformer(False, layers=2, width=64, heads=4, batch=4, length=16),
    "BERT, tiny": Transformer(True, layers=2, width=64, heads=4, batch=4, length=16),
    "PyTorch's, small": Transformer(False, layers=2, width=128, heads=2, batch=8, length=32),
    "BERT, small": Transformer(True, layers=2, width=128, heads=2, batch=8, length=32),
    "PyTorch's, large": Transformer(False, layers=6, width=768, heads=12, batch=4, length=256),
    "BERT, large": Transformer(True, layers=6, width=768, heads=12, batch=4, length=256),
}


def transformer_rows(large: bool) -> Iterator[Sequence[str]]:
    torch.set_num_threads(THREADS)
    for name, model in TRANSFORMERS.items():
        if name.endswith("large") != large:
            continue
        rounds = 5 if large else 61
        seconds = race({OURS: model.trainer(True), "PyTorch": model.trainer(False)}, rounds=rounds)
        command = [sys.executable, "-m", "benchmarks.training", "--train", name]
        peaks = [run_measured(command + flags)[1] for flags in (["--swapped"], [])]
        times = [f"{value * 1e3:,.1f}" for value in seconds.values()]
        yield name, *times, f"{seconds['PyTorch'] / seconds[OURS]:.2f}x", *(f"{peak / 1e6:,.0f}" for peak in peaks)


def print_transformers(large: bool) -> None:
    header = ("Model", "Step (ms)", "PyTorch's", "Faster", "Peak memory (MB)", "PyTorch's")
    print_table(header, transformer_rows(large))


TABLES: dict[str, Callable[[], None]] = {
    "layers": print_layers,
    "small": functools.partial(print_transformers, large=False),
    "large": functools.partial(print_transformers, large=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=TABLES, help="print only this table; may be repeated")
    parser.add_argument("--train", choices=TRANSFORMERS, help="only take three steps, for a measure of memory")
    parser.add_argument("--swapped", action="store_true", help="with --train: use replace_dropout")
    options = parser.parse_args()
    if options.train:
        torch.set_num_threads(THREADS)
        step = TRANSFORMERS[options.train].trainer(options.swapped)
        for _ in range(3):
            step()
        return
    for table in options.table or TABLES:
        TABLES[table]()


if __name__ == "__main__":
    main()
