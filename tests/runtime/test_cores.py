import os
import subprocess
import sys

import pytest

from tests.predict.models import DIGITS

CONFINED = """
import os, sys
os.sched_setaffinity(0, {int(sys.argv[2])})
import numpy, onnxdrop
mc = onnxdrop.MonteCarlo(sys.argv[1])
mc.run({"x": numpy.ones((3, 64), "f")})
print(*set().union(*(os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task"))))
"""


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() == 1, reason="needs Linux and several cores")
def test_a_process_that_is_confined_to_one_core_stays_there():
    core = str(min(os.sched_getaffinity(0)))
    assert subprocess.check_output([sys.executable, "-c", CONFINED, DIGITS, core], text=True).split() == [core]
