"""How `generate` and `beam_search` read a prompt that is text."""

import copy
import functools
from types import SimpleNamespace

import pytest
from tokenizers.processors import TemplateProcessing

import jaxsample as js
from jaxsample._generation import inputs
from jaxsample._tokenizer import tokenizer
from jaxsample._tokenizer.tokenizer import Tokenizer
from tests.generation.toy import byte_tokenizer, speller
from tests.text.helpers import CONFIG, byte_level

BOS = 256
both_ways = pytest.mark.parametrize(
    "run",
    [
        functools.partial(js.generate, params=js.SamplingParams(temperature=0, max_tokens=1)),
        functools.partial(js.beam_search, params=js.BeamSearchParams(beam_width=2, max_tokens=1)),
    ],
    ids=["generate", "beam_search"],
)


def with_bos(model):
    """The model, with a tokenizer and a chat template that both begin a text with its one special token."""
    backend = copy.deepcopy(byte_tokenizer().backend)
    backend.post_processor = TemplateProcessing("</s> $A", special_tokens=[("</s>", BOS)])
    config = {"bos_token": "</s>", "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    return model.replace(tokenizer=Tokenizer(backend, config))


@both_ways
def test_a_prompt_has_one_bos_whoever_writes_it(run):
    model = with_bos(speller())
    chat = model.tokenizer.apply_chat_template([{"role": "user", "content": "hi"}])
    results = run(model, [chat, "hi", [BOS, BOS, 104]])
    assert [r.prompt_token_ids for r in results] == [[BOS, *b"hi"], [BOS, *b"hi"], [BOS, BOS, 104]]


@both_ways
def test_a_models_tokenizer_may_be_a_bare_one_that_pads_and_truncates(run):
    backend = copy.deepcopy(byte_tokenizer().backend)
    backend.enable_padding(length=9)
    backend.enable_truncation(2)
    assert run(speller().replace(tokenizer=backend), "abc") == run(speller(), "abc")


@both_ways
def test_a_huge_text_is_refused_after_little_of_it_is_tokenized(run, monkeypatch):
    lengths, tokenize = [], tokenizer._tokenize
    monkeypatch.setattr(
        tokenizer,
        "_tokenize",
        lambda backend, text, add: lengths.append(len(text)) or tokenize(backend, text, add),
    )
    with pytest.raises(js.ParameterError, match=r"^prompt_ids=.*max_model_len=128. Shorten"):
        run(speller(), "word " * 3_000_000)
    assert 0 < sum(lengths) < 100_000


@pytest.mark.parametrize("unit", ["word ", "-", "<|im_start|>", "é 😀"])
def test_a_long_text_that_just_fits_is_tokenized_whole(unit):
    text = unit * (70_000 // len(unit))
    ids = byte_level().encode(text)
    model = SimpleNamespace(tokenizer=byte_level(), sampler_config=CONFIG.clone(max_model_len=len(ids) + 1))
    assert inputs.read_prompts(model, text)[0].ids == ids
