"""The operators as plug-ins for `onnx.reference`: `ReferenceEvaluator(model, new_ops=OPERATORS)`."""

import secrets
from collections.abc import Callable
from typing import Any

from onnx.reference.op_run import OpRun

from onnxdrop import schema
from onnxdrop.reference import conv, dropout, int8, reducer, window
from onnxdrop.reference.philox import seed_value


def plug_in(domain: str, op_type: str, definition: Callable[..., Any]) -> type[OpRun]:
    """Wrap a function that takes the inputs by position and the attributes by name."""

    def run(_: OpRun, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        result = definition(*inputs, **attributes)
        return result if isinstance(result, tuple) else (result,)

    # The evaluator finds an operator by the name of its class, and would lend Dropout the standard one's schema.
    return type(op_type, (OpRun,), {"op_domain": domain, "op_schema": None, "_run": run})


class Seed(OpRun):
    op_domain = schema.DOMAIN
    _runs = 0

    def _run(self, seed: int = -1) -> tuple[Any, ...]:
        self._runs += 1
        return (seed_value(seed if seed >= 0 else secrets.randbits(63), self._runs - 1),)


OPERATORS: list[type[OpRun]] = [
    plug_in(schema.DOMAIN, schema.DROPOUT, dropout.dropout),
    plug_in(schema.DOMAIN, schema.DROPOUT_GRAD, dropout.dropout_grad),
    plug_in(schema.DOMAIN, schema.DROPOUT_MASK, dropout.dropout_mask),
    plug_in(schema.DOMAIN, schema.DROPOUT_APPLY, dropout.dropout_apply),
    Seed,
    plug_in(schema.SPARSE_DOMAIN, schema.WINDOW_SPARSE, window.window_sparse),
    plug_in(schema.SPARSE_DOMAIN, schema.WINDOW_SPARSE_GRAD, window.window_sparse_grad),
    plug_in(schema.SPARSE_DOMAIN, schema.WINDOW_SPARSE_ACCUMULATE, window.window_sparse_accumulate),
    plug_in(schema.MC_DOMAIN, schema.ACCUMULATE, reducer.accumulate),
    plug_in(schema.MC_DOMAIN, schema.STATISTICS, reducer.statistics),
    plug_in(schema.MC_DOMAIN, schema.QUANTIZE_ROWS, int8.quantize_rows),
    plug_in(schema.MC_DOMAIN, schema.RESCALE, int8.rescale),
    plug_in(schema.MC_DOMAIN, schema.MULTIPLY_LEVELS, int8.multiply_levels),
    plug_in(schema.MC_DOMAIN, schema.CONVOLVE, conv.convolve),
    plug_in(schema.MC_DOMAIN, schema.CONVOLVE_LEVELS, conv.convolve_levels),
    plug_in(schema.MC_DOMAIN, schema.CONVOLVE_CHANNELS, conv.convolve_channels),
    plug_in(schema.MC_DOMAIN, schema.POOL_MAXIMUM, conv.pool_maximum),
    plug_in(schema.MC_DOMAIN, schema.RESAMPLE, conv.resample),
    plug_in(schema.MC_DOMAIN, schema.CHANNELS_LAST, conv.channels_last),
    plug_in(schema.MC_DOMAIN, schema.CHANNELS_FIRST, conv.channels_first),
]
