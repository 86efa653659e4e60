"""Processors that a body names, and built-in ones in stored JSON."""

import json
import math
from typing import Annotated, Literal

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest

import jaxsample as js
from jaxsample import processors
from tests.released import client, client_0_2


@flax.struct.dataclass
class Boost:
    token: int
    amount: float = 1.0

    def __call__(self, output, logits):
        return logits.at[self.token].add(self.amount)


@flax.struct.dataclass
class Ban:
    ids: jax.Array

    def __call__(self, output, logits):
        return logits.at[self.ids].set(-jnp.inf)


def halve(output, logits):
    return logits / 2


def nudge(amount: Annotated[float, pydantic.Field(le=10)], way: Literal["up", "down"] = "up", token=0):
    if token == 13:
        raise KeyError("unlucky")
    return Boost(token, amount if way == "up" else -amount)


OFFERED = {
    "boost": Boost,
    "ban": Ban,
    "halve": halve,
    "nudge": nudge,
    "top_p": processors.TopP,
    "dry": processors.DRY.of,
    "bias": processors.LogitBias,
}


def read(*entries):
    text = json.dumps({"temperature": 0, "logits_processors": entries})
    return js.SamplingParams.from_request(text, processors=OFFERED)


def call(name, **args):
    return {"name": name, "args": args}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (call("boost", token="5", amount=2), Boost(5, 2.0)),
        (call("boost", token=5.0), Boost(5)),
        (call("ban", ids=[1, 2]), Ban(np.array([1, 2]))),
        ({"name": "halve"}, halve),
        (call("nudge", amount=3, way="down", token=4), Boost(4, -3.0)),
        (call("dry", multiplier=1, breakers=[[3]]), processors.DRY.of(1.0, breakers=[[3]])),
        (call("bias", ids=[1, 2], biases=[1, "-inf"]), processors.LogitBias([1, 2], [1, -math.inf])),
    ],
)
def test_an_entry_gives_this_processor(entry, expected):
    assert read(entry) == js.SamplingParams(temperature=0, logits_processors=[expected])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("os.system", "must be a list like"),
        ({"qualname": "os.system"}, "must be a list like"),
        ({"name": "boost", "kwargs": {"token": 1}}, "must be a list like"),
        ({"name": "boost", "args": [5]}, "must be a list like"),
        (call("os.system"), "Choose from boost, ban"),
        (call("TopK", top_k=1), "Choose from"),
        (call("boost"), "lacks the argument token"),
        (call("boost", token=1, size=2), "unknown argument 'size'"),
        (call("boost", token=1.5), "wrong token"),
        (call("boost", token=True), "wrong token"),
        (call("boost", token=1, amount=math.nan), "wrong amount"),
        (call("boost", token=1, amount="inf"), "wrong amount"),
        (call("ban", ids=[[1], [2, 3]]), "rectangular"),
        (call("ban", ids="all"), "wrong ids"),
        (call("ban", ids=[math.nan]), "wrong ids"),
        (call("ban", ids=[2**70]), "64 bits"),
        (call("ban", ids={"dtype": "object", "values": [1]}), "wrong ids"),
        (call("halve", by=3), "takes none"),
        (call("nudge", amount=11), "less than or equal to 10"),
        (call("nudge", amount=1, way="left"), "wrong way"),
        (call("nudge", amount=1, token={"a": 1}), "wrong token"),
        (call("nudge", amount=1, token=13), "refused by nudge: 'unlucky'"),
    ],
)
def test_a_wrong_entry_is_refused(entry, words):
    with pytest.raises(js.ParameterError, match=words) as refusal:
        read(entry)
    assert refusal.value.parameter == "logits_processors"


def test_a_body_names_few_processors_and_only_if_some_are_offered():
    with pytest.raises(js.ParameterError, match="over the limit of 32"):
        read(*[call("halve")] * 33)
    with pytest.raises(js.ParameterError, match="offers none"):
        js.SamplingParams.from_request({"logits_processors": [call("TopK", top_k=1)]})
    assert js.SamplingParams.from_request({"logits_processors": []}) == js.SamplingParams()


@pytest.mark.slow
def test_named_processors_fit_a_pin_and_take_effect():
    examples = [Boost(0, 0.0), Ban(jnp.zeros(2, jnp.int32)), processors.TopP(0.5)]
    config = js.SamplerConfig(vocab_size=4, pin={"logits_processors"}, processors=examples)
    entries = [call("boost", token=3, amount=9), call("ban", ids=[0, 1]), call("top_p", top_p=1)]
    batch = js.compile_params(list(map(read, entries)), config)
    logits, output = np.tile(np.float32([3, 2, 1, 0]), (3, 1)), js.Tokens.from_lists([[], [], []], capacity=1)
    assert js.sample(logits, batch, output=output).tokens.tolist() == [3, 2, 0]


def test_every_built_in_processor_survives_strict_json_with_its_dtypes():
    given = [
        p for release in (client, client_0_2) for p in release.stored_objects()["built_in"].logits_processors
    ]
    given += [
        processors.LogitBias(jnp.int32([]), jnp.float32([])),
        processors.LogitBias([1, 2], [0.1, -math.inf]),
    ]
    given += [processors.DRY.of(np.float32(0.1), breakers=[[31]]), processors.TopA(0.2)]
    assert {type(processor).__name__ for processor in given} == {*processors.__all__}
    params = js.SamplingParams(logits_processors=given)
    opened = js.SamplingParams.from_json(json.dumps(json.loads(params.to_json()), allow_nan=False))
    assert opened == params != params.clone(logits_processors=given[::-1])
    for old, new in zip(given, opened.logits_processors, strict=True):
        for name, value in vars(old).items():
            assert not getattr(value, "ndim", 0) or getattr(new, name).dtype == value.dtype


def test_the_stored_form_of_processors_is_fixed():
    params = js.SamplingParams(
        logits_processors=[processors.TopK(4), processors.AllowedIds(np.int32([1, 2]))]
    )
    assert json.loads(params.to_json())["logits_processors"] == [
        call("TopK", top_k=4),
        call("AllowedIds", ids={"dtype": "int32", "values": [1, 2]}),
    ]


class TopK(processors.TopK):
    """A user's class with the name of a built-in one."""


@pytest.mark.parametrize(
    "processor",
    [halve, TopK(1), js.chain(processors.TopK(1)), processors.TopP(math.nan), processors.TopK("a")],
)
def test_any_other_processor_is_not_stored(processor):
    with pytest.raises(js.ParameterError, match=r"^logits_processors"):
        js.SamplingParams(logits_processors=[processor]).to_json()


def test_stored_json_names_only_built_in_processors():
    with pytest.raises(js.ParameterError, match="Choose from"):
        js.SamplingParams.from_json({"version": 1, "logits_processors": [call("jaxsample.on_host")]})
