"""Views and analyses of ONNX graphs, for the passes to build on."""
