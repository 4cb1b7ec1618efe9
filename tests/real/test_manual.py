"""The examples that need an extra or a real model. Ray's is in test_ray.py, which has a cluster."""

import re
import shutil
from pathlib import Path

import pytest
import sklearn.datasets

from onnxdrop import model_io
from tests import gallery, letters, manual, real_models
from tests.published import publish

HEAVY = {
    page: blocks
    for page in manual.PAGES
    if page.stem != "ray"
    and (blocks := [block for block in manual.examples(page) if manual.NEEDS_EXTRAS.search(block[1])])
}


@pytest.mark.parametrize("page", HEAVY, ids=manual.title)
def test_the_examples_give_what_the_page_shows(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "".join(text for _, text in HEAVY[page])
    for name in (name for name in manual.FOLDERS if re.search(rf"\b{name}\b", text)):
        model = getattr(real_models, name)()
        publish(Path(name), getattr(real_models, name.upper().removesuffix("50")), model)
        Path(f"{name}.onnx").symlink_to(model)
    if "yolox" in text:
        Path("yolox.onnx").symlink_to(gallery.fetch("common_det.onnx"))
        letters.draw(Path("pages"), 40, 0)
        letters.draw(Path("new"), 20, 1)
    # A first fetch shows its progress.
    model_io.load(real_models.MINILM)
    shutil.copy(manual.ROOT / "docs" / "images" / "coffee.jpg", ".")
    Path("photos").mkdir()
    for photo in (Path(sklearn.datasets.__file__).parent / "images").glob("*.jpg"):
        shutil.copy(photo, "photos")
    manual.run(HEAVY[page], cli)
