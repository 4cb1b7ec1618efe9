"""How long work tells its caller that it is moving on."""

from collections.abc import Callable

# Gets the amount that was done since its last call.
Progress = Callable[[float], object]


def no_progress(amount: float) -> None:
    """For a caller who does not watch."""
