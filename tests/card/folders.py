"""Small models, among the files that they would be published with."""

import json

import numpy as np

from tests.predict.models import save_model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "query", ":", *map("w{}".format, range(1191))]
CLASSIFIER = {
    "architectures": ["OwnForSequenceClassification"],
    "hidden_size": 8,
    "vocab_size": len(WORDS),
    "id2label": {"0": "no", "1": "maybe", "2": "yes"},
}
IDS = {"input_ids": np.random.default_rng(0).integers(0, len(WORDS), (6, 5))}


def write(folder, **files):
    """`config=...` becomes config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def text_model(folder, width=3, output="out", pooled=True):
    """Token ids to `width` values for each row, or for each token."""
    folder.mkdir(parents=True, exist_ok=True)
    shape = f"[n, {width}]" if pooled else f"[n, length, {width}]"
    signature = f"(int64[n, length] input_ids) => (float{shape} {output})"
    pooling = "a = Constant <value_ints = [1]> () p = ReduceSum <keepdims = 0> (d, a)" if pooled else "p = Identity(d)"
    body = f"e = Gather(table, input_ids) d = Dropout(e, r) {pooling} {output} = MatMul(p, w)"
    return save_model(folder, signature, body, table=(len(WORDS), 8), w=(8, width))


def image_model(folder, classes=3, before="x = Identity(image)", name="image", size="h, w"):
    folder.mkdir(parents=True, exist_ok=True)
    signature = f"(float[n, 3, {size}] {name}) => (float[n, {classes}] out)"
    body = f"{before} c = Conv(x, k) g = GlobalAveragePool(c) f = Flatten(g) d = Dropout(f, r) out = MatMul(d, w)"
    return save_model(folder, signature, body.replace("(image", f"({name}"), k=(8, 3, 3, 3), w=(8, classes))


def with_vocabulary(folder, words=WORDS):
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    return folder
