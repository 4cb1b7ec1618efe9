"""With no flags, the spread of published checkpoints is that of PyTorch's train mode. docs/sites.md has the figures."""

import numpy as np
import pytest
import torch
import transformers
from scipy.special import entr, softmax

import onnxdrop
from tests import real_models, trained_models
from tests.real_models import DISTILBERT, GPT2, MINILM

SAMPLES, AT_ONCE = 200, 25
T5, WAV2VEC2 = "google-t5/t5-small", "facebook/wav2vec2-base-960h"
TEXTS = ["It is okay.", "Strange, slow.", "Not bad.", "A long film.", "Fine, I guess.", "So so."]


def loaded(kind, name, **changes):
    return getattr(transformers, kind).from_pretrained(name, attn_implementation="eager", **changes)


def distilbert(folder):
    trained_models.beside_its_config(real_models.distilbert(), DISTILBERT, folder)
    return folder, real_models.torch_distilbert(), real_models.tokenize(TEXTS)


def minilm(_):
    inputs = real_models.tokenize(TEXTS, MINILM, ("input_ids", "attention_mask", "token_type_ids"))
    return MINILM, loaded("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"), inputs


def gpt2(folder):
    trained_models.beside_its_config(real_models.distilgpt2(), GPT2, folder)
    inputs = real_models.tokenize(["The old man walked into the"], GPT2)
    return folder, loaded("AutoModelForCausalLM", GPT2, use_cache=False), inputs


def t5(_):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(T5), loaded("AutoModelForSeq2SeqLM", T5)
    model.config.use_cache = False
    inputs = dict(tokenizer(["translate English to German: The old house is wonderful."], return_tensors="np"))
    inputs["decoder_input_ids"] = np.array([[0, *tokenizer("Das alte Haus ist wunderbar.")["input_ids"][:-1]]])
    return trained_models.cached("t5-small", lambda: trained_models.wrapped(model, list(inputs)), inputs), model, inputs


def wav2vec2(_):
    """Skipping layers and masking stretches of time are no dropout."""
    model = loaded("AutoModelForCTC", WAV2VEC2, layerdrop=0.0, apply_spec_augment=False)
    time = np.arange(4000, dtype=np.float32) / 16000
    voiced = sum(np.sin(2 * np.pi * 130 * overtone * time * (1 + time)) / overtone for overtone in range(1, 9))
    inputs = {"input_values": np.float32([voiced / voiced.std()])}
    return trained_models.cached("wav2vec2", lambda: trained_models.wrapped(model, list(inputs)), inputs), model, inputs


def pytorch_samples(model, inputs):
    torch.manual_seed(0)
    module = trained_models.wrapped(model, list(inputs)).train()
    repeated = [torch.from_numpy(np.tile(values, (AT_ONCE, 1))) for values in inputs.values()]
    with torch.no_grad():
        drawn = torch.cat([module(*repeated) for _ in range(SAMPLES // AT_ONCE)]).numpy()
    return drawn.reshape(SAMPLES, -1, *drawn.shape[1:])


def mutual_information(logits):
    probs = softmax(logits, -1)
    return np.mean(entr(probs.mean(0)).sum(-1) - entr(probs).sum(-1).mean(0))


@pytest.mark.parametrize("make", [distilbert, minilm, gpt2, t5, wav2vec2])
def test_the_spread_is_within_a_tenth_of_pytorchs(make, tmp_path):
    source, model, inputs = make(tmp_path)
    theirs = pytorch_samples(model, inputs)
    name = "last_hidden_state" if make is minilm else "y" if make in (t5, wav2vec2) else "logits"

    def sample(**options):
        sampler = onnxdrop.MonteCarlo(source, SAMPLES, outputs=name, task="regression", **options)
        return sampler.run(inputs, keep_samples=True)[name].samples, sampler.notices

    ours, notices = sample()
    assert not notices
    assert ours.std(0).mean() == pytest.approx(theirs.std(0).mean(), rel=0.1)
    if make is t5:
        assert mutual_information(ours) == pytest.approx(mutual_information(theirs), rel=0.15)
        assert mutual_information(sample(sites="usual", rate=0.1)[0]) < 0.7 * mutual_information(theirs)
