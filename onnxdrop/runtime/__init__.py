"""Finding and registering the operator library, and everything else that touches onnxruntime."""
