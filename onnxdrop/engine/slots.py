"""The buffers that a GPU keeps from one chunk of rows to the next, within a budget for all shapes together."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Final

from onnxdrop.runtime.providers import Device, replay_problem
from onnxdrop.runtime.resident import Bound, Resident

# They take at most this part of the memory that is free without them.
_SHARE: Final = 4
_MOST_BYTES: Final = 1 << 31
_MOST_SLOTS: Final = 256
# onnxruntime frees a captured graph only with its session.
_MOST_CAPTURES: Final = 64


@dataclass
class Slot:
    """Buffers that never move, and two bindings of the step on them: one starts the sums, and one adds to them.

    Attributes:
        problem: why its steps are not replayed, if that is a matter of this slot alone.
        is_busy: a run is under way in it. Its `progress` may start another.
    """

    inputs: dict[str, Resident]
    outputs: dict[str, Any]
    start: Bound
    add: Bound
    problem: str | None = None
    is_busy: bool = False

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.inputs.values(), *self.outputs.values()))


class Slots:
    """Those of all the executors that share some sessions. The one that was used longest ago goes first.

    Attributes:
        problem: why no graph of these sessions is replayed. What spoils one may have spoilt those before it.
    """

    def __init__(self, device: Device) -> None:
        self._device, self.problem = device, replay_problem()
        self._slots: dict[Hashable, Slot] = {}
        self._captures = 0

    def find(self, key: Hashable) -> Slot | None:
        if slot := self._slots.pop(key, None):
            self._slots[key] = slot
        return None if slot is None or slot.is_busy else slot

    def keep(self, key: Hashable, slot: Slot) -> None:
        """It stays until the next one comes, even if it passes the budget by itself."""
        self._slots[key] = slot
        held = sum(each.nbytes for each in self._slots.values())
        budget = min((held + self._device.free_bytes()) // _SHARE, _MOST_BYTES)
        while len(self._slots) > 1 and (held > budget or len(self._slots) > _MOST_SLOTS):
            held -= self._slots.pop(next(iter(self._slots))).nbytes

    def count_capture(self) -> str | None:
        """Or say why there is to be no further one."""
        self._captures += 1
        return f"{_MOST_CAPTURES} other shapes have their graphs" if self._captures > _MOST_CAPTURES else None

    def clear(self) -> None:
        self._slots.clear()
