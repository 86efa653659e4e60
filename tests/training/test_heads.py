"""Scores from real heads, at several ids and under recorded statistics, against float64 arithmetic."""

import contextlib
import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxsample as js
from tests import collectives
from tests.training import float64

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# So wide that even a quarter of it is read only at the kept ids, if they fit. The last chunk overlaps.
SHAPE, DEPTH, WIDTH, VOCAB_SIZE, MAX_KEPT, NUM_TOP = (2, 4), 12, 4504, 4490, 9, 6
TOO_LARGE = [(0, 0), (1, 1), (1, 3)]


class Case(NamedTuple):
    hidden: np.ndarray
    head: np.ndarray
    bias: np.ndarray
    soft_cap: np.ndarray | None
    temperature: np.ndarray
    ids: np.ndarray
    kept_ids: np.ndarray | None
    kept_logmass: np.ndarray | None
    weights: tuple  # The cotangents of the logprobs, of the entropy and of the top logprobs.

    @property
    def sets(self):
        if self.kept_logmass is None:
            return {"kept_ids": self.kept_ids}
        return {"stats": js.Stats(None, None, None, self.kept_ids, self.kept_logmass)}


def case(sets, dtype=np.float32, soft_cap=5.0, max_kept=MAX_KEPT):
    """Its padding columns hold NaN, and it has ties, a greedy row, a short set and a row of padding."""
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(*SHAPE, DEPTH)).astype(dtype)
    head, bias = rng.normal(0, 0.6, (DEPTH, WIDTH)).astype(dtype), np.float32(rng.normal(size=WIDTH))
    temperature = np.float32(rng.uniform(0.5, 1.5, SHAPE))
    kept_ids = np.int32([8 + rng.choice(2000, max_kept, replace=False) * 2 for _ in range(8)])
    kept_ids = kept_ids.reshape(*SHAPE, -1)
    # The last two rows' likeliest ids are tied, across chunks and shards.
    tied = [4489, 7, 2001]
    hidden[0, 3], temperature[0, 3] = hidden[0, 2], 0
    head[:, tied], bias[tied], kept_ids[0, 2:, :3] = hidden[0, 2, :, None], 4, tied
    head[:, VOCAB_SIZE:], bias[VOCAB_SIZE:], bias[kept_ids[0, 1, 1]] = np.nan, np.nan, -np.inf
    kept_ids[1, 0, 3:], kept_ids[0, 1, 4:7] = -1, (kept_ids[0, 1, 0], VOCAB_SIZE, WIDTH + 5)
    ids = np.concatenate(
        [kept_ids[..., [0, 1, 0]], np.tile(np.int32([4400, -100, VOCAB_SIZE]), (*SHAPE, 1))], -1
    )
    ids[1, 2], kept_ids[1, 2] = -1, -1
    kept_logmass = np.zeros(SHAPE, np.float32)
    for row in TOO_LARGE if sets == "mixed" else []:
        kept_ids[row], kept_logmass[row] = -2, -rng.uniform()
    weights = tuple(np.float32(rng.normal(size=SHAPE + more)) for more in (ids.shape[-1:], (), (NUM_TOP,)))
    return Case(
        *(hidden, head, bias, soft_cap and np.float32(soft_cap), temperature, ids),
        None if sets == "none" else kept_ids,
        kept_logmass if sets in ("fitting", "mixed") else None,
        weights,
    )


def cases(argument, **options):
    """The cases that share one program."""
    return [case(sets, **options) for sets in (["fitting", "mixed"] if argument == "stats" else [argument])]


each_argument = pytest.mark.parametrize("argument", ["none", "kept_ids", "stats"])


def scores_of(c, **options):
    def score(hidden, head, bias, soft_cap, temperature):
        given = {"vocab_size": VOCAB_SIZE, "soft_cap": soft_cap, "bias": bias, **c.sets, **options}
        scores = js.scores_from_hidden(hidden, head, c.ids, temperature, NUM_TOP, **given)
        return (scores.logprobs, scores.entropy, scores.top_logprobs), scores.top_ids

    values, pull_back, top_ids = jax.vjp(score, *c[:5], has_aux=True)
    return values, top_ids, pull_back(c.weights)


def raw_logits(c):
    return np.einsum("btd,dv->btv", np.float64(c.hidden), np.float64(c.head)) + c.bias


def by_rows(c, logits):
    def of(row):
        sets = [None if x is None else x[row] for x in (c.kept_ids, c.kept_logmass)]
        weights = [np.float64(x[row]) for x in c.weights]
        return float64.row_scores(logits[row], c.ids[row], np.float64(c.temperature[row]), *sets, weights)

    columns = map(np.array, zip(*map(of, np.ndindex(SHAPE)), strict=True))
    return [x.reshape(SHAPE + x.shape[1:]) for x in columns]


def expected(c):
    raw, d_soft_cap = raw_logits(c)[..., :VOCAB_SIZE], None
    logits = raw if c.soft_cap is None else c.soft_cap * np.tanh(raw / c.soft_cap)
    logprobs, entropy, top_ids, top_logprobs, d_raw, d_temperature = by_rows(c, logits)
    if c.soft_cap is not None:
        slope = 1 - (logits / c.soft_cap) ** 2
        d_soft_cap = (d_raw * (logits - slope * np.nan_to_num(raw))).sum() / c.soft_cap
        d_raw = d_raw * slope
    d_raw = np.pad(d_raw, [(0, 0), (0, 0), (0, WIDTH - VOCAB_SIZE)])
    d_hidden = d_raw @ np.nan_to_num(np.float64(c.head)).T
    d_head = np.einsum("btd,btv->dv", np.float64(c.hidden), d_raw)
    gradients = d_hidden, d_head, d_raw.sum((0, 1)), d_soft_cap, d_temperature
    return (logprobs, entropy, top_logprobs), top_ids, gradients


def assert_agree(actual, wanted):
    for own, other in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert own.shape == np.shape(other)
        if own.dtype == np.int32:
            np.testing.assert_array_equal(own, other)
        elif own.dtype == np.float32:
            np.testing.assert_allclose(own, other, 3e-5, 3e-5, equal_nan=False)
        else:  # The terms of a 16-bit gradient are rounded before they are summed.
            np.testing.assert_allclose(np.float64(own), other, 0, jnp.finfo(own.dtype).eps * abs(other).max())


run_scores = jax.jit(scores_of)


@pytest.mark.slow
@each_argument
@pytest.mark.parametrize(("dtype", "soft_cap"), [(np.float32, 5.0), (jnp.bfloat16, None)])
def test_values_and_gradients_agree_with_float64(argument, dtype, soft_cap):
    for c in cases(argument, dtype=dtype, soft_cap=soft_cap):
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            actual = run_scores(c)
        assert [x.dtype for x in actual[2][:2]] == [dtype] * 2
        assert actual[1][0, 2:, :3].tolist() == [[7, 2001, 4489], [7, -1, -1]]
        assert_agree(actual, expected(c))


@pytest.mark.slow
def test_sets_of_any_size_are_scored_alike_in_64_bit_mode():
    with jax.enable_x64(True):
        for c in cases("stats", max_kept=1500):
            assert_agree(run_scores(c), expected(c))


def single_scores_of(c, logits):
    """`log_prob` and `entropy` from logits, and `log_prob_from_hidden`, each with its gradient."""
    given, tokens = {"vocab_size": VOCAB_SIZE, **c.sets}, c.ids[..., 0]

    def from_logits(logits, temperature):
        return js.log_prob(logits, tokens, temperature, **given), js.entropy(logits, temperature, **given)

    def from_hidden(hidden, head, bias, soft_cap, temperature):
        return js.log_prob_from_hidden(
            hidden, head, tokens, temperature, soft_cap=soft_cap, bias=bias, **given
        )

    values, pull_back = jax.vjp(from_logits, logits, c.temperature)
    value, pull_back_to_hidden = jax.vjp(from_hidden, *c[:5])
    weights = c.weights[0][..., 0], c.weights[1]
    return values, pull_back(weights), value, pull_back_to_hidden(weights[0])


def expected_single_scores(c):
    c = c._replace(ids=c.ids[..., :1], weights=(c.weights[0][..., :1], c.weights[1], c.weights[2][..., :0]))
    logprobs, entropy, _, _, d_logits, d_temperature = by_rows(c, raw_logits(c)[..., :VOCAB_SIZE])
    d_logits = np.pad(d_logits, [(0, 0), (0, 0), (0, WIDTH - VOCAB_SIZE)])
    values, _, gradients = expected(c._replace(weights=(c.weights[0], 0 * c.weights[1], c.weights[2])))
    return (logprobs[..., 0], entropy), (d_logits, d_temperature), values[0][..., 0], gradients


@pytest.mark.slow
@each_argument
def test_the_scores_of_single_tokens_take_the_same_arguments(argument):
    run = jax.jit(single_scores_of)
    for c in cases(argument):
        assert_agree(run(c, np.float32(raw_logits(c))), expected_single_scores(c))


def weighted(c, rows, factor=0):
    weights = tuple(x.copy() for x in c.weights)
    for x in weights:
        x[tuple(zip(*rows, strict=True))] *= factor
    return c._replace(weights=weights)


@pytest.mark.slow
@each_argument
def test_nan_reaches_a_gradient_only_from_a_row_that_counts(argument):
    rows = [(0, 0), (0, 1), (1, 0)]
    for c in cases(argument):
        hidden, temperature = c.hidden.copy(), c.temperature.copy()
        hidden[0, 0, 2], hidden[0, 1], temperature[1, 0] = np.nan, np.inf, np.nan
        spoiled = c._replace(hidden=hidden, temperature=temperature)
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            (logprobs, entropy, top_logprobs), top_ids, gradients = run_scores(weighted(spoiled, rows))
            d_hidden = run_scores(spoiled)[2][0]
        assert_agree(gradients, expected(weighted(c, rows))[2])
        for flags in (logprobs[..., 0], entropy, top_logprobs[..., 0], d_hidden.sum(-1)):
            assert np.argwhere(np.isnan(flags)).tolist() == [list(row) for row in rows]
        assert (top_ids[0, :2] == -1).all()


@pytest.mark.slow
def test_a_set_that_did_not_fit_gives_nan_without_its_logmass():
    c = case("mixed")._replace(kept_logmass=None)
    clean = c._replace(kept_ids=case("kept_ids").kept_ids)
    run, logits = jax.jit(single_scores_of), np.float32(raw_logits(c))
    (logprob, entropy), (d_logits, _), from_hidden, (d_hidden, *_) = run(c, logits)
    for flags in (logprob, entropy, from_hidden, d_logits.sum(-1), d_hidden.sum(-1)):
        assert np.argwhere(np.isnan(flags)).tolist() == [list(row) for row in TOO_LARGE]
    actual, wanted = run(weighted(c, TOO_LARGE), logits), expected_single_scores(weighted(clean, TOO_LARGE))
    assert_agree(actual[1::2], wanted[1::2])


@pytest.mark.slow
def test_rows_may_be_mapped_and_checkpointed_and_still_skip_the_whole_head():
    def loss(hidden, c):
        def score(hidden, ids, temperature, sets):
            given = {"vocab_size": VOCAB_SIZE, "soft_cap": c.soft_cap, "bias": c.bias, **sets}
            scores = js.scores_from_hidden(hidden, c.head, ids, temperature, NUM_TOP, **given)
            return scores.logprobs, scores.entropy, scores.top_logprobs

        values = jax.checkpoint(jax.vmap(jax.vmap(score)))(hidden, c.ids, c.temperature, c.sets)
        return sum((jnp.where(x > -np.inf, x, 0) * w).sum() for x, w in zip(values, c.weights, strict=True))

    fitting, mixed = cases("stats")
    program = jax.jit(jax.grad(loss)).lower(mixed.hidden, mixed).compile()
    assert " conditional(" in program.as_text()
    for c in (fitting, mixed):
        assert_agree(program(c.hidden, c), expected(c)[2][0])


@pytest.mark.slow
def test_second_derivatives_are_those_of_plain_jax():
    rng = np.random.default_rng(1)
    hidden, head = jnp.float32(rng.normal(size=(2, 4))), jnp.float32(rng.normal(size=(4, 300)))
    stats = js.Stats(None, None, None, np.int32([[-2] * 3, [1, 5, 299]]), np.float32([-0.5, 0]))

    def plain(w):
        logits = 3 * jnp.tanh(hidden @ w / 3) / 0.7
        rows = jax.nn.log_softmax(logits[0]), jax.nn.log_softmax(logits[1, np.array([5, 1, 299])])
        return rows[0][5] + rows[1][0] + sum(row.max() - (jnp.exp(row) * row).sum() for row in rows)

    def ours(w):
        scores = js.scores_from_hidden(hidden, w, [[5], [5]], 0.7, 1, stats=stats, soft_cap=3)
        return scores.logprobs.sum() + scores.entropy.sum() + scores.top_logprobs.sum()

    products = [jax.jit(lambda w, f=f: jax.jvp(jax.grad(f), (w,), (w,))[1])(head) for f in (ours, plain)]
    np.testing.assert_allclose(*products, 1e-4, 1e-4)


def test_a_teacher_needs_no_ids_and_a_student_no_top():
    hidden, head = np.ones((2, 1), np.float32), np.log(np.float32([[0.1, 0.6, 0.3]]))
    teacher = js.scores_from_hidden(hidden, head, None, num_top=3)
    student = js.scores_from_hidden(hidden, head, teacher.top_ids)
    assert teacher.logprobs.shape == (2, 0) and teacher.top_ids.tolist() == [[1, 2, 0]] * 2
    assert student.top_ids is student.top_logprobs is None
    np.testing.assert_allclose(
        np.exp([student.logprobs, teacher.top_logprobs]), [[[0.6, 0.3, 0.1]] * 2] * 2, 1e-6
    )


def test_a_traced_soft_cap_that_is_invalid_gives_nan():
    score = jax.jit(lambda cap: js.log_prob_from_hidden(np.ones(1), np.eye(1, 2), 0, soft_cap=cap))
    assert [bool(np.isnan(score(cap))) for cap in (1.0, 0.0, -1.0, np.inf, np.nan)] == [False] + [True] * 4


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("ids", lambda c: {"ids": c.ids[..., 0]}),
        ("ids", lambda c: {"ids": c.hidden}),
        ("ids", lambda c: {"ids": np.full(c.ids.shape, 2**31)}),
        *[("num_top", lambda c, n=n: {"num_top": n}) for n in (-1, WIDTH + 1, 1.5, True, None)],
        *[("vocab_size", lambda c, n=n: {"vocab_size": n}) for n in (0, WIDTH + 1, 9.0, "9")],
        *[("soft_cap", lambda c, x=x: {"soft_cap": x}) for x in (0, -1, np.inf, np.nan, True, [1, 2])],
        ("bias", lambda c: {"bias": c.bias[:VOCAB_SIZE]}),
        ("bias", lambda c: {"bias": c.bias > 0}),
        ("kept_ids", lambda c: {"kept_ids": c.kept_ids, **c.sets}),
        ("kept_ids", lambda c: {"kept_ids": c.sets["stats"]}),
        ("stats", lambda c: {"stats": c.kept_ids}),
        ("stats", lambda c: {"stats": js.Stats(None, None, None)}),
        ("stats", lambda c: c._replace(kept_ids=c.kept_ids[0]).sets),
        ("stats", lambda c: c._replace(kept_logmass=c.kept_logmass[:1]).sets),
    ],
)
def test_arguments_that_do_not_fit_are_refused_by_name(name, given):
    c = case("mixed")
    with pytest.raises(js.ParameterError) as error:
        js.scores_from_hidden(c.hidden, c.head, **{"ids": c.ids} | given(c))
    assert error.value.parameter == name


def test_a_traced_vocab_size_is_refused():
    with pytest.raises(js.ParameterError, match=r"vocab_size.* is traced"):
        jax.jit(lambda size: js.entropy(np.zeros(4), vocab_size=size))(3)


# On a CPU, XLA makes a float32 copy of a 16-bit head, so that one is narrower.
@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("dtype", "depth", "has_stats"),
    [(np.float32, 1024, False), (np.float32, 1024, True), (jnp.bfloat16, 256, True)],
)
def test_the_gradient_holds_under_a_tenth_of_the_logits(dtype, depth, has_stats):
    rows, width = 8192, 131072

    def loss(hidden, head, bias, ids, kept_ids, kept_logmass):
        stats = js.Stats(None, None, None, kept_ids, kept_logmass) if has_stats else None
        scores = js.scores_from_hidden(hidden, head, ids, 0.7, stats=stats, soft_cap=30, bias=bias)
        return jnp.exp(scores.logprobs).sum() + scores.entropy.sum()

    shapes = [((rows, depth), dtype), ((depth, width), dtype), ((width,), dtype)]
    shapes += [((rows, 128), np.int32), ((rows, 64), np.int32), ((rows,), np.float32)]
    lowered = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*(jax.ShapeDtypeStruct(*own) for own in shapes))
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= rows * width * 4 / 10


ROWS = P("d")
SPECS = Case(ROWS, P(None, "v"), P("v"), P(), ROWS, ROWS, ROWS, ROWS, ROWS)
LOGITS = P("d", None, "v")


def placed(tree, mesh, specs):
    return jax.tree.map(
        lambda spec, own: jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, spec)), own),
        specs,
        tree,
    )


def branches_hold_no_collective(hlo):
    """Some chips deadlock on one."""
    bodies = re.sub(r"^ENTRY ", "", hlo, flags=re.MULTILINE)
    branches = [line for line in hlo.splitlines() if " conditional(" in line]
    return collectives.carried_bytes(f"{bodies}\nENTRY branches () {{\n" + "\n".join([*branches, "}"])) == 0


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT, "manual"])
def test_a_sharded_vocabulary_is_never_gathered(kind):
    mesh = jax.make_mesh((2, 4), ("d", "v"), axis_types=(EXPLICIT if kind == "manual" else kind,) * 2)
    run = functools.partial(scores_of, vocab_axis=None if kind == EXPLICIT else "v")
    if kind == "manual":
        run = jax.shard_map(run, mesh=mesh, in_specs=(SPECS,), out_specs=(ROWS, ROWS, SPECS[:5]))
    with jax.set_mesh(mesh) if kind == AUTO else contextlib.nullcontext():
        program = jax.jit(run).lower(placed(case("mixed"), mesh, SPECS)).compile()
    for c in cases("stats"):
        assert_agree(program(placed(c, mesh, SPECS)), expected(c))
    # Data parallelism itself sums each device's part of the gradients of the head and the bias.
    assert collectives.carried_bytes(program.as_text()) < 4000 + (c.head.nbytes + c.bias.nbytes) // 4
    assert " conditional(" in program.as_text() and branches_hold_no_collective(program.as_text())


@pytest.mark.slow
def test_a_head_and_a_bias_need_not_divide_among_the_devices():
    mesh, c = jax.make_mesh((3,), ("v",), axis_types=(AUTO,)), case("kept_ids")
    with jax.set_mesh(mesh):
        assert_agree(jax.jit(functools.partial(scores_of, vocab_axis="v"))(c), expected(c))


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT, "manual"])
def test_sharded_logits_are_scored_under_statistics(kind):
    mesh = jax.make_mesh((2, 4), ("d", "v"), axis_types=(EXPLICIT if kind == "manual" else kind,) * 2)

    def run(c, logits):
        given = {"vocab_size": VOCAB_SIZE, "vocab_axis": "v" if kind == "manual" else None, **c.sets}
        values, pull_back = jax.vjp(
            lambda x, t: (js.log_prob(x, c.ids[..., 0], t, **given), js.entropy(x, t, **given)),
            *(logits, c.temperature),
        )
        return values, pull_back((c.weights[0][..., 0], c.weights[1]))

    def arguments(c):
        return placed((c, np.float32(raw_logits(c))), mesh, (SPECS, LOGITS))

    if kind == "manual":
        run = jax.shard_map(run, mesh=mesh, in_specs=(SPECS, LOGITS), out_specs=(ROWS, (LOGITS, ROWS)))
    program = jax.jit(run).lower(*arguments(case("mixed"))).compile()
    for c in cases("stats"):
        assert_agree(program(*arguments(c)), expected_single_scores(c)[:2])
    assert collectives.carried_bytes(program.as_text()) < 4000
    assert branches_hold_no_collective(program.as_text())
