"""The WindowSparse operators and module against a dense masked PyTorch layer and its autograd."""

import dataclasses
import io
import math

import numpy as np
import onnx
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import onnxdrop
from onnxdrop import schema
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.torch import WindowSparse, _window_gathers, _window_ops
from tests.native.backends import Backend
from tests.window_cases import assert_close, cases, make_case

NATIVE = Backend("cpu", "cpu", onnxdrop.get_library_path("cpu"))


def through_dense_layer(case):
    """y, dx and the updated weights and bias, from a float64 Linear whose inputs outside the windows are zero."""
    x, dy, w, b = (torch.tensor(array, dtype=torch.float64) for array in (case.x, case.dy, case.w, case.b))
    for tensor in (x, w, b):
        tensor.requires_grad_()
    columns = torch.tensor(case.a).long()[:, None] + torch.arange(x.shape[1])
    rows = torch.tensor(case.c).long()[:, None] + torch.arange(dy.shape[1])
    y = torch.nn.functional.linear(x.new_zeros(len(x), w.shape[1]).scatter(1, columns, x), w, b).gather(1, rows)
    y.backward(dy)
    scale = float(case.scale)
    return [tensor.detach().numpy() for tensor in (y, x.grad, w + scale * w.grad, b + scale * b.grad)]


def layer_for(case, bias=True):
    w = torch.tensor(case.w)
    layer = WindowSparse(w.shape[1], w.shape[0], case.dy.shape[1], bias=bias, dtype=w.dtype)
    layer.load_state_dict({"weight": w, "bias": torch.tensor(case.b)} if bias else {"weight": w})
    return layer


@pytest.fixture(params=["native", "gather"])
def path(request, monkeypatch):
    """The second is what runs in bfloat16, and on a device with no kernels."""
    if request.param == "gather":
        monkeypatch.setattr(_window_ops, "_is_native", lambda tensor: False)
        monkeypatch.setattr(_window_gathers, "_CHUNK", 1000)


@given(cases(), st.booleans(), st.booleans())
def test_the_operators_match_a_dense_layer(case, bias, output_start):
    meant = dataclasses.replace(case, b=case.b * bias, c=case.c * output_start)
    expected = through_dense_layer(meant)
    assert_close(case.run(NATIVE, bias=bias, output_start=output_start), expected)
    assert_close(meant.expected(), expected)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(case=cases(), bias=st.booleans(), output_start=st.booleans())
def test_the_module_matches_a_dense_layer(path, case, bias, output_start):
    layer, x = layer_for(case, bias), torch.tensor(case.x, requires_grad=True)
    y, starts = layer(x, torch.tensor(case.a), torch.tensor(case.c) if output_start else None)
    y.backward(torch.tensor(case.dy))
    np.testing.assert_array_equal(starts, case.c * output_start)

    meant = dataclasses.replace(case, b=case.b * bias, c=case.c * output_start, scale=np.array(1))
    *expected, w, b = through_dense_layer(meant)
    results = [y, x.grad, *(parameter.grad for parameter in layer.parameters())]
    assert_close([result.detach().numpy() for result in results], [*expected, w - meant.w, b - meant.b])


def test_derivatives_match_finite_differences(path):
    case = make_case(3, (4, 5), (2, 3), np.float64)
    layer, starts = layer_for(case), (torch.tensor(case.a), torch.tensor(case.c))

    def run(x, w, b):
        return torch.func.functional_call(layer, {"weight": w, "bias": b}, (x, *starts))[0]

    inputs = [torch.tensor(array, requires_grad=True) for array in (case.x, case.w, case.b)]
    forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(run, inputs, check_batched_grad=True, **forward)
    assert torch.autograd.gradgradcheck(run, inputs, check_batched_grad=True, check_fwd_over_rev=True)


def test_a_bias_of_another_size_or_type_is_refused():
    layer = WindowSparse(20, 30, 8)
    for bias in (torch.zeros(29), torch.zeros(30).half()):
        with pytest.raises(InputError, match="must agree in size, type and device"):
            torch.func.functional_call(layer, {"bias": bias}, batch_of(4))


def test_strided_tensors_bfloat16_and_autocast():
    case = make_case(6, (20, 30), (7, 9), whole=True)
    layer, a, c = layer_for(case), *torch.tensor(np.stack([case.a, case.c], axis=1)).unbind(1)
    x, expected = torch.tensor(case.x.T.copy()).T.requires_grad_(), torch.tensor(case.expected()[0])
    y, _ = layer(x, a, c)
    assert torch.equal(y, expected)
    y.sum().backward()  # dy has strides of 0
    case.dy[:] = 1
    np.testing.assert_array_equal(x.grad, case.expected()[1])
    with torch.autocast("cpu"):
        assert torch.equal(layer(x.bfloat16(), a, c)[0], expected)
    assert torch.equal(layer.bfloat16()(x.bfloat16(), a, c)[0], expected.bfloat16())


@pytest.mark.parametrize(("stdv", "bound"), [(None, 1 / 20), (0.5, 0.5 * math.sqrt(3))])
def test_parameters_start_uniform(stdv, bound):
    layer = WindowSparse(400, 3000, 8)
    if stdv:
        layer.reset_parameters(stdv)
    for parameter in layer.parameters():
        values = parameter.detach()
        assert -bound <= values.min() < -0.99 * bound < 0.99 * bound < values.max() <= bound
        assert values.std() == pytest.approx(bound / math.sqrt(3), rel=0.03)


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = WindowSparse(20, 30, 8), WindowSparse(30, 3, bias=False)

    def forward(self, x, a, c):
        hidden, starts = self.first(x, a, c)
        return self.second(hidden.relu(), starts)[0]


def batch_of(size):
    case = make_case(size, (30, 20), (8, 5), seed=size)
    return tuple(map(torch.tensor, (case.x, case.a, case.c)))


def test_it_learns():
    model, inputs, labels = TwoLayers(), batch_of(40), torch.arange(40) % 3
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(*inputs), labels).backward()
        optimizer.step()
    assert torch.equal(model(*inputs).argmax(dim=1), labels)


def export(model, inputs, dynamo):
    names = {"input_names": ["x", "a", "c"], "output_names": ["y"]}
    if dynamo:
        return torch.onnx.export(model, inputs, dynamic_shapes=[{0: "batch"}] * 3, verbose=False, **names).model_proto
    file = io.BytesIO()
    torch.onnx.export(model, inputs, file, dynamo=False, dynamic_axes={name: {0: "batch"} for name in "xacy"}, **names)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*axis name")
@pytest.mark.parametrize("dynamo", [True, False])
def test_it_exports_to_the_operator(dynamo):
    model = TwoLayers().eval()
    exported = export(model, batch_of(4), dynamo)
    onnx.checker.check_model(exported, full_check=True)
    layers = [node for node in exported.graph.node if node.domain == schema.SPARSE_DOMAIN]
    assert [node.op_type for node in layers] == [schema.WINDOW_SPARSE] * 2
    (hidden,) = (info for info in exported.graph.value_info if info.name == layers[0].output[0])
    assert [dim.dim_value for dim in hidden.type.tensor_type.shape.dim] == [0, 8]

    inputs = batch_of(7)
    feeds = {name: tensor.numpy() for name, tensor in zip("xac", inputs, strict=True)}
    (y,) = onnxdrop.InferenceSession(exported.SerializeToString()).run(None, feeds)
    np.testing.assert_array_equal(y, model(*inputs).detach())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_bfloat16_does_not_export():
    x, a, c = batch_of(4)
    with pytest.raises(ModelError, match=r"no torch\.bfloat16 kernel"):
        export(TwoLayers().bfloat16(), (x.bfloat16(), a, c), dynamo=False)


def test_it_compiles_as_one_graph():
    model, inputs = TwoLayers(), batch_of(5)
    results = [run(*inputs) for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True))]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(y.sum(), model.first.weight)[0] for y in results))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.zeros(4, 21), r"x must have the shape \[batch, at most 20\], but has \[4, 21\]"),
        (0, torch.zeros(4, 5, 1), r"but has \[4, 5, 1\]"),
        (0, torch.zeros(4, 5).double(), "x is torch.float64 on cpu, but the layer is torch.float32"),
        (1, torch.zeros(4), "input_start must be a tensor of int64 or int32, but is torch.float32"),
        (1, [0, 0, 0, 0], "but is list"),
        (2, torch.zeros(3).long(), r"output_start must have the shape \[4\]"),
        (1, torch.tensor([0, 15, 16, 17]), "input_start must be from 0 to 15, but is 16 in row 2"),
        (2, torch.tensor([0, -1, 0, 0]), "output_start must be from 0 to 22, but is -1 in row 1"),
    ],
)
def test_bad_inputs_are_named(index, value, message):
    inputs = list(batch_of(4))
    inputs[index] = value
    with pytest.raises(InputError, match=message):
        TwoLayers()(*inputs)


@pytest.mark.parametrize("sizes", [(0, 4, 2), (4, 4, 5), (4, 4, 0), (4.0, 4, 2)])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(OptionError, match="must be"):
        WindowSparse(*sizes)
