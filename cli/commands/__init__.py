"""One file a command: `mc_infer.py` holds the function `command` behind `onnxdrop mc-infer`.

Each file imports NumPy, onnx and onnxruntime inside its function, so that `--help` starts at once.
"""
