"""From logits to token, the program holds only operations that every backend rounds alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import jaxsample as js
from jaxsample._core.arithmetic import flush, multiply
from tests.implementations import preferred

EXEMPT_SCOPES = {"status", "logprobs", "filter"}

# What may be done with floats, besides adding and multiplying. A compiler can see through the first kind.
MOVES = {
    *(
        "broadcast_in_dim",
        "reshape",
        "squeeze",
        "transpose",
        "slice",
        "dynamic_slice",
        "concatenate",
        "stack",
    ),
    *("unstack", "split", "pad", "gather", "scatter", "dynamic_update_slice", "copy", "stop_gradient"),
    *("optimization_barrier", "convert_element_type", "neg", "abs", "tile"),
}
CHOICES = {
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "select_n", "min", "max", "reduce_min", "reduce_max"),
    *("argmax", "argmin", "top_k", "sort", "bitcast_convert_type"),
}

# What is known of a value. An argument counts as a sum, since the caller may have made it as one.
SUM, PRODUCT, GUARD_MASK, ONE = "sum", "product", "guard mask", "one"


def is_float(variable):
    return jnp.issubdtype(variable.aval.dtype, jnp.floating)


def walk(jaxpr, arguments, found):
    """Adds a jaxpr's faults to `found`, and maps what is known of its inputs to that of its outputs."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(variable):
        if isinstance(variable, core.Literal):
            mark, value = (ONE, 1) if is_float(variable) else (GUARD_MASK, ~1)
            return {mark} if np.all(variable.val == value) else set()
        return known.get(variable, set())

    for equation in jaxpr.eqns:
        if not EXEMPT_SCOPES & {scope.name for scope in equation.source_info.name_stack.stack}:
            results = check(equation, [read(variable) for variable in equation.invars], found)
            known.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def check(equation, inputs, found):
    name, params, marks = equation.primitive.name, equation.params, set().union(*inputs)
    if name == "cond":
        branches = [walk(branch, inputs[1:], found) for branch in params["branches"]]
        return [set().union(*outputs) for outputs in zip(*branches, strict=True)]
    if name == "while":
        split, carry = params["cond_nconsts"], len(equation.outvars)
        walk(params["cond_jaxpr"], inputs[:split] + inputs[-carry:], found)
        return walk_loop(params["body_jaxpr"], inputs[split:], found)
    if name in ("scan", "reduce"):
        return walk_loop(params["jaxpr"], inputs, found)
    if name in ("jit", "custom_jvp_call"):
        return walk(params.get("jaxpr") or params["call_jaxpr"], inputs, found)
    if name == "optimization_barrier":
        return inputs

    if name == "scatter-add" and inputs[2] == {ONE}:  # Counting is exact in any order.
        return [inputs[0]]
    if name == "and" and GUARD_MASK in marks:
        return [set()]
    if PRODUCT in marks and name != "bitcast_convert_type":
        found.add("unguarded product")
    if name in MOVES:
        is_inexact = is_float(equation.outvars[0])
        return [marks if is_inexact else marks - {SUM}] * len(equation.outvars)
    if name in CHOICES:
        return [marks & {PRODUCT}] * len(equation.outvars)
    if name in ("add", "sub", "mul") and equation.outvars[0].aval.dtype == jnp.float32:
        if name != "mul" and SUM in marks:
            found.add("sum of a sum")
        return [{PRODUCT if name == "mul" else SUM}]
    is_random = name.startswith(("random_", "rng_")) and name != "random_unwrap"
    if is_random or any(map(is_float, (*equation.invars, *equation.outvars))):
        found.add(name)
    return [set()] * len(equation.outvars)


def walk_loop(body, inputs, found):
    outputs = walk(body, inputs, found)
    carried = set().union(*outputs) & {SUM, PRODUCT}
    return walk(body, [marks | carried for marks in inputs], found) if carried else outputs


def faults(f, *arguments):
    with preferred("xla"):
        jaxpr, found = jax.make_jaxpr(f)(*arguments).jaxpr, set()
    walk(jaxpr, [{SUM} if is_float(variable) else set() for variable in jaxpr.invars], found)
    return found


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: multiply(x, x) + 1, set()),
        (lambda x: flush(flush(x) + 1) + 2, set()),
        (jax.named_scope("filter")(jnp.exp), set()),
        (jax.named_scope("other")(jnp.exp), {"exp"}),
        (lambda x: x.at[np.zeros(2, int)].add(0.1), {"scatter-add"}),
        (lambda x: x / 3, {"div"}),
        (lambda x: x.sum(), {"reduce_sum"}),
        (lambda x: lax.reduce(flush(x), 0.0, lambda a, b: a + b, [0]), {"sum of a sum"}),
        (lambda x: x.astype(jnp.bfloat16) * 2, {"mul"}),
        (lambda x: x * x + 1, {"unguarded product"}),
        (lambda x: lax.optimization_barrier(jax.jit(jnp.multiply)(x, x)) + 1, {"unguarded product"}),
        (lambda x: (x * x).view(jnp.int32) & ~2, {"unguarded product"}),
        (lambda x: x - 1, {"sum of a sum"}),
        (lambda x: -(flush(x) + 1)[None] - 2, {"sum of a sum"}),
        (lambda x: lax.fori_loop(0, 3, lambda _, y: y + 1, flush(x)), {"sum of a sum"}),
        (lambda x: lax.while_loop(lambda y: y[0] < 9, lambda y: y + 1, flush(x)), {"sum of a sum"}),
        (lambda x: lax.platform_dependent(x, tpu=jnp.log, default=jnp.abs), {"log"}),
        (lambda x: jax.random.bits(jax.random.key(0)), {"random_seed", "random_bits"}),
    ],
)
def test_the_walk_finds_each_kind_of_fault(f, expected):
    assert faults(f, jnp.ones(4)) == expected


@pytest.mark.parametrize(("source", "dtype"), [("key", jnp.bfloat16), ("uniforms", "f2")])
def test_draw_on_every_platform(source, dtype):
    given = {"key": None, "temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.1}
    given |= {"logits": jnp.zeros((8, 2**15), dtype), source: jax.random.key(0) if source == "key" else 0.5}
    assert faults(lambda given: js.draw(**given), given) == set()


@pytest.mark.slow
def test_sample_with_every_transform_and_noise():
    watermark = js.WatermarkConfig(1, algorithm="dual_key_gumbel")
    config = js.SamplerConfig(
        vocab_size=1000, pin=True, noise="vllm", watermark=watermark, thinking=js.ThinkingMarkers([1], [2])
    )
    history = js.Tokens.from_lists([[1]], capacity=512)
    batch = js.compile_params([None], config)
    assert faults(js.sample, jnp.zeros((1, 1000)), batch, history, history) == set()
