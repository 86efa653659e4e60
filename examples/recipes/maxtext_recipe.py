"""jaxsample in MaxText's inference engine. docs/recipes.md says how to use it."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from maxtext.inference.maxengine.maxengine import MaxEngine, engine_api

import jaxsample as js

logger = logging.getLogger(__name__)

FILTER_ORDER = ("top_k", "top_p", "temperature")  # MaxText cuts before it scales.


def sampling(
    logits: jax.Array,
    rng: jax.Array,
    algorithm: str,
    topk: int = 0,
    nucleus_topp: float = 0,
    temperature: float = 1.0,
    *,
    eos_token_id: int | None = None,
) -> jax.Array:
    """Replaces the function of this name in `inference/inference_utils.py`.

    A row that fails is logged and gets `eos_token_id`, which ends its request. Without one, the call fails.
    """
    algorithms = {
        "greedy": {"temperature": 0},
        "weighted": {},
        "topk": {"top_k": topk},
        "nucleus": {"top_p": nucleus_topp},
        "composite": {"top_k": topk, "top_p": nucleus_topp},
    }
    if algorithm not in algorithms:
        raise js.ParameterError("algorithm", algorithm, f"must be one of {', '.join(algorithms)}.")
    settings = {"temperature": temperature} | algorithms[algorithm]
    result = js.draw(rng, logits, **settings, filter_order=FILTER_ORDER)
    return _ending_failed_rows(result, eos_token_id)


def _ending_failed_rows(result: js.Result, eos_token_id: int | None) -> jax.Array:
    """The tokens, with EOS for a row that failed. The host is called only in a step that has such a row."""

    def report(statuses: np.ndarray) -> None:
        for row, status in enumerate(np.ravel(statuses).tolist()):
            if status:
                logger.error("Sampling failed in row %d: %s.", row, js.Status(status).name)
        if eos_token_id is None and statuses.any():
            raise RuntimeError("Sampling failed, as the log says. To end only that row, bind eos_token_id.")

    has_failed = result.status != js.Status.OK
    jax.lax.cond(has_failed.any(), lambda: jax.debug.callback(report, result.status), lambda: None)
    return result.tokens if eos_token_id is None else jnp.where(has_failed, eos_token_id, result.tokens)


class PooledEngine:
    """A `MaxEngine` in which each request has its own parameters. The pool's slots are the engine's.

    A request that has no `filter_order` gets MaxText's.

    Args:
        engine: The engine.
        weights: From `engine.load_params`.
        config: Its `max_model_len` is at least the engine's `max_target_length`.
        pool_options: `tokenizer` and `key`, as for `js.RequestPool`.
    """

    def __init__(
        self, engine: MaxEngine, weights: Any, config: js.SamplerConfig, **pool_options: Any
    ) -> None:
        self.engine, self.weights = engine, weights
        features = config.pin if isinstance(config.pin, frozenset) else {"all"}
        config = config.clone(pin={*features, "filter_order"})
        self.pool = js.RequestPool(config, engine.max_concurrent_decodes, **pool_options)
        self.decode_state = engine.init_decode_state()

    def add(self, request_id: str, params: js.SamplingParams, prompt_ids: Sequence[int]) -> None:
        """Queues a request, or raises `js.ParameterError`."""
        longest_prompt = self.engine.max_prefill_length
        longest_output = self.engine.config.max_target_length - longest_prompt
        if len(prompt_ids) > longest_prompt:
            rule = f"has {len(prompt_ids)} tokens. Use at most max_prefill_predict_length={longest_prompt}."
            raise js.ParameterError("prompt_ids", ..., rule)
        if params.max_tokens is None:
            params = params.clone(max_tokens=longest_output)
        if params.max_tokens > longest_output:
            rule = f"is more than the engine's cache holds. Use at most {longest_output}."
            raise js.ParameterError("max_tokens", params.max_tokens, rule)
        for name in ("prompt_logprobs", "prompt_logprob_token_ids"):
            if (value := getattr(params, name)) is not None:
                raise js.ParameterError(name, value, "needs logits that the engine drops. Leave it out.")
        if self.engine.config.return_log_prob and params.num_logprobs is None:
            params = params.clone(logprobs=0)
        if params.filter_order is None:
            params = params.clone(filter_order=FILTER_ORDER)
        self.pool.add(request_id, params, prompt_ids)

    def prefill(self, started: Any) -> tuple[Any, engine_api.ResultTokens]:
        """Prefills an output from `pool.fill()`, draws its first token and inserts it in its slot."""
        length = len(started.token_ids)
        padded = np.pad(np.int32(started.token_ids), (0, self.engine.max_prefill_length - length))
        prefix, _ = self.engine.prefill(
            params=self.weights, padded_tokens=padded, true_length=length, algorithm="greedy"
        )
        pending = self.pool.step(prefix["logits"][:, 0], slots=[started.slot])
        prefix, result = _with_tokens(prefix, pending.result)
        self.decode_state = self.engine.insert(prefix, self.decode_state, started.slot)
        return pending, result

    def generate(self) -> tuple[Any, engine_api.ResultTokens]:
        """Draws the next token of every slot."""
        state, _ = self.engine.generate(self.weights, self.decode_state, algorithm="greedy")
        pending = self.pool.step(state["logits"][:, 0])
        self.decode_state, result = _with_tokens(state, pending.result)
        return pending, result


def _with_tokens(state: dict[str, Any], result: js.Result) -> tuple[dict[str, Any], engine_api.ResultTokens]:
    """Puts the pool's tokens in place of the engine's greedy ones, in a prefix or a decode state."""
    tokens, logprobs, data = _columns(result, state["generated_tokens"])
    # The engine donates its state, so the caller's logprobs must not share a buffer with it.
    return state | {"tokens": tokens, "token_logp": jnp.copy(logprobs)}, engine_api.ResultTokens(
        data=data,
        tokens_idx=(0, 1),
        valid_idx=(1, 2),
        length_idx=(2, 3),
        log_prob=logprobs,
        samples_per_slot=1,
    )


@jax.jit
def _columns(result: js.Result, lengths: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Tokens and logprobs `[B, 1]`, and the result's `data`, where a failed or empty slot is not valid."""
    tokens, is_valid = result.tokens[:, None], (result.status == js.Status.OK)[:, None]
    logprobs = jnp.zeros(tokens.shape, jnp.float32)
    if result.logprobs is not None:
        logprobs = jnp.where(result.logprobs.token_ids[:, :1] < 0, 0, result.logprobs.values[:, :1])
    return tokens, logprobs, jnp.concatenate([tokens, is_valid.astype(jnp.int32), lengths], axis=1)
