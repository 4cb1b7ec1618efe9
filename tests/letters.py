"""Pages of scattered letters and COCO's annotations of them, for a detector of characters."""

import json

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def draw(folder, count, seed):
    """Write the folder, and a .json file of its name beside it."""
    generator, images, annotations = np.random.default_rng(seed), [], []
    folder.mkdir()
    for number in range(count):
        page = Image.new("RGB", (480, 240), tuple(generator.integers(150, 256, 3).tolist()))
        pen = ImageDraw.Draw(page)
        for column in generator.permutation(4)[: generator.integers(1, 4)].tolist():
            place = (120 * column + int(generator.integers(5, 40)), int(generator.integers(5, 140)))
            letter, font = generator.choice(list("ABDGHKMNRW")), ImageFont.load_default(int(generator.integers(55, 85)))
            pen.text(place, letter, tuple(generator.integers(0, 150, 3).tolist()), font)
            left, top, right, bottom = pen.textbbox(place, letter, font)
            bbox = [left, top, right - left, bottom - top]
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": 1, "bbox": bbox})
        page.save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 480, "height": 240})
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "letter"}]}
    folder.with_suffix(".json").write_text(json.dumps(coco))
