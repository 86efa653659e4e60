"""Classes with the same fields run their own code, though JAX compares their tree structures as equal."""

import collections
import dataclasses
import itertools
import pickle
from typing import Any

import flax.serialization
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._core.pytrees import classes_in, jit_by_class
from jaxsample.processors import FrequencyPenalty, MinP, PresencePenalty, Temperature, TopK, TopP
from tests.generation.toy import Toy, toy

CONFIG = js.SamplerConfig(vocab_size=8)
OUTPUT = js.Tokens.from_lists([[1]])


def cell(token):
    """A new class of one name at each call, as when a notebook's cell is edited and run again."""

    @flax.struct.dataclass
    class Boost:
        amount: float

        def __call__(self, output, logits):
            return logits.at[token].add(self.amount)

    return Boost(5.0)


@flax.struct.dataclass
class Outer:
    inner: Any

    def __call__(self, output, logits):
        return self.inner["only"](output, logits)


WRAPPERS = {
    "plain": lambda processor: processor,
    "nested": lambda processor: Outer({"only": processor}),
    "method": lambda processor: processor.__call__,
    "chain": js.chain,
}


def compiled(lists, config=CONFIG):
    return js.compile_params([js.SamplingParams(temperature=0, logits_processors=x) for x in lists], config)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_redefined_class_has_a_structure_of_its_own(wrap):
    old, new = wrap(cell(1)), wrap(cell(2))
    assert jax.tree.structure(compiled([[old]])) != jax.tree.structure(compiled([[new]]))
    assert jax.tree.structure(js.chain(old)) != jax.tree.structure(js.chain(new))
    assert list(compiled([[old]]).why_recompile(compiled([[new]]))) == ["logits_processors"]
    with pytest.raises(js.ParameterError, match="is not in the pin"):
        compiled([[new]], CONFIG.clone(pin=set(), processors=[old]))


def test_a_redefined_class_runs_its_own_code():
    for token in (1, 2, 3):
        assert js.sample(np.zeros((1, 8)), compiled([[cell(token)]]), None, OUTPUT).tokens.tolist() == [token]


def test_a_pin_keeps_alike_built_ins_apart():
    config = CONFIG.clone(pin=set(), processors=[TopK(5), Temperature(0.7)])
    logits = np.float32([np.arange(8)])
    processed = js.reference.process(logits, compiled([[Temperature(2)]], config))
    np.testing.assert_allclose(processed, logits / 2, rtol=1e-6)


def test_built_ins_differ_in_a_callers_own_jit():
    kinds = (Temperature, MinP, TopK, TopP, FrequencyPenalty, PresencePenalty)
    for a, b in itertools.combinations(kinds, 2):
        assert jax.tree.structure(a(1.0)) != jax.tree.structure(b(1.0))


def test_built_ins_still_act_as_flax_dataclasses():
    state = flax.serialization.to_state_dict(TopK(3).replace(top_k=4))
    assert flax.serialization.from_state_dict(TopK(0), state) == TopK(4)


def test_the_classes_of_static_values_count():
    @flax.struct.dataclass
    class Holder:
        value: Any = flax.struct.field(pytree_node=False)

    values = (1, 1.0, True, (1,), collections.namedtuple("A", "x")(1), collections.namedtuple("A", "x")(1))
    assert len({classes_in(Holder(value)) for value in values}) == len(values)


@pytest.mark.slow
def test_our_jit_traces_each_class_and_returns_it():
    call = jit_by_class()(lambda boost, logits: (boost, boost(None, logits).argmax()))
    for token in range(40):
        boost = cell(token % 8)
        returned, best = call(boost, jnp.zeros(8))
        assert type(returned) is type(boost) and best == token % 8


@dataclasses.dataclass(frozen=True)
class Ban:
    ids: jax.Array

    def __call__(self, output, logits):
        return logits.at[self.ids].set(-jnp.inf)


def test_an_unpickled_processor_is_not_known_by_an_old_address():
    original = js.chain(Ban(jnp.array([1])))
    assert jax.tree.structure(pickle.loads(pickle.dumps(original))) != jax.tree.structure(original)


@pytest.mark.slow
def test_generate_and_beam_search_run_each_model_class():
    base = toy(8, max_model_len=16)

    def always(token):
        @flax.struct.dataclass
        class Model(Toy):
            def __call__(self, cache, tokens, positions):
                logits, cache = super().__call__(cache, tokens, positions)
                return logits.at[..., token].add(100), cache

        return Model(base.by_token, base.by_hash, base.sampler_config)

    for token in range(3):
        (result,) = js.generate(always(token), [1, 2], js.SamplingParams(temperature=0, max_tokens=2))
        (beams,) = js.beam_search(always(token), [1, 2], js.BeamSearchParams(beam_width=1, max_tokens=2))
        assert result.outputs[0].token_ids == beams.outputs[0].token_ids == [token] * 2


def added(*processors):
    requests = [js.SamplingParams(seed=0, logits_processors=[processor]) for processor in processors]
    output = js.Tokens.from_lists([[1]] * len(requests))
    return js.process(
        np.zeros((len(requests), 8), np.float32), js.compile_params(requests, CONFIG), output=output
    )[:, 0].tolist()


def test_frozen_dataclasses_are_told_apart_by_attributes_that_are_no_fields():
    @dataclasses.dataclass(frozen=True)
    class Shift:
        given: dataclasses.InitVar[float]

        def __post_init__(self, given):
            object.__setattr__(self, "amount", given)

        def __call__(self, output, logits):
            return logits + self.amount

    assert added(Shift(1.0), Shift(2.0)) == [1, 2]


def test_a_key_that_is_taken_by_position_is_refused():
    with pytest.raises(js.ParameterError, match="with the star"):
        added(lambda output, logits, key: logits)
