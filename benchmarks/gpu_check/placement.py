"""Which provider runs onnxdrop's own nodes, from onnxruntime's profile of the engine's sessions."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import onnx

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.runtime import runner

from .compare import MismatchError

_MARK = "ours/"


class Placed(NamedTuple):
    name: str
    op_type: str
    provider: str


@dataclass
class Placement:
    nodes: set[Placed] = field(default_factory=set)

    @property
    def copies(self) -> int:
        """The nodes that copy between the host and the device."""
        return sum(node.op_type.startswith("Memcpy") for node in self.nodes)

    def require(self, provider: str) -> None:
        ours = [node for node in self.nodes if node.name.startswith(_MARK)]
        if missing := {schema.DROPOUT, schema.ACCUMULATE, schema.STATISTICS, "Add"} - {node.op_type for node in ours}:
            raise MismatchError(f"the profile shows no {', '.join(sorted(missing))} of onnxdrop's")
        if strays := sorted({f"{node.op_type} on {node.provider}" for node in ours if node.provider != provider}):
            raise MismatchError(f"onnxdrop's nodes should run on {provider}, but there is {', '.join(strays)}")


@contextlib.contextmanager
def profiled(folder: Path) -> Iterator[Placement]:
    """Profiles the sessions that the engine opens in the block, until it ends. The result is filled then."""
    placement, sessions, load = Placement(), [], runner.InferenceSession

    def load_profiled(data: bytes, options: Any, *others: Any, **named: Any) -> Any:
        model = onnx.load_from_string(data)
        nodes = list(model.graph.node)
        keys = {node.output[0] for node in flow.needed(nodes, [schema.KEYS])}
        for node in nodes:
            if node.domain.startswith(schema.DOMAIN) or node.output[0] in keys:
                node.name = _MARK + node.output[0]
        options.enable_profiling, options.profile_file_prefix = True, str(folder / f"profile{len(sessions)}")
        sessions.append(load(model.SerializeToString(), options, *others, **named))
        return sessions[-1]

    with mock.patch.object(runner, "InferenceSession", load_profiled):
        yield placement
    for session in sessions:
        for event in json.loads(Path(session.end_profiling()).read_text()):
            if provider := event.get("args", {}).get("provider"):
                placement.nodes.add(Placed(event["name"], event["args"]["op_name"], provider))
    sessions.clear()
