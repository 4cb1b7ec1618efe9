"""Two published detectors as their own packages run them. Those need OpenCV, and so run in a process of their own."""

import json
import os
import subprocess
import sys

import numpy as np

from tests.real_models import CACHE

_PACKAGES = ("ultralytics==8.4.190", "ddddocr==1.6.1", "opencv-python-headless==5.1.0.95", "torchvision==0.29.1")
_FOLDER = CACHE / "detector-packages"
# Ultralytics sends nothing and installs nothing under these.
_QUIET = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}

_ULTRALYTICS = """
import ultralytics
from ultralytics.nn.autobackend import AutoBackend
# Only this imports torchvision, which loads with just one build of PyTorch.
AutoBackend.warmup = lambda *_, **__: None
ultralytics.settings.update(sync=False)
model = ultralytics.YOLO(sys.argv[1], task="detect")
# For an export of any size, it would take 640 and not the size that the model was trained at.
found = [model.predict(path, imgsz=320, verbose=False)[0].boxes.data.tolist() for path in sys.argv[2:]]
"""
_RT_DETR = """
import cv2, types
from ultralytics.models.rtdetr import RTDETRPredictor
predictor = RTDETRPredictor(overrides={"save": False})
predictor.imgsz, predictor.model = (int(sys.argv[1]), int(sys.argv[2])), types.SimpleNamespace(stride=32)
found = [predictor.pre_transform([cv2.imread(path)])[0][..., ::-1].tolist() for path in sys.argv[3:]]
"""
_DDDDOCR = """
import ddddocr
reader = ddddocr.DdddOcr(det=True, ocr=False, show_ad=False)
found = [reader.detection(open(path, "rb").read()) for path in sys.argv[1:]]
"""


def _run(program, work, *arguments):
    if not _FOLDER.exists():
        partial = _FOLDER.with_suffix(f".{os.getpid()}")
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", partial, *_PACKAGES], check=True
        )
        partial.replace(_FOLDER)
    text = f"import json, sys\n{program}\nprint(json.dumps(found))"
    environment = os.environ | _QUIET | {"PYTHONPATH": str(_FOLDER), "YOLO_CONFIG_DIR": str(work)}
    done = subprocess.run(
        [sys.executable, "-c", text, *arguments], capture_output=True, text=True, cwd=work, env=environment, check=False
    )
    assert not done.returncode, done.stderr
    return list(map(np.array, json.loads(done.stdout.splitlines()[-1])))


def ultralytics(model, photos, work):
    """For each photo, a line of x1, y1, x2, y2, score and class for each object."""
    return _run(_ULTRALYTICS, work, model, *photos)


def rt_detr_pixels(size, photos, work):
    """For each photo, the RGB pixels that Ultralytics gives an RT-DETR."""
    return _run(_RT_DETR, work, *map(str, size), *photos)


def ddddocr(photos, work):
    """For each photo, the corners of its characters from a score of 0.1, cut off to whole pixels."""
    return _run(_DDDDOCR, work, *photos)
