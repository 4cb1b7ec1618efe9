"""Checks of the installation. Whatever they examine may be broken, so they import it late."""

import importlib
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Final, Literal

from onnxdrop.errors import SetupError
from onnxdrop.runtime import library

_PACKAGES: Final = ("numpy", "onnx", "onnx_graphsurgeon", "onnxruntime")


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "note", "problem"]
    """A note is about something that only some uses need."""
    found: str
    fix: str | None = None


def diagnose(device: str = "auto") -> list[Check]:
    """With the device "cpu" CUDA is left alone, with "auto" its absence is a note, and with "cuda" a problem."""
    library.check_device(device)
    checks = [
        Check("onnxdrop", "ok", metadata.version("onnxdrop")),
        Check("python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *map(_package, _PACKAGES),
        *_libraries(),
    ]
    if all(check.status != "problem" for check in checks):
        checks.extend(_devices(device))
    return checks


def _package(name: str) -> Check:
    # The builds of onnxruntime all write one folder.
    builds = _runtime_builds() if name == "onnxruntime" else []
    wanted = "onnxruntime-gpu" if "onnxruntime-gpu" in builds else builds[0] if builds else name.replace("_", "-")
    reinstall = f"Run `pip uninstall {' '.join(builds or [wanted])}`, then `pip install {wanted}`."
    try:
        version = importlib.import_module(name).__version__
    except Exception as error:  # A half-installed package can raise anything.
        return Check(name, "problem", f"cannot be imported: {error}", reinstall)
    if len(builds) > 1:
        return Check(name, "problem", f"{version}, but {' and '.join(builds)} have overwritten each other", reinstall)
    if (oldest := _floor(name)) and _numbers(version) < _numbers(oldest):
        return Check(name, "problem", f"{version}, older than {oldest}", f"Run `pip install --upgrade {wanted}`.")
    return Check(name, "ok", f"{version} ({builds[0]})" if builds else version)


def _floor(name: str) -> str | None:
    """The oldest version that onnxdrop's own requirements allow."""
    for requirement in metadata.requires("onnxdrop") or ():
        if (match := re.match(r"([\w-]+)>=([\d.]+)", requirement)) and match[1].replace("-", "_") == name:
            return match[2]
    return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _runtime_builds() -> list[str]:
    names = {
        each.name.lower().replace("_", "-")
        for each in metadata.distributions()
        if (each.name or "").lower().startswith("onnxruntime")
        and any(str(file) == "onnxruntime/__init__.py" for file in each.files or ())
    }
    return sorted(names)


def _libraries() -> Iterator[Check]:
    for device in ("cpu", "cuda"):
        name, path, fix = f"{device} library", library.find_library(device), library.REMEDIES[device]
        if path is None:
            yield Check(name, "problem" if device == "cpu" else "note", "not built", fix)
            continue
        try:
            instruction_set = library.instruction_set(path)
        except (OSError, AttributeError) as error:
            yield Check(name, "problem", f"cannot be loaded: {error}", fix)
            continue
        yield Check(name, "ok", str(path))
        if device == "cpu":
            yield _instruction_set(instruction_set)


def _instruction_set(chosen: str | None) -> Check:
    name, asked = "instruction set", os.environ.get("ONNXDROP_ISA")
    if chosen is None:
        return Check(name, "problem", f"ONNXDROP_ISA is {asked!r}, which this processor cannot run", "Unset it.")
    if asked:
        return Check(name, "note", f"{chosen}, forced by ONNXDROP_ISA", "Unset it to use the best.")
    return Check(name, "ok", chosen)


def _devices(device: str) -> Iterator[Check]:
    import onnxruntime

    from onnxdrop.runtime import kernel_check, providers

    yield Check("providers", "ok", ", ".join(onnxruntime.get_available_providers()))
    yield _self_test()
    if device == "cpu":
        return
    index = int(device.partition(":")[2] or 0)
    if problem := providers.cuda_problem(index):
        found, _, fix = problem.partition(". ")
        yield Check("cuda", "note" if device == "auto" else "problem", found, fix or None)
        return
    try:
        for domain in kernel_check.DOMAINS:
            kernel_check.check_kernels(domain, index)
    except SetupError as error:
        found, _, fix = str(error).partition(". ")
        yield Check("cuda", "problem", found, fix)
    else:
        yield Check("cuda", "ok", "every kernel matches the CPU's")


def _self_test() -> Check:
    import numpy as np
    from onnx import helper

    from onnxdrop import ops
    from onnxdrop.reference.dropout import dropout
    from onnxdrop.runtime.session import InferenceSession

    x, keys = np.arange(1, 2001, dtype=np.float32).reshape(2, 1000), np.arange(8, dtype=np.int64).reshape(2, 4)
    feeds: dict[str, Any] = {"x": x, "ratio": np.array(0.25, np.float32), "keys": keys, "active": np.array(True)}
    *inputs, output = (
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for key, value in {**feeds, "y": x}.items()
    )
    graph = helper.make_graph([ops.dropout("x", "ratio", "keys", "active", "y")], "doctor", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18), ops.opset_import()], ir_version=8)
    try:
        (y,) = InferenceSession(model.SerializeToString()).run(None, feeds)
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        return Check("cpu", "problem", f"Dropout does not run: {error}", library.REMEDIES["cpu"])
    if not np.array_equal(y, dropout(x, 0.25, keys, True)):
        return Check("cpu", "problem", "Dropout differs from its definition", "Reinstall without CXXFLAGS.")
    return Check("cpu", "ok", "Dropout matches its definition")
