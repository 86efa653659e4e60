"""The XLA implementation against the reference, at the borders of its shortcuts, for each platform."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample._kernels import xla
from jaxsample._kernels.xla.table import HEAD
from tests.draw import kernel_reference, rows
from tests.draw.cut_cases import FILTERS, random_call
from tests.platforms import branches_of

pytestmark = pytest.mark.slow

ROWS, SIZE = 48, 20_001  # There are more blocks than a head or a first race reads.
AROUND_THE_HEAD = [1, HEAD - 1, HEAD, HEAD + 1, HEAD + 2]
PLATFORMS = [pytest.param("cpu", marks=pytest.mark.optimized), "cuda", "tpu"]


def with_first(rng, logits, rest, spacing):
    """A row whose first tokens lie `spacing` ids apart, in any order."""
    row = (rest + rng.normal(size=SIZE) * 0.3).astype(np.float32)
    row[rng.permutation(len(logits)) * spacing + 5] = logits
    return row


def border_rows(rng):
    """Rows and settings whose cuts fall around the end of the head, or where floats cannot tell the side."""
    for count, spacing, slope in itertools.product(AROUND_THE_HEAD, [1, 128], [0, 0.01]):
        first = -slope * np.arange(HEAD + 20)
        row = with_first(rng, first, -9, spacing)
        weights = np.sort(np.exp(row.astype(np.float64)))[::-1]
        share = weights[:count].sum() / weights.sum()
        for change in (-1e-3, -2e-7, 0, 2e-7, 1e-3):
            yield row, {"top_p": share + change}
        yield row, {"top_k": count}
        yield row, {"top_k": count, "top_p": 0.99}
        yield row, {"top_k": count + 3, "top_p": weights[:count].sum() / weights[: count + 3].sum()}
        yield row, {"min_p": np.exp(-slope * (count - 0.5)), "top_p": 0.995}
        yield with_first(rng, first[:count], -np.inf, spacing), {"top_p": 0.999, "top_k": 70}
    for settings in [{}, {"top_p": 0.9}, {"top_p": 0.5}, {"top_k": 100}, {"top_k": 100, "top_p": 0.8}] * 8:
        # Every block has one likely token, so the winner's block is often not among the likeliest.
        yield with_first(rng, rng.normal(size=SIZE // 128) * 0.1, -12, 128), settings


@functools.cache
def batches():
    rng, off = np.random.default_rng(0), {"temperature": 1.0, "min_p": 0.0, "top_k": 0, "top_p": 1.0}
    cases = list(border_rows(rng))
    calls = [(rows.logits(rng, ROWS, SIZE), rows.settings(rng, ROWS, SIZE))]
    for chosen in rng.permutation(len(cases)).reshape(-1, ROWS):
        settings = {name: [cases[i][1].get(name, off[name]) for i in chosen] for name in off}
        settings = {
            name: np.array(x, np.int32 if name == "top_k" else np.float32) for name, x in settings.items()
        }
        calls.append((np.stack([cases[i][0] for i in chosen]), settings))
    keys = rows.keys(rng, ROWS)
    return [(keys, x, own, js.reference.draw(keys, x, **own, stats=True)) for x, own in calls]


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("stats", [False, True])
def test_the_borders_of_the_shortcuts(platform, stats):
    for keys, logits, settings, expected in batches():
        with branches_of(platform):
            actual = js.draw(keys, logits, **settings, stats=stats, implementation="xla")
        assert actual.tokens.tolist() == expected.tokens.tolist()
        if stats:
            assert actual.stats.num_kept.tolist() == expected.stats.num_kept.tolist()
            np.testing.assert_allclose(actual.stats.logprob, expected.stats.logprob, atol=1e-4)
            np.testing.assert_allclose(actual.stats.entropy, expected.stats.entropy, atol=1e-4)


def test_the_borders_have_sets_on_both_sides_of_the_head():
    sizes = np.concatenate([expected.stats.num_kept for *_, expected in batches()[1:]])
    assert all((sizes == count).sum() >= 10 for count in AROUND_THE_HEAD)


@pytest.mark.parametrize("source", ["key", "uniform"])
def test_every_form_and_report_in_groups_of_rows(source):
    inputs, settings = random_call(
        3, 301, tuple(FILTERS), (tuple(FILTERS),) * 27, reports=True, source=source
    )
    with branches_of("cuda"):
        outputs = kernel_reference.named(jax.jit(xla.draw)(inputs))
    tolerances = dict.fromkeys(("logprob", "log_total", "entropy", "kept_logmass"), 1e-4)
    kernel_reference.assert_as_the_reference(inputs, settings, {"xla": outputs}, tolerances)


def test_many_draws_from_the_same_logits_do_not_repeat_them():
    logits, keys = rows.logits(np.random.default_rng(0), 3, SIZE), rows.keys(np.random.default_rng(0), 300)
    keys = keys.reshape(100, 3, 2)
    draws = jax.jit(jax.vmap(lambda key, x: js.draw(key, x, top_p=0.9).tokens, (0, None)))
    program = draws.lower(keys, logits).compile()
    expected = [js.reference.draw(key, logits, top_p=0.9).tokens.tolist() for key in keys[::10]]
    assert program(keys, logits)[::10].tolist() == expected
    wide = draws.lower(keys, jax.ShapeDtypeStruct((3, 2**18), np.float32)).compile()
    assert wide.memory_analysis().temp_size_in_bytes < 300 * 2**18 * 4 / 4
