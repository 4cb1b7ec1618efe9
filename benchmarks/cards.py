"""What finding a model and reading its card add to a command's start: python -m benchmarks.cards"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import print_table
from onnxdrop import model_io
from tests import published, real_models

ROUNDS = 5
# In a new process, with all that a command imports anyway.
_TIMED = """
import sys, time
import onnxdrop.predict.infer
from onnxdrop import card, model_io
start = time.perf_counter()
path, _ = model_io.locate(sys.argv[1])
found = time.perf_counter()
model = model_io.load(path)
loaded = time.perf_counter()
card.stated_card(model), card.config_of(model), card.sentences.pooling_of(model)
print(found - start, time.perf_counter() - loaded)
"""


def milliseconds(model: object) -> list[str]:
    runs = [subprocess.check_output([sys.executable, "-c", _TIMED, str(model)]).split() for _ in range(ROUNDS)]
    return [f"{1000 * statistics.median(map(float, part)):.1f}" for part in zip(*runs, strict=True)]


def main() -> None:
    model_io.load(real_models.MINILM)
    with tempfile.TemporaryDirectory() as work:
        models = {
            "the digits, a file alone": Path(__file__).parents[1] / "models" / "digits.onnx",
            "DistilBERT, a folder": published.publish(
                Path(work, "a"), real_models.DISTILBERT, real_models.distilbert()
            ),
            "ViT, a folder": published.publish(Path(work, "b"), real_models.VIT, real_models.vit()),
            "MiniLM, a cached name": real_models.MINILM,
        }
        rows = ([title, *milliseconds(model)] for title, model in models.items())
        print_table(["Model", "Finding it, ms", "Its card, ms"], rows)


if __name__ == "__main__":
    main()
