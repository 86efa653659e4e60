"""Filters in every order, in each kernel, against the reference and against float64 arithmetic.

Rows have their own orders, so one compiled program covers hundreds of them.
"""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsample._core.id_lists import IdLists
from jaxsample._kernels import native, pallas, xla
from jaxsample._kernels.edits import Edit, EditedLogits, Operation
from tests.draw import float64_filters, kernel_reference
from tests.draw.cut_cases import ALL_LIMITS, FILTERS, Limits, Reference, each_row, random_call
from tests.implementations import NATIVE

pytestmark = pytest.mark.slow

KERNELS = [NATIVE, "xla", "pallas"]
each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_depth = pytest.mark.parametrize(
    "reports",
    [pytest.param(False, id="tokens", marks=pytest.mark.optimized), pytest.param(True, id="reports")],
)

ROWS = 120
EVERY_FORM = (*FILTERS, Limits(("depth",), total_power=1))
USUAL = ("temperature", "min_p", "top_k", "top_p")
TOLERANCES = dict.fromkeys(("logprob", "log_total", "entropy", "kept_logmass"), 1e-4)


@functools.cache
def draws_of(kernel):
    if kernel == "native":
        return {
            x: jax.jit(functools.partial(native.draw, instruction_set=x)) for x in native.instruction_sets()
        }
    return {kernel: jax.jit({"xla": xla, "pallas": pallas}[kernel].draw)}


def check(kernel, inputs, settings):
    with pallas.interpreter("plain") if kernel == "pallas" else contextlib.nullcontext():
        results = {way: kernel_reference.named(draw(inputs)) for way, draw in draws_of(kernel).items()}
    kernel_reference.assert_as_the_reference(inputs, settings, results, TOLERANCES)
    outputs = next(iter(results.values()))
    if inputs.with_kept:
        assert_as_float64(inputs, settings, outputs)
    return outputs


def assert_as_float64(inputs, settings, outputs):
    temperatures, decided = outputs.get("temperature", inputs.filters.temperature).tolist(), 0
    for r, own in enumerate(each_row(settings)):
        if inputs.filters.is_random[r]:
            with contextlib.suppress(float64_filters.CloseCallError):
                ids = float64_filters.kept(inputs.logits.values[r, : inputs.vocab_size], own, temperatures[r])
                assert np.flatnonzero(outputs["kept"][r]).tolist() == ids, (r, own)
                decided += 1
    assert decided > len(temperatures) / 2


def filled(firsts):
    """`ROWS` rows, which take some beginnings in turn."""
    return tuple(itertools.islice(itertools.cycle(firsts), ROWS))


PAIRS = list(itertools.permutations(EVERY_FORM, 2))
BEGINNINGS = {
    "pairs": filled([*PAIRS, *[()] * 10]),
    "pairs after the temperature": filled([("temperature", *pair) for pair in PAIRS]),
    "the usual four": filled(itertools.permutations(USUAL)),
    "with typical": filled(itertools.permutations((*USUAL, "typical"))),
    "with xtc": filled(itertools.permutations((*USUAL, "xtc"))),
    "random": filled([()]),
}


@each_kernel
@each_depth
@pytest.mark.parametrize("name", BEGINNINGS)
def test_rows_with_their_own_orders_share_a_call(kernel, reports, name):
    check(kernel, *random_call(len(name), 301, EVERY_FORM, BEGINNINGS[name], reports=reports))


@each_kernel
@pytest.mark.parametrize("seed", [0, 1])
def test_a_set_that_does_not_fit_has_its_mass_in_the_given_logits(kernel, seed):
    """The mask and the edit leave tokens that lie far below the greatest of the given logits."""
    inputs, settings = random_call(seed, 301, USUAL, filled([()]), reports=True)
    rng, values = np.random.default_rng(seed), inputs.logits.values.copy()
    values[::4, 0] = 200
    mask = rng.integers(2**30, size=(ROWS, 10), dtype=np.int32) * 2 | 2
    ids, amounts = (
        IdLists.of(rng.integers(301, size=(ROWS, 9), dtype=np.int32)),
        np.ones((ROWS, 1), np.float32),
    )
    edits = (
        Edit(Operation.ADD, ids, rng.random(ROWS) < 0.5, amounts),
        Edit(Operation.FORCE, ids, np.arange(ROWS) % 7 == 0, amounts),
    )
    inputs = inputs.replace(
        logits=EditedLogits(values, mask, edits), max_kept=5, with_kept=False, ranking=None
    )
    outputs = check(kernel, inputs, settings)
    assert 0.2 < (outputs["kept_ids"] == -2).mean() < 0.9 and (outputs["kept_logmass"] < -100).any()


@each_kernel
def test_a_depth_may_have_any_limits(kernel):
    names = ("temperature", *ALL_LIMITS)
    firsts = filled([first for x in ALL_LIMITS for first in ((x, "temperature"), ("temperature", x))])
    check(kernel, *random_call(0, 77, names, firsts, reports=True, is_dynamic=False))


@each_kernel
@pytest.mark.parametrize(
    ("names", "size", "options"),
    [
        pytest.param(("top_k", "top_p", "min_p", "temperature"), 9001, {}, id="llama.cpp"),
        pytest.param(("temperature", "top_p", "top_k", "min_p"), 17, {"source": "vllm_words"}, id="SGLang"),
        pytest.param(("top_p", "temperature"), 1025, {"reports": True, "dtype": jnp.bfloat16}, id="MaxText"),
        pytest.param(
            ("xtc", "top_k", "temperature", "typical", "top_p"), 129, {"source": "uniform"}, id="odd"
        ),
    ],
)
def test_a_whole_call_may_have_one_order(kernel, names, size, options):
    inputs, settings = random_call(0, size, names, filled([names]), is_dynamic=False, **options)
    assert inputs.filters.order is None
    check(kernel, inputs, settings)


@each_kernel
def test_long_rows_may_have_their_own_orders(kernel):
    check(kernel, *random_call(0, 17001, USUAL, tuple(itertools.permutations(USUAL)) * 2, is_dynamic=False))


def test_the_order_changes_what_these_cases_keep():
    inputs, settings = random_call(0, 301, EVERY_FORM, BEGINNINGS["the usual four"])
    differs = [
        len(Reference(**own).kept(row)) != len(Reference(**own | {"order": EVERY_FORM}).kept(row))
        for row, own in zip(inputs.logits.values[:, :301], each_row(settings), strict=True)
    ]
    assert np.mean(differs) > 0.25
