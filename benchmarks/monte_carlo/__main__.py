"""Monte Carlo inference beside its peers. Needs the extras `test` and `real`.

python -m benchmarks.monte_carlo --sst2 sst2-dev.tsv   # everything
python -m benchmarks.monte_carlo digits memory         # some cases
"""

import argparse
from pathlib import Path

from benchmarks.monte_carlo import adaptive, corners, memory, shortcuts, speed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
cases = {
    "vgg": speed.vgg,
    "resnet": speed.resnet,
    "distilbert": speed.distilbert,
    "digits": speed.digits,
    "segmentation": lambda: (speed.segmentation(128), speed.segmentation(500)),
    "fallbacks": corners.fallbacks,
    "decoder": corners.merged_decoder,
    "starting": corners.starting,
    "memory": memory.memory,
    "adaptive": lambda: adaptive.sst2(given.sst2, given.rows),
    "int8": lambda: shortcuts.int8(given.sst2),
    "cheapest": lambda: shortcuts.cheapest(given.sst2, given.rows),
}
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(cases)}; by default all")
parser.add_argument("--sst2", type=Path, metavar="TSV", help="SST-2's development set, for the last three cases")
parser.add_argument("--rows", type=int, help="use only this many of its rows")
given = parser.parse_args()
for name in given.cases:
    if name not in cases:
        parser.error(f"there is no case {name!r}")
for name in given.cases or cases:
    if name in ("adaptive", "int8", "cheapest") and given.sst2 is None:
        print(f"The case {name} was not measured: it needs --sst2.")
    else:
        cases[name]()
