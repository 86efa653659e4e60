"""The native kernel, held to the NumPy reference at each instruction level that this machine has."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsample._core.id_lists import IdLists, Segment
from jaxsample._core.status import Status
from jaxsample._kernels import native
from jaxsample._kernels.edits import Edit, EditedLogits, Operation, Repeats
from jaxsample._kernels.interface import DrawInputs, Randomness, RankingQuery
from jaxsample._kernels.native import build_flags
from tests.draw import kernel_reference, rows
from tests.draw.cut_cases import filters_of
from tests.draw.kernel_reference import assert_as_the_reference, named

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.skipif(native.why_unavailable() is not None, reason="the kernel is not built"),
]

ROWS = 27
DTYPES = (np.float32, jnp.bfloat16, np.float16)
SOURCES = ("key", "vllm_words", "uniform", "watermark_words", None)
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def ints(values):
    return np.asarray(values).astype(np.int32)


def random_mask(rng, size):
    mask = rng.integers(INT_MIN, INT_MAX, (ROWS, -(-size // 32) + rng.integers(2)), np.int32)
    mask[rng.random(mask.shape) < rng.choice([0, 0.9, 1], (ROWS, 1))] = -1
    mask[rng.random(mask.shape) < rng.choice([0, 0, 0, 0, 0.5, 0.98], (ROWS, 1))] = 0
    return mask


def random_repeats(rng, likeliest, size):
    repeats = Repeats(ints(rng.choice([0, 3, 50, INT_MAX], ROWS)), ints(rng.choice([0, 1, 2, INT_MAX], ROWS)))
    if rng.random() < 0.3:
        return repeats
    words = rng.integers(2**32, size=(3, ROWS, rng.integers(1, size // 32 + 3)), dtype=np.uint32)
    return repeats.replace(
        breaker_mask=np.bitwise_and.reduce(words),
        breaker_ids=ints(rng.choice(likeliest, 6, axis=1)),
        breaker_remaining=ints([[1, 0, 2, 1, 0, -1]] * ROWS),
    )


def random_edit(rng, operation, values, size):
    """Its lists have repeats, padding, and the likeliest tokens, whose change shows."""
    capacity, is_distinct = rng.choice([1, 5, 200]), operation == Operation.ADD_EACH
    likeliest = np.argsort(-values[:, :size].astype(np.float32))[:, :3]
    pools = [[*top, *top, *top, *rng.integers(size, size=9), -1, size, INT_MIN, INT_MAX] for top in likeliest]

    def segment():
        table = ints([rng.choice([*pool, *rng.integers(size, size=capacity)], capacity) for pool in pools])
        if is_distinct:
            table = ints(
                [kernel_reference.padded(rng.permutation(np.unique(x)), capacity, -1) for x in table]
            )
        index = rng.permutation(ROWS)
        return Segment(table[np.argsort(index)], ints(index), ints(rng.integers(capacity + 1, size=ROWS)))

    choices = [0.5, 1, 1.3, 2**-100, 2**100] if operation == Operation.SCALE else [0, -2.1, 0.3, 4, 3e38]
    amounts = rng.choice(choices, (ROWS, capacity if is_distinct else 2), p=[0.3, 0.3, 0.3, 0.05, 0.05])
    ids = IdLists(tuple(segment() for _ in range(1 if is_distinct else rng.integers(1, 4))))
    used = rng.random(ROWS) < (0.1 if operation in (Operation.KEEP_ONLY, Operation.FORCE) else 0.5)
    if operation in (Operation.BAN_REPEATS, Operation.LOWER_REPEATS):
        amounts = np.stack([rng.choice([0.8, 3e38], ROWS), rng.choice([1, 1.75, 3e38], ROWS)], axis=1)
        return Edit(operation, ids, used, amounts.astype(np.float32), random_repeats(rng, likeliest, size))
    edit = Edit(operation, ids, used, amounts.astype(np.float32) if operation >= Operation.FORCE else None)
    if operation in (Operation.ADD, Operation.ADD_PER_OCCURRENCE, Operation.SCALE) and rng.random() < 0.5:
        return edit.replace(window=ints(rng.choice([0, 1, 3, capacity + 1, INT_MAX], ROWS)))
    return edit


def random_source(rng, name):
    def words(count):
        return rng.integers(2**32, size=(ROWS, count), dtype=np.uint32)

    uniform = np.float32([0, 1, 0.5, 1e-40, *rng.random(ROWS - 4)])
    marked = {"key": words(2), "watermark_words": words(6), "is_marked": rng.random(ROWS) < 0.8}
    plain = {"key": words(2), "vllm_words": words(3), "uniform": rng.permutation(uniform)}
    return Randomness(**marked if name == "watermark_words" else {name: plain[name]} if name else {})


def random_query(rng, size):
    max_count = int(min(size, rng.choice([0, 5, 70, size])))
    count = ints(rng.choice([-1, 0, max_count, rng.integers(max_count + 1)], ROWS))
    lengths = np.where(count == 0, rng.integers(7, size=ROWS), 0)
    listed = ints(np.where(np.arange(6) < lengths[:, None], rng.integers(size, size=(ROWS, 6)), -1))
    processed, normalize, has_listed = (rng.random(3) < [0.5, 0.8, 0.7]).tolist()
    return RankingQuery(count, listed if has_listed else None, max_count, processed, normalize)


def inputs_of(values, settings, source, size=None):
    size = size or values.shape[1]
    return DrawInputs(
        EditedLogits(values), np.zeros(len(values), np.int32), filters_of(settings), source, size
    )


def random_case(seed, size):
    """Inputs and settings. Successive seeds take each dtype and source of noise, and then add features."""
    rng = np.random.default_rng([seed, size])
    values = rows.logits(rng, ROWS, size, DTYPES[seed % 3])
    values = np.pad(values, [(0, 0), (0, rng.choice([0, 3, 130]))], constant_values=np.nan)
    values[rng.integers(ROWS), rng.integers(size)] = rng.choice([np.nan, -np.nan, np.inf])
    settings = rows.settings(rng, ROWS, size)
    inputs = inputs_of(values, settings, random_source(rng, SOURCES[seed % 5]), size)
    inputs.status[rng.integers(ROWS)] = Status.INACTIVE
    if seed % 2:
        operations = rng.permutation(2 * list(Operation))[:11]
        edits = tuple(random_edit(rng, Operation(operation), values, size) for operation in operations)
        inputs = inputs.replace(logits=EditedLogits(values, random_mask(rng, size), edits))
    if seed % 4 >= 2:
        forced = ints(np.where(rng.random(ROWS) < 0.2, rng.integers(size, size=ROWS), -1))
        inputs = inputs.replace(forced=forced, ranking=random_query(rng, size))
    if seed % 7 >= 4:
        inputs = inputs.replace(with_stats=True, max_kept=[None, 64, 300][seed % 7 - 4], with_kept=True)
    return inputs, settings


def random_case_with_methods(seed, size):
    """The same, with the other decoding methods. Every third seed has only some of them."""
    (inputs, settings), rng = random_case(seed, size), np.random.default_rng([seed, size, 1])
    methods = rows.methods(rng, ROWS)
    if seed % 3 == 2:
        absent = rng.choice(["top_n_sigma", "dynatemp", "typical", "epsilon", "eta", "xtc", "mirostat"], 4)
        methods = {name: values for name, values in methods.items() if not name.startswith(tuple(absent))}
    settings |= methods
    return inputs.replace(filters=filters_of(settings), wants_surprise=rng.random(ROWS) < 0.5), settings


def run(inputs, instruction_set):
    return named(jax.jit(functools.partial(native.draw, instruction_set=instruction_set))(inputs))


def check(inputs, settings):
    assert_as_the_reference(inputs, settings, {name: run(inputs, name) for name in native.instruction_sets()})


@pytest.mark.parametrize(
    ("seed", "size"), list(enumerate([1000, 129, 2048, 777, 4099, 300, 1, 2500, 31, 1280]))
)
def test_random_calls_match_the_reference(seed, size):
    check(*random_case(seed, size))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 80))
def test_more_and_larger_random_calls_match_the_reference(seed):
    sizes = [
        2,
        17,
        127,
        128,
        1025,
        3000,
        5000,
        8192,
        9999,
        20000,
        40001,
    ]  # The last two take several threads.
    check(*random_case(seed, sizes[seed % len(sizes)]))


@pytest.mark.parametrize(
    ("seed", "size"), [(0, 1000), (5, 129), (6, 2500), (4, 300), (7, 2), (8, 777), (27, 4099)]
)
def test_random_calls_with_decoding_methods_match_the_reference(seed, size):
    check(*random_case_with_methods(seed, size))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 75))
def test_more_and_larger_calls_with_decoding_methods_match_the_reference(seed):
    sizes = [1, 3, 17, 128, 1025, 3000, 8192, 20001]
    check(*random_case_with_methods(seed, sizes[seed % len(sizes)]))


@pytest.mark.parametrize("with_stats", [False, True])
def test_cuts_among_many_close_tokens_match_the_reference(with_stats):
    """Float sums cannot settle these cuts, and samples of the last two rows mislead the search for them."""
    rng, size = np.random.default_rng(0), 20480
    is_sampled = np.arange(size) % 32 == np.arange(size) // 128 % 32
    flat = rng.normal(size=size) * 0.1
    values = np.float32(3 * [flat, np.ones(size), flat.round(1), flat + is_sampled, flat - 9 * is_sampled])
    settings = {
        "temperature": np.ones(15, np.float32),
        "top_k": ints(np.repeat([0, 0, 5000], 5)),
        "top_p": np.float32(np.repeat([0.25, 0.9, 1], 5)),
    }
    inputs = inputs_of(values, settings, Randomness(key=rows.keys(rng, 15)))
    check(inputs.replace(with_stats=with_stats), settings)


def test_a_product_that_rounds_up_to_the_smallest_normal_number_is_not_flushed():
    values = np.float32([[0, 1 - 2**-24]])
    first = Segment(ints([[1]]), ints([0]), ints([1]))
    edit = Edit(Operation.SCALE, IdLists((first,)), np.array([True]), np.float32([[2**-126, 1]]))
    settings = {"temperature": np.float32([0])}
    inputs = inputs_of(values, settings, Randomness()).replace(logits=EditedLogits(values, None, (edit,)))
    assert run(inputs, "")["tokens"] == 1
    check(inputs, settings)


def test_no_index_reads_out_of_bounds():
    """Without a sanitizer, this shows only that the process survives, with tokens in range."""
    inputs, _ = random_case_with_methods(55, 300)
    order = np.zeros((ROWS, len(inputs.filters.cuts)), np.int32)
    inputs = inputs.replace(filters=inputs.filters.replace(order=order))
    rng = np.random.default_rng(0)

    def spoil(x):
        return (
            rng.choice(ints([INT_MIN, -2, 0, 1, 299, 300, 10**6, INT_MAX]), x.shape)
            if x.dtype == np.int32
            else x
        )

    spoiled = jax.tree.map(spoil, inputs).replace(status=inputs.status)
    for instruction_set in native.instruction_sets():
        outputs = run(spoiled, instruction_set)
        drawn = outputs["tokens"][spoiled.forced < 0]
        assert ((drawn >= 0) & (drawn < 300)).all()
        assert ((outputs["ids"] >= -1) & (outputs["ids"] < 300)).all()


def test_an_array_of_the_wrong_shape_is_refused():
    inputs, _ = random_case(1, 300)
    short_mask = dataclasses.replace(inputs.logits, mask=inputs.logits.mask[:, :9])
    with pytest.raises(jax.errors.JaxRuntimeError, match="wrong type or shape"):
        run(inputs.replace(logits=short_mask), "")


def test_a_missing_array_is_refused_by_name():
    inputs, _ = random_case(0, 300)
    with pytest.raises(jax.errors.JaxRuntimeError, match="filters lacks scale"):
        run(inputs.replace(filters=inputs.filters.replace(scale=None)), "")


def test_the_digest_of_any_source_fits_in_an_attribute(monkeypatch):
    """JAX cannot lower an integer from 2**63."""
    monkeypatch.setattr(build_flags.hashlib, "sha256", lambda _: SimpleNamespace(digest=lambda: b"\xff" * 32))
    assert build_flags.source_digest() == 2**63 - 1


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    assert native.instruction_sets()[-1] == "baseline"
    with pytest.raises(jax.errors.JaxRuntimeError, match="lacks the instruction set mmx"):
        run(random_case(0, 300)[0], "mmx")


def test_a_batch_may_have_no_rows():
    inputs = jax.tree.map(lambda x: x[:0], random_case(6, 300)[0])
    assert run(inputs, "")["kept"].shape == inputs.logits.values.shape
