"""A progress bar on stderr, for runs that last long enough to need one."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_DELAY_SECONDS = 0.5


@contextlib.contextmanager
def progress_bar(total: float, label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds finished rows. Nothing is drawn unless stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda rows: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=5,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=total)
    timer = threading.Timer(_DELAY_SECONDS, bar.start)
    timer.start()
    try:
        yield lambda rows: bar.advance(task, rows)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
