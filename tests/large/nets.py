"""Small nets for images of any size, and pictures for them."""

import numpy as np
import onnx
from scipy.ndimage import gaussian_filter

from tests.calibration.examples import build

_UNET = """net (float[batch, 3, {size}] image) => (float[batch, {classes}, rows, columns] {output}) {{
    a0 = Conv<pads=[1,1,1,1]>(image, w0) a = Relu(a0)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) b0 = Conv<pads=[1,1,1,1]>(p, w1) b = Relu(b0)
    q = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b) c0 = Conv<pads=[1,1,1,1]>(q, w2) c = Relu(c0)
    u = ConvTranspose<strides=[2,2]>(c, up1) j = Concat<axis=1>(b, u) d0 = Conv<pads=[1,1,1,1]>(j, w3) d = Relu(d0)
    v = ConvTranspose<strides=[2,2]>(d, up0) k = Concat<axis=1>(a, v) {dropout} {output} = Conv<pads=[1,1,1,1]>(e, w4)
}}"""


def weights(**shapes):
    random = np.random.default_rng(0)
    return {name: random.normal(0, 1.5 / np.sqrt(np.prod(shape[1:])), shape) for name, shape in shapes.items()}


def unet(size="height, width", classes=3, output="logits", own_dropout=False):
    """Its stride is 4. It gets channel dropout, unless it has its own, which is by element."""
    dropout = "e = Dropout(k, ratio)" if own_dropout else "e = Identity(k)"
    inner = {"w1": (8, 8, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 16, 3, 3), "up0": (8, 8, 2, 2), "up1": (8, 8, 2, 2)}
    found = weights(w0=(8, 3, 3, 3), **inner, w4=(classes, 16, 3, 3)) | ({"ratio": 0.2} if own_dropout else {})
    return build(_UNET.format(size=size, classes=classes, output=output, dropout=dropout), **found)


def saved(model, folder):
    onnx.save(model, path := folder / "net.onnx")
    return path


def pictures(count, height, width, seed=0):
    """float32 [count, 3, height, width], with blobs a few pixels wide."""
    noise = np.random.default_rng(seed).normal(size=(count, 3, height, width))
    return np.float32(8 * gaussian_filter(noise, (0, 0, 2, 2)))
