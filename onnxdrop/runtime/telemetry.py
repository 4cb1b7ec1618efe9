"""Keeping onnxruntime from reporting on users' models."""

import os

import onnxruntime


def turn_off_telemetry() -> None:
    """Call it before a session is made. The variable that `onnxdrop` sets is too late for a runtime imported first."""
    if os.environ.get("ORT_DISABLE_TELEMETRY") != "0":
        onnxruntime.disable_telemetry_events()
