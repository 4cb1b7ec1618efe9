"""onnxruntime's session, with the operator library registered."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import Any

import onnxruntime

from onnxdrop.runtime import library
from onnxdrop.runtime.providers import CPU, CUDA, require_cuda_provider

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
        if on_cuda:
            require_cuda_provider(index=index)
            kwargs.setdefault("enable_fallback", False)
        library.register(options, "cuda" if on_cuda else None)
        super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)
        _SESSIONS.add(self)
        if on_cuda:
            self.disable_fallback()
            require_cuda_provider(self.get_providers(), index)
