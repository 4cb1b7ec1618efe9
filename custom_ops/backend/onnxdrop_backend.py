"""The build backend: scikit-build-core, with nvcc from PyPI where the CUDA library is wanted and the machine has none.

It is wanted where there is an NVIDIA driver, or ONNXDROP_CUDA is ON. In every other case CMake decides alone, as it
does when the user names a compiler, and on platforms for which PyPI has no nvcc that CMake can use.
"""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Final

from scikit_build_core import build

TOOLKIT: Final = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
TOOLKIT_MAJOR: Final = 13
TOOLKIT_DRIVER: Final = 580
OLDEST_MAJOR: Final = 12
DEFAULT_CUDA_HOME: Final = "/usr/local/cuda"
SOURCES: Final = Path(__file__).parents[1]

ConfigSettings = dict[str, str | list[str]] | None

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable


def get_requires_for_build_wheel(config_settings: ConfigSettings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_requirements(config_settings)]


def get_requires_for_build_editable(config_settings: ConfigSettings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_requirements(config_settings)]


def build_wheel(
    wheel_directory: str, config_settings: ConfigSettings = None, metadata_directory: str | None = None
) -> str:
    _pass_choice_to_cmake(config_settings)
    return str(build.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: ConfigSettings = None, metadata_directory: str | None = None
) -> str:
    _pass_choice_to_cmake(config_settings)
    return str(build.build_editable(wheel_directory, config_settings, metadata_directory))


@dataclass(frozen=True)
class _Choice:
    """At most one field is set. With none, CMake decides."""

    machine_nvcc: str | None = None
    from_pypi: bool = False
    reason_to_skip: str | None = None


def _requirements(config: ConfigSettings) -> list[str]:
    return [TOOLKIT] if _choose(config).from_pypi else []


def _pass_choice_to_cmake(config: ConfigSettings) -> None:
    # Each hook runs in a process of its own, so the choice is made again.
    choice = _choose(config)
    if choice.reason_to_skip:
        print(f"Not building onnxdrop's CUDA library: {choice.reason_to_skip}", flush=True)
        os.environ["ONNXDROP_CUDA"] = "OFF"
    elif choice.machine_nvcc:
        os.environ["CUDACXX"] = choice.machine_nvcc
    elif choice.from_pypi and (nvcc := _pypi_nvcc()):
        os.environ["CUDACXX"] = nvcc


def _choose(config: ConfigSettings) -> _Choice:
    mode = (_setting(config, "ONNXDROP_CUDA", variable="ONNXDROP_CUDA") or "AUTO").upper()
    if mode not in ("AUTO", "ON") or _setting(config, "CMAKE_CUDA_COMPILER", variable="CUDACXX") or not _has_wheels():
        return _Choice()
    driver_major = _driver_major()
    if driver_major is None and mode == "AUTO":
        return _Choice()
    for nvcc in _machine_compilers():
        if _is_usable(nvcc, driver_major, config):
            return _Choice(machine_nvcc=nvcc)
    if driver_major is None or driver_major >= TOOLKIT_MAJOR:
        return _Choice(from_pypi=True)
    reason = (
        f"the NVIDIA driver runs nothing newer than CUDA {driver_major}, and no working nvcc for it was found. "
        f"Update the driver to version {TOOLKIT_DRIVER} or later. To build for another machine, name nvcc in CUDACXX."
    )
    if mode == "ON":
        raise SystemExit(f"error: ONNXDROP_CUDA is ON, but {reason}")
    return _Choice(reason_to_skip=reason)


def _setting(config: ConfigSettings, name: str, *, variable: str) -> str:
    """As CMake will see it: a definition, in any form that scikit-build-core takes, or else an environment variable."""
    arguments = [os.environ.get(each, "") for each in ("SKBUILD_CMAKE_DEFINE", "SKBUILD_CMAKE_ARGS", "CMAKE_ARGS")]
    for key, value in (config or {}).items():
        arguments.append(f"{key}={value if isinstance(value, str) else ' '.join(value)}")
    values: list[str] = re.findall(rf"{name}(?::\w+)?=[\"']?([^\s;\"']+)", " ".join(arguments))
    return values[-1] if values else os.environ.get(variable, "")


def _has_wheels() -> bool:
    """Those for Windows are of no use, since CMake builds there through the toolkit's Visual Studio integration."""
    is_glibc = platform.system() == "Linux" and platform.libc_ver()[0] == "glibc"
    return is_glibc and platform.machine() in ("x86_64", "aarch64")


def _driver_major() -> int | None:
    """The newest major version of CUDA that the driver runs. Asking for it needs no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    # The toolkit's stub of the driver loads too, but answers with an error.
    if driver.cuDriverGetVersion(ctypes.pointer(version)):
        return None
    return version.value // 1000


def _machine_compilers() -> list[str]:
    """In the order of cuda/CMakeLists.txt, which stops at the first even if it is of no use."""
    homes = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), DEFAULT_CUDA_HOME]
    found = [shutil.which("nvcc"), *(shutil.which(Path(home, "bin", "nvcc")) for home in homes if home)]
    return [os.path.abspath(nvcc) for nvcc in found if nvcc]


def _is_usable(nvcc: str, driver_major: int | None, config: ConfigSettings) -> bool:
    release = re.search(r"release (\d+)\.", _output_of([nvcc, "--version"]) or "")
    if release is None or int(release[1]) < OLDEST_MAJOR:
        return False
    if driver_major is not None and int(release[1]) > driver_major:
        return False
    # A toolkit that is older than the host's compiler answers, and then compiles nothing.
    command = [nvcc, "-std=c++17", "-arch=sm_75", f"-I{SOURCES}", *shlex.split(os.environ.get("CUDAFLAGS", ""))]
    if host_compiler := _setting(config, "CMAKE_CUDA_HOST_COMPILER", variable="CUDAHOSTCXX"):
        command.append(f"-ccbin={host_compiler}")
    with tempfile.TemporaryDirectory() as folder:
        return _output_of([*command, "-c", str(SOURCES / "cuda" / "seed.cu"), "-o", f"{folder}/seed.o"]) is not None


def _output_of(command: list[str]) -> str | None:
    """None if the command fails."""
    try:
        return subprocess.run(command, capture_output=True, check=True, text=True, errors="replace").stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def _pypi_nvcc() -> str | None:
    try:
        package = metadata.distribution("nvidia-cuda-nvcc")
    except metadata.PackageNotFoundError:
        print(f"A build without isolation fetches no nvcc. Run `pip install '{TOOLKIT}'` first.", file=sys.stderr)
        return None
    return str(package.locate_file(f"nvidia/cu{TOOLKIT_MAJOR}/bin/nvcc"))
