"""Loading a rewritten model as its user will, optimiser and all, and running it once."""

import threading
from typing import Any, Final

import onnxruntime

from onnxdrop.errors import ModelError, SetupError
from onnxdrop.graph.protos import OWN_DOMAINS, node_protos
from onnxdrop.model_io import Model
from onnxdrop.runtime.made_up import OPEN_SIZES, made_up_feeds
from onnxdrop.runtime.unoptimised import first_line, quiet_session

# An export may draw a million samples, and a made-up input may keep a Loop going for ever. A run that has not failed
# by then is stopped, and counts as sound.
_PATIENCE_SECONDS: Final = 5


def try_out(model: Model, source: Model) -> list[str]:
    """Returns notices. A portable model is tried without the library, and then with it.

    Raises:
        ModelError: it fails, and `source`, which it was made from, does not.
    """
    portable = any(function.domain in OWN_DOMAINS for function in model.proto.functions)
    for custom in (False, True) if portable else (_has_own_nodes(model),):
        try:
            tried = _Trial(model, custom)
        except SetupError as error:
            return [f"the file was not tried with the library: {error}"]
        if tried.runs():
            continue
        original = _Trial(source, _has_own_nodes(source))
        if original.session is None:
            return [f"the file was not tried, as onnxruntime does not load the original: {original.failure}"]
        if tried.session is not None and not original.runs():
            return [f"the file was loaded but not run, as the original fails on made-up inputs: {original.failure}"]
        raise ModelError(
            f"onnxruntime {onnxruntime.__version__} {'runs' if tried.session else 'loads'} the original, but not the "
            f"new model, so nothing was written. Try other --sites{', or leave out --portable' * (not custom)}. "
            f"It says: {tried.failure}"
        )
    return []


def _has_own_nodes(model: Model) -> bool:
    return any(node.domain in OWN_DOMAINS for node in node_protos(model.proto))


class _Trial:
    """`session` is None if the model does not load, and `failure` is the first thing that went wrong."""

    def __init__(self, model: Model, custom: bool) -> None:
        self._proto, self.failure = model.proto, ""
        self.session: Any = None
        try:
            self.session = quiet_session(*model.for_runtime(), custom=custom, optimised=True)
        except SetupError:
            raise
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            self.failure = first_line(error)

    def runs(self) -> bool:
        return self.session is not None and any(map(self._runs_at, OPEN_SIZES))

    def _runs_at(self, size: int) -> bool:
        options = onnxruntime.RunOptions()
        timer = threading.Timer(_PATIENCE_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            self.session.run(None, made_up_feeds(self._proto, size, True, {}), options)
        except Exception as error:
            self.failure = self.failure or first_line(error)
            return bool(options.terminate)
        finally:
            timer.cancel()
        return True
