"""Timing and memory measurement that every benchmark shares."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

# Seconds for one contestant's spinning threads to go to sleep before the next starts. Two pools spin for over 0.1 s.
REST = 0.3

# A child inherits its parent's peak memory, so a small process stands between the benchmark and the command.
_METER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def race(
    runners: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    least: float = 0.02,
    rest: float = 0.0,
    warm: bool = True,
) -> dict[str, float]:
    """Median seconds a call. The runners take turns, so that a noisy machine slows all of them alike.

    Each is warmed up, then repeated until a turn lasts `least` seconds. `rest` seconds pass before each turn, in which
    the previous runner's spinning threads can go to sleep. Without `warm`, a turn is one call, and the first counts.
    """
    repeats = dict.fromkeys(runners, 1)
    for name, run in runners.items() if warm else ():
        seconds = _time(run, 1)
        repeats[name] = 1 if seconds > 10 * least else max(1, round(least / max(_time(run, 1), 1e-7)))
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(rest)
            times[name].append(_time(run, repeats[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def run_measured(command: Sequence[object]) -> tuple[float, int]:
    """Wall seconds and peak resident bytes of a command, which must succeed."""
    meter = subprocess.run([sys.executable, "-c", _METER, *map(str, command)], capture_output=True, text=True)
    if meter.returncode:
        raise RuntimeError(f"{command} failed:\n{meter.stderr}")
    seconds, peak = meter.stdout.split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def _time(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats
