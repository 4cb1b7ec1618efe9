"""A linear layer of which each example uses one window."""

import math
from typing import Any

import torch
from torch import Tensor

from onnxdrop import schema
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.ops._dropout import _integer
from onnxdrop.torch import _kernels, _window_ops
from onnxdrop.torch._export import is_exporting

_OPERATOR = f"{schema.SPARSE_DOMAIN}::{schema.WINDOW_SPARSE}"


class WindowSparse(torch.nn.Module):
    """`y[n, j] = bias[c + j] + sum over i of weight[c + j, a + i] * x[n, i]`, where a and c are example n's starts.

    The input window is as wide as `x`. Without `output_window` the output window is the whole output.
    `torch.onnx.export` writes the layer as one WindowSparse node.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        output_window: int | None = None,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size = _integer("input_size", input_size, lowest=1)
        self.output_size = _integer("output_size", output_size, lowest=1)
        self.output_window = _integer("output_window", output_size if output_window is None else output_window, 1)
        if self.output_window > output_size:
            raise OptionError(f"output_window must be at most output_size, {output_size}, but is {output_window}.")
        self.weight = torch.nn.Parameter(torch.empty(output_size, input_size, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(output_size)) if bias else None
        self.reset_parameters()

    def reset_parameters(self, stdv: float | None = None) -> None:
        """Draw the weights and bias uniformly: with the standard deviation `stdv`, or within 1 / sqrt(input_size)."""
        if stdv is not None and not 0 <= stdv < math.inf:
            raise OptionError(f"stdv must be finite and at least 0, but is {stdv}.")
        bound = 1 / math.sqrt(self.input_size) if stdv is None else stdv * math.sqrt(3)
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, input_start: Tensor, output_start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, and its starts for the next layer. Without `output_start` they are all 0."""
        weight = self.weight
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            # Casting the whole matrix instead would cost more than the layer.
            x = x.to(weight.dtype)
        if not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            self._check(x, input_start=input_start, output_start=input_start if output_start is None else output_start)
        if output_start is None:
            output_start = torch.zeros_like(input_start)
        bias = weight.new_zeros(self.output_size) if self.bias is None else self.bias
        layer = _export if is_exporting() else _window_ops.forward
        return layer(x, weight, input_start, output_start, bias, self.output_window), output_start

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, {self.output_window}, bias={self.bias is not None}"

    def _check(self, x: Tensor, **starts: Tensor) -> None:
        if x.dim() != 2 or x.shape[1] > self.input_size:
            raise InputError(f"x must have the shape [batch, at most {self.input_size}], but has {list(x.shape)}.")
        if (x.dtype, x.device) != (self.weight.dtype, self.weight.device):
            raise InputError(
                f"x is {x.dtype} on {x.device}, but the layer is {self.weight.dtype} on {self.weight.device}. "
                "Convert one of them with .to()."
            )
        for name, given in starts.items():
            if not isinstance(given, Tensor) or given.dtype not in (torch.int64, torch.int32):
                kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
                raise InputError(f"{name} must be a tensor of int64 or int32, but is {kind}.")
            if given.shape != x.shape[:1] or given.device != x.device:
                raise InputError(
                    f"{name} must have the shape [{x.shape[0]}] on {x.device}, one value for each example, "
                    f"but has {list(given.shape)} on {given.device}."
                )


def _export(x: Tensor, w: Tensor, a: Tensor, c: Tensor, b: Tensor, height: int) -> Tensor:
    if w.dtype not in _kernels.WINDOW_FLOATS:
        raise ModelError(f"the WindowSparse operator has no {w.dtype} kernel. Convert the model with .float() first.")
    result: Tensor
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        result = _TracedWindow.apply(x, w, a, c, b, height)  # type: ignore[no-untyped-call]
    else:
        result = torch.onnx.ops.symbolic(
            _OPERATOR,
            (x, w, a, c, b),
            {schema.OUTPUT_WINDOW: height},
            dtype=x.dtype,
            shape=(x.shape[0], height),
            version=schema.DOMAIN_VERSION,
        )
    return result


class _TracedWindow(torch.autograd.Function):
    """For the TorchScript exporter, `dynamo=False`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return _window_ops.forward(*arguments)

    @staticmethod
    def symbolic(graph: Any, x: Any, w: Any, a: Any, c: Any, b: Any, height: int) -> Any:
        y = graph.op(_OPERATOR, x, w, a, c, b, output_window_i=height)
        batch, _ = x.type().varyingSizes() or (None, None)
        return y.setType(w.type().with_sizes([batch, height]))
