"""Which nvcc a build uses, and when it downloads one. `.ci/checks/cuda-from-pypi.sh` does the real build."""

import ctypes
import importlib.util
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the compilers here are shell scripts")

BACKEND = Path(__file__).parents[1] / "custom_ops" / "backend" / "onnxdrop_backend.py"
OLD_DRIVER, NEW_DRIVER = 12090, 13000


class Machine:
    """Linux with neither a driver nor a toolkit, until a test adds them."""

    def __init__(self, folder, hook, monkeypatch):
        self.folder, self.hook, self.monkeypatch = folder, hook, monkeypatch
        self.scikit_build = mock.Mock(**{f"get_requires_for_build_{hook}.return_value": ["ninja"]})
        monkeypatch.setitem(sys.modules, "scikit_build_core", SimpleNamespace(build=self.scikit_build))
        # make takes any new file in custom_ops as a reason to build again.
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        spec = importlib.util.spec_from_file_location(BACKEND.stem, BACKEND)
        self.backend = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.backend)
        self.backend.DEFAULT_CUDA_HOME = str(folder / "default")
        self.pypi_nvcc = str(folder / "nvidia/cu13/bin/nvcc")
        monkeypatch.setattr(metadata, "distribution", lambda name: metadata.Distribution.at(folder / name))
        monkeypatch.setattr(ctypes, "CDLL", mock.Mock(side_effect=OSError))
        self.set_platform("Linux", "x86_64", "glibc")

    def set_platform(self, system, processor, libc):
        self.monkeypatch.setattr(platform, "system", lambda: system)
        self.monkeypatch.setattr(platform, "machine", lambda: processor)
        self.monkeypatch.setattr(platform, "libc_ver", lambda: (libc, ""))

    def add_driver(self, version, status=0):
        def get_version(pointer):
            pointer.contents.value = version
            return status

        self.monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(cuDriverGetVersion=get_version))

    def add_nvcc(self, home, release, compiling="true"):
        nvcc = self.folder / home / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(f'#!/bin/sh\nif [ "$1" = --version ]; then echo "release {release},"; else {compiling}; fi\n')
        nvcc.chmod(0o755)
        return str(nvcc)

    def downloads(self, config=None):
        requirements = getattr(self.backend, f"get_requires_for_build_{self.hook}")(config)
        assert requirements in (["ninja"], ["ninja", self.backend.TOOLKIT])
        return len(requirements) == 2

    def build(self, config=None):
        """The variables that the backend has changed by the time that scikit-build-core runs CMake."""
        before, changed = set(os.environ.items()), {}
        inner = getattr(self.scikit_build, f"build_{self.hook}")
        inner.side_effect = lambda *arguments: changed.update(set(os.environ.items()) - before)
        getattr(self.backend, f"build_{self.hook}")("dist", config, "metadata")
        inner.assert_called_once_with("dist", config, "metadata")
        return changed


@pytest.fixture(params=["wheel", "editable"])
def machine(request, tmp_path):
    environment = {"PATH": str(tmp_path / "path" / "bin"), "CUDA_HOME": str(tmp_path / "home")}
    with mock.patch.dict(os.environ, environment, clear=True), pytest.MonkeyPatch.context() as monkeypatch:
        yield Machine(tmp_path, request.param, monkeypatch)


@pytest.mark.parametrize(
    ("mode", "driver", "downloads"),
    [
        ("", None, False),
        ("", NEW_DRIVER, True),
        ("auto", 14000, True),
        ("ON", None, True),
        ("on", NEW_DRIVER, True),
        ("OFF", None, False),
        ("OFF", OLD_DRIVER, False),
        ("off", NEW_DRIVER, False),
        ("misspelt", NEW_DRIVER, False),
    ],
)
def test_without_a_toolkit(machine, mode, driver, downloads):
    os.environ["ONNXDROP_CUDA"] = mode
    if driver:
        machine.add_driver(driver)
    assert machine.downloads() == downloads
    assert machine.build() == ({"CUDACXX": machine.pypi_nvcc} if downloads else {})


def test_the_stub_of_a_driver_is_no_driver(machine):
    machine.add_driver(NEW_DRIVER, status=34)
    assert not machine.downloads()


@pytest.mark.parametrize("has_toolkit", [False, True])
def test_an_old_driver_gets_no_library_that_it_cannot_run(machine, has_toolkit, capsys):
    machine.add_driver(OLD_DRIVER)
    if has_toolkit:
        machine.add_nvcc("path", "13.0")
    assert not machine.downloads()
    assert machine.build() == {"ONNXDROP_CUDA": "OFF"}
    assert "version 580 or later" in capsys.readouterr().out
    os.environ["ONNXDROP_CUDA"] = "ON"
    with pytest.raises(SystemExit, match=r"nothing newer than CUDA 12.*version 580 or later"):
        machine.downloads()


def test_an_old_driver_gets_the_toolkit_that_suits_it(machine):
    machine.add_driver(OLD_DRIVER)
    machine.add_nvcc("path", "13.0")
    nvcc = machine.add_nvcc("home", "12.4")
    assert machine.build() == {"CUDACXX": nvcc}


@pytest.mark.parametrize("home", ["path", "home", "default"])
def test_a_usable_nvcc_wins(machine, home):
    machine.add_driver(NEW_DRIVER)
    nvcc = machine.add_nvcc(home, "12.0")
    assert not machine.downloads()
    assert machine.build() == {"CUDACXX": nvcc}


@pytest.mark.parametrize(
    ("release", "compiling"), [("11.5", "true"), ("14.0", "true"), ("12.0", "false"), ("", "true")]
)
def test_an_nvcc_of_no_use_is_passed_over(machine, release, compiling):
    machine.add_driver(NEW_DRIVER)
    machine.add_nvcc("path", release, compiling)
    assert machine.downloads()
    assert machine.build() == {"CUDACXX": machine.pypi_nvcc}


def test_an_nvcc_is_tried_with_the_users_host_compiler_and_flags(machine):
    machine.add_driver(NEW_DRIVER)
    machine.add_nvcc("path", "12.0", 'case "$*" in *-lineinfo*-ccbin=g++-12*) ;; *) false ;; esac')
    assert machine.downloads()
    os.environ.update(CUDAHOSTCXX="g++-12", CUDAFLAGS="-lineinfo")
    assert not machine.downloads()


@pytest.mark.parametrize(
    ("environment", "config"),
    [
        ({"CUDACXX": "named"}, None),
        ({}, {"cmake.define.CMAKE_CUDA_COMPILER": "named"}),
        ({"ONNXDROP_CUDA": "ON"}, {"cmake.define.ONNXDROP_CUDA": "OFF"}),
        ({}, {"cmake.args": ["-DONNXDROP_CUDA=OFF", "-GNinja"]}),
        ({"CMAKE_ARGS": "-DONNXDROP_CUDA:STRING=OFF -GNinja"}, None),
        ({"SKBUILD_CMAKE_DEFINE": "ONNXDROP_CUDA=OFF;ONNXDROP_WERROR=ON"}, None),
    ],
)
def test_what_the_user_tells_cmake_stands(machine, environment, config):
    machine.add_driver(NEW_DRIVER)
    os.environ.update(environment)
    assert not machine.downloads(config)
    assert machine.build(config) == {}


@pytest.mark.parametrize(
    ("system", "processor", "libc", "downloads"),
    [
        ("Linux", "aarch64", "glibc", True),
        ("Linux", "ppc64le", "glibc", False),
        ("Linux", "x86_64", "musl", False),
        ("Darwin", "x86_64", "", False),
        ("Windows", "AMD64", "", False),
    ],
)
def test_other_platforms(machine, system, processor, libc, downloads):
    os.environ["ONNXDROP_CUDA"] = "ON"
    machine.set_platform(system, processor, libc)
    assert machine.downloads() == downloads


def test_a_build_without_isolation_says_what_to_install(machine, capsys):
    machine.add_driver(NEW_DRIVER)
    machine.monkeypatch.setattr(metadata, "distribution", mock.Mock(side_effect=metadata.PackageNotFoundError))
    assert machine.build() == {}
    assert machine.backend.TOOLKIT in capsys.readouterr().err
