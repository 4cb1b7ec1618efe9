"""Large images: `mc-infer --tile` beside a loop over the same tiles, and its memory. Each contestant is a process.

python -m benchmarks.tiles [speed | memory]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from sklearn.datasets import load_sample_image

import onnxdrop
from benchmarks.timing import print_table, run_measured
from onnxdrop.predict.tiles.maps import Tiling
from tests import gallery, real_models

TILE, SAMPLES = 512, 30
DROPOUT = {"sites": "conv", "rate": 0.1}
TILED = ("--tile", TILE, "--fields", "prediction,entropy")

# What a user would write: the same tiles and dropout, a blend of the mean probabilities, and the same two maps.
_LOOP = """
import sys, numpy as np, onnxruntime
from PIL import Image
model, library, image, output, tops, lefts, tile, samples = sys.argv[1:]
tile, samples, options = int(tile), int(samples), onnxruntime.SessionOptions()
options.register_custom_ops_library(library)
session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
pixels = np.asarray(Image.open(image))
window = np.float32(np.outer(*[np.hanning(tile + 2)[1:-1]] * 2))
sums = np.zeros((4, *pixels.shape[:2]), np.float32)
for top in map(int, tops.split(",")):
    for left in map(int, lefts.split(",")):
        given = np.ascontiguousarray(pixels[top : top + tile, left : left + tile].transpose(2, 0, 1), np.float32) / 255
        total = np.zeros((4, tile, tile), np.float32)
        for _ in range(samples):
            (logits,) = session.run(None, {"image": given[None]})[0]
            logits -= logits.max(0)
            np.exp(logits, out=logits)
            logits /= logits.sum(0)
            total += logits
        sums[:, top : top + tile, left : left + tile] += total * window
sums /= sums.sum(0)
np.savez(output, prediction=sums.argmax(0).astype(np.int16), entropy=-(sums * np.log(sums + 1e-30)).sum(0))
"""


def unet(folder: Path) -> Path:
    """The narrow U-Net of the benchmark of convolutions, for images of any size."""
    model = onnx.load(real_models.wide_unet(16, gallery.photo(128))[0])
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        for axis, name in ((2, "height"), (3, "width")):
            value.type.tensor_type.shape.dim[axis].dim_param = name
    onnx.save(model, path := folder / "unet.onnx")
    return path


def photo(folder: Path, height: int, width: int) -> Path:
    Image.fromarray(np.tile(load_sample_image("china.jpg"), (14, 14, 1))[:height, :width]).save(
        path := folder / "a.jpg"
    )
    return path


def measured(model: Path, image: Path, *flags: object) -> list[str]:
    command = [sys.executable, "-m", "onnxdrop.cli", "mc-infer", model, image, "--image-scale", "1/255", "--seed", 0]
    dropout = [word for name, value in DROPOUT.items() for word in (f"--{name}", value)]
    return cells([*command, *dropout, *flags, "-o", image.with_name("r.npz")], image.with_name("r.npz"))


def cells(command: list[object], result: Path) -> list[str]:
    seconds, peak = run_measured(command)
    return [f"{seconds:.1f}", f"{peak / 1e9:.2f}", f"{result.stat().st_size / 1e6:.0f}"]


def speed(folder: Path) -> None:
    model, image = unet(folder), photo(folder, 960, 1408)
    predictor = onnxdrop.MonteCarlo(model, **DROPOUT).predictor.with_options({"tile": TILE, "image_scale": 1 / 255})
    tiling = Tiling(predictor.engine, next(iter(predictor.open(image))), None)
    assert tiling.tile == (TILE, TILE)
    onnxdrop.enable(model, **DROPOUT).save(live := folder / "live.onnx")
    loop = [sys.executable, "-c", _LOOP, live, onnxdrop.get_library_path("cpu"), image, folder / "loop.npz"]
    loop += [*(",".join(map(str, each)) for each in tiling.starts), TILE, SAMPLES]
    rows = [
        ["onnxruntime in a loop over the same tiles", *cells(loop, folder / "loop.npz")],
        ["`--tile`, `--fields`", *measured(model, image, *TILED)],
        ["the same with `--precision int8`", *measured(model, image, *TILED, "--precision", "int8")],
    ]
    print_table([f"1.35 megapixels, {SAMPLES} samples", "Seconds", "Peak GB", "File, MB"], rows)


def memory(folder: Path) -> None:
    jobs = {
        "3 megapixels, whole, all fields": ((1500, 2000), ()),
        "3 megapixels, `--tile`, `--fields`": ((1500, 2000), TILED),
        "50 megapixels, `--tile`, `--fields`": ((5774, 8661), TILED),
    }
    rows = [
        [name, *measured(unet(folder), photo(folder, *size), *flags, "--samples", 2)]
        for name, (size, flags) in jobs.items()
    ]
    print_table(["2 samples", "Seconds", "Peak GB", "File, MB"], rows)


if __name__ == "__main__":
    for part in (each for each in (speed, memory) if each.__name__ in (sys.argv[1:] or [each.__name__])):
        with tempfile.TemporaryDirectory() as work:
            part(Path(work))
