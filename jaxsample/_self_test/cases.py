"""Calls whose inputs are made by exact arithmetic, so that they are the same everywhere.

With salt 0 they are the golden cases, and frozen. Other salts give other values in the same shapes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxsample as js
from jaxsample._params.config import Implementation
from jaxsample.reference._noise import murmur3


@dataclasses.dataclass(frozen=True)
class Case:
    """A call of `draw` or `sample`. Every array among its arguments has the row as its first axis."""

    function: str
    logits: np.ndarray
    arguments: dict[str, Any]

    def on(self, implementation: Implementation) -> Self:
        """The same call, with the implementation named."""
        changes: dict[str, Any] = {"implementation": implementation}
        if self.function == "sample":
            batch = self.arguments["batch"]
            changes = {"batch": dataclasses.replace(batch, config=batch.config.clone(**changes))}
        return dataclasses.replace(self, arguments=self.arguments | changes)

    def result(self, library: Any = js) -> js.Result:
        return getattr(library, self.function)(logits=self.logits, **self.arguments)

    def tokens(self, library: Any = js) -> Any:
        """The tokens that `jaxsample` or its reference gives, with the negated status for a failed row."""
        result = self.result(library)
        return result.tokens - result.status


def made_up_logits(salt: int, rows: int, size: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Rows in which each step up holds half as many tokens: from peaked to flat, and tied or not."""
    row = np.arange(rows)[:, None]
    bits = murmur3(salt, row, np.arange(size))
    steps = -np.frexp(bits)[1] + 32 + (bits & np.where(row % 3, 0xFFF, 0x800)) / 4096
    return (
        (steps * np.array([1.5, 1, 2.25, 0.75, 1.25, 0.125, 3])[row % 7] - 8).astype(np.float32).astype(dtype)
    )


def _pick(salt: int, label: int, rows: int, values: Sequence[Any]) -> list[Any]:
    return [values[index] for index in murmur3(salt, label, np.arange(rows)) % len(values)]


def _settings(salt: int, rows: int) -> dict[str, list[Any]]:
    return {
        "temperature": _pick(salt, 1, rows, [1, 1, 1, 0.6, 0.8, 1.3, 2, 0]),
        "top_k": _pick(salt, 2, rows, [0, 0, 0, 0, 3, 50, 65, 700]),
        "top_p": _pick(salt, 3, rows, [1, 1, 1, 0.5, 0.8, 0.95]),
        "min_p": _pick(salt, 4, rows, [0, 0, 0, 0.002, 0.1]),
    }


def _uniforms(salt: int, rows: int) -> np.ndarray:
    return ((murmur3(salt, 5, np.arange(rows)) >> 8) / 2**24).astype(np.float32)


def _draw(salt: int, rows: int, size: int, dtype: DTypeLike, *, by_uniforms: bool = False) -> Case:
    arguments: dict[str, Any] = {
        name: np.array(values, np.int32 if name == "top_k" else np.float32)
        for name, values in _settings(salt, rows).items()
    }
    if by_uniforms:
        arguments |= {"key": None, "uniforms": _uniforms(salt, rows)}
    else:
        arguments["key"] = murmur3(salt, 6, np.arange(2 * rows).reshape(rows, 2))
    table = made_up_logits(salt, rows, size, dtype)
    table[4::5, ::2] = -np.inf
    return Case("draw", table, arguments)


def _sample(
    salt: int, config: js.SamplerConfig, dtype: DTypeLike, fields: Sequence[str], **more: Any
) -> Case:
    rows = 48
    table = made_up_logits(salt, rows, config.vocab_size + 64, dtype)
    settings, requests, prompts, outputs = _settings(salt, rows), [], [], []
    for row, values in enumerate(table[:, : config.vocab_size].astype(np.float32)):
        a, b, c, d, e = np.argsort(-values, kind="stable")[:5].tolist()  # Requests act on the likely ids.
        prompts.append([a, d, 0][: 1 + row % 3])
        outputs.append([b, a, b, c, b, a, e][: row % 8])
        choices = {name: column[row] for name, column in settings.items()} | {
            "repetition_penalty": (1, 1.3, 0.9)[row % 3],
            "frequency_penalty": (0, 0.7, 0, -0.3, 0)[row % 5],
            "presence_penalty": (0.4, 0, 0, 0, 1.9, -1.1, 0)[row % 7],
            "logit_bias": {a: -1.7, e: 2.3} if row % 5 == 2 else None,
            "allowed_token_ids": [b, c, d, e] if row % 11 == 3 else None,
            "bad_words_token_ids": [[c], [b, a]] if row % 7 == 1 else None,
            "watermarking": row % 3 == 0 and settings["temperature"][row] > 0,
        }
        seed = (salt, None, -2 - salt, 2**40 + row, 2**32 - 1)[row % 5]
        own: dict[str, Any] = {name: choices[name] for name in ("temperature", *fields)}
        requests.append(js.SamplingParams(seed=seed, sample_index=row % 4, **own))
    arguments = {
        "batch": js.compile_params(requests, config, key=jnp.array([1, salt], jnp.uint32)),
        "prompt": js.Tokens.from_lists(prompts),
        "output": js.Tokens.from_lists(outputs),
    }
    return Case("sample", table, arguments | {name: make(salt, rows) for name, make in more.items()})


def _methods(salt: int, rows: int, size: int) -> Case:
    """The methods of docs/methods-spec.md, mixed with each other and with the filters, at the third token."""
    choices: dict[str, list[Any]] = {
        "top_n_sigma": [0, 0, 0, 0, 2.5, 6],
        "dynatemp_range": [0, 0, 0, 0.4, 1.5],
        "dynatemp_exponent": [1, 0.5, 2],
        "typical_p": [1, 1, 1, 1, 0.3, 0.9],
        "epsilon_cutoff": [0, 0, 0, 0, 0.001, 0.03],
        "eta_cutoff": [0, 0, 0, 0, 0.002, 0.3],
        "xtc_probability": [0, 0, 0, 0.5, 1],
        "xtc_threshold": [0.1, 0.01, 0.002],
        "mirostat": [0, 0, 0, 2],
    }
    columns = _settings(salt, rows)
    columns |= {name: _pick(salt, 10 + i, rows, values) for i, (name, values) in enumerate(choices.items())}
    columns["temperature"] = [temperature or 1.1 for temperature in columns["temperature"]]
    requests = [
        js.SamplingParams(seed=salt + row, **{name: column[row] for name, column in columns.items()})
        for row in range(rows)
    ]
    position, mu = jnp.full(rows, 2, jnp.int32), _uniforms(salt, rows) * np.float32(16)
    arguments = {
        "batch": js.compile_params(requests, js.SamplerConfig(vocab_size=size)),
        "position": position,
        "processor_state": js.ProcessorState(position, {"mirostat": mu}),
    }
    return Case("sample", made_up_logits(salt, rows, size), arguments)


def _repeats(salt: int, rows: int, size: int) -> Case:
    """N-gram bans and DRY, after loops and random runs of each row's likeliest ids."""
    choices: dict[str, list[Any]] = {
        "temperature": [0, 0.7, 1],
        "no_repeat_ngram_size": [0, 0, 0, 0, 1, 2, 4, 30],
        "dry_multiplier": [0, 0.3, 0.8, 2.5],
        "dry_base": [1, 1.02, 1.75, 1000],
        "dry_allowed_length": [0, 1, 2, 2, 5],
        "dry_penalty_last_n": [-1, -1, 9, 40],
    }
    columns = {name: _pick(salt, 30 + i, rows, values) for i, (name, values) in enumerate(choices.items())}
    table, requests, histories = made_up_logits(salt, rows, size), [], []
    for row, values in enumerate(table):
        likeliest = np.argsort(-values, kind="stable")[:4]
        histories.append(
            likeliest[murmur3(salt, row, np.arange(70) % (3, 7, 70)[row % 3]) % (2 + row % 5 % 3)]
        )
        own = {name: column[row] for name, column in columns.items()}
        breakers = ([], [], [likeliest[2:3]], [likeliest[:2]])[row % 4]
        requests.append(js.SamplingParams(seed=salt + row, dry_sequence_breaker_ids=breakers, **own))
    arguments = {
        "batch": js.compile_params(requests, js.SamplerConfig(vocab_size=size)),
        "prompt": js.Tokens.from_lists([ids[:20] for ids in histories]),
        "output": js.Tokens.from_lists([ids[20 : 20 + row % 51] for row, ids in enumerate(histories)]),
    }
    return Case("sample", table, arguments)


def reports_case(salt: int) -> Case:
    """Filters in each row's own order, with processed logprobs and statistics. It has no golden tokens."""
    rows, size = 48, 20_001
    orders = [None, ["top_k", "top_p", "min_p"], ["top_p"], ["temperature", "top_p", "top_k"]]
    columns = _settings(salt, rows) | {"filter_order": _pick(salt, 40, rows, orders)}
    requests = [
        js.SamplingParams(seed=salt + row, logprobs=3, **{name: own[row] for name, own in columns.items()})
        for row in range(rows)
    ]
    config = js.SamplerConfig(vocab_size=size, logprobs_mode="processed_logprobs", stats=True, max_kept=8)
    arguments = {"batch": js.compile_params(requests, config), "position": 0}
    return Case("sample", made_up_logits(salt, rows, size), arguments)


def all_cases(salt: int = 0) -> dict[str, Case]:
    """The cases, by name."""
    single_key = js.WatermarkConfig(0x0123456789ABCDEF, context_width=2)
    dual_key = single_key.clone(algorithm="dual_key_gumbel", alpha=0.4, context_width=1)
    penalties = ("repetition_penalty", "frequency_penalty", "presence_penalty")
    lists = ("logit_bias", "allowed_token_ids", "bad_words_token_ids")
    return {
        "draw, float32, 262144 ids": _draw(salt, 16, 262_144, np.float32),
        "draw, bfloat16": _draw(salt, 300, 4096, jnp.bfloat16),
        "draw, float16, inverse CDF": _draw(salt, 63, 20_001, np.float16, by_uniforms=True),
        "sample, bfloat16, transforms": _sample(
            salt, js.SamplerConfig(vocab_size=32_000), jnp.bfloat16, ("top_p", *penalties, *lists)
        ),
        "sample, float32, vLLM's noise and two watermark keys": _sample(
            salt,
            js.SamplerConfig(vocab_size=1000, noise="vllm", watermark=dual_key),
            np.float32,
            ["watermarking"],
        ),
        "sample, float16, one watermark key": _sample(
            salt,
            js.SamplerConfig(vocab_size=1000, watermark=single_key),
            np.float16,
            ["min_p", "watermarking"],
        ),
        "sample, float32, inverse CDF": _sample(
            salt, js.SamplerConfig(vocab_size=1000), np.float32, ["logit_bias"], uniforms=_uniforms
        ),
        "sample, float32, decoding methods": _methods(salt, 200, 3000),
        "sample, float32, n-gram bans and DRY": _repeats(salt, 120, 1000),
    }
