"""DRY's sequence breakers, from strings and lists to ids."""

import numpy as np
import pytest

import jaxsample as js
from jaxsample._params.admission import resolve
from tests.text.helpers import byte_level, sentencepiece

TOKENIZER = sentencepiece()
CONFIG = js.SamplerConfig(vocab_size=TOKENIZER.vocab_size)


def ids(*pieces):
    return tuple(map(TOKENIZER.backend.token_to_id, pieces))


def breakers(tokenizer=TOKENIZER, config=CONFIG, **fields):
    return resolve(js.SamplingParams(dry_multiplier=1, **fields), config, tokenizer=tokenizer).dry_breakers


@pytest.mark.parametrize(
    ("strings", "listed", "tokens", "sequences"),
    [
        (None, None, ids("<0x0A>", "<0x3A>", "<0x22>", "<0x2A>"), ()),
        ([], None, (), ()),
        (None, [], (), ()),
        (None, [[4], [5, 6], [4]], (4,), ((5, 6),)),
        (["at"], [[4]], (4, *ids("at", "▁cat")), (ids("▁a", "t"), ids("▁", "▁a", "t"))),
        ([" "], None, ids("<0x20>", "▁", "▁a", "▁c", "▁cat"), ()),
        (["</s>"], None, ids("</s>"), ()),
    ],
)
def test_a_token_that_holds_a_string_is_a_breaker(strings, listed, tokens, sequences):
    found = breakers(dry_sequence_breakers=strings, dry_sequence_breaker_ids=listed)
    assert found.tokens == set(tokens)
    assert set(found.sequences) == set(sequences)


@pytest.mark.parametrize("string", ["b.", "é"])
@pytest.mark.parametrize("before", ["", "t", "t "])
def test_a_string_of_several_tokens_breaks_a_repeat(string, before):
    def penalty(strings):
        params = js.SamplingParams(seed=0, dry_multiplier=1, dry_sequence_breakers=strings)
        batch = js.compile_params([params], CONFIG, tokenizer=TOKENIZER)
        line = TOKENIZER.encode(before + string, add_special_tokens=False) + list(ids("c"))
        histories = js.Tokens.from_lists([[*line, *ids("t")]]), js.Tokens.from_lists([line])
        return -js.reference.process(np.zeros((1, CONFIG.vocab_size)), batch, *histories).min()

    assert penalty([string]) == 0 < penalty([])


@pytest.mark.slow
def test_the_default_breakers_of_a_real_vocabulary_fit_a_pin_and_are_found_once():
    tokenizer = byte_level()
    config = js.SamplerConfig(vocab_size=tokenizer.vocab_size, pin={"dry"}, max_list_ids=8)
    texts = (
        tokenizer.backend.decode([token], skip_special_tokens=False) for token in range(config.vocab_size)
    )
    expected = {token for token, text in enumerate(texts) if set(text) & set('\n:"*')}
    assert breakers(tokenizer, config) == (expected, ()) and len(expected) == 401
    assert breakers(tokenizer, config) is breakers(tokenizer.backend, config)
    js.compile_params([js.SamplingParams(seed=0, dry_multiplier=1)], config, tokenizer=tokenizer)


@pytest.mark.parametrize("strings", [None, ["\n"]])
def test_strings_are_refused_without_a_tokenizer(strings):
    with pytest.raises(js.ParameterError, match=r"^dry_sequence_breakers=.*dry_sequence_breaker_ids"):
        breakers(None, dry_sequence_breakers=strings)


@pytest.mark.parametrize("listed", [[[CONFIG.vocab_size]], [[1, -1]], [[1, 2, 3], [4, 5]]])
def test_ids_outside_the_vocabulary_or_past_the_pin_are_refused(listed):
    params = js.SamplingParams(seed=0, dry_multiplier=1, dry_sequence_breaker_ids=listed)
    with pytest.raises(js.ParameterError, match=r"^dry_sequence_breaker_ids"):
        js.compile_params([params], CONFIG.clone(pin={"dry"}, max_list_ids=4))
