"""onnxruntime's session, with the operator library registered."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Final

import onnxruntime
from google.protobuf.message import DecodeError
from onnx import ModelProto

from onnxdrop import model_io, schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.protos import node_protos
from onnxdrop.runtime import library
from onnxdrop.runtime.kernel_check import DOMAINS, check_kernels
from onnxdrop.runtime.providers import CPU, CUDA, require_cuda_provider, without_warnings
from onnxdrop.runtime.telemetry import turn_off_telemetry

_DISABLED: Final = "optimization.disable_specified_optimizers"
_DELETES_DROPOUT: Final = "EliminateDropout"
_SESSIONS: "weakref.WeakSet[InferenceSession]" = weakref.WeakSet()


def _abandon_sessions() -> None:
    """A forked child has none of a session's threads, and freeing the session would wait for them for ever."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession`, able to run onnxdrop's operators.

    The library is registered on `sess_options`, which may be used again. Without `providers` the session runs on the
    CPU. Asking for CUDA where it does not come up raises `SetupError`, where onnxruntime would fall back to the CPU.
    A standard Dropout follows its `training_mode`, where onnxruntime would delete it.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        options = onnxruntime.SessionOptions() if sess_options is None else sess_options
        # Newer runtimes can hold providers in the options.
        if not providers and not getattr(options, "has_providers", bool)():
            providers = [CPU]
        given = {str(name): each for name, each in zip(providers or (), provider_options or (), strict=False)}
        given |= dict(entry if isinstance(entry, tuple) else (entry, given.get(entry, {})) for entry in providers or ())
        on_cuda, index = CUDA in given, int(given.get(CUDA, {}).get("device_id", 0))
        proto = _graph_of(path_or_bytes)
        if on_cuda:
            require_cuda_provider(index=index)
            kwargs.setdefault("enable_fallback", False)
            for domain in _domains_in(path_or_bytes, proto):
                check_kernels(domain, index)
        library.register(options, "cuda" if on_cuda else None)
        if proto is not None and _may_drop(proto):
            _keep_dropout(options, kwargs.pop("disabled_optimizers", None) or ())
        turn_off_telemetry()
        with without_warnings(list(given.items())):
            super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)
        _SESSIONS.add(self)
        if on_cuda:
            self.disable_fallback()
            require_cuda_provider(self.get_providers(), index)


def _graph_of(model: str | bytes | os.PathLike[str]) -> ModelProto | None:
    """None if it cannot be read, or if its bytes show that it has no Dropout."""
    if isinstance(model, bytes) and schema.DROPOUT.encode() not in model:
        return None
    try:
        return ModelProto.FromString(model) if isinstance(model, bytes) else model_io.load(model).proto
    except (ModelError, DecodeError):
        # onnxruntime reads formats of its own too, and has its own words for a damaged file.
        return None


def _domains_in(model: str | bytes | os.PathLike[str], proto: ModelProto | None) -> list[str]:
    """Those of onnxdrop's that the model may use."""
    if isinstance(model, bytes):
        return [domain for domain in DOMAINS if domain.encode() in model]
    return list(DOMAINS) if proto is None else [each.domain for each in proto.opset_import if each.domain in DOMAINS]


def _may_drop(proto: ModelProto) -> bool:
    """Whether a standard Dropout has a `training_mode`. The others are best deleted, as they prevent fusions."""
    dropouts = (node for node in node_protos(proto) if node.op_type == schema.DROPOUT)
    return any(node.domain in schema.STANDARD_DOMAINS and any(node.input[2:]) for node in dropouts)


def _keep_dropout(options: Any, also_disabled: Iterable[str]) -> None:
    """An entry of the options outlasts `set_providers`, unlike the argument `disabled_optimizers`, which hides it."""
    before: list[str] = []
    with contextlib.suppress(RuntimeError):
        before = options.get_session_config_entry(_DISABLED).split(";")
    if added := [name for name in (*also_disabled, _DELETES_DROPOUT) if name not in before]:
        options.add_session_config_entry(_DISABLED, ";".join(before + added))
