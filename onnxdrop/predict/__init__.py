"""The predictor, the one loop that takes rows through it, and the public ways into that loop."""
