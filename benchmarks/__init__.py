"""Speed and memory, each beside its peers in the same run. Run one with `python -m benchmarks.NAME`."""
