"""Monte Carlo inference beside the ways in which people do it without onnxdrop."""
