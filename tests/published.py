"""Folders as models are published: a real export, among its own repository's files. Treat them as read-only."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import real_models, torch_export

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TIMM = "timm/resnet18.a1_in1k"
_VISION = ("timm==1.0.32", "torchvision==0.28.0")
# torchvision's compiled operators need PyTorch's CUDA build. It loads without them, once their names exist.
_WITHOUT_OPERATORS = """
import torch
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
"""


def publish(folder, repository, model, place="onnx/model.onnx"):
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt"]
    snapshot = Path(snapshot_download(repository, allow_patterns=patterns))
    for file in (file for pattern in patterns for file in snapshot.rglob(pattern)):
        (copy := folder / file.relative_to(snapshot)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    (folder / place).parent.mkdir(exist_ok=True)
    (folder / place).symlink_to(model)
    return folder


def reranker():
    """input_ids, attention_mask, token_type_ids: int64 [batch, length] -> logits [batch, 1]."""

    def write(path):
        import torch
        from transformers import AutoModelForSequenceClassification

        class Scorer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = AutoModelForSequenceClassification.from_pretrained(RERANKER, attn_implementation="eager")

            def forward(self, input_ids, attention_mask, token_type_ids):
                return self.model(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids).logits

        ids, mask = torch.arange(21).reshape(3, 7), torch.ones(3, 7, dtype=torch.int64)
        mask[1, 5:] = 0
        examples = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        torch_export.export(Scorer(), examples, "logits", path, axes={0: "batch", 1: "length"})

    return real_models._cached("reranker", write)


def with_timm(code, *arguments):
    """Run code that imports timm. It has a process of its own, as torchvision changes what transformers does."""
    from filelock import FileLock

    packages = real_models.CACHE / "-".join(_VISION).replace("==", "-")
    real_models.CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{packages}.lock"), tempfile.TemporaryDirectory(dir=real_models.CACHE) as work:
        if not packages.exists():
            install = ["install", "--quiet", "--no-deps", "--target", f"{work}/packages", *_VISION]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
            Path(work, "packages").replace(packages)
    environment = os.environ | {"PYTHONPATH": str(packages)}
    command = [sys.executable, "-W", "ignore", "-c", _WITHOUT_OPERATORS + code, *map(str, arguments)]
    subprocess.run(command, check=True, env=environment)


def timm_resnet():
    """input: float32 [batch, 3, height, width] -> output [batch, 1000], named as timm's own exporter names them."""
    code = f"""
import sys, timm
net = timm.create_model("hf_hub:{TIMM}", pretrained=True).eval()
axes = {{"input": {{0: "batch", 2: "height", 3: "width"}}, "output": {{0: "batch"}}}}
names = {{"input_names": ["input"], "output_names": ["output"]}}
torch.onnx.export(net, torch.zeros(2, 3, 224, 224), sys.argv[1], dynamo=False, dynamic_axes=axes, **names)
"""
    return real_models._cached("timm-resnet18", lambda path: with_timm(code, path))
