import copy

import pytest
from tokenizers import pre_tokenizers

from jaxsample._params.admission import resolve
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._text.tokenizer import Tokenizer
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


@pytest.mark.parametrize("stop", ["<s>", "<s>a", "a.<s>", "</s>a"])
def test_a_stop_with_a_skipped_token_warns_and_names_both_ways_out(stop):
    with pytest.warns(
        UserWarning, match=r"never match\. Use stop_token_ids=\[[12]\], .*skip_special_tokens=False"
    ):
        assert admit(stop=["b", stop]).stop == ["b", stop]


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ["<s", "é", " "]},
        {"stop": ["</s>"]},
        {"stop": ["<s>"], "stop_token_ids": [1]},
        {"stop": ["<s>"], "skip_special_tokens": False},
    ],
)
def test_a_stop_that_does_end_the_output_gives_no_warning(fields):
    assert admit(**fields).stop == fields["stop"]
