"""Users' own processors: the forms that they take, their order, and what recompiles."""

import dataclasses
import functools
import logging
import pickle
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.implementations import EACH, preferred

CONFIG = js.SamplerConfig(vocab_size=3)
ROW = [1.0, 2.0, 3.0]


def compiled(lists, config=CONFIG):
    return js.compile_params([js.SamplingParams(temperature=0, logits_processors=x) for x in lists], config)


def arguments(lists, config=CONFIG):
    """Row `i` has the prompt `[2]` and the output `[i % 2] * (i + 1)`. Two more columns are padding."""
    prompt = js.Tokens.from_lists([[2]] * len(lists))
    output = js.Tokens.from_lists([[index % 2] * (index + 1) for index in range(len(lists))])
    return [[*ROW, 9.0, np.nan]] * len(lists), compiled(lists, config), prompt, output


def processed(lists, config=CONFIG):
    rows = np.asarray(js.process(*arguments(lists, config)))
    assert (rows[:, 3:] == -np.inf)[~np.isnan(rows[:, 0])].all()
    return rows[:, :3].tolist()


def signature(batch):
    return jax.tree.structure(batch), [jax.typeof(leaf) for leaf in jax.tree.leaves(batch)]


def double(output, logits):
    return 2 * logits


def add(output, logits, amount=1):
    return logits + amount


def add_up(amounts, output, logits):
    return logits + sum(amounts)


@dataclasses.dataclass(frozen=True)
class Frozen:
    amount: Any

    def __call__(self, output, logits):
        return logits + self.amount

    def method(self, prompt, output, logits):
        return logits + self.amount

    @classmethod
    def of_the_class(cls, output, logits):
        return logits + 1


@flax.struct.dataclass
class Shift:
    amount: Any

    def __call__(self, output, logits):
        return logits + self.amount

    def method(self, prompt, output, logits):
        return logits + self.amount


class Record(NamedTuple):
    amount: float

    def __call__(self, output, logits):
        return logits + self.amount


@dataclasses.dataclass
class Mutable:
    calls: int = 0

    def __call__(self, output, logits):
        self.calls += 1
        return logits + self.calls


class Plain:
    def __call__(self, output, logits):
        return logits


def test_every_form_of_a_pure_function_is_a_processor():
    forms = [
        add,
        lambda output, logits: logits + 1,
        lambda prompt, output, logits, /, *more, amount=1, **others: logits + amount,
        functools.partial(add, amount=jnp.ones(3)),
        functools.partial(add_up, (0.5, 0.5)),
        jax.tree_util.Partial(add, amount=1.0),
        jax.jit(add),
        Frozen(1),
        Frozen(jnp.ones(3)),
        Frozen(1).method,
        Frozen.of_the_class,
        Shift(1.0),
        Shift(np.ones(3)),
        Shift(1.0).method,
        Record(1.0),
        lambda output, logits: (logits + 1).astype(jnp.bfloat16),
        js.chain(),
    ]
    assert processed([[f] for f in forms]) == [[2, 3, 4]] * (len(forms) - 1) + [ROW]


def test_each_row_runs_its_own_list_in_order_on_its_own_history():
    def report(prompt, output, logits):
        return jnp.float32([prompt.ids[0], output.length, jnp.where(output.mask, output.ids, 0).sum()])

    lists = [[add, double], [double, add], [], [report], [report], [Shift(1.0), double, Shift(0.5), add, add]]
    lists += [[js.chain(add, js.chain(double, Shift(3.0))), double]]
    expected = [[4, 6, 8], [3, 5, 7], ROW, [2, 4, 4], [2, 5, 0], [6.5, 8.5, 10.5], [14, 18, 22]]
    for each in (None, "xla"):
        with preferred(each):
            assert processed(lists) == expected


def test_processors_run_after_the_penalties_and_before_the_temperature():
    params = js.SamplingParams(
        temperature=0.5, seed=0, presence_penalty=1, logits_processors=[lambda output, logits: logits**2 + 1]
    )
    rows = js.process([ROW], js.compile_params([params], CONFIG), None, js.Tokens.from_lists([[2]]))
    assert rows.tolist() == [[4, 10, 10]]


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (Mutable(), "mutable.*pytree.*on_host"),
        (Plain(), "mutable"),
        (Mutable().__call__, "mutable"),
        (functools.partial(Plain()), "mutable"),
        (Shift, "is a class"),
        (lambda logits: logits, r"requires \(logits\)"),
        (lambda *args: args[-1], r"requires \(\)"),
        (lambda a, b, c, d: d, r"requires \(a, b, c, d\)"),
        (lambda output, logits, *, amount: logits, "requires.*amount"),
        (max, "no signature"),
        ("double", "callable"),
        (Shift("float32"), "pytree_node=False"),
        (Shift(object()), "pytree_node=False"),
        (Shift(np.int64(2**32 + 1)), "no array can hold"),
    ],
)
def test_what_is_no_processor_is_refused_at_admission(processor, cause):
    for use in (lambda: compiled([[processor]]), lambda: compiled([[js.chain(double, processor)]])):
        with pytest.raises(js.ParameterError, match=cause) as refusal:
            use()
        assert refusal.value.parameter == "logits_processors"


def edits_in_place(output, logits):
    logits[0] = 0


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (edits_in_place, "edits_in_place.*raised TypeError.*on_host"),
        (lambda output, logits: logits if output.length else -logits, "raised TracerBool.*on_host"),
        (lambda output, logits: None, "returned NoneType"),
        (lambda output, logits: logits[None], r"returned float32\[1, 3\]"),
        (lambda output, logits: logits > 0, r"returned bool\[3\]"),
    ],
)
def test_a_processor_that_cannot_be_traced_is_named(processor, cause):
    with pytest.raises(js.ParameterError, match=cause):
        processed([[processor]])


def test_moving_rows_keeps_the_structure_even_among_namesakes():
    first, second, third = (functools.partial(add, amount=amount) for amount in (1, 2, 3))
    batch = compiled([[first], [second, Shift(1.0)], [third]])
    assert signature(compiled([[third, Shift(2.5)], [], [second, first]])) == signature(batch)
    assert "other ones" in compiled([[first]]).why_recompile(compiled([[second]]))["logits_processors"]


def test_new_values_of_a_pytree_and_new_rows_do_not_trace_again():
    traces = []

    @flax.struct.dataclass
    class Scale:
        factor: float

        def __call__(self, output, logits):
            traces.append(None)
            return logits * self.factor

    assert processed([[Scale(2.0)], [double]]) == [[2, 4, 6]] * 2
    traces.clear()
    assert processed([[double], [Scale(np.float64(3)), Scale(jnp.float32(-1))]]) == [[2, 4, 6], [-3, -6, -9]]
    assert not traces


@pytest.mark.parametrize(
    "make", [Frozen, lambda x: Frozen(x).method, lambda x: functools.partial(add, amount=x)], ids=range(3)
)
def test_equal_frozen_processors_share_a_structure_and_others_do_not(make):
    def structure(amount):
        return signature(compiled([[make(amount)]]))

    assert structure(1.0) == structure(1.0)
    assert structure(1.0) != structure(2.0)


def test_a_pytrees_arrays_are_copied_at_admission():
    table = np.ones(3, np.float32)
    logits, batch, prompt, output = arguments([[Shift(table)]])
    table[:] = 0
    assert js.process(logits, batch, prompt, output)[0, :3].tolist() == [2, 3, 4]


PINNED = CONFIG.clone(pin={"on_host"}, processors=[double, [Shift(0.0), Frozen(1).method]])


def test_a_pin_admits_its_processors_with_any_values_in_any_order():
    lists = [[Shift(1), double], [Frozen(1).method, Shift(0.5), js.on_host(double), double], []]
    assert signature(compiled(lists, PINNED)) == signature(compiled([[]] * 3, PINNED))
    assert processed(lists, PINNED) == [[4, 6, 8], [10, 14, 18], ROW]


@pytest.mark.parametrize(
    ("processors", "config", "cause"),
    [
        ([add], PINNED, "'add' is not in the pin"),
        ([Frozen(2).method], PINNED, "not in the pin"),
        ([Shift(np.ones(3))], PINNED, "shapes"),
        ([Shift(0.1)], CONFIG.clone(pin=set(), processors=[Shift(1)]), "dtypes"),
        ([Shift(0.1)], CONFIG.clone(pin=set(), processors=[Shift(np.float16(1))]), "dtypes"),
        ([double] * 6, PINNED, "list of 6.*room for 5"),
        ([double], CONFIG.clone(pin=True), "not in the pin"),
        ([js.on_host(double)], CONFIG.clone(pin=True), 'add "on_host"'),
    ],
)
def test_a_pin_refuses_other_processors(processors, config, cause):
    with pytest.raises(js.ParameterError, match=cause):
        compiled([processors], config)


@pytest.mark.parametrize("name", EACH)
def test_a_host_processor_gets_lists_and_its_own_row_once_and_may_keep_state(name):
    seen, counter = [], Mutable()

    def record(prompt, output, logits):
        seen.append((prompt, output, type(logits), logits.dtype, logits.tolist()))
        logits[output] = -np.inf

    lists = [[js.on_host(counter)], [js.on_host(double), js.on_host(record)], []]
    with preferred(name):
        assert processed(lists) == [[2, 3, 4], [2, -np.inf, 6], ROW]
        assert seen == [([2], [1, 1], np.ndarray, np.float32, [2, 4, 6])]
        assert processed(lists)[0] == [3, 4, 5]


@pytest.mark.parametrize(
    "broken", [lambda output, logits: 1 / 0, lambda output, logits: logits[:2], lambda output, logits: "text"]
)
def test_a_host_processor_that_fails_takes_only_its_own_row(broken, caplog):
    lists = [[js.on_host(broken)], [js.on_host(lambda output, logits: list(-logits))], []]
    with caplog.at_level(logging.ERROR, "jaxsample"):
        out = jax.device_get(js.sample(*arguments(lists)))
    assert (out.tokens.tolist(), out.status.tolist()) == ([0, 0, 2], [js.Status.INVALID_LOGITS, 0, 0])
    assert [record.exc_info is not None for record in caplog.records] == [True]


@pytest.mark.parametrize("library", [js, js.reference])
def test_a_later_processor_cannot_hide_a_failure(library):
    def overwrite(output, logits):
        return np.float32([0, 1, 0])

    broken = js.on_host(lambda output, logits: 1 / 0)
    out = library.sample(*arguments([[broken, overwrite], [broken, js.on_host(overwrite)], [overwrite]]))
    assert (out.tokens.tolist(), out.status.tolist()) == ([0, 0, 1], [js.Status.INVALID_LOGITS] * 2 + [0])


def test_a_new_host_processor_keeps_the_structure():
    assert signature(compiled([[js.on_host(add)], []])) == signature(compiled([[], [js.on_host(Plain())]]))


def test_a_host_processor_survives_pickle():
    copy = pickle.loads(pickle.dumps(js.on_host(double)))
    assert processed([[copy], [], []], PINNED)[0] == [2, 4, 6]


@pytest.mark.parametrize("function", [None, Plain, lambda logits: logits])
def test_on_host_refuses_what_is_no_processor(function):
    with pytest.raises(js.ParameterError, match="logits_processors"):
        js.on_host(function)
