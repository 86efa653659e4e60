"""No processor runs with stale values: what it holds is frozen, and what it closes over has not changed."""

import collections
import dataclasses
import enum
import functools
import logging
import pathlib
import re
import types
from typing import Any, NamedTuple

import flax.core
import flax.linen
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest

import jaxsample as js
from jaxsample._params.admission import resolve
from jaxsample._stages.custom.checked import with_settled_processors
from jaxsample._stages.custom.user_list import UserProcessors

CONFIG = js.SamplerConfig(vocab_size=3)
OUTPUT = js.Tokens.from_lists([[0]])


def compiled(processor, config=CONFIG):
    return js.compile_params([js.SamplingParams(temperature=0, logits_processors=[processor])], config)


def trace(processor):
    jax.eval_shape(js.process, np.zeros((1, 3), np.float32), compiled(processor), None, OUTPUT)


def read_only(array):
    array.setflags(write=False)
    return array


class Rules:
    def __init__(self):
        self.banned = [2]

    def ban(self, output, logits):
        return ban(self, output, logits)


def ban(rules, output, logits):
    return logits.at[jnp.array(rules.banned)].set(-jnp.inf)


def ignore(value, output, logits):
    return logits


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: Any

    def __call__(self, output, logits):
        return logits


@flax.struct.dataclass
class Node:
    child: Any = None
    static: Any = flax.struct.field(pytree_node=False, default=None)

    def __call__(self, output, logits):
        return logits


@dataclasses.dataclass(frozen=True)
class FrozenState(js.StatefulProcessor):
    value: Any

    def init(self, prompt):
        return 0

    def apply(self, state, key, prompt, output, logits):
        return logits, state


@jax.tree_util.register_pytree_node_class
class Registered:
    def __init__(self, value):
        self.value = value

    def tree_flatten(self):
        return (), (self.value,)

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*static)

    def __call__(self, output, logits):
        return logits


class Pair(NamedTuple):
    value: Any


class Model(pydantic.BaseModel, frozen=True):
    value: Any


@dataclasses.dataclass(unsafe_hash=True)
class Hashable:
    amount: int = 0


def with_a_default_in_its_call(value):
    @flax.struct.dataclass
    class Own:
        def __call__(self, output, logits, value=value):
            return logits

    return Own()


HOLDERS = [
    lambda x: functools.partial(ignore, x),
    lambda x: functools.partial(lambda output, logits, value: logits, value=x),
    lambda x: functools.partial(ignore, (1, Pair(Frozen(Model(value=x))))),
    lambda x: functools.partial(ignore, flax.core.FrozenDict(a=(Pair(x),))),
    lambda x: lambda output, logits, value=x: logits,
    lambda x: jax.jit(lambda output, logits, *, value=x: logits),
    lambda x: jax.tree_util.Partial(Frozen(x).__call__),
    lambda x: Frozen(x),
    lambda x: Frozen(x).__call__,
    lambda x: FrozenState(x),
    lambda x: Node(static=x),
    lambda x: Node({"deep": [Node(static=(x,))]}).__call__,
    Registered,
    with_a_default_in_its_call,
]
MUTABLE = [
    Rules(),
    Rules().ban,
    [2],
    {2},
    {2: 1.0},
    [2].__contains__,
    bytearray(1),
    collections.deque(),
    types.SimpleNamespace(a=1),
    types.MappingProxyType({}),
    Hashable(),
    np.zeros(3),
    read_only(np.zeros(3)[:2]),
    read_only(np.array([None])),
    np.random.default_rng(0),
]
FROZEN = [
    *(None, ..., 1, 1.5, 1j, "a", b"a", range(2), frozenset([1]), object(), enum.Enum("Side", "LEFT").LEFT),
    *(np.float32(1), np.dtype("f"), jnp.float32, jnp, jnp.add, np.exp, jax.nn.relu, max, ignore),
    *(re.compile("a"), pathlib.Path("a"), jax.P("data")),
    *(CONFIG, js.SamplingParams(stop="a", logit_bias={1: 1})),
    *(js.processors.TopK(1), js.chain(functools.partial(ignore, 1)), flax.linen.Dense(2).apply),
]


@pytest.mark.parametrize("holder", HOLDERS, ids=range(len(HOLDERS)))
def test_a_mutable_object_is_refused_at_any_depth_and_a_frozen_one_is_admitted(holder):
    for value in MUTABLE:
        for use in (compiled, js.chain, lambda f: js.init_state(CONFIG.clone(processors=[f]), 1)):
            with pytest.raises(js.ParameterError, match=r"holds a (mutable|writable).*pytree.*frozen value"):
                use(holder(value))
    for value in FROZEN:
        js.chain(holder(value))


def test_a_refusal_says_where_the_object_is():
    with pytest.raises(js.ParameterError, match=r"'ban' holds a mutable Rules at args\[0\],"):
        compiled(functools.partial(ban, Rules()))
    with pytest.raises(js.ParameterError, match=r"'Node' holds a writable array at child\.static\[0\],"):
        compiled(Node(Node(static=(np.zeros(1),))))


def test_a_pytree_may_have_lists_and_writable_arrays_as_its_leaves():
    def add(amounts, output, logits):
        return logits + amounts["a"][0]

    table = np.zeros(3, np.float32)
    for amount in (1, 2):
        table[:] = amount
        batch = compiled(jax.tree_util.Partial(add, {"a": [table]}))
        assert js.process(np.zeros((1, 3)), batch, None, OUTPUT).tolist() == [[amount] * 3]


def test_frozen_values_share_a_program_only_if_they_are_the_same():
    def structures():
        values = [0, 0.0, -0.0, False, np.nan, "0", (), (0,), (0, 0), ((0,), 0), ((0, 0),), Pair(0)]
        values += [read_only(np.zeros(2)), read_only(np.ones(2)), read_only(np.zeros((1, 2)))]
        values += [slice(1), slice(2), flax.core.FrozenDict(a=0), flax.core.FrozenDict(b=0)]
        values += [ignore, ban, Frozen, Frozen(0), Node, "a".upper, "a".lower]
        return [jax.tree.structure(js.chain(functools.partial(ignore, value))) for value in values]

    first, second = structures(), structures()
    assert [[a == b for b in second] for a in first] == np.eye(len(first), dtype=bool).tolist()


def test_a_static_value_that_its_own_equality_passes_over_still_counts():
    @dataclasses.dataclass(frozen=True)
    class Setting:
        amount: float = dataclasses.field(compare=False)

    one, again, other = (jax.tree.structure(compiled(Node(static=Setting(x)))) for x in (1.0, 1.0, 2.0))
    assert one == again and one != other


def test_a_frozen_object_may_hold_its_own_method():
    frozen = Frozen(None)
    object.__setattr__(frozen, "value", frozen.__call__)
    trace(frozen)


@pytest.mark.parametrize("holder", [Node, Frozen])
def test_a_host_processor_cannot_hide_in_a_traced_one(holder):
    with pytest.raises(js.ParameterError, match="holds a host processor"):
        compiled(holder(js.on_host(lambda output, logits: logits)))


NOTEBOOK = """
rules, table, amounts, limit, frozen = Rules(), np.zeros(3), {"a": [0.0]}, 1.0, jnp.zeros(3)
unused = ids = [0]

def helper(logits):
    return logits + limit

def function(output, logits):
    return helper(ban(rules, output, logits)) + table + amounts["a"][0] + frozen + output.ids[0]

@flax.struct.dataclass
class Tree:
    def __call__(self, output, logits):
        return self.run(output, logits)

    def run(self, output, logits):
        return function(output, logits)

class State(js.StatefulProcessor, flax.struct.PyTreeNode):
    def init(self, prompt):
        return 0

    def apply(self, state, key, prompt, output, logits):
        return function(output, logits), state
"""


def notebook(processor):
    scope = dict(globals())
    exec(NOTEBOOK, scope)
    processor = eval(processor, scope)
    jax.eval_shape(js.process, np.zeros((1, 3), np.float32), compiled(processor), OUTPUT, OUTPUT)
    return processor, scope


@pytest.mark.parametrize("form", ["function", "js.chain(jax.jit(function))", "Tree()", "State()"])
def test_a_processor_is_refused_while_a_variable_that_it_reads_is_not_what_was_traced(form):
    processor, scope = notebook(form)
    changes = [
        ("rules.banned", "rules.banned = [1, 2]", "rules = Rules()"),
        ("rules.banned", "rules.banned.append(1)", "rules.banned.pop()"),
        ("table", "table[1] = 1", "table = np.zeros(3)"),
        ("amounts", "amounts['a'][0] = 1.0", "amounts['a'] = [0.0]"),
        ("limit", "limit = 2.0", "limit = 1.0"),
        ("frozen", "old, frozen = frozen, frozen + 1", "frozen = old"),
        ("helper", "old, helper = helper, lambda logits: logits", "helper = old"),
    ]
    for name, change, undo in changes:
        exec(change, scope)
        with pytest.raises(js.ParameterError, match=f"reads {name}.*, which has changed.*pytree"):
            compiled(processor)
        exec(f"{undo}; unused = ids = [1]; rules.other = 1", scope)
        compiled(processor)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_new_closure_needs_a_new_array_where_jax_remembers_its_conversion(dtype):
    tables = {"own": np.zeros(3, dtype)}
    trace(lambda output, logits: logits + tables["own"])
    tables["own"] += 1
    with pytest.raises(js.ParameterError, match=r"reads tables\['own'\], which has changed.*a copy"):
        compiled(lambda output, logits: logits + tables["own"])
    tables["own"] = tables["own"].copy()
    trace(lambda output, logits: logits + tables["own"])


def test_a_model_that_is_closed_over_may_not_get_new_weights():
    model = jax.tree_util.Partial(jnp.add, weights := np.zeros(3, np.float32))
    trace(processor := lambda output, logits: model(logits))
    weights += 1
    with pytest.raises(js.ParameterError, match="reads model"):
        compiled(processor)


def test_a_request_that_waits_for_a_slot_keeps_the_values_that_it_was_admitted_with():
    rules, biases = Rules(), np.ones(1, np.float32)
    trace(closure := lambda output, logits: ban(rules, output, logits))
    own = [closure, js.processors.LogitBias([0], biases), js.on_host(lambda output, logits: logits)]
    params = with_settled_processors(js.SamplingParams(n=2, logits_processors=own), CONFIG)
    rules.banned, biases[0] = [1], np.nan
    for child in params.children():
        packed = UserProcessors.pack(resolve(child, CONFIG))
        assert [own.runs_on_host for own in packed.signatures] == [False, False, True]
        assert packed.leaves[1][1].tolist() == [1]


def test_a_closure_that_is_defined_again_sees_the_new_value():
    rules = Rules()
    for banned, token in [([2], 1), ([1, 2], 0)]:
        rules.banned = banned
        batch = compiled(lambda output, logits: ban(rules, output, logits))
        assert js.sample([[0.0, 1.0, 2.0]], batch, None, OUTPUT).tokens.tolist() == [token]


def test_what_a_processor_only_records_or_hands_to_a_callback_may_change():
    traces, counts, seen, logger = [], collections.Counter(), [], logging.getLogger("own")

    def counting(output, logits):
        traces.append(logits.shape)
        counts["traces"] += 1
        logger.debug("traced")
        return logits

    def printing(output, logits):
        jax.debug.callback(seen.append, logits)
        return logits

    for _ in range(2):
        trace(js.chain(counting, printing))
        traces.clear()
        counts["others"] += 1
        seen.append(1)
    assert counts["traces"] == 1


class Table:
    def __init__(self):
        self.rows = [1]

    def __getitem__(self, index):
        return self.rows[index]


@pytest.mark.parametrize(
    ("setup", "read", "change"),
    [
        ("x = lambda: 0; x.amount = 1", "x.amount", "x.amount = 2"),
        ("x = collections.deque([1])", "x[0]", "x[0] = 2"),
        ("import array; x = array.array('i', [1])", "x[0]", "x[0] = 2"),
        ("x = collections.UserDict(a=1)", "x['a']", "x['a'] = 2"),
        ("x = collections.UserList([1])", "x[0]", "x[0] = 2"),
        ("x = collections.ChainMap({'a': 1})", "x['a']", "x['a'] = 2"),
        ("x = types.MappingProxyType(inner := {'a': 1})", "x['a']", "inner['a'] = 2"),
        ("from decimal import Decimal; x = Decimal(1)", "float(x)", "x = Decimal(2)"),
        ("x = re.compile('a')", "bool(x.match('a'))", "x = re.compile('b')"),
        ("x = Table()", "x[0]", "x.rows[0] = 2"),
        ("x = Rules()", "getattr(x, 'banned', [0])[0]", "x.banned = [1]"),
    ],
)
def test_a_change_is_seen_however_the_value_is_kept(setup, read, change):
    scope = dict(globals())
    exec(f"{setup}\ndef processor(output, logits): return logits + {read}", scope)
    trace(scope["processor"])
    compiled(scope["processor"])
    exec(change, scope)
    with pytest.raises(js.ParameterError, match=r"reads x.*, which has changed"):
        compiled(scope["processor"])
