"""From requests to a batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.keys import Tag, derive, key_words, seed_words
from jaxsample._draw.watermark_noise import secret_words
from jaxsample._params.admission import Request, resolve
from jaxsample._params.config import SamplerConfig, check_config
from jaxsample._params.errors import ParameterError
from jaxsample._params.sampling import SamplingParams
from jaxsample._processors.custom import CustomProcessors
from jaxsample._processors.feature import Feature, blank
from jaxsample._processors.watermark import Watermark
from jaxsample._sampler.batch import Batch, Column, Streams
from jaxsample._sampler.features import FEATURES, pinned_shapes
from jaxsample._tokens import round_up_to_power_of_two

Packed = dict[str, Feature]


def compile_params(
    params: Sequence[SamplingParams | None],
    config: SamplerConfig,
    key: jax.Array | None = None,
    tokenizer: Any = None,
) -> Batch:
    """Checks `B` requests and packs them into one pytree, for `sample`, `process` and `verify`.

    Args:
        params: A request for each row of the logits, or None for a padding row.
        config: The model's and the server's settings.
        key: The source of unseeded requests' noise: one key, which is folded with each row's index, or `[B]`.
        tokenizer: Needed only for `bad_words`.

    Examples:
        >>> requests = [SamplingParams(temperature=0.5, seed=7), SamplingParams(temperature=0), None]
        >>> compile_params(requests, SamplerConfig(vocab_size=100)).temperature.tolist()
        [0.5, 0.0, 0.0]
    """
    if not isinstance(params, Sequence) or not params:
        raise ParameterError("params", params, "is not a list with a request, or None, for each row.")
    check_config(config)
    requests = [None if p is None else one_row(p, config, tokenizer=tokenizer) for p in params]
    if key is None and any(request and needs_key(request) for request in requests):
        raise missing_key()
    batch = pack(requests, config, None if config.pin is False else pinned_shapes(config))
    if key is not None and batch._streams is not None:
        words = key_words(key)
        if words.shape[:-1] not in ((), (len(requests),)):
            rule = f"has the batch shape {words.shape[:-1]}. Pass one key, or one for each row."
            raise ParameterError("key", ..., rule)
        batch = dataclasses.replace(batch, _streams=with_keys(batch._streams, words, np.int32(0)))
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
        pack([request], request.config, pinned_shapes(request.config))


def needs_key(request: Request) -> bool:
    params = request.params
    return params.temperature > 0 and params.seed is None and params.trace_decode_token_ids is None


def missing_key() -> ParameterError:
    rule = "is needed by a random request with no seed. Pass key=jax.random.key(...), or give it a seed."
    return ParameterError("key", None, rule)


@jax.jit
def with_keys(streams: Streams, words: jax.Array, first_row: jax.Array) -> Streams:
    """Gives unseeded rows their keys: `words` as they are, or one key folded with each row's number."""
    if words.ndim == 1:
        words = derive(words, Tag.ROW, first_row + jnp.arange(len(streams.words), dtype=jnp.int32))
    return streams._replace(words=jnp.where(streams.seeded[:, None], streams.words, words))


def pack(
    requests: Sequence[Request | None], config: SamplerConfig, pinned: Packed | None, with_secret: bool = True
) -> Batch:
    """A batch of NumPy arrays: in the `pinned` shapes, or in the smallest that hold these requests."""
    rows = [_features_of(request) if request else {} for request in requests]
    shapes = _fitted_shapes(rows) if pinned is None else pinned
    for row in rows:
        for field in row.keys() - shapes.keys():
            raise row[field].outside_the_pin()
    params = [request.params if request else _PADDING for request in requests]

    def setting(values: list[Any], dtype: Any, off: float) -> Any:
        return np.array(values, dtype) if pinned is not None or any(v != off for v in values) else None

    streams = secret = None
    if pinned is not None or any(p.temperature for p in params):
        streams = Streams(
            seed_words([p.seed or 0 for p in params]),
            np.array([p.seed is not None for p in params]),
            np.array([p.sample_index for p in params], np.uint32),
        )
    if with_secret and config.watermark is not None and Watermark.field in shapes:
        secret = np.tile(secret_words(config.watermark), (len(rows), 1, 1))
    arrays: dict[str, Any] = {
        "active": np.array([request is not None for request in requests]),
        "temperature": np.array([p.temperature for p in params], np.float32),
        "min_p": setting([p.min_p for p in params], np.float32, off=0),
        "top_k": setting([p.top_k if 0 < p.top_k < config.vocab_size else 0 for p in params], np.int32, 0),
        "top_p": setting([p.top_p for p in params], np.float32, off=1),
        "_secret": secret,
    }
    features = {field: _column([row.get(field) for row in rows], like) for field, like in shapes.items()}
    return Batch(_static(config), _streams=streams, _features=features, **arrays)


_PADDING = SamplingParams(temperature=0)


def _features_of(request: Request) -> Packed:
    return {kind.field: packed for kind in FEATURES if (packed := kind.pack(request)) is not None}


def _fitted_shapes(rows: Sequence[Packed]) -> Packed:
    users = {kind: [row[kind.field] for row in rows if kind.field in row] for kind in FEATURES}
    return {kind.field: kind.fit(packed) for kind, packed in users.items() if packed}


def _column(rows: Sequence[Feature | None], like: Feature) -> Column:
    leaves, tree = jax.tree.flatten(like)
    tables = [blank(leaf, len(rows)) for leaf in leaves]
    for index, row in enumerate(rows):
        if row is not None:
            for table, leaf in zip(tables, jax.tree.leaves(row.padded(like)), strict=True):
                table[index] = leaf
    return Column(np.array([row is not None for row in rows]), jax.tree.unflatten(tree, tables))


def _static(config: SamplerConfig) -> SamplerConfig:
    """The config without its secret, and without processors, whose kinds the batch holds itself."""
    if config.processors:
        config = config._unchecked(processors=())
    if config.watermark is not None:
        config = config._unchecked(watermark=config.watermark._without_key())
    return config


def pin_for(requests: Sequence[Request], config: SamplerConfig) -> SamplerConfig:
    """The config with the narrowest pin that admits these requests, unless it has a pin already."""
    if config.pin is not False:
        return config
    rows = [_features_of(request) for request in requests]
    shapes = _fitted_shapes(rows)
    limits = dict.fromkeys(("max_list_ids", "max_bad_word_tokens", "max_logprob_token_ids"), 8)
    for like in shapes.values():
        if like.limit in limits and not isinstance(like, CustomProcessors):
            limits[like.limit] = max(limits[like.limit], round_up_to_power_of_two(like.longest_list()))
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
        packed.kinds: tuple(request.params.logits_processors)
        for request, row in zip(requests, rows, strict=True)
        if isinstance(packed := row.get(CustomProcessors.field), CustomProcessors)
    }
    return config.clone(
        pin=set(shapes), processors=tuple(lists.values()), max_logprobs=max(counts, default=0), **limits
    )
