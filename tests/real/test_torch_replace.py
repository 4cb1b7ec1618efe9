"""`replace_dropout`, against the model as PyTorch runs it."""

import copy
import io
import pickle
import warnings

import numpy as np
import onnx
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import onnxdrop
from onnxdrop import schema
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.torch import Dropout, _attention, replace_dropout

LAYERS = [nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout]
# So small that nothing is dropped, though the steps are those of dropout.
NEVER = 1e-30


def quietly_swapped(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return replace_dropout(copy.deepcopy(model))


def shared_axes(y):
    return [axis for axis in range(y.dim()) if torch.equal(y.amax(axis), y.amin(axis))]


@pytest.mark.filterwarnings("ignore:dropout[23]d")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("rank", range(1, 6))
@pytest.mark.parametrize("kind", LAYERS)
def test_a_swapped_layer_drops_what_pytorchs_drops(kind, rank, inplace):
    torch.manual_seed(0)
    theirs = kind(0.4, inplace)
    ours = quietly_swapped(theirs)
    assert type(ours) is not kind
    assert [isinstance(ours, each) for each in LAYERS] == [each is kind for each in LAYERS]
    x, their_x = (torch.ones((40, 6, 3, 2, 2)[:rank]) for _ in range(2))
    try:
        expected = theirs(their_x)
    except RuntimeError:
        with pytest.raises(InputError, match="dropout of channels expects"):
            ours(x)
        assert ours.eval()(x) is x
        return
    y = ours(x)
    torch.testing.assert_close(y.unique(), expected.unique())
    assert shared_axes(y) == shared_axes(expected)
    assert torch.equal(x, y) == torch.equal(their_x, expected)
    assert ours.eval()(x) is x


def test_it_keeps_the_objects_with_their_modes_hooks_and_state():
    shared, calls = nn.Dropout(0.5), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, nn.Linear(2, 2), shared, nn.Dropout(0.2).eval(), nn.TransformerEncoderLayer(2, 1, 4))
    before = [(each, each.training) for each in model.modules()], list(model.state_dict())
    assert replace_dropout(replace_dropout(model)) is model
    assert ([(each, each.training) for each in model.modules()], list(model.state_dict())) == before
    assert (type(shared), type(model[3]), model[3].p) == (Dropout, Dropout, 0.2)
    model(torch.ones(3, 2))
    assert len(calls) == 2
    with pytest.raises(OptionError, match=r"takes a torch\.nn\.Module, but got list"):
        replace_dropout([model])


OPTIONS = ["bias", "add_bias_kv", "add_zero_attn", "batch_first"]
MASKS = st.sampled_from([None, torch.bool, torch.float64])


def mask_of(dtype, *shape):
    """Every query may see the first key."""
    values = torch.randn(shape, dtype=torch.float64).index_fill(-1, torch.tensor(0), -1)
    return dtype and (values > 0 if dtype == torch.bool else values)


@pytest.mark.parametrize("need_weights", [False, True])
def test_the_causal_hint_hides_extra_keys_where_pytorchs_does(need_weights):
    torch.manual_seed(0)
    theirs, x = nn.MultiheadAttention(8, 2, NEVER, add_bias_kv=True, add_zero_attn=True), torch.randn(4, 3, 8)
    call = {"attn_mask": torch.ones(4, 4, dtype=torch.bool).triu(1), "is_causal": True, "need_weights": need_weights}
    expected = theirs(x, x, x, **call)[0]
    torch.testing.assert_close(replace_dropout(theirs)(x, x, x, **call)[0], expected)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@given(
    st.fixed_dictionaries(dict.fromkeys(OPTIONS, st.booleans())),
    st.sampled_from(["self", "cross", "other sizes"]),
    st.sampled_from([(), (3,)]),
    st.tuples(MASKS, MASKS, st.booleans()),
    st.fixed_dictionaries({"need_weights": st.booleans(), "average_attn_weights": st.booleans()}),
)
def test_attention_matches_pytorchs(options, source, batch, masks, call):
    torch.manual_seed(0)
    sizes = {"kdim": 3, "vdim": 5} if source == "other sizes" else {}
    theirs = nn.MultiheadAttention(8, 2, NEVER, **options, **sizes).double()
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.5)

    def sequence(length, size):
        shape = (*batch, length, size) if options["batch_first"] else (length, *batch, size)
        return torch.randn(shape, dtype=torch.float64)

    query, keys = sequence(4, 8), 4 if source == "self" else 6
    inputs = [query] * 3 if source == "self" else [query, sequence(6, theirs.kdim), sequence(6, theirs.vdim)]
    call["attn_mask"] = mask_of(masks[0], *([2 * max(batch, default=1)] if masks[2] else []), 4, keys)
    call["key_padding_mask"] = mask_of(masks[1], *batch, keys)

    def results(layer):
        output, weights = layer(*inputs, **call)
        return output, weights, torch.autograd.grad(output.sin().sum(), list(layer.parameters()))

    torch.testing.assert_close(results(quietly_swapped(theirs)), results(theirs))


@given(MASKS, st.booleans(), st.sampled_from([None, 0.3]), st.booleans())
def test_the_attention_function_matches_pytorchs(mask, is_causal, scale, grouped):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, 3, 5).double(), *torch.randn(2, 2, 2 if grouped else 4, 6, 5).double()
    mask = None if is_causal else mask_of(mask, 2, 1, 3, 6)
    if mask is not None:
        mask[0, 0, 1] = False if mask.dtype == torch.bool else -torch.inf
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": grouped}
    ours = _attention.scaled_dot_product_attention(q, k, v, mask, 0.5, **options, active=False)
    torch.testing.assert_close(ours, functional.scaled_dot_product_attention(q, k, v, mask, **options))


def test_attention_drops_its_weights_and_checks_its_masks():
    layer, x = quietly_swapped(nn.MultiheadAttention(8, 2, 0.25)), torch.zeros(50, 3, 8)
    weights = layer(x, x, x, average_attn_weights=False)[1]
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 50 / 0.75]))
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    for wrong in ({"attn_mask": torch.zeros(1, 50)}, {"key_padding_mask": torch.zeros(50, 3)}, {"is_causal": True}):
        with pytest.raises(InputError, match="mask"):
            layer(x, x, x, **wrong)


def split_heads(x):
    return x.reshape(x.shape[0], x.shape[1], 2, 8).transpose(1, 2)


class Written(nn.Module):
    """The usual ways to write dropout without a layer."""

    p = 0.3


class RateByMode(Written):
    def forward(self, x):
        q = split_heads(x)
        rate = self.p if self.training else 0.0
        return functional.scaled_dot_product_attention(q, q * 0.2, q, dropout_p=rate, is_causal=True)


class RateByStatement(Written):
    def forward(self, x):
        rate = 0.0
        if self.training:
            rate = self.p
        return functional.scaled_dot_product_attention(x, x * 0.2, x, None, rate)


class Flagged(Written):
    unused = False

    def forward(self, x):
        x = functional.dropout(x, 0.5, training=self.training and self.unused)
        return self.channels(torch.nn.functional.alpha_dropout(x, self.p, self.training))

    def channels(self, x):
        return functional.dropout1d(x * 1, self.p, self.training, inplace=True)


class Guarded(Written):
    def forward(self, x):
        if self.training:
            x = functional.dropout(x, self.p)
        return x


class ModeHasOtherUses(Written):
    def forward(self, x):
        return functional.dropout(x, self.p, self.training) + (1 if self.training else 0)


class Subclass(nn.Dropout):
    pass


class FromTransformers(nn.Module):
    def __init__(self, family, attention, **rates):
        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.AutoConfig.for_model(family, vocab_size=9, initializer_range=0.3, **sizes, **rates)
        config.use_cache = False
        model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        self.model = model.get_encoder() if config.is_encoder_decoder else model

    def forward(self, x):
        return self.model(inputs_embeds=x, attention_mask=x[:, :, 0] < 1.5).last_hidden_state


class Encoder(nn.Module):
    """Nearly all of its spread is attention's."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.02, batch_first=True)
        self.layer.self_attn.dropout = 0.5

    def forward(self, x):
        return self.layer(x, src_key_padding_mask=x[:, :, 0] > 1)


BERT = {"hidden_dropout_prob": 0.01, "attention_probs_dropout_prob": 0.3}
MODELS = {
    **{kind.__name__: kind for kind in (Encoder, RateByMode, RateByStatement, Flagged, Guarded, ModeHasOtherUses)},
    "layers": lambda: nn.Sequential(nn.Dropout1d(0.2), nn.Linear(16, 16), nn.AlphaDropout(0.1), Subclass(0.3)),
    "bert, eager": lambda: FromTransformers("bert", "eager", **BERT),
    "bert, sdpa": lambda: FromTransformers("bert", "sdpa", **BERT),
    "gpt2": lambda: FromTransformers("gpt2", "sdpa", attn_pdrop=0.3, resid_pdrop=0.01, embd_pdrop=0.01),
    "t5": lambda: FromTransformers("t5", "eager", dropout_rate=0.2, d_kv=8, d_ff=16),
    "llama": lambda: FromTransformers("llama", "sdpa", attention_dropout=0.3, num_key_value_heads=1),
}


def export(model, x, dynamo):
    if dynamo:
        shapes = ({0: "batch"},)
        return torch.onnx.export(model, (x,), input_names=["x"], dynamic_shapes=shapes, verbose=False).model_proto
    file = io.BytesIO()
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def run(model, x):
    return onnxdrop.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_an_export_has_pytorchs_answer_and_once_enabled_its_spread(name, dynamo):
    torch.manual_seed(0)
    model, x = MODELS[name]().eval(), torch.randn(2, 6, 16)
    swapped, copies = pickle.loads(pickle.dumps(quietly_swapped(model))), x[:1].repeat(4000, 1, 1)
    # Without gradients PyTorch's encoder layer is one fused call, which only the newer exporter undoes.
    with torch.set_grad_enabled(not dynamo):
        exported = export(replace_dropout(swapped), x, dynamo)
    assert not any(each.training for each in swapped.modules())
    with torch.no_grad():
        np.testing.assert_allclose(run(exported, x), model(x), atol=1e-4)
        expected = model.train()(copies).std(0).numpy()
        in_pytorch = swapped.train()(copies).std(0).numpy()
    for spread in (run(onnxdrop.enable(exported).model, copies).std(0), in_pytorch):
        assert spread.mean() == pytest.approx(expected.mean(), rel=0.03)
        np.testing.assert_allclose(spread, expected, rtol=0.25, atol=0.1 * expected.mean())


class OnByChoice(Written):
    sampling = True

    def forward(self, x):
        return functional.dropout(x, 0.5, self.training or self.sampling), functional.dropout(x, 0.5, self.training)


class AlwaysOn(Written):
    def forward(self, x):
        return functional.dropout(x, 0.5), functional.dropout(x, 0.5, self.training)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [AlwaysOn, OnByChoice])
def test_a_call_that_is_on_in_eval_mode_stays_on(kind):
    x = torch.ones(2, 100)
    exported = export(quietly_swapped(kind().eval()), x, dynamo=False)
    assert [node.domain for node in exported.graph.node if node.op_type == "Dropout"] == [schema.DOMAIN] * 2
    outputs = onnxdrop.InferenceSession(exported.SerializeToString()).run(None, {"x": x.numpy()})
    assert [np.unique(output).tolist() for output in outputs] == [[0, 2], [1]]


@pytest.mark.filterwarnings("ignore")
def test_a_failed_export_leaves_the_model_as_it_was():
    model, x = quietly_swapped(Guarded().eval()), torch.ones(2, 3)
    model.p = 1
    with pytest.raises(ModelError, match="p=1 cannot be exported"):
        export(model, x, dynamo=False)
    assert model(x) is x
    assert not torch.overrides.has_torch_function((x,))


class HiddenRate(Written):
    def forward(self, x):
        y = functional.scaled_dot_product_attention(x, x, x, dropout_p=self.p if self.training else 0)
        return (y, x) if self.training else y


class DropPath(nn.Module):
    def __init__(self, drop_prob):
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, x):
        return x * x.new_empty(len(x), 1).bernoulli_(1 - self.drop_prob) if self.training else x


class OwnAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


def without_source():
    code = "def forward(self, x): return attend(x, x, x, dropout_p=0.1 if self.training else 0)"
    members = {}
    exec(code, {"attend": functional.scaled_dot_product_attention}, members)
    return type("Typed", (nn.Module,), members)()


def wrapped():
    layer = nn.Dropout()
    layer.forward = layer.forward
    return layer


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.LSTM(2, 2, 2, dropout=0.1), "drops between its layers"),
        (HiddenRate, "hides a dropout"),
        (lambda: OwnAttention(2, 1, 0.1), "hides a dropout"),
        (without_source, "hides a dropout"),
        (lambda: DropPath(0.1), "draws masks of its own"),
        (lambda: torch.jit.script(nn.Dropout()), "is TorchScript"),
        (wrapped, "forward method has been replaced"),
    ],
)
def test_it_names_what_it_cannot_reach(make, reason):
    model = nn.ModuleDict({"fine": nn.Dropout(), "missed": make()})
    with pytest.warns(UserWarning, match=rf"lack it:\n- missed \(\w+\): .*{reason}.*$"):
        replace_dropout(model)
    assert type(model["fine"]) is Dropout


class Augments(nn.Module):
    def forward(self, x):
        return x.roll(int(np.random.default_rng().random() * 2), 0) + torch.randn_like(x) if self.training else x


def test_it_is_silent_where_nothing_is_dropped():
    quietly_swapped(nn.ModuleList([nn.GRU(2, 2, 2), DropPath(0.0), OwnAttention(2, 1), nn.BatchNorm1d(2), Augments()]))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, 0.5)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


def test_fx_keeps_attention_as_a_layer():
    model, x = Attending(), torch.randn(9, 4)
    traced = torch.fx.symbolic_trace(quietly_swapped(model))
    assert not torch.equal(traced(x), traced(x))
    assert torch.equal(traced.eval()(x), model.eval()(x))


def test_a_swapped_model_compiles_as_one_graph():
    model, x = quietly_swapped(nn.Sequential(Encoder(), RateByMode())), torch.randn(2, 6, 16)
    gradients = []
    for run_model in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(run_model(x).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)
