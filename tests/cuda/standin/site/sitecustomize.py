"""Puts the stand-ins in force. Python imports this as it starts, because the runner puts this folder on PYTHONPATH."""

import ctypes
import os
import sys
from pathlib import Path


class PackageExtender:
    """Puts a folder first in `onnxdrop.__path__`, where onnxdrop looks for its libraries, however it is installed."""

    def __init__(self, folder):
        self.folder = folder

    def find_spec(self, name, path=None, target=None):
        if name != "onnxdrop":
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                spec.submodule_search_locations.insert(0, str(self.folder))
                return spec
        return None


def install(libraries):
    # The loader takes a library that is already loaded under the name it wants, so these win over any real ones.
    for library in libraries.glob("lib*.so.*"):
        if not (library.name.startswith("libcudnn") and os.environ.get("STANDIN_NO_CUDNN")):
            ctypes.CDLL(str(library))
    sys.meta_path.insert(0, PackageExtender(libraries.parent / "package"))


if "STANDIN_LIBRARIES" in os.environ:
    install(Path(os.environ["STANDIN_LIBRARIES"]))
