"""`log_prob`, `entropy` and `log_prob_from_hidden`, against float64 arithmetic."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxsample as js
from tests import collectives
from tests.implementations import NATIVE
from tests.training import float64

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SHAPE, DEPTH = (2, 6), 40
with_and_without_kept = pytest.mark.parametrize("kept", [False, True], ids=["all", "kept"])


class Case(NamedTuple):
    hidden: np.ndarray
    head: np.ndarray
    logits: np.ndarray
    tokens: np.ndarray
    temperature: np.ndarray
    kept_ids: np.ndarray | None
    weights: np.ndarray


def case(kept, vocab_size=300, dtype=np.float32):
    """Its rows include padding that holds NaN, greedy ones, masked logits and a token that is not kept."""
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(*SHAPE, DEPTH)).astype(dtype)
    head = rng.normal(0, 0.4, (DEPTH, vocab_size)).astype(dtype)
    head[:, 200] = head[:, 7] = hidden[0, 1]  # A greedy row's tie, across chunks and shards.
    logits = (np.float64(hidden) @ np.float64(head)).astype(dtype)
    kept_ids = np.array([rng.choice(vocab_size, 9, replace=False) for _ in range(12)]).reshape(*SHAPE, 9)
    kept_ids[0, 1, :2], kept_ids[1, 4, 0] = (200, 7), vocab_size - 1
    tokens = kept_ids[..., 0].copy()
    temperature = rng.uniform(0.5, 1.5, SHAPE).astype(np.float32)
    temperature[0, 1:3], tokens[0, 1] = 0, 7
    tokens[1, 0], tokens[1, 1] = -1, -100
    hidden[1, 0] = logits[1, 0] = temperature[1, 0] = np.nan
    kept_ids[1, 0], kept_ids[0, 3, 4:], kept_ids[0, 4, 0], kept_ids[0, 5, 1:4] = -1, -1, -1, tokens[0, 5]
    logits[1, 2, kept_ids[1, 2, 1:4]], logits[1, 3, tokens[1, 3]], logits[1, 5] = -np.inf, -np.inf, -np.inf
    logits[0, 0, kept_ids[0, 0, 1:4]], temperature[0, 0] = jnp.finfo(dtype).min, 0.5
    weights = rng.normal(size=SHAPE).astype(np.float32)
    return Case(hidden, head, logits, tokens, temperature, kept_ids if kept else None, weights)


def without_nan(c):
    return c._replace(
        logits=np.where(np.isnan(c.logits), 0, c.logits), temperature=np.nan_to_num(c.temperature)
    )


def with_gradients(f, weights, *operands):
    values, pull_back = jax.vjp(f, *operands)
    return values, *pull_back(weights)


def log_prob_of(c, **options):
    score = lambda x, t: js.log_prob(x, c.tokens, t, c.kept_ids, **options)  # noqa: E731
    return with_gradients(score, c.weights, c.logits, c.temperature)


def entropy_of(c, **options):
    return with_gradients(
        lambda x, t: js.entropy(x, t, c.kept_ids, **options), c.weights, c.logits, c.temperature
    )


def from_hidden_of(c, **options):
    score = lambda x, w, t: js.log_prob_from_hidden(x, w, c.tokens, t, c.kept_ids, **options)  # noqa: E731
    return with_gradients(score, c.weights, c.hidden, c.head, c.temperature)


def expected(f, c):
    hidden, head = np.nan_to_num(np.float64(c.hidden)), np.float64(c.head)
    logits = np.einsum("...d,dv->...v", hidden, head) if f is from_hidden_of else c.logits
    tokens = None if f is entropy_of else c.tokens
    values, d_logits, d_temperature = float64.scores(logits, tokens, c.temperature, c.kept_ids)
    d_logits, d_temperature = d_logits * c.weights[..., None], d_temperature * c.weights
    if f is from_hidden_of:
        return values, d_logits @ head.T, np.einsum("btd,btv->dv", hidden, d_logits), d_temperature
    return values, d_logits, d_temperature


def assert_agree(actual, wanted):
    assert actual[0].dtype == np.float32
    for own, other in zip(actual, wanted, strict=True):
        tolerance = 2e-5 if own.dtype == np.float32 else 2 * float(jnp.finfo(own.dtype).eps)
        np.testing.assert_allclose(np.float64(own), other, tolerance, tolerance, equal_nan=False)


def case_for(f, *args, **options):
    return without_nan(case(*args, **options)) if f is entropy_of else case(*args, **options)


each_score = pytest.mark.parametrize("f", [log_prob_of, entropy_of, from_hidden_of], ids=lambda f: f.__name__)


@each_score
@with_and_without_kept
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_values_and_gradients_agree_with_float64(f, kept, dtype):
    c = case_for(f, kept, dtype=dtype)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = jax.jit(f)(c)
    assert actual[1].dtype == dtype
    assert_agree(actual, expected(f, c))


@pytest.mark.slow
@each_score
@with_and_without_kept
def test_64_bit_mode_changes_nothing(f, kept):
    c = case_for(f, kept)
    with jax.enable_x64(True):
        assert_agree(jax.jit(f)(c), expected(f, c))


@pytest.mark.slow
@each_score
@with_and_without_kept
def test_rows_may_be_mapped_and_checkpointed(f, kept):
    c = case_for(f, kept)
    score = {
        log_prob_of: lambda c: js.log_prob(c.logits, c.tokens, c.temperature, c.kept_ids),
        entropy_of: lambda c: js.entropy(c.logits, c.temperature, c.kept_ids),
        from_hidden_of: lambda c: js.log_prob_from_hidden(
            c.hidden, c.head, c.tokens, c.temperature, c.kept_ids
        ),
    }[f]
    axes = (Case(0, None, 0, 0, 0, 0, 0),)
    mapped = jax.checkpoint(jax.vmap(jax.vmap(score, axes), axes))
    names = ["hidden", "head", "temperature"] if f is from_hidden_of else ["logits", "temperature"]
    operands = [getattr(c, name) for name in names]

    def of_operands(*own):
        return mapped(c._replace(**dict(zip(names, own, strict=True))))

    assert_agree(
        jax.jit(functools.partial(with_gradients, of_operands))(c.weights, *operands), expected(f, c)
    )


@pytest.mark.slow
@with_and_without_kept
def test_second_derivatives_are_those_of_plain_jax(kept):
    rng = np.random.default_rng(1)
    hidden, head = jnp.float32(rng.normal(size=(3, 4))), jnp.float32(rng.normal(size=(4, 200)))
    ids = np.tile(np.arange(0, 200, 7 if kept else 1), (3, 1))

    def plain(w):
        return jax.nn.log_softmax((hidden @ w)[:, ids[0]] / 0.7)[:, 1].sum()

    def ours(w):
        return js.log_prob_from_hidden(hidden, w, ids[:, 1], 0.7, ids if kept else None).sum()

    products = [jax.jit(lambda w, f=f: jax.jvp(jax.grad(f), (w,), (w,))[1])(head) for f in (ours, plain)]
    np.testing.assert_allclose(*products, 1e-4, 1e-4)


SPOILED = [(0, 0), (0, 1), (0, 3), (0, 4), (0, 5), (1, 2), (1, 4)]


def spoiled(c):
    """The case with something invalid in each of these rows: a random one, a greedy one, and so on."""
    hidden, logits, temperature = c.hidden.copy(), c.logits.copy(), c.temperature.copy()
    hidden[0, 0] = logits[0, 0] = np.nan
    hidden[0, 1, 3] = logits[0, 1, 200] = np.nan
    hidden[0, 3, 5] = logits[0, 3, c.tokens[0, 3]] = np.inf
    hidden[0, 4], logits[0, 4] = -np.inf, np.inf
    hidden[0, 5], logits[0, 5, c.tokens[0, 5]] = 3e38 * np.sign(c.head[:, c.tokens[0, 5]]), np.nan
    temperature[1, 2], temperature[1, 4] = np.nan, np.inf
    return c._replace(hidden=hidden, logits=logits, temperature=temperature)


def leaving_out(c, rows):
    weights = c.weights.copy()
    for row in rows:
        weights[row] = 0
    return c._replace(weights=weights)


def assert_only_rows_that_count_spoil_gradients(f, run, c):
    clean = leaving_out(c, SPOILED)
    (values, *gradients), (wanted, *wanted_gradients) = run(spoiled(clean)), expected(f, clean)
    wanted[tuple(zip(*SPOILED, strict=True))] = np.nan
    np.testing.assert_allclose(values, wanted, 2e-5, 2e-5)
    assert_agree(gradients, wanted_gradients)
    for row in SPOILED:
        _, by_rows, *others = map(np.asarray, run(spoiled(leaving_out(c, set(SPOILED) - {row}))))
        assert np.argwhere(np.isnan(by_rows).any(-1)).tolist() == [list(row)]
        assert f is not from_hidden_of or np.isnan(others[0]).any()


@each_score
@pytest.mark.parametrize("kept", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["all", "kept"])
def test_nan_and_inf_reach_a_gradient_only_from_a_row_that_counts(f, kept):
    assert_only_rows_that_count_spoil_gradients(f, jax.jit(f), case_for(f, kept))


@pytest.mark.slow
def test_a_column_of_the_head_that_no_counted_row_keeps_may_be_nan():
    c = leaving_out(case(kept=True), [(0, 4)])
    kept_ids, head = np.where(c.kept_ids == 0, -1, c.kept_ids), c.head.copy()
    kept_ids[0, 4, 0], head[:, 0] = 0, np.nan
    c = c._replace(kept_ids=kept_ids)
    values, *gradients = jax.jit(from_hidden_of)(c._replace(head=head))
    assert np.argwhere(np.isnan(values)).tolist() == [[0, 4]]
    assert_agree(gradients, expected(from_hidden_of, c)[1:])


@pytest.mark.slow
@pytest.mark.each_jax
def test_forward_mode_and_second_derivatives_pass_over_a_masked_row():
    logits, mask = jnp.float32([[0, 1, 3], [0, np.nan, 2]]), np.array([True, False])

    def ours(x):
        return jnp.where(mask, js.entropy(x) + js.log_prob(x, [1, 1]), 0).sum()

    def plain(x):
        logprobs = jax.nn.log_softmax(x[0])
        return logprobs[1] - (jnp.exp(logprobs) * logprobs).sum()

    for derive in (jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
        np.testing.assert_allclose(*(jax.jit(derive(f))(logits) for f in (ours, plain)), 1e-5, 1e-6, False)


def test_what_cannot_be_scored_shows():
    logits = np.float32([[0, np.nan, 0], [0, np.inf, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0], [0, np.nan, 0]])
    temperature = [1, 1, np.nan, np.inf, 1, 0]
    scores = js.log_prob(logits, [0, 0, 0, 0, 3, 0], temperature)
    np.testing.assert_equal(scores.tolist(), [np.nan] * 4 + [-np.inf, np.nan])
    assert np.isnan(js.entropy(logits, temperature)).tolist() == [True] * 4 + [False, True]


@pytest.mark.parametrize("implementation", [NATIVE, pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.optimized
def test_the_importance_ratio_of_a_fresh_draw_is_one(implementation, dtype):
    rng = np.random.default_rng(2)
    logits = (rng.gumbel(size=(16, 131072)) * rng.uniform(0.2, 2, (16, 1)) + 10).astype(dtype)
    temperature, key = np.float32([0, 0.3, 0.7, 1.3] * 4), jax.random.key(0)
    for filters in ({"top_k": 64, "top_p": 0.95, "max_kept": 64}, {}):
        out = js.draw(
            key, logits, temperature=temperature, stats=True, implementation=implementation, **filters
        )
        ids = out.stats.kept_ids
        np.testing.assert_allclose(
            js.log_prob(logits, out.tokens, temperature, ids), out.stats.logprob, 0, 1e-5
        )
        np.testing.assert_allclose(js.entropy(logits, temperature, ids), out.stats.entropy, 0, 1e-5)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("logits", lambda c: js.log_prob(c.tokens, c.tokens)),
        ("tokens", lambda c: js.log_prob(c.logits, c.tokens[:, :1])),
        ("tokens", lambda c: js.log_prob(c.logits, c.weights)),
        ("tokens", lambda c: js.log_prob(c.logits, js.Tokens.from_lists([[1]]))),
        ("temperature", lambda c: js.log_prob(c.logits, c.tokens, c.temperature[:, 0])),
        ("temperature", lambda c: js.entropy(c.logits, None)),
        ("kept_ids", lambda c: js.entropy(c.logits, kept_ids=c.kept_ids[0])),
        ("kept_ids", lambda c: js.entropy(c.logits, kept_ids=c.logits > 0)),
        ("vocab_axis", lambda c: js.entropy(c.logits, vocab_axis="v")),
        ("head", lambda c: js.log_prob_from_hidden(c.hidden, c.head.T, c.tokens)),
        ("hidden", lambda c: js.log_prob_from_hidden(c.tokens, c.head, c.tokens)),
    ],
)
def test_arguments_that_do_not_fit_are_refused_by_name(name, call):
    with pytest.raises(js.ParameterError) as error:
        call(case(kept=True))
    assert error.value.parameter == name


# On a CPU, XLA makes a float32 copy of a 16-bit head, so that one is narrower.
@pytest.mark.slow
@with_and_without_kept
@pytest.mark.parametrize(("dtype", "depth"), [(np.float32, 1024), (jnp.bfloat16, 256)])
@pytest.mark.optimized
def test_the_gradient_from_hidden_states_holds_under_a_tenth_of_the_logits(kept, dtype, depth):
    rows, vocab_size = 8192, 131072
    shapes = [
        ((rows, depth), dtype),
        ((depth, vocab_size), dtype),
        ((rows,), np.int32),
        ((rows, 64), np.int32),
    ]

    def loss(hidden, head, tokens, kept_ids):
        return js.log_prob_from_hidden(hidden, head, tokens, 0.7, kept_ids if kept else None).sum()

    program = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*own) for own in shapes)).compile()
    assert program.memory_analysis().temp_size_in_bytes <= rows * vocab_size * 4 / 10


def specs(rows):
    return Case(P(*rows), P(None, "v"), P(*rows, "v"), P(*rows), P(*rows), P(*rows), P(*rows))


def placed(c, mesh, specs):
    put = lambda x, spec: None if x is None else jax.device_put(x, NamedSharding(mesh, spec))  # noqa: E731
    return Case(*map(put, c, specs))


@pytest.mark.slow
@each_score
@with_and_without_kept
@pytest.mark.parametrize(
    ("kinds", "rows", "is_set"),
    [
        ((AUTO, AUTO), ("d", None), False),
        ((EXPLICIT, EXPLICIT), (None, "d"), True),
        ((EXPLICIT, EXPLICIT), ("d", None), False),
        ((EXPLICIT, AUTO), ("d", None), True),
    ],
)
@pytest.mark.optimized
def test_a_sharded_vocabulary_is_never_gathered(f, kept, kinds, rows, is_set):
    mesh, c = jax.make_mesh((2, 4), ("d", "v"), axis_types=kinds), case_for(f, kept, vocab_size=4504)
    options = {"vocab_axis": "v"} if f is from_hidden_of and kinds[1] == AUTO else {}
    sharded = placed(c, mesh, specs(rows))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        program = jax.jit(functools.partial(f, **options)).lower(sharded).compile()
    actual = program(sharded)
    assert_agree(actual, expected(f, c))
    assert_only_rows_that_count_spoil_gradients(f, lambda own: program(placed(own, mesh, specs(rows))), c)
    # Data parallelism itself sums each device's part of the head's gradient.
    allowed = 4000 + (c.head.nbytes // 4 if f is from_hidden_of else 0)
    assert collectives.carried_bytes(program.as_text()) < allowed


@pytest.mark.slow
@with_and_without_kept
@pytest.mark.parametrize(
    ("kind", "vocab_size", "options"),
    [(EXPLICIT, 300, {}), (AUTO, 300, {}), (AUTO, 301, {"vocab_axis": "v"})],
)
def test_a_head_may_be_sharded_in_any_way(kept, kind, vocab_size, options):
    mesh, c = jax.make_mesh((2, 4), ("v", "d"), axis_types=(kind, kind)), case(kept, vocab_size, jnp.bfloat16)
    head = P("d", None if vocab_size % 2 else "v")
    sharded = placed(c, mesh, Case(P("v", None, "d"), head, P(), P(), P(), P(), P()))

    def score(hidden, head, temperature):
        values = js.log_prob_from_hidden(
            hidden, head, sharded.tokens, temperature, sharded.kept_ids, **options
        )
        return jax.sharding.reshard(values, P()) if kind == EXPLICIT else values

    with jax.set_mesh(mesh):
        run = jax.jit(functools.partial(with_gradients, score))
        assert_agree(run(sharded.weights, *sharded[:2], sharded.temperature), expected(from_hidden_of, c))


@pytest.mark.slow
@each_score
@with_and_without_kept
def test_a_callers_shard_map_may_split_the_vocabulary(f, kept):
    mesh, c = jax.make_mesh((2, 4), ("d", "v")), case_for(f, kept)
    given = specs(("d", None))
    gradients = (given.hidden, given.head) if f is from_hidden_of else (given.logits,)
    run = jax.shard_map(
        functools.partial(f, vocab_axis="v"),
        mesh=mesh,
        in_specs=(given,),
        out_specs=(P("d"), *gradients, P("d")),
    )
    run = jax.jit(run)
    assert_agree(run(placed(c, mesh, given)), expected(f, c))
    assert_only_rows_that_count_spoil_gradients(f, lambda own: run(placed(own, mesh, given)), c)


@pytest.mark.slow
@each_score
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_callers_shard_map_may_split_the_rows_alone(f, kind):
    mesh, c = jax.make_mesh((2, 4), ("d", "v"), axis_types=(kind, kind)), case_for(f, kept=f is log_prob_of)
    given = Case(P("d"), P(), *[P("d")] * 5)
    gradients = (given.hidden, given.head) if f is from_hidden_of else (given.logits,)
    out_specs = P("d"), *gradients, P("d")
    run = jax.shard_map(
        functools.partial(f, vocab_axis="v"), in_specs=(given,), out_specs=out_specs, axis_names={"d"}
    )
    with jax.set_mesh(mesh):
        assert_agree(jax.jit(run)(placed(c, mesh, specs(("d", None)))), expected(f, c))
