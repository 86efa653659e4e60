"""`draw_distinct` gives the first runners of the draw's race."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxsample as js
from jaxsample.reference._arithmetic import log2
from jaxsample.reference._filters import Filters
from jaxsample.reference._noise import block_noise, key_of
from tests import collectives
from tests.draw import rows
from tests.implementations import NATIVE

KEY = jax.random.key(0)


def whole_race(keys, logits, k, settings):
    """Every kept token is scored, with the reference's arithmetic, and all are sorted."""
    result = np.full((len(logits), k), -1)
    for index, row in enumerate(np.where(abs(np.float32(logits)) < 2**-126, 0, np.float32(logits))):
        filters = Filters(**{name: values[index] for name, values in settings.items()})
        ids = np.array([row.argmax()]) if filters.is_greedy else filters.kept(row)
        if len(ids) > 1:
            scores = filters.depth(row[ids]) + log2(block_noise(key_of(keys[index]))(ids))
            ids = ids[np.argsort(scores, kind="stable")][:k]
        result[index, : len(ids)] = ids
    return result.tolist()


@pytest.mark.parametrize(
    ("size", "k", "dtype"),
    [
        (9000, 5, np.float32),
        pytest.param(9000, 1, np.float16, marks=pytest.mark.slow),
        pytest.param(9000, 20, jnp.bfloat16, marks=pytest.mark.slow),
        pytest.param(200, 300, np.float32, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("implementation", [NATIVE, pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.optimized
def test_the_tokens_are_those_of_a_whole_race(size, k, dtype, implementation):
    rng = np.random.default_rng(0)
    for _ in range(3):
        logits, settings, keys = (
            rows.logits(rng, 18, size, dtype),
            rows.settings(rng, 18, size),
            rows.keys(rng, 18),
        )
        out = js.draw_distinct(keys, logits, k, **settings, implementation=implementation)
        assert out.tokens.tolist() == whole_race(keys, logits, k, settings)
        assert out.tokens[:, 0].tolist() == js.reference.draw(keys, logits, **settings).tokens.tolist()
        assert not out.status.any()


@pytest.mark.slow
def test_ordered_pairs_have_the_frequencies_of_sampling_without_replacement():
    count, ids, probs = 20000, [3, 4, 127, 128, 250], np.array([0.4, 0.25, 0.2, 0.1, 0.05])
    logits = np.full((count, 256), -np.inf, np.float32)
    logits[:, ids] = 0.7 * np.log(probs)
    tokens = np.asarray(js.draw_distinct(KEY, logits, 2, temperature=0.7).tokens)
    pairs = list(itertools.permutations(range(5), 2))
    observed = [(tokens == [ids[a], ids[b]]).all(1).sum() for a, b in pairs]
    expected = [count * probs[a] * probs[b] / (1 - probs[a]) for a, b in pairs]
    assert scipy.stats.chisquare(observed, expected).pvalue > 1e-3


@pytest.mark.slow
def test_each_row_has_its_own_status():
    logits = np.float32(
        [[0, 90, -np.inf], [0, np.nan, 0], [-np.inf] * 3, [0, 1, 2], [0, 2, 2], [90, 0, -3e38]]
    )
    temperature = np.float32([[1, 1, 1], [np.nan, 0, 0.1]])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        out = js.draw_distinct(KEY, logits.reshape(2, 3, 3), 3, temperature)
    failed = [0, -1, -1]
    assert out.tokens.tolist() == [[[1, 0, -1], failed, failed], [failed, [1, -1, -1], [0, 1, 2]]]
    assert (
        out.status.tolist()
        == js.reference.draw(KEY, logits.reshape(2, 3, 3), temperature=temperature).status.tolist()
    )


@pytest.mark.slow
def test_single_rows_may_be_mapped_under_a_gradient():
    rng = np.random.default_rng(1)
    logits, keys = rows.logits(rng, 4, 300), rows.keys(rng, 4)

    def picked(row, key):
        tokens = js.draw_distinct(key, row, 3, top_k=9).tokens
        return row[tokens].sum(), tokens

    gradient, tokens = jax.jit(jax.vmap(jax.grad(picked, has_aux=True)))(logits, keys)
    assert tokens.tolist() == whole_race(keys, logits, 3, {"top_k": [9] * 4})
    assert gradient.sum(1).tolist() == [3] * 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "manual"])
def test_a_sharded_vocabulary_gives_the_same_tokens_and_is_not_gathered(kind):
    mesh = jax.make_mesh((2, 4), ("d", "v"), axis_types=(AxisType.Auto if kind == "manual" else kind,) * 2)
    rng = np.random.default_rng(2)
    logits, keys = rows.logits(rng, 18, 4504), rows.keys(rng, 18)
    names = ["temperature", "min_p"] if kind == "manual" else ["temperature"]
    settings = {name: values for name, values in rows.settings(rng, 18, 4504).items() if name in names}

    def draw(keys, logits, settings):
        return js.draw_distinct(keys, logits, 6, **settings, vocab_axis="v").tokens

    if kind == "manual":
        draw = jax.shard_map(draw, mesh=mesh, in_specs=(P("d"), P("d", "v"), P("d")), out_specs=P("d"))
    operands = keys, jax.device_put(logits, NamedSharding(mesh, P("d", "v"))), settings
    with jax.set_mesh(mesh):
        program = jax.jit(draw).lower(*operands).compile()
        assert program(*operands).tolist() == whole_race(keys, logits, 6, settings)
    assert collectives.names(program.as_text()) == ["all-to-all", "all-gather"]


@pytest.mark.parametrize("k", [0, -1, 2.0, True, None, 2**40, jnp.int32(2)])
def test_a_k_that_is_no_static_count_is_refused(k):
    with pytest.raises(js.ParameterError, match=r"^k\b.*static"):
        js.draw_distinct(KEY, [0.0, 1.0], k)
