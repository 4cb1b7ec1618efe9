"""Both modules under each of PyTorch's modes and transforms, against the same function of PyTorch's own operators."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx

from onnxdrop import schema
from onnxdrop.reference.dropout import keep_mask
from onnxdrop.torch import Dropout, WindowSparse

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Attempted to insert a get_attr")

KEYS = torch.tensor([[5, 0, 0, 0], [5, 1, 0, 0]])
A, C = torch.tensor([1, 0]), torch.tensor([0, 2])
LAYER = WindowSparse(4, 4, 2, dtype=torch.float64)
FACTORS = torch.tensor(keep_mask((2, 3), 0.5, KEYS.numpy())) * 2.0


def values(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def our_window(x, w, b, a=A, c=C):
    return func.functional_call(LAYER, {"weight": w, "bias": b}, (x, a, c))[0]


def their_window(x, w, b, a=A, c=C):
    rows, columns = c[:, None] + torch.arange(2), a[:, None] + torch.arange(3)
    return (w[rows[:, :, None], columns[:, None]] * x[:, None]).sum(2) + b[rows]


def curved(layer):
    """Of six values, with derivatives of every order on both sides of the layer."""
    return lambda v: layer(v.sin().view(2, 3)).cos().reshape(-1).repeat(2)[:6]


def with_parameters(window):
    to_w, to_b = values(16, 6), values(4, 6)
    return lambda x: window(x, (to_w @ x.view(6)).view(4, 4), to_b @ x.view(6))


DROPOUT, IN_PLACE = Dropout(0.5), Dropout(0.5, inplace=True)
PAIRS = {
    "dropout": (lambda x: DROPOUT(x, KEYS), lambda x: x * FACTORS),
    "in place": (lambda x: IN_PLACE(x * 1, KEYS), lambda x: x * FACTORS),
    "window": (with_parameters(our_window), with_parameters(their_window)),
}
V = values(6)


def dual(f):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, V))).tangent

    return tangent


def partly_detached(f):
    def inner(x):
        with torch.no_grad():
            fixed = f(x)
        return (fixed * x * x).sum()

    return func.jacrev(func.grad(inner))


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager", fullgraph=True)


# Each maps a function of six values to another, so that they can be nested.
NESTABLE = {
    "grad": lambda f: func.grad(lambda x: f(x) @ V),
    "vjp": lambda f: lambda x: func.vjp(f, x)[1](x)[0],
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda f: lambda x: func.jacrev(f)(x) @ V,
    "jacfwd": lambda f: lambda x: func.jacfwd(f)(x) @ V,
    "vmap": lambda f: lambda x: func.vmap(f, in_dims=1)(torch.stack([x, 2 * x], dim=1)).sum(0),
}
TRANSFORMS = {
    **NESTABLE,
    "dual numbers": dual,
    "hessian": lambda f: func.hessian(lambda x: f(x) @ V),
    "forward over forward": lambda f: func.jacfwd(func.jacfwd(f)),
    "no_grad inside": partly_detached,
    "linearize": lambda f: lambda x: func.linearize(f, x)[1](V),
    "functionalize": lambda f: func.functionalize(NESTABLE["grad"](f)),
    "make_fx": lambda f: lambda x: make_fx(NESTABLE["jvp"](f))(V)(x),
    "vectorized jacobian": lambda f: lambda x: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    "vectorized hessian": lambda f: lambda x: functional.hessian(lambda x: f(x) @ V, x, vectorize=True),
    "compiled jvp": lambda f: compiled(NESTABLE["jvp"](f)),
    "compiled vmap of grad": lambda f: compiled(NESTABLE["vmap"](NESTABLE["grad"](f))),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("pair", PAIRS)
def test_a_transform_gives_what_pytorchs_operators_give(pair, transform):
    ours, theirs = (TRANSFORMS[transform](curved(layer))(V.flip(0)) for layer in PAIRS[pair])
    assert theirs.any()
    torch.testing.assert_close(ours, theirs)


@settings(max_examples=40)
@given(st.sampled_from(list(PAIRS)), st.lists(st.sampled_from(list(NESTABLE)), min_size=2, max_size=3))
def test_transforms_nest(pair, transforms):
    functions = [curved(layer) for layer in PAIRS[pair]]
    for name in transforms:
        functions = [NESTABLE[name](function) for function in functions]
    torch.testing.assert_close(*(function(V.flip(0)) for function in functions))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("variant", schema.VARIANTS)
def test_dropouts_derivatives_match_finite_differences(variant, training):
    module, x = Dropout(0.3, variant=variant, shared_axes=[1]).train(training), values(2, 2, 3).requires_grad_()

    def function(x):
        return module(x, KEYS).sin()

    forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(function, x, check_batched_grad=True, **forward)
    assert torch.autograd.gradgradcheck(function, x, check_batched_grad=True, check_fwd_over_rev=True)


@given(
    st.lists(st.integers(1, 3), max_size=4),
    st.sampled_from([1, 2]),
    st.sampled_from([(), (-1,), (1,)]),
    st.sampled_from([(0, None), (None, 0), (-1, 0)]),
)
def test_vmap_gives_each_slice_the_mask_of_its_keys(shape, parts, shared_axes, axes):
    module = Dropout(0.5, shared_axes=shared_axes if shape else ())
    xs, keys = values(3, 4, *shape), torch.arange(12 * parts).view(3, parts, 4)
    xs = xs[:1].expand_as(xs) if axes[0] is None else xs
    keys = keys[:1].expand_as(keys) if axes[1] is None else keys
    given = [each[0] if axis is None else each.movedim(0, axis) for each, axis in zip((xs, keys), axes, strict=True)]
    assert torch.equal(func.vmap(module, axes)(*given), torch.stack(list(map(module, xs, keys))))


@pytest.mark.parametrize("layer", [torch.nn.Dropout, Dropout])
def test_vmap_follows_its_randomness(layer):
    x = torch.ones(4, 8, 8).mT
    for randomness, masks in (("same", 1), ("different", 4)):
        y = func.vmap(layer(0.5), randomness=randomness)(x)
        assert (len(y.unique(dim=0)), y.unique().tolist()) == (masks, [0, 2])
    samples = func.vmap(lambda _: layer(0.5)(x[0]), randomness="different")(x)
    assert len(samples.unique(dim=0)) == 4
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(layer(0.5))(x)


@given(st.lists(st.sampled_from([0, None]), min_size=5, max_size=5).filter(lambda axes: 0 in axes))
def test_vmap_takes_any_of_the_windows_arguments(axes):
    batches = values(3, 2, 3), values(3, 4, 4), values(3, 4), torch.stack([A, 1 - A, A]), torch.stack([C, C, 2 - C])
    arguments = [batch[0] if axis is None else batch for batch, axis in zip(batches, axes, strict=True)]

    def by_sample(window):
        gradients = func.grad_and_value(lambda *each: window(*each).sin().sum(), argnums=(0, 1, 2))
        return func.vmap(gradients, tuple(axes))(*arguments)

    torch.testing.assert_close(by_sample(our_window), by_sample(their_window))


@pytest.mark.parametrize(
    ("name", "tensors", "others"),
    [
        ("dropout", [values(2, 3, 4)], (KEYS, 0.3, True, "alpha", [1], False)),
        ("dropout", [values(2, 3, 4).permute(2, 0, 1)], (KEYS, 0.3, True, "inverted", None, True)),
        ("window_sparse", [values(2, 3), values(4, 4)], (A, C, values(4).requires_grad_(), 2)),
        ("window_sparse_grad", [values(2, 2), values(4, 4)], (A, C, 3)),
        ("window_sparse_parameter_grads", [values(2, 3), values(2, 2)], (A, C, 4, 4)),
    ],
)
def test_opcheck(name, tensors, others):
    arguments = (*(tensor.requires_grad_() for tensor in tensors), *others)
    assert set(torch.library.opcheck(getattr(torch.ops.onnxdrop, name).default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_calls_draw_masks_of_their_own_at_any_size(backend):
    torch.compiler.reset()
    twice = torch.compile(lambda x: (DROPOUT(x), DROPOUT(x)), backend=backend, dynamic=True, fullgraph=True)
    for size in (5, 7):
        x = torch.ones(2, 4, size, size).to(memory_format=torch.channels_last).requires_grad_()
        first, second = twice(x)
        assert not torch.equal(first, second)
        assert first.stride() == x.stride()
        assert torch.equal(torch.autograd.grad((first + second).sum(), x)[0], first + second)
