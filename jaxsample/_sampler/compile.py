"""From requests to a batch."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.keys import Tag, derive, key_words
from jaxsample._core.tokens import round_up_to_power_of_two
from jaxsample._params.admission import Request, resolve
from jaxsample._params.config import SamplerConfig, check_config
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import unchecked_clone
from jaxsample._params.words import TextEncoder, find_backend
from jaxsample._sampler.batch import Batch, Seeds, keep_host_functions, seeds_of, with_seeds, with_text_rules
from jaxsample._sampler.packing import family_of, fitted_shapes, pack, padded
from jaxsample._sampler.text_rules import text_rules
from jaxsample._stages.custom.user_list import UserProcessors
from jaxsample._stages.registry import packed_stages, pinned_shapes, uses_key
from jaxsample._stages.stage import Pin


def compile_params(
    params: Sequence[SamplingParams | None],
    config: SamplerConfig,
    key: jax.Array | None = None,
    tokenizer: TextEncoder | None = None,
) -> Batch:
    """Checks `B` requests and packs them into one pytree, for `sample`, `process` and `verify`.

    Args:
        params: A request for each row of the logits, or None for a padding row.
        config: The model's and the server's settings.
        key: The source of unseeded requests' noise: one key, which is folded with each row's index, or `[B]`.
        tokenizer: Needed for `bad_words` and DRY's string breakers, and in `rollout` for stop strings and
            grammars.

    Examples:
        >>> requests = [SamplingParams(temperature=0.5, seed=7), SamplingParams(temperature=0), None]
        >>> compile_params(requests, SamplerConfig(vocab_size=100)).temperature.tolist()
        [0.5, 0.0, 0.0]
    """
    if not isinstance(params, Sequence):
        raise ParameterError("params", params, "is not a list with a request, or None, for each row.")
    check_config(config)
    admitted: dict[Hashable, Request] = {}

    def admit(own: SamplingParams) -> Request:
        """Checks a request only once, however many children it has."""
        family = family_of(own) if isinstance(own, SamplingParams) else None
        if family not in admitted:
            admitted[family] = one_row(own, config, tokenizer=tokenizer)
            if key is None and needs_key(admitted[family]):
                raise missing_key()
        request = admitted[family]
        return dataclasses.replace(
            request, params=unchecked_clone(request.params, sample_index=own.sample_index)
        )

    # A request for no tokens has ended before it starts.
    requests = [own if own is None else admit(own) for own in params]
    requests = [request if request and request.params.max_tokens != 0 else None for request in requests]
    batch = pack(requests, config, None if config.pin is False else pinned_shapes(config))
    batch = with_text_rules(batch, text_rules(requests, config, find_backend(tokenizer)))
    if key is not None and (seeds := seeds_of(batch)) is not None:
        words = key_words(key)
        if words.shape[:-1] not in ((), (len(requests),)):
            rule = f"has the batch shape {words.shape[:-1]}. Pass one key, or one for each row."
            raise ParameterError("key", ..., rule)
        batch = with_seeds(batch, with_keys(seeds, words))
    keep_host_functions(batch)
    return jax.tree.map(jnp.asarray, batch)


def one_row(params: SamplingParams, config: SamplerConfig, **admission: Any) -> Request:
    """Admits a request that is to take a single row."""
    request = resolve(params, config, **admission)
    if params.n > 1:
        raise ParameterError("n", params.n, "needs that many rows. Pass each of params.children() instead.")
    return request


def check_pin(request: Request) -> None:
    """Refuses a request that asks for more than its config's pin has. Without a pin, all is allowed."""
    if request.config.pin is not False:
        padded(packed_stages(request), pinned_shapes(request.config))


def needs_key(request: Request) -> bool:
    params = request.params
    if params.seed is not None or params.max_tokens == 0:
        return False
    is_drawn = params.temperature > 0 and params.trace_decode_token_ids is None
    return is_drawn or uses_key(request)


def missing_key() -> ParameterError:
    rule = "is needed by a random request with no seed. Pass key=jax.random.key(...), or give it a seed."
    return ParameterError("key", None, rule)


@jax.jit
def with_keys(seeds: Seeds, words: jax.Array) -> Seeds:
    """Gives unseeded rows their keys: `words` as they are, or one key folded with each row's number."""
    if words.ndim == 1:
        words = derive(words, Tag.ROW, jnp.arange(len(seeds.words), dtype=jnp.int32))
    return seeds._replace(words=jnp.where(seeds.seeded[:, None], seeds.words, words))


def pin_for(requests: Sequence[Request], config: SamplerConfig) -> SamplerConfig:
    """The config with the narrowest pin that admits these requests, unless it has a pin already."""
    if config.pin is not False:
        return config
    rows = [packed_stages(request) for request in requests]
    shapes = fitted_shapes(rows)
    limits: dict[str, Any] = dict.fromkeys(
        ("max_list_ids", "max_bad_word_tokens", "max_logprob_token_ids"), 8
    )
    for like in shapes.values():
        if (limit := like.limit) in limits:
            id_lists = (leaf for leaf in jax.tree.leaves(like) if leaf.ndim and leaf.dtype == np.int32)
            longest = max((leaf.shape[-1] for leaf in id_lists), default=0)
            limits[limit] = max(limits[limit], round_up_to_power_of_two(longest))
    counts = [
        config.vocab_size if count == -1 else count or 0
        for params in (request.params for request in requests)
        for count in (
            0 if params.logprob_token_ids else params.logprobs,
            params.prompt_logprobs,
            max(map(len, params.prompt_logprob_token_ids or [[]])),
        )
    ]
    lists = {
        own.signatures: tuple(request.params.logits_processors)
        for request, row in zip(requests, rows, strict=True)
        if isinstance(own := row.get(UserProcessors.field), UserProcessors)
    }
    return config.clone(
        pin={field for field, like in shapes.items() if like.pin is not Pin.EVERY},
        processors=tuple(lists.values()),
        max_logprobs=max(counts, default=0),
        **limits,
    )
