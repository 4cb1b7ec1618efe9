"""Monte Carlo inference: planning a run, sampling, and streaming statistics."""
