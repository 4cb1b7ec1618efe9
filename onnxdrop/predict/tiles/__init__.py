"""Running images that are too large for one pass, or for the model, in overlapping tiles."""
