"""Speed and memory, each beside its peers in the same run. Run one with `python -m benchmarks.NAME`."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
