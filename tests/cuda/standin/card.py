"""Reading and steering the stand-in cards of this process."""

import ctypes
import os
from pathlib import Path

# Environment variables for a child process: how many cards it has, and, if set, that it cannot load cuDNN.
CARDS, NO_CUDNN = "STANDIN_CARDS", "STANDIN_NO_CUDNN"
COUNTS = ("bytes up", "bytes down", "copies down", "captures", "replays", "onnxdrop kernels", "out of memory")


def in_force():
    return "STANDIN_LIBRARIES" in os.environ


class Card:
    def __init__(self):
        # Through this, a test can also call CUDA itself.
        self.library = library = ctypes.CDLL(str(Path(os.environ["STANDIN_LIBRARIES"]).parent / "libstandin.so"))
        library.standin_used.restype = library.standin_peak.restype = ctypes.c_size_t
        library.standin_faults.restype = library.standin_unemulated.restype = ctypes.c_char_p
        library.standin_count.restype = ctypes.c_int64

    @property
    def used(self):
        """The bytes that are allocated now, on all cards."""
        return self.library.standin_used()

    @property
    def peak(self):
        """The most that `used` has been since the last `clear`."""
        return self.library.standin_peak()

    def count(self, name):
        """Since the last `clear`. Copies and kernels count each time that they run, in a replay too."""
        if name not in COUNTS:
            raise ValueError(f"expected one of {COUNTS}, but got {name!r}.")
        return self.library.standin_count(name.encode())

    def unemulated(self):
        """The kernels and library calls since the last `clear` that have no emulation. If any, numbers mean nothing."""
        return self.library.standin_unemulated().decode().splitlines()

    def clear(self):
        """Start the counts, the peak and `unemulated` afresh. Faults stay."""
        self.library.standin_clear()

    def faults(self):
        """What a real card would have refused, or got wrong in silence."""
        return self.library.standin_faults().decode().splitlines()

    def take_faults(self):
        """Return the faults and forget them, for a test that expects some."""
        faults = self.faults()
        self.library.standin_forget_faults()
        return faults

    def limit(self, total_bytes):
        """Set the size of each card."""
        self.library.standin_limit(ctypes.c_size_t(total_bytes))

    def compute(self, enabled):
        """Without it all kernels are skipped, which leaves placement, copies and memory to be seen."""
        self.library.standin_compute(bool(enabled))

    def break_captures(self):
        """Make every capture fail."""
        self.library.standin_break_captures()

    def corrupt_kernels(self):
        """Make onnxdrop's own kernels do nothing, and report success."""
        self.library.standin_corrupt_kernels()

    def restore(self):
        """Undo `limit`, `compute`, `break_captures` and `corrupt_kernels`."""
        self.library.standin_restore()
