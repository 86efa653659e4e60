"""The reference reads a packed batch, and would share any fault in it. Here it starts from the requests."""

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample import processors
from jaxsample.reference._asked import Asked, Seed
from jaxsample.reference._history import History
from jaxsample.reference._request import Request
from tests.fuzzing import programs, requests

SIZE, ROWS, EOS, SECRET = 40, 12, 0, 2**63 + 5
CONFIG = js.SamplerConfig(
    vocab_size=SIZE,
    eos_token_ids=[EOS],
    thinking=requests.MARKERS,
    max_model_len=400,
    max_logprobs=5,
    logprobs_mode="processed_logprobs",
    stats=True,
    watermark=js.WatermarkConfig(SECRET, context_width=2),
)
PIN = programs.FULL_PIN["pin"] - {"on_host"}


def random_request(rng):
    usual = requests.usual_fields(rng, CONFIG, range(8))
    names = requests.some_of(rng, usual.keys() - {"logits_processors", "structured_outputs"})
    fields = {name: usual[name] for name in sorted({"seed", *names})}
    fields |= requests.repeat_fields(rng, [4, 5, 6, 7]) if rng.random() < 0.4 else {}
    fields |= requests.method_fields(rng) if rng.random() < 0.6 else {}
    fields |= {"penalty_last_n": rng.choice([-1, 0, 3, 7])} if rng.random() < 0.3 else {}
    return requests.request_of(fields)


def halves(number):
    return number % 2**32, number % 2**64 >> 32


def asked_by(p, num_columns):
    """From the fields of `SamplingParams`, as docs/parameters.md gives their meanings."""
    end_ids, bias = [EOS, *p.stop_token_ids], p.logit_bias or {}
    held = {
        "allowed_token_ids": processors.AllowedIds(p.allowed_token_ids or np.arange(SIZE)),
        "logit_bias": processors.LogitBias(np.int32(list(bias)), list(bias.values())),
        "min_tokens": processors.MinTokens(0 if p.trace_decode_token_ids else p.min_tokens, end_ids),
        "repetition_penalty": processors.RepetitionPenalty(p.repetition_penalty),
        "frequency_penalty": processors.FrequencyPenalty(p.frequency_penalty),
        "presence_penalty": processors.PresencePenalty(p.presence_penalty),
        "bad_words": processors.BadWords.of(p.bad_words_token_ids or []),
        "no_repeat_ngram_size": processors.NoRepeatNGram(p.no_repeat_ngram_size),
        "dry_multiplier": processors.DRY.of(
            p.dry_multiplier,
            p.dry_base,
            p.dry_allowed_length,
            p.dry_penalty_last_n,
            p.dry_sequence_breaker_ids or (),
        ),
        "top_n_sigma": processors.TopNSigma(p.top_n_sigma),
        "dynatemp_range": processors.DynamicTemperature(p.temperature, p.dynatemp_range, p.dynatemp_exponent),
        "typical_p": processors.Typical(p.typical_p),
        "epsilon_cutoff": processors.Epsilon(p.epsilon_cutoff),
        "eta_cutoff": processors.Eta(p.eta_cutoff),
        "top_a": processors.TopA(p.top_a),
        "xtc_probability": processors.XTC(p.xtc_probability, p.xtc_threshold),
    }
    if p.thinking_token_budget is not None:
        held["thinking_token_budget"] = processors.ThinkingBudget(p.thinking_token_budget, requests.MARKERS)
    if p.mirostat:
        held["mirostat"] = processors.Mirostat(p.mirostat_tau, p.mirostat_eta)
    temperature, min_p, top_p = np.float32([p.temperature, p.min_p, p.top_p]).tolist()
    return Asked(
        CONFIG,
        temperature=temperature,
        min_p=min_p,
        top_k=p.top_k,
        top_p=top_p,
        filter_order=tuple(p.filter_order or ()),
        processors=held,
        in_batch=held,
        penalty_last_n=p.penalty_last_n,
        end_ids=frozenset(end_ids),
        trace_decode_token_ids=tuple(p.trace_decode_token_ids or ()),
        seed=Seed(halves(p.seed), True, p.sample_index or 0),
        watermark_keys=() if p.watermarking is False or p.trace_decode_token_ids else (halves(SECRET),),
        logprobs=p.logprobs,
        logprob_token_ids=tuple(p.logprob_token_ids or ()),
        num_columns=num_columns,
    )


@pytest.mark.parametrize("pin", [False, PIN], ids=["unpinned", "pinned"])
def test_a_batch_holds_each_requests_own_values(pin):
    rng = np.random.default_rng(0)
    for _ in range(10):
        params = [random_request(rng) for _ in range(ROWS - 2)]
        params += js.SamplingParams(seed=3, n=2, top_k=9, logprobs=1).children()
        logits = rng.normal(size=(ROWS, SIZE)).astype(np.float32)
        buffers = {
            name: js.Tokens.from_lists(rng.integers(8, size=(ROWS, 5))) for name in ("prompt", "output")
        }
        # Mirostat starts only at position 0.
        position = [0 if own.mirostat else 5 for own in params]
        batch = js.compile_params(params, CONFIG.clone(pin=pin))
        actual = js.reference.sample(logits, batch, **buffers, position=position).replace(
            processor_state=None
        )
        rows = []
        for row, own in enumerate(params):
            asked = asked_by(own, actual.logprobs.ranks.shape[1])
            request = Request(asked, History(buffers, row, position[row], asked.end_ids), None, None)
            rows.append(request.result(logits[row]).replace(processor_state=None))
        assert np.mean(actual.status == js.Status.OK) > 0.7
        jax.tree.map(np.testing.assert_array_equal, actual, jax.tree.map(lambda *x: np.stack(x), *rows))
