"""A model gives the right tokens, or a refusal that names the rule of the protocol that it breaks."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.generation.toy import Toy, toy

PLAIN = toy(6, max_model_len=24)
CONFIG = PLAIN.sampler_config
GREEDY = js.SamplingParams(temperature=0, max_tokens=4)


def like_plain(cls, **fields):
    return cls(PLAIN.by_token, PLAIN.by_hash, CONFIG, **fields)


def generated(model, prompts, params=GREEDY, **options):
    return [result.outputs[0].token_ids for result in js.generate(model, prompts, params, **options)]


def searched(model, prompts, **options):
    results = js.beam_search(model, prompts, js.BeamSearchParams(beam_width=2, max_tokens=4), **options)
    return [[output.token_ids for output in result.outputs] for result in results]


def rolled(model, prompts, **options):
    batch = js.compile_params([GREEDY] * len(prompts), CONFIG)
    tokens = js.Tokens.from_lists(prompts, capacity=max(map(len, prompts)))
    out = js.rollout(model, tokens, batch, 4, **options).output
    return [row[:length] for row, length in zip(out.ids.tolist(), out.length.tolist(), strict=True)]


@flax.struct.dataclass
class Changed(Toy):
    """The toy, with another empty cache or another result."""

    empty: object = flax.struct.field(pytree_node=False, default=None)
    result: object = flax.struct.field(pytree_node=False, default=None)

    def init_cache(self, rows, length):
        return self.empty(rows, length) if self.empty else Toy.init_cache(self, rows, length)

    def __call__(self, cache, tokens, positions):
        return self.result(*Toy.__call__(self, cache, tokens, positions))


class NoPytree:
    sampler_config, tokenizer = CONFIG, None


@flax.struct.dataclass
class IgnoresPadding(Toy):
    def __call__(self, cache, tokens, positions):
        return self.by_token[tokens], cache + tokens.sum(1, keepdims=True)


def with_cache(empty):
    return like_plain(Changed, empty=empty)


def with_result(result):
    return like_plain(Changed, result=result)


BROKEN = {
    # The calls below make caches of one or two rows, so these have as many layers as rows.
    "one layer first": (with_cache(lambda rows, length: jnp.zeros((1, rows, length))), "row as axis 0"),
    "two layers first": (with_cache(lambda rows, length: jnp.zeros((2, rows, length))), "row as axis 0"),
    "rows twice": (with_cache(lambda rows, length: jnp.zeros((rows, rows))), "row as axis 0"),
    "a list of rows": (with_cache(lambda rows, length: [jnp.zeros(length)] * rows), "row as axis 0"),
    "one index": (with_cache(lambda rows, length: {"k": jnp.zeros(rows), "at": 0}), r"cache\['at'\] has"),
    "no pytree": (NoPytree(), "is a pytree"),
    "writes padding": (like_plain(IgnoresPadding), "position -1 is padding"),
    "no cache back": (with_result(lambda logits, cache: logits), r"returns logits \[B, T, V\]"),
    "swapped": (with_result(lambda logits, cache: (cache, logits)), r"returns logits \[B, T, V\]"),
    "last logits": (with_result(lambda logits, cache: (logits[:, -1:], cache)), "Score every position"),
    "grows": (with_result(lambda logits, cache: (logits, jnp.tile(cache, 2))), "shapes and dtypes"),
    "drops the cache": (with_result(lambda logits, cache: (logits, None)), "another structure"),
}


def checked(model, prompts):
    js.check_model(model)


@pytest.mark.parametrize("run", [generated, searched, rolled, checked])
@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.each_jax
def test_a_model_that_breaks_the_protocol_is_refused_with_the_rule(name, run):
    model, rule = BROKEN[name]
    with pytest.raises(js.ParameterError, match=rule) as refusal:
        run(model, [[1, 2, 3], [4, 5]])
    assert refusal.value.parameter == "model"


@flax.struct.dataclass
class Slices(Toy):
    """Writes each row's chunk as one slice, padding and all, as most attention layers do."""

    def __call__(self, cache, tokens, positions):
        cache = jax.vmap(jax.lax.dynamic_update_slice)(cache, tokens + 1, positions[:, :1].clip(0))
        return Toy.__call__(self, cache, tokens, positions)[0], cache


@pytest.mark.slow
@pytest.mark.parametrize(("run", "chunk"), [(rolled, 7), (rolled, 16), (generated, 7), (generated, 256)])
def test_a_model_may_write_by_slices(run, chunk):
    prompts = [np.random.default_rng(size).integers(6, size=size).tolist() for size in (23, 22, 18, 9, 2, 1)]
    wanted = [PLAIN.greedy(ids, min(4, 24 - len(ids))) for ids in prompts]
    assert run(like_plain(Slices), prompts, prefill_chunk=chunk) == wanted


@pytest.mark.slow
def test_a_search_may_write_by_slices():
    prompts = [[1, 2, 3, 4, 5] * 4]
    assert searched(like_plain(Slices), prompts, prefill_chunk=16) == searched(PLAIN, prompts)


@flax.struct.dataclass
class Recurrent(Toy):
    """The toy's hash as a running sum, in a state as wide as the cache is long, beside the toy's cache."""

    def init_cache(self, rows, length):
        return Toy.init_cache(self, rows, length), jnp.zeros((rows, 24), jnp.int32)

    def __call__(self, cache, tokens, positions):
        totals = cache[1][:, :1] + jnp.cumsum((tokens + 1) * (positions + 1), axis=1)
        new = Toy.__call__(self, cache[0], tokens, positions)[1], jnp.tile(totals[:, -1:], 24)
        return self.by_token[tokens] + self.by_hash[totals % 61], new


@flax.struct.dataclass
class Window(Toy):
    """Sees the last 13 tokens, in a ring that a rejected draft would spoil."""

    def init_cache(self, rows, length):
        return jnp.zeros((rows, min(length, 13)), jnp.int32)

    def __call__(self, cache, tokens, positions):
        def read(cache, column):
            token, position = (x[:, None] for x in column)
            cache = jnp.where((position >= 0) & (position % 13 == jnp.arange(13)), token + 1, cache)
            return cache, self.by_token[token[:, 0]] + self.by_hash[cache.sum(1) % 61]

        cache, logits = jax.lax.scan(read, cache, (tokens.T, positions.T))
        return logits.swapaxes(0, 1), cache


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Recurrent, Window, Slices])
def test_drafts_change_no_token_whatever_the_cache_is_like(cls):
    model, params = like_plain(cls), GREEDY.clone(max_tokens=None)
    prompts = [np.random.default_rng(seed).integers(6, size=3).tolist() * (2 + seed % 4) for seed in range(8)]
    wanted = generated(model, prompts, params, num_slots=2)
    assert generated(model, prompts, params, num_slots=2, num_drafts=3) == wanted
    drafter = model.replace(by_token=0.5 * model.by_token)
    assert generated(model, prompts, params, num_slots=2, num_drafts=3, draft_model=drafter) == wanted
    if cls is not Window:
        assert wanted == [PLAIN.greedy(ids, 24 - len(ids)) for ids in prompts]


@flax.struct.dataclass
class SharedZeros(Toy):
    def init_cache(self, rows, length):
        return [Toy.init_cache(self, rows, length)] * 2

    def __call__(self, cache, tokens, positions):
        logits, first = Toy.__call__(self, cache[0], tokens, positions)
        return logits, [first, cache[1] + first]


@pytest.mark.slow
def test_the_leaves_of_an_empty_cache_may_be_one_array():
    assert generated(like_plain(SharedZeros), [[1, 2], [3]]) == [
        PLAIN.greedy([1, 2], 4),
        PLAIN.greedy([3], 4),
    ]


@flax.struct.dataclass
class Faulty(Toy):
    """The toy, with one of the faults that an adapter can have."""

    fault: str = flax.struct.field(pytree_node=False, default="")

    def __call__(self, cache, tokens, positions):
        places, seen_from = jnp.arange(cache.shape[1]), positions
        if self.fault == "counts from 0":
            positions = seen_from = jnp.where(positions < 0, -1, jnp.arange(tokens.shape[1]))
        if self.fault == "one index":
            positions = seen_from = jnp.where(
                positions < 0, -1, positions[0, 0] + jnp.arange(tokens.shape[1])
            )
        if self.fault == "not causal":
            seen_from = jnp.broadcast_to(positions.max(1, keepdims=True), positions.shape)
        written = jnp.where(positions[..., None] == places, tokens[..., None] + 1, 0).max(1)
        cache = written + (cache if self.fault == "adds" else cache * (written == 0))
        hashes = jnp.where(places <= seen_from[..., None], (cache * (places + 1))[:, None], 0).sum(-1)
        logits = self.by_token[tokens] + self.by_hash[hashes % 61]
        changed = {
            "mixes rows": logits + logits.mean(0) / 10,
            "NaN": logits * np.nan,
            "narrow": logits[..., 1:],
        }
        return changed.get(self.fault, logits), cache


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rule"),
    [
        (like_plain(Faulty, fault="not causal"), "positions up to its own"),
        (like_plain(Faulty, fault="mixes rows"), "only to its own row"),
        (like_plain(Faulty, fault="counts from 0"), "in one call as in several"),
        (like_plain(Faulty, fault="one index"), "each row has its own positions"),
        (like_plain(Slices), "position -1 is padding"),
        (like_plain(Faulty, fault="adds"), "may be written again"),
        (like_plain(Faulty, fault="NaN"), "hold NaN"),
        (like_plain(Faulty, fault="narrow"), "under the vocab_size"),
    ],
)
def test_a_fault_in_the_values_is_found_and_named(model, rule):
    with pytest.raises(js.ParameterError, match=rule):
        js.check_model(model)


@flax.struct.dataclass
class CarefulSlices(Slices):
    """Writes by slices, but not in a row that is nothing but padding."""

    def __call__(self, cache, tokens, positions):
        logits, written = Slices.__call__(self, cache, tokens, positions)
        return logits, jnp.where(positions[:, :1] < 0, cache, written)


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize(
    "model",
    [
        *map(like_plain, [Faulty, CarefulSlices, Recurrent, Window]),
        PLAIN.replace(by_token=np.where(np.eye(6), -np.inf, PLAIN.by_token)),
        toy(6, max_model_len=2),
    ],
)
def test_a_model_that_follows_the_protocol_passes_the_check(model):
    assert js.check_model(model) is None
