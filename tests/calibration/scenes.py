"""A detector that reads its candidates off the image, and labelled images in which it errs as a real one does."""

import json

import numpy as np
import onnx

from tests.passes.graphs import parse

SIDE, CANDIDATES = 64, 24
NAMES, CATEGORIES = ("cat", "dog", "owl"), (3, 7, 20)

# The red of the first seven lines is YOLO's head. The green says how far dropout moves each candidate.
_BODY = """
    red = Gather<axis = 1>(image, zero) lines = Gather<axis = 1>(red, seven) head = Gather<axis = 2>(lines, candidates)
    green = Gather<axis = 1>(image, one) amounts = Gather<axis = 2>(green, candidates)
    dropped = Dropout(amounts, r) change = Sub(dropped, amounts) moves = MatMul(mixing, change)
    scaled = Mul(head, units) factors = Exp(moves) output0 = Mul(scaled, factors)
"""


def detector(folder, *, named=True):
    model = parse(
        f"(float[n, 3, {SIDE}, {SIDE}] image) => (float[n, 7, {CANDIDATES}] output0) <float r = {{0.2}}> {{{_BODY}}}",
        check=False,
    )
    mixing = np.random.default_rng(0).normal(size=(7, SIDE)) * np.c_[[0, 0, 0.04, 0.04, 0.002, 0.002, 0.002]]
    weights = {"zero": np.int64(0), "one": np.int64(1), "seven": np.arange(7), "candidates": np.arange(CANDIDATES)}
    weights |= {"mixing": np.float32(mixing), "units": np.float32(np.c_[[SIDE] * 4 + [0.97] * 3])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    if named:
        onnx.helper.set_model_props(
            model, {"author": "Ultralytics", "task": "detect", "names": str(dict(enumerate(NAMES)))}
        )
    onnx.save(model, folder / "detector.onnx")
    return folder / "detector.onnx"


def draw(count, seed, crowds=True):
    """uint8 [count, SIDE, SIDE, 3], and their annotations. The objects of one image are all easy or all hard."""
    generator, pixels = np.random.default_rng(seed), np.zeros((count, SIDE, SIDE, 3))
    images = [
        {"id": int(at), "file_name": f"{row}.png", "width": SIDE, "height": SIDE}
        for row, at in enumerate(generator.permutation(count) * 3 + 5)
    ]
    annotations = []
    for image, entry in zip(pixels, images, strict=True):
        head, hardness = image[:7, :CANDIDATES, 0], generator.uniform(0.1, 1)
        head[:2], head[2:4] = (
            generator.uniform(0.2, 0.8, (2, CANDIDATES)),
            generator.uniform(0.15, 0.35, (2, CANDIDATES)),
        )
        head[generator.integers(4, 7, CANDIDATES), range(CANDIDATES)] = generator.beta(0.15, 2, CANDIDATES)
        image[..., 1] = 1
        for at in range(min(generator.poisson(2.5), 8)):
            box, label = head[:4, at].copy(), generator.choice(3, p=[0.5, 0.3, 0.2])
            is_crowd = crowds and generator.random() < 0.08
            sizes = box[2:] * SIDE * (1 + 0.6 * is_crowd)
            bbox = [*(box[:2] * SIDE - sizes / 2).tolist(), *sizes.tolist()]
            annotations.append(
                {"id": len(annotations) + 1, "image_id": entry["id"], "category_id": CATEGORIES[label], "bbox": bbox}
                | {"area": sizes.prod(), "iscrowd": int(is_crowd)}
            )
            for place, weight in ((at, 1), (at + 8, 0.5)):
                head[:4, place] = (
                    box + generator.normal(size=4) * np.tile(box[2:], 2) * 0.04 * (1 + label / 2) * hardness / weight
                )
                head[4:, place] = np.eye(3)[label] * weight * generator.beta(1.5, 2 * hardness)
                image[:, place, 1] = hardness
    categories = [{"id": at, "name": name} for at, name in zip(CATEGORIES, NAMES, strict=True)][::-1]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    return np.uint8(np.rint(pixels.clip(0, 1) * 255)), coco


def arrays(count, seed, **options):
    pixels, coco = draw(count, seed, **options)
    return {"image": np.float32(pixels.transpose(0, 3, 1, 2) / 255)}, coco


def photos(folder, count, seed, **options):
    """The folder of the photos, and the file of their annotations."""
    from PIL import Image

    pixels, coco = draw(count, seed, **options)
    folder.mkdir(parents=True)
    for image, entry in zip(pixels, coco["images"], strict=True):
        Image.fromarray(image).save(folder / entry["file_name"])
    folder.with_suffix(".json").write_text(json.dumps(coco))
    return folder, folder.with_suffix(".json")
