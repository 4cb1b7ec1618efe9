"""Peak memory of the whole command, at two numbers of samples."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.monte_carlo.speed import DIGITS
from benchmarks.timing import print_table, run_measured
from tests import real_models


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        images = Path(folder, "images.npy")
        np.save(images, np.random.default_rng(0).standard_normal((8, 1, 32, 32), np.float32))
        cases = {
            "Digits, 360 rows": (DIGITS, DIGITS.with_suffix(".csv")),
            "U-Net segmentation, 8 images": (real_models.unet(), images),
        }
        command = [sys.executable, "-m", "onnxdrop.cli", "mc-infer", "--seed", 0, "-o", Path(folder, "result.npz")]
        lines = []
        for name, files in cases.items():
            few, many = (run_measured([*command, *files, "--samples", count])[1] for count in (300, 3000))
            lines.append([name, f"{few / 1e6:.0f}", f"{many / 1e6:.0f}", f"{many / few:.3f}"])
    print_table(["Peak memory of mc-infer", "MB at 300 samples", "MB at 3,000", "ratio"], lines)
