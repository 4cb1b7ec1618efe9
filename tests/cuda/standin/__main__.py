"""Run a command, and every Python that it starts, on the stand-ins."""

import argparse
import os
import sys
from pathlib import Path

from tests.cuda.standin import HERE, libraries_in


def prepend(variable, folder):
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cuda.standin", description=__doc__)
    parser.add_argument("folder", type=Path, help="what tests.cuda.standin.build filled")
    parser.add_argument("command", nargs="...")
    arguments = parser.parse_args()
    libraries = libraries_in(arguments.folder.resolve())
    if not arguments.command:
        parser.error("expected a command to run.")
    if not libraries.is_dir():
        parser.error(f"{libraries} is missing. Run: python -m tests.cuda.standin.build {arguments.folder}")
    os.environ["STANDIN_LIBRARIES"] = str(libraries)
    prepend("PYTHONPATH", HERE / "site")
    # So that `python` and `pytest` are those whose onnxruntime chose the libraries.
    prepend("PATH", Path(sys.executable).parent)
    os.execvp(arguments.command[0], arguments.command)


if __name__ == "__main__":
    main()
