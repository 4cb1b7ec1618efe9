"""Entities, answers and boxes on published models, against the decoding of transformers."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import cbook
from PIL import Image
from scipy.ndimage import find_objects, label
from transformers.pipelines.document_question_answering import select_starts_ends

import onnxdrop
from onnxdrop.data import ReadOptions
from onnxdrop.data.tokenizer import Tokenizer
from onnxdrop.tasks.detection.matching import overlaps
from tests import documents, gallery, real_models
from tests.real_models import DETR, NER, SQUAD

TEXTS = [
    "Angela Merkel met Satya Nadella of Microsoft in Bad Münstereifel.",
    "  The U.S. Federal Reserve's Jerome H. Powell flew from Washington, D.C. to São Paulo 😀 via 東京.",
    "Nothing happened on Tuesday.",
    "Jean-Claude O'Neill-Nakagawa joined AT&T, then Coca-Cola\tEnterprises in New\u00a0Zealand.",
]
STORY = (
    "Frankenstein is a novel that Mary Shelley began in Geneva in 1816, when she was eighteen. Lord Byron had proposed "
    "that each guest write a ghost story. The book came out in London two years later, without her name on it. "
)


def infer(model, task, inputs, **reading):
    sampler = onnxdrop.MonteCarlo(model, 2, task=task, rate=0)
    return onnxdrop.infer(sampler, inputs, read_options=ReadOptions(**reading)).rows


def test_entities_equal_those_of_the_pipeline():
    found = infer(real_models.ner(), "entities", {"text": TEXTS}, tokenizer=NER)
    for row, wanted in zip(found, transformers.pipeline("ner", NER, aggregation_strategy="first")(TEXTS), strict=True):
        ours = [(each["label"], each["start"], each["end"], each["confidence"]) for each in row["entities"]]
        assert ours == [(e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4)) for e in wanted]
    assert [len(row["entities"]) > 3 for row in found] == [True, True, False, True]


def test_a_long_document_is_tagged_at_least_as_well_as_by_the_pipeline():
    text, known = documents.report(seed=9)
    (row,) = infer(real_models.ner(), "entities", {"text": [text]}, tokenizer=NER)
    ours = {(each["label"], each["start"], each["end"]) for each in row["entities"]}
    found = transformers.pipeline("ner", NER, aggregation_strategy="first")(text, stride=128)
    theirs = {(each["entity_group"], each["start"], each["end"]) for each in found}
    assert len(ours & known) >= len(theirs & known) > 0.9 * len(known)
    assert len(ours - known) <= len(theirs - known)


def reference_answers(question, context, length):
    """The likeliest spans of each window as transformers picks them, with its tokenizer's own words and offsets."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SQUAD)
    session = onnxruntime.InferenceSession(real_models.squad(), providers=["CPUExecutionProvider"])
    whole = tokenizer(context, add_special_tokens=False).encodings[0]
    lead = tokenizer(question)["input_ids"]
    room, best = length - len(lead) - 1, {}
    for first in range(0, max(len(whole.ids) - length // 2, 1), room - length // 2):
        ids = np.array([[*lead, *whole.ids[first : first + room], tokenizer.sep_token_id]])
        start, end = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        hidden = np.ones_like(ids)
        hidden[0, 0] = hidden[0, len(lead) : -1] = 0
        sums = {}
        for *tokens, score in zip(*select_starts_ends(start, end, hidden, None, top_k=20)[:3], strict=True):
            one, other = (whole.word_to_chars(whole.token_to_word(int(at) - len(lead) + first)) for at in tokens)
            sums[context[one[0] : other[1]]] = sums.get(context[one[0] : other[1]], 0) + score
        best |= {text: max(score, best.get(text, 0)) for text, score in sums.items()}
    return sorted(best.items(), key=lambda item: -item[1])[:5]


def test_answers_equal_the_spans_of_transformers():
    questions = ["Who proposed the stories?", "Where was the book published?", "What cake is baked in Bavaria?"]
    contexts = [STORY, "It rained. " * 30 + STORY, STORY * 2 + "In Bavaria they bake a Zwetschgendatschi."]
    columns = {"question": questions, "context": contexts}
    found = infer(real_models.squad(), "answers", columns, tokenizer=SQUAD, max_length=96)
    assert [row["answer"] for row in found] == ["Lord Byron", "London", "Zwetschgendatschi"]
    for row, question, context in zip(found, questions, contexts, strict=True):
        wanted = [(text, pytest.approx(score, abs=1e-4)) for text, score in reference_answers(question, context, 96)]
        assert [(context[each["start"] : each["end"]], each["probability"]) for each in row["answers"]] == wanted


@pytest.fixture(scope="module", params=[NER, real_models.DISTILBERT, real_models.GPT2, "FacebookAI/xlm-roberta-base"])
def tokenizers(request):
    return Tokenizer(request.param), transformers.AutoTokenizer.from_pretrained(request.param)


WORDS = [
    "Ünïcödé",
    "İstanbul",
    "straße",
    "ﬁne",
    "😀",
    "x😀y",
    "東京",
    "한국어",
    "हिन्दी",
    "ΟΔΟΣ",
    "...",
    "it's",
    "½",
    "#",
    "e\u0301",
    "𐌰",
]


@given(st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from([" ", "  ", "\n", "\u00a0", " \u200b"])), min_size=1))
def test_words_lie_where_the_tokenizers_own_offsets_put_them(tokenizers, parts):
    ours, theirs = tokenizers
    text = "".join(word + gap for word, gap in parts)
    encoding = theirs(text, add_special_tokens=False).encodings[0]
    firsts, spans = ours.words(text, encoding.ids)

    def letters(start, end):
        return [at for at in range(start, end) if text[at].isalnum() or text[at] in "😀.#'"]

    for first, stop, span in zip(firsts, firsts[1:], spans, strict=False):
        assert letters(*span) == sorted({at for each in encoding.offsets[first:stop] for at in letters(*each)})
    assert [at for span in spans for at in letters(*span)] == letters(0, len(text))


@pytest.fixture
def portrait(tmp_path):
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        Image.open(file).save(tmp_path / "portrait.png")
    return tmp_path / "portrait.png"


def test_detr_finds_what_its_processor_does(portrait):
    image, model = Image.open(portrait), real_models.detr()
    processor = transformers.DetrImageProcessorPil.from_pretrained(DETR, size={"height": 256, "width": 192})
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    logits, boxes = map(
        torch.tensor, session.run(None, {"pixel_values": processor(image, return_tensors="np")["pixel_values"]})
    )
    outputs = transformers.utils.ModelOutput(logits=logits, pred_boxes=boxes)
    (wanted,) = processor.post_process_object_detection(outputs, 0.5, [image.size[::-1]])
    order = wanted["scores"].argsort(descending=True)
    (row,) = infer(model, "boxes", portrait, preprocessor=DETR, image_size=(256, 192))
    np.testing.assert_allclose([each["box"] for each in row["objects"]], wanted["boxes"][order], atol=0.05)
    np.testing.assert_allclose([each["confidence"] for each in row["objects"]], wanted["scores"][order], atol=1e-4)
    assert {"person", "tie"} <= {each["label"] for each in row["objects"]}


def test_a_raw_yolox_head_puts_its_boxes_around_letters():
    page = gallery.inputs("common_det.onnx")
    (row,) = infer(gallery.fetch("common_det.onnx"), "boxes", page)
    letters = np.array(
        [(x.start, y.start, x.stop, y.stop) for y, x in find_objects(label(page["images"][0, 0] < 128)[0])]
    )
    assert len(row["objects"]) >= 3
    assert overlaps(np.array([each["box"] for each in row["objects"]]), letters).max(1).min() > 0.6
