"""The grammar of --sites, `auto`, and the shares of the work."""

import pytest

from onnxdrop.errors import ModelError, OptionError
from onnxdrop.passes.sites import Basis, Choice, choose_sites, survey_sites

ROWS = "float[n, 8] x"
MLP = "h = Gemm (x, W) a = Relu (h) g = Gemm (a, W) b = Relu (g) y = Gemm (b, W)"


def chosen(model, spec, rate=None, has_dropout=False):
    return [(site.kind, site.tensor, site.rate) for site in choose_sites(model, spec, rate, has_dropout).sites]


def test_an_items_rate_beats_the_common_rate_which_beats_the_default(transformer):
    model = transformer(1)
    assert chosen(model, " ffn = 0.3 , head", 0.2) == [("ffn", "ffn_h1", 0.3), ("head", "h1", 0.2)]
    assert chosen(model, ["ffn=0", "head"]) == [("ffn", "ffn_h1", 0.0), ("head", "h1", 0.1)]
    assert {rate for *_, rate in chosen(model, "auto=0.05,hidden=0.4,head", 0.2)} == {0.05, 0.4}


@pytest.mark.parametrize("spec", [None, "auto", "existing"])
def test_a_models_own_dropout_is_the_default(build, spec):
    assert choose_sites(build(MLP, ROWS), spec, None, True) == Choice(True, None, (), (), Basis(spec or "auto"))
    assert choose_sites(build(MLP, ROWS), spec, 0.3, True).existing_rate == 0.3


def test_auto_follows_the_family_and_says_so(build, transformer):
    blocks = {"embedding", "attention", "attention-out", "ffn"}
    features = "c = Conv (x, K) a = Relu (c) d = Conv (a, K) b = Relu (d)"
    image = "float[n, 8, 6, 6] x"
    for model, family, kinds in [
        (transformer(), "post-norm transformer", {*blocks, "head"}),
        (transformer(pre_norm=True), "pre-norm transformer", blocks),
        (build(MLP, ROWS), "dense net", {"hidden", "head"}),
        (build(f"{features} y = Conv (b, P)", image), "fully convolutional net", {"conv", "head"}),
        (build(f"{features} p = GlobalMaxPool (b) f = Flatten (p) y = Gemm (f, W)", image), "pooled head", {"head"}),
    ]:
        choice = choose_sites(model, None, None, False)
        assert {site.kind for site in choice.sites} == kinds
        (notice,) = choice.notices
        assert family in notice
        assert "not calibrated" in notice
        assert all(f"{kind}=0.1" in notice for kind in kinds)


def test_last_keeps_the_last_blocks_and_the_head(transformer):
    model = transformer(3)
    assert [tensor for _, tensor, _ in chosen(model, "ffn,head,last=2")] == ["ffn_h2", "ffn_h3", "h3"]
    assert [tensor for _, tensor, _ in chosen(model, "last=1")] == ["probs_h3", "attended_h3", "ffn_h3", "h3"]
    assert "leaves out the embedding" in choose_sites(model, "embedding,ffn,last=1", None, False).notices[0]
    for idle in ("ffn,last=4", "head,last=1"):
        assert "no effect" in choose_sites(model, idle, None, False).notices[0]
    with pytest.raises(ModelError, match="cannot limit"):
        choose_sites(model, "last=1", None, True)


def test_names_and_globs(transformer):
    model = transformer()
    assert chosen(model, "gelu_*=0.2,gelu_h2=0.3") == [("tensor", "gelu_h1", 0.2), ("tensor", "gelu_h2", 0.3)]
    assert {"ids", "W", "y"}.isdisjoint(tensor for _, tensor, _ in chosen(model, "*"))


@pytest.mark.parametrize(("name", "item"), [("head", "tensor:head"), ("a[0]", "a[0]"), ("a,b", "a,b"), ("k=v", "k=v")])
def test_awkward_names(build, name, item):
    model = build(MLP, ROWS)
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = name
    assert chosen(model, [item]) == [("tensor", name, 0.1)]
    assert chosen(model, [f"{item}=0.5"]) == [("tensor", name, 0.5)]


@pytest.mark.parametrize("between", ["Identity", "Flatten"])
def test_no_value_is_dropped_twice(build, between):
    model = build(f"h = Gemm (x, W) a = Relu (h) f = {between} (a) y = Gemm (f, W)", ROWS)
    assert chosen(model, "hidden=0.2,head=0.3") == [("head", "f", 0.3)]
    for name in "af":
        assert chosen(model, f"hidden,head,{name}=0.4") == [("tensor", name, 0.4)]


def test_a_tensor_that_feeds_a_head_and_a_layer_is_split_between_them(build):
    choice = choose_sites(build(f"{MLP} z = Gemm (a, W)", ROWS, "y, z"), "hidden,head", None, False)
    assert [(s.kind, s.consumers) for s in choice.sites] == [("hidden", ("g",)), ("head", ("z",)), ("head", ("y",))]


def test_a_site_that_has_dropout_gets_no_second_one(build):
    model = build("h = Gemm (x, W) a = Relu (h) g = Gemm (a, W) b = Relu (g) d = Dropout (b) y = Gemm (d, W)", ROWS)
    choice = choose_sites(model, "existing=0.5,hidden", None, True)
    assert (choice.existing, choice.existing_rate, [site.tensor for site in choice.sites]) == (True, 0.5, ["a"])
    assert "already serves 1" in choice.notices[0]
    assert not choose_sites(model, "head", None, True).existing


@pytest.mark.parametrize(
    "spec",
    ["", "head,", [], "head=1", "head=-0.1", "head=nan", "head=0.999999999", "head=much", "head=", "=0.1", "head,head",
     "last", "last=0", "last=1.5", "last=1,last=2", "existing,last=1", "a,last=1", "a=2", 3, [3], {"head": 0.1}],
)  # fmt: skip
def test_a_spec_that_is_never_valid(build, spec):
    with pytest.raises(OptionError):
        choose_sites(build(MLP, ROWS), spec, None, False)


@pytest.mark.parametrize("rate", [1, -0.1, float("nan"), "0.1", True])
def test_a_rate_that_is_never_valid(build, rate):
    with pytest.raises(OptionError, match="at least 0 and below 1"):
        choose_sites(build(MLP, ROWS), None, rate, True)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("head,attention", "no site of the kind 'attention'"),
        ("existing", "it has none"),
        ("hiden", "Did you mean 'hidden'"),
        ("layer*", "matches no tensor"),
        ("W", "does not depend on"),
        ("y", "read by no node"),
        ("best", "does not hold floats"),
    ],
)
def test_a_selector_that_matches_nothing_lists_what_there_is(build, spec, reason):
    with pytest.raises(ModelError, match=reason) as error:
        choose_sites(build(f"{MLP} best = ArgMax (b) z = Neg (best)", ROWS, "y, z"), spec, None, False)
    assert "hidden (2), head (1)" in str(error.value)


def test_a_model_without_layers_is_told_about_names(build):
    with pytest.raises(ModelError, match=r"no layer.*'x' or 'a'"):
        choose_sites(build("a = Neg (x) y = Abs (a)", ROWS), None, None, False)


def test_shares_count_multiply_adds(build):
    shares = {share.spec: (share.sites, share.work) for share in survey_sites(build(MLP, ROWS), False).shares}
    total = 3 * 64 + 2 * 8
    assert shares == {
        "auto": (2, (2 * 64 + 8) / total),
        "hidden": (2, (2 * 64 + 8) / total),
        "head": (1, 64 / total),
        "auto,last=1": (1, 64 / total),
    }


def test_the_share_of_existing_dropout_and_of_convolutions(build):
    model = build("c = Conv (x, K) d = Dropout (c) y = Conv (d, P)", "float[n, 8, 6, 6] x")
    assert {share.spec: share.work for share in survey_sites(model, True).shares}["existing"] == pytest.approx(0.1)


def test_a_share_is_unknown_when_shapes_are(build):
    assert {share.work for share in survey_sites(build(MLP, "float[] x"), False).shares} == {None}
