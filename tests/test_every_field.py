"""No field of `SamplingParams` is accepted and ignored. Whole requests run through a slot and a stream."""

import dataclasses
import re

import jax
import numpy as np
import pytest
import tokenizers

import jaxsample as js
from tests.methods.mixed import PIN as FILTER_PINS
from tests.text.helpers import sentencepiece

TOKENIZER = sentencepiece()
BOS, EOS, OTHER_EOS, THINK, END_THINK = 1, 2, 7, 8, 9
A, B, C, T, DOT, CAT = map(TOKENIZER.backend.token_to_id, [*"abct.", "▁cat"])
PROMPT = [BOS, CAT, DOT]

# The model gives this row at every step.
LOGITS = np.full((1, TOKENIZER.vocab_size), -30, np.float32)
LOGITS[0, [A, B, C, T, CAT]] = [1.0, 0.8, 0.6, 0.4, 0.2]


def ban_a(output, logits):
    return logits.at[A].set(-np.inf)


CONFIG = js.SamplerConfig(
    vocab_size=TOKENIZER.vocab_size,
    eos_token_ids=[EOS, OTHER_EOS],
    max_model_len=32,
    max_logprobs=2,
    pin={"all", *FILTER_PINS, "no_repeat_ngram", "dry", "trace_replay"},
    processors=[ban_a],
    thinking=js.ThinkingMarkers([THINK], [END_THINK]),
    watermark=js.WatermarkConfig(key=1),
)

GREEDY = {"temperature": 0}
ENDS_AT_ONCE = {"logit_bias": {EOS: 100}}
ONLY_SPECIAL = {"allowed_token_ids": [BOS]}
DRY = GREEDY | {"dry_multiplier": 0.15}
WORDS = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<s>": BOS}, "a"))  # Joins with spaces.
WORDS.add_special_tokens(["<s>"])

# For each field: a value, and the rest of a request in which that value makes a difference.
CASES = {
    "n": (2, {}),
    "presence_penalty": (1, GREEDY),
    "frequency_penalty": (1, GREEDY),
    "repetition_penalty": (2, GREEDY),
    "temperature": (0.1, {}),
    "top_p": (0.4, {}),
    "top_k": (2, {}),
    "min_p": (0.8, {}),
    "top_n_sigma": (0.05, {}),
    "dynatemp_range": (0.9, {}),
    "dynatemp_exponent": (50, {"dynatemp_range": 0.9}),
    "typical_p": (0.3, {}),
    "epsilon_cutoff": (0.2, {}),
    "eta_cutoff": (0.9, {}),
    "top_a": (0.9, {"temperature": 0.3}),
    "xtc_probability": (1, {}),
    "xtc_threshold": (0.2, {"xtc_probability": 1}),
    "mirostat": (2, {"mirostat_tau": 1}),
    "mirostat_tau": (1, {"mirostat": 2}),
    "mirostat_eta": (5, {"mirostat": 2, "mirostat_tau": 1}),
    "seed": (1, {}),
    "sample_index": (1, {}),
    "logit_bias": ({B: 1}, GREEDY),
    "logit_bias_text": ({"cat": 1}, GREEDY),
    "ban_eos": (True, ENDS_AT_ONCE),
    "allowed_token_ids": ([B], {}),
    "bad_words": (["cat"], {"allowed_token_ids": [A, CAT]}),
    "bad_words_token_ids": ([[A, A]], GREEDY),
    "structured_outputs": ({"choice": ["b."]}, {}),
    "logits_processors": ([ban_a], GREEDY),
    "thinking_token_budget": (2, GREEDY | {"prompt": [BOS, THINK]}),
    "trace_decode_token_ids": ([DOT] * 16, {}),
    "watermarking": (True, {}),
    "max_tokens": (3, {}),
    "min_tokens": (3, ENDS_AT_ONCE),
    "stop": ("aa", GREEDY),
    "stop_token_ids": ([A], GREEDY),
    "ignore_eos": (True, ENDS_AT_ONCE),
    "repetition_detection": ({"max_pattern_size": 1, "min_count": 3}, GREEDY),
    "logprobs": (2, {"logprobs": 1}),
    "logprob_token_ids": ([DOT], {"logprobs": 1}),
    "prompt_logprobs": (2, {"prompt_logprobs": 1}),
    "prompt_logprob_token_ids": ([[A], [B]], {}),
    "prompt_logprob_start": (1, {"prompt_logprobs": 1}),
    "flat_logprobs": (True, {"logprobs": 1}),
    "detokenize": (False, {}),
    "skip_special_tokens": (False, ONLY_SPECIAL),
    "spaces_between_special_tokens": (
        False,
        ONLY_SPECIAL | {"skip_special_tokens": False, "tokenizer": WORDS},
    ),
    "include_stop_str_in_output": (True, GREEDY | {"stop": "a"}),
    "output_kind": ("DELTA", {}),
    "stream_interval": (4, {}),
    "no_repeat_ngram_size": (2, GREEDY),
    "dry_multiplier": (1, GREEDY),
    "dry_base": (1, DRY),
    "dry_allowed_length": (5, DRY),
    "dry_penalty_last_n": (3, DRY),
    "dry_sequence_breakers": (["a"], DRY),
    "dry_sequence_breaker_ids": ([[A, A]], DRY),
    "filter_order": (["min_p"], {"temperature": 2, "min_p": 0.75}),
    "penalty_last_n": (1, GREEDY | {"presence_penalty": 1}),
}
ENGINE_ONLY = {
    "skip_clone": True,
    "skip_reading_prefix_cache": True,
    "routed_experts_prompt_start": 1,
    "extra_args": {"any": 1},
}


def score(stream, prompt):
    params = stream.params
    tokens = np.int32(prompt[(params.prompt_logprob_start or 0) + 1 :])
    candidates = params.prompt_logprob_token_ids and np.int32(params.prompt_logprob_token_ids)
    scored = js.score_prompt(
        LOGITS.repeat(len(tokens), 0), tokens, CONFIG, num_logprobs=2, candidates=candidates
    )
    stream.push_prompt_scores(scored.logprobs, scored.candidates)


def serve(prompt=PROMPT, tokenizer=TOKENIZER, **fields):
    """Every result that the request's caller gets."""
    params = js.SamplingParams(**{"seed": 0, "watermarking": False} | fields)
    stream = js.RequestStream(params, CONFIG, prompt, tokenizer)
    if params.prompt_logprobs or params.prompt_logprob_token_ids:
        score(stream, prompt)
    state, results = js.init_state(CONFIG, num_slots=1), []
    for index, child in enumerate(params.children()):
        state = js.admit(state, 0, child, prompt, tokenizer=tokenizer)
        while not stream.is_finished(index):
            state, out = js.step(state, LOGITS, grammar_mask=js.grammar_mask([(stream, index)], CONFIG))
            out = jax.device_get(out)
            assert out.status == js.Status.OK
            results.append(stream.push(out.tokens, out.logprobs, index=index))
            assert out.finished == stream.is_finished(index) or params.stop  # The device sees no text.
    return [result for result in results if result]


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(js.SamplingParams)])
def test_a_field_changes_the_output_unless_it_is_for_the_engine(name):
    if name in ENGINE_ONLY:
        given = {name: ENGINE_ONLY[name]}
        assert repr(serve(**given)) == repr(serve())
        admitted = js.RequestStream(js.SamplingParams(**given), CONFIG, PROMPT, TOKENIZER).params
        assert getattr(admitted, name) == given[name]
    else:
        value, rest = CASES[name]
        assert repr(serve(**rest)) == repr(serve(**rest)) != repr(serve(**rest | {name: value}))


def test_the_docstring_names_the_fields_that_are_for_the_engine():
    assert set(re.findall(r"(\w+): Carried for the engine", js.SamplingParams.__doc__)) == ENGINE_ONLY.keys()


def test_min_tokens_gives_way_when_the_grammar_allows_only_a_stop():
    (output,) = serve(structured_outputs={"choice": ["a"]}, min_tokens=5)[-1].outputs
    assert (output.text, output.finish_reason) == ("a", "stop")


@pytest.mark.parametrize(("token", "stop_reason"), [(EOS, None), (OTHER_EOS, OTHER_EOS)])
def test_min_tokens_holds_back_each_eos_id_which_then_stops(token, stop_reason):
    (output,) = serve(temperature=0, min_tokens=3, logit_bias={token: 100})[-1].outputs
    assert (output.token_ids, output.stop_reason) == ([A, A, A, token], stop_reason)
    assert output.finish_reason == "stop"
