import copy
import io
import pickle

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import onnxdrop
from onnxdrop import schema
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.reference.dropout import keep_mask
from onnxdrop.torch import Dropout

KEYS = torch.tensor([[5, 0, 0, 0], [5, 1, 0, 0]])
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]),
]


def awkward_input(dtype=torch.float64, device="cpu"):
    return torch.tensor([0, 2, -3, -4, 0], dtype=dtype, device=device).repeat(2, 6, 1).requires_grad_()


def pytorch_dropout(x, kept, p, variant):
    """PyTorch's own operators and constants, with our mask in the place of its draw."""
    if variant == "alpha":
        dropped, kept_zero = torch.nn.functional.alpha_dropout(torch.zeros(1000, dtype=x.dtype), p, True).unique()
        kept_one = torch.nn.functional.alpha_dropout(torch.ones(1000, dtype=x.dtype), p, True).max()
        return torch.where(kept, x * (kept_one - kept_zero).item() + kept_zero.item(), dropped.item())
    return torch.ops.aten.native_dropout_backward(x, kept, 1 / (1 - p) if variant == "inverted" else 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shared_axes", [(), (2,), (1,)])
@pytest.mark.parametrize("variant", schema.VARIANTS)
def test_values_and_gradients_match_autograd_given_the_mask(variant, shared_axes, device):
    x = awkward_input(device=device)
    dy = torch.randn_like(x)
    kept = torch.tensor(keep_mask(x.shape, 0.25, KEYS.numpy(), shared_axes=shared_axes), device=device)
    ours = Dropout(0.25, variant=variant, shared_axes=shared_axes)(x, KEYS)
    theirs = pytorch_dropout(x, kept, 0.25, variant)
    torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=1e-13)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (ours, theirs)), rtol=1e-13, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_only_the_keys_are_kept_for_backward(dtype):
    x, saved = torch.ones(64, 1000, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
        y = Dropout(0.5)(x)
    y.sum().backward()
    assert [tensor.nbytes for tensor in saved] == [32]
    assert torch.equal(x.grad, y)
    assert y.unique().tolist() == [0, 2]


def test_masks_follow_pytorchs_generator():
    torch.manual_seed(0)
    module, x = Dropout(0.5), torch.ones(200, requires_grad=True)
    first, second = module(x), module(x)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(Dropout(0.25, variant="classic").eval()(x), x * 0.75)
    assert module.eval()(x) is x
    # Checkpointing draws again from a restored generator.
    checkpoint(lambda value: module.train()(value).square(), x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, 4 * first)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0)])
def test_scalars_and_empty_tensors(shape):
    x = torch.ones(shape, requires_grad=True)
    y = Dropout(0.5)(x)
    y.sum().backward()
    assert y.shape == shape
    assert torch.equal(x.grad, y)


def test_strides_do_not_change_the_mask():
    x = torch.randn(2, 3, 4, 5)
    assert torch.equal(Dropout(0.5)(x.to(memory_format=torch.channels_last), KEYS), Dropout(0.5)(x, KEYS))


@st.composite
def strided_ones(draw):
    """Permuted, and perhaps with gaps or repeats."""
    shape = draw(st.lists(st.integers(2, 5), min_size=2, max_size=5))
    x = torch.ones(shape).permute(draw(st.permutations(range(len(shape)))))
    return draw(st.sampled_from([x, x[..., 1:], x[:1].expand_as(x), x.repeat_interleave(2, 1)[:, ::2]]))


@given(strided_ones(), st.sampled_from([(), (0,), (-1,)]), st.booleans())
def test_the_result_is_laid_out_as_pytorchs(x, shared_axes, keyed):
    x.requires_grad_()
    y = Dropout(0.5, shared_axes=shared_axes)(x, KEYS[:1] if keyed else None)
    assert y.squeeze().stride() == torch.nn.Dropout(0.5)(x).squeeze().stride()
    for axis in shared_axes:
        assert torch.equal(y.amax(axis), y.amin(axis))
    dy = torch.randn(x.shape)
    assert torch.equal(torch.autograd.grad(y, x, dy)[0], y * dy)


@pytest.mark.parametrize("layer", [torch.nn.Dropout, Dropout])
def test_in_place_as_pytorch(layer):
    module, leaf = layer(0.5, True), torch.ones(4, 100, requires_grad=True)
    whole = leaf * 1
    part = whole[:, ::2]
    assert module(input=part) is part
    whole.sum().backward()
    assert torch.equal(leaf.grad, whole)
    assert (whole[:, ::2].unique().tolist(), whole[:, 1::2].unique().tolist()) == ([0, 2], [1])
    with pytest.raises(RuntimeError, match="leaf Variable"):
        module(leaf)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        module(leaf.exp()).sum().backward()


@pytest.mark.parametrize("p", [0, 1, 1 - 1e-12, np.float32(1), torch.tensor(0.0)])
@pytest.mark.parametrize("training", [True, False])
def test_rates_at_the_ends_as_pytorch(p, training):
    x, state = torch.tensor([1, -2, torch.inf], requires_grad=True), torch.get_rng_state()
    ours = Dropout(p).train(training)(x)
    assert torch.equal(torch.get_rng_state(), state)
    theirs = torch.nn.Dropout(p).train(training)(x)
    assert (ours is x) == (theirs is x)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))


def test_the_rate_can_be_scheduled():
    module = Dropout(0.5)
    module.p = 0.75
    assert module(torch.ones(200)).unique().tolist() == [0, 4]
    module.p = 2
    with pytest.raises(OptionError, match="p must be from 0 to 1"):
        module(torch.ones(200))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_unusual_tensors():
    module, rows = Dropout(0.5), [torch.ones(30, 4), torch.ones(50, 4)]
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor(rows, layout=layout)
        assert [row.unique().tolist() for row in module(nested).unbind()] == [[0, 2]] * 2
        for layer, keys in ((module, KEYS), (Dropout(variant="alpha"), None)):
            with pytest.raises(InputError, match="needs a dense tensor on the CPU or on CUDA, but got a nested one"):
                layer(nested, keys)
    assert module(torch.ones(3, 4, device="meta")).is_meta
    # Its memory holds the opposite of its values.
    negated = torch.tensor(1j).conj().imag.expand(100)
    assert module(negated).unique().tolist() == [-2, 0]
    with torch.inference_mode():
        assert module(torch.ones(100)).unique().tolist() == [0, 2]
    assert module.eval()(KEYS) is KEYS


def test_the_mask_does_not_depend_on_the_threads():
    x, before = torch.ones(6, 70_001), torch.get_num_threads()
    expected = torch.tensor(keep_mask(x.shape, 0.5, KEYS.numpy())) * 2.0
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert torch.equal(Dropout(0.5)(x, KEYS), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore")
def test_tracers():
    model, x = torch.nn.Sequential(Dropout(0.5)), torch.ones(200)
    traced = torch.fx.symbolic_trace(model)
    for twin in (traced, torch.jit.trace(model, x, check_trace=False), torch.export.export(model, (x,)).module()):
        assert twin(x).unique().tolist() == [0, 2]
        assert not torch.equal(twin(x), twin(x))
    assert traced.eval()(x) is x
    with pytest.raises(ModelError, match="cannot be scripted"):
        torch.jit.script(model)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_cuda_graph_draws_a_new_mask_on_each_replay():
    module, x, graph = Dropout(0.5), torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        y = module(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert y.unique().tolist() == [0, 2]
    assert not torch.equal(y, first)


def test_copies_pickles_and_compiles():
    module, x = Dropout(0.4, variant="alpha", shared_axes=[2]), awkward_input(torch.float32)
    expected = module(x, KEYS)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        y = twin(x, KEYS)
        assert torch.equal(y, expected)
        assert torch.equal(*(torch.autograd.grad(z.sum(), x, retain_graph=True)[0] for z in (y, expected)))
    assert not torch.equal(compiled(torch.ones(4, 50, 1)), compiled(torch.ones(4, 50, 1)))


def test_bad_arguments(capfd):
    for p in (1.01, -0.1, float("nan"), None, "0.5"):
        with pytest.raises(OptionError, match="p must be from 0 to 1"):
            Dropout(p)
    with pytest.raises(OptionError, match="variant must be one of"):
        Dropout(variant="gaussian")
    with pytest.raises(InputError, match=r"but got torch\.int64"):
        Dropout()(KEYS)
    with pytest.raises(InputError, match="keys must be int64"):
        Dropout()(torch.ones(2), KEYS.float())
    with pytest.raises(InputError, match=r"^Dropout: axis 0 of the shape \[3\] cannot be split into 2 equal parts"):
        Dropout()(torch.ones(3), KEYS)
    with pytest.raises(InputError, match=r"keys must have the shape \[R, 4\]"):
        Dropout()(torch.ones(3), KEYS[0])
    assert capfd.readouterr().err == ""


class Twice(torch.nn.Module):
    """One module called twice, whose masks must differ, and another with given keys."""

    def __init__(self):
        super().__init__()
        self.plain, self.alpha = Dropout(0.5), Dropout(0.2, variant="alpha", shared_axes=[2])

    def forward(self, x, keys):
        return self.plain(x), self.plain(x), self.alpha(x, keys)


def export(module, dynamo):
    arguments, names = (torch.ones(2, 40, 3), KEYS[:1]), {"input_names": ["x", "keys"]}
    if dynamo:
        return torch.onnx.export(
            module, arguments, dynamic_shapes=({0: "batch"}, None), verbose=False, **names
        ).model_proto
    file, mode = io.BytesIO(), torch.onnx.TrainingMode.PRESERVE
    torch.onnx.export(module, arguments, file, dynamo=False, training=mode, dynamic_axes={"x": {0: "batch"}}, **names)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_export(dynamo):
    module, x = Twice(), torch.randn(5, 40, 3)
    feeds = {"x": x.numpy(), "keys": KEYS[:1].numpy()}

    def run(model):
        session = onnxdrop.InferenceSession(model.SerializeToString())
        return session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})

    model = export(module, dynamo)
    onnx.checker.check_model(model, full_check=True)
    assert [node.domain for node in model.graph.node if node.op_type == "Dropout"] == [schema.DOMAIN] * 3
    (a, b, keyed), (again, _, _) = run(model), run(model)
    np.testing.assert_array_equal(keyed, module.alpha(x, KEYS[:1]))
    np.testing.assert_array_equal(a, np.where(a == 0, 0, 2 * x))
    for other in (b, again):
        assert 0.35 < np.mean((a == 0) == (other == 0)) < 0.65

    # An eval export keeps the sites, so it can still be stripped or switched on.
    model = export(module.eval(), dynamo)
    stripped = onnxdrop.strip(model).model
    assert schema.DOMAIN not in {node.domain for node in stripped.graph.node}
    for output in (*run(model), *run(stripped)):
        np.testing.assert_array_equal(output, x)
    a, b, _ = run(onnxdrop.enable(model, portable=True).model)
    assert 0.35 < np.mean((a == 0) == (b == 0)) < 0.65
