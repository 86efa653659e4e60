import copy

import pytest
from tokenizers import pre_tokenizers

from jaxsample._core.errors import ParameterError
from jaxsample._params.admission import resolve
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._tokenizer.tokenizer import Tokenizer
from tests.text.helpers import sentencepiece

pytestmark = pytest.mark.filterwarnings("error")

CONFIG = SamplerConfig(vocab_size=300, eos_token_ids=[2])


def admit(tokenizer=None, **fields):
    return resolve(SamplingParams(**fields), CONFIG, tokenizer=tokenizer or sentencepiece()).params


@pytest.mark.parametrize("prepend_scheme", [None, "first", "always"])
def test_a_word_is_banned_without_a_space_though_the_tokenizer_adds_one(prepend_scheme):
    backend = copy.deepcopy(sentencepiece().backend)
    if prepend_scheme:
        backend.normalizer, backend.pre_tokenizer = (
            None,
            pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme),
        )
    banned = [
        [*map(backend.id_to_token, ids)] for ids in admit(backend, bad_words=["cat"]).bad_words_token_ids
    ]
    assert ["▁cat"] in banned and ["c", "at"] in banned
    assert {"".join(tokens).lstrip("▁") for tokens in banned} == {"cat"}


@pytest.mark.parametrize("wrap", [lambda backend: backend, Tokenizer])
def test_padding_and_truncation_do_not_reach_bad_words_and_stay_on(wrap):
    backend = copy.deepcopy(sentencepiece().backend)
    backend.enable_padding(length=8)
    backend.enable_truncation(2)
    before = backend.to_str()
    words = ["cat", "a cat. a tab"]
    assert admit(wrap(backend), bad_words=words) == admit(bad_words=words)
    assert backend.to_str() == before


class Untouchable:
    def encode(self, text, add_special_tokens):
        raise AssertionError("The text was tokenized before its size was checked.")


def distinct(count, length):
    return [str(number).rjust(length, "a") for number in range(count)]


LIMITS = {"stop": (16_384, 262_144), "bad_words": (4096, 65_536), "dry_sequence_breakers": (256, 4096)}


@pytest.mark.parametrize("name", LIMITS)
def test_strings_past_a_limit_are_refused_before_any_is_tokenized(name):
    count, total = LIMITS[name]
    for strings, cause in [
        (["a" * 2**20], "1,048,576 characters in one string, over the limit of 4,096"),
        (["a", "😀" * 4097], "4,097 characters in one string"),
        (distinct(count + 1, 5), f"strings, over the limit of {count:,}"),
        ([*distinct(total // 4096, 4096), "b"], f"characters in all, over the limit of {total:,}"),
    ]:
        with pytest.raises(ParameterError, match=f"^{name}=.*{cause}"):
            admit(Untouchable(), **{"bad_words": ["cat"], "dry_multiplier": 1, name: strings})


@pytest.mark.parametrize("name", LIMITS)
def test_strings_at_the_limits_are_admitted(name):
    count, total = LIMITS[name]
    for strings in (distinct(total // 4096, 4096), distinct(count, total // count)):
        assert getattr(admit(**{"dry_multiplier": 1, name: strings}), name) == strings
