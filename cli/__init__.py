"""The onnxdrop command line."""
