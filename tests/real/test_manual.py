"""The examples that need an extra or a real model. Ray's is in test_ray.py, which has a cluster."""

import shutil
from pathlib import Path

import pytest
import sklearn.datasets

from tests import manual, real_models

HEAVY = {
    page: blocks
    for page in manual.PAGES
    if page.stem != "ray"
    and (blocks := [block for block in manual.examples(page) if manual.NEEDS_EXTRAS.search(block[1])])
}


@pytest.mark.parametrize("page", HEAVY, ids=manual.title)
def test_the_examples_give_what_the_page_shows(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("distilbert.onnx").symlink_to(real_models.distilbert())
    Path("resnet50.onnx").symlink_to(real_models.resnet50())
    for name in ("ner", "squad", "detr") if page.stem == "tasks" else ():
        Path(f"{name}.onnx").symlink_to(getattr(real_models, name)())
    shutil.copy(manual.ROOT / "docs" / "images" / "coffee.jpg", ".")
    Path("photos").mkdir()
    for photo in (Path(sklearn.datasets.__file__).parent / "images").glob("*.jpg"):
        shutil.copy(photo, "photos")
    manual.run(HEAVY[page], cli)
