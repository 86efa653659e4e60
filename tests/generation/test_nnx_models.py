"""NNX modules under the protocol. They stand apart, since NNX does not import on the newest JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsample as js
from tests.generation.test_protocol import CONFIG, checked, generated, rolled, searched


class OwnCache(nnx.Module):
    sampler_config, tokenizer = CONFIG, None

    def __init__(self):
        self.total = nnx.Cache(jnp.zeros((), jnp.int32))

    def init_cache(self, rows, length):
        return ()

    def __call__(self, cache, tokens, positions):
        self.total[...] += tokens.sum()
        return jax.nn.one_hot((tokens + self.total[...]) % 6, 6), cache


class MakesOwnCache(OwnCache):
    def __call__(self, cache, tokens, positions):
        self.keys = nnx.Cache(tokens)
        return jax.nn.one_hot(tokens, 6), cache


class OwnPosition(OwnCache):
    def __call__(self, cache, tokens, positions):
        self.total[...] += tokens.shape[1]
        return jax.nn.one_hot((tokens + self.total[...]) % 6, 6), cache


class DecodingAttention(OwnCache):
    def __init__(self):
        self.attention = nnx.MultiHeadAttention(1, 6, decode=True, rngs=nnx.Rngs(0))

    def init_cache(self, rows, length):
        self.attention.init_cache((rows, length, 6))
        return ()

    def __call__(self, cache, tokens, positions):
        attend = nnx.jit(apply)
        return attend(self.attention, jax.nn.one_hot(tokens[:, :1], 6)).repeat(tokens.shape[1], 1), cache


class OwnReference(OwnCache):
    def __init__(self):
        self.total = nnx.data(jax.new_ref(jnp.zeros((), jnp.int32)))


BROKEN = {
    "its own cache": (OwnCache(), r"remembers is in the cache. A call changes model.total"),
    "makes its own cache": (
        MakesOwnCache(),
        "remembers is in the cache. A call changes the model's attributes",
    ),
    "its own position": (OwnPosition(), "remembers is in the cache"),
    "NNX's own cache": (DecodingAttention(), "remembers is in the cache.*attention.cache"),
    "its own reference": (OwnReference(), "remembers is in the cache"),
}


@pytest.mark.parametrize("run", [generated, searched, rolled, checked])
@pytest.mark.parametrize("name", BROKEN)
def test_a_module_that_keeps_a_state_in_itself_is_refused_with_the_rule(name, run):
    model, rule = BROKEN[name]
    with pytest.raises(js.ParameterError, match=rule) as refusal:
        run(model, [[1, 2, 3], [4, 5]])
    assert refusal.value.parameter == "model"


def apply(layer, x):
    return layer(x)


class Transformed(nnx.Module):
    """A bigram model whose layers run under NNX's transforms, which write the weights back into it."""

    sampler_config, tokenizer = CONFIG, None

    def __init__(self):
        self.layers = nnx.vmap(lambda key: nnx.Linear(6, 6, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 2)
        )
        self.last, self.rngs = nnx.Linear(6, 6, rngs=nnx.Rngs(0)), nnx.Rngs(1)

    def init_cache(self, rows, length):
        return ()

    def __call__(self, cache, tokens, positions):
        self.rngs()
        x = nnx.scan(lambda x, layer: nnx.remat(apply)(layer, x), out_axes=nnx.Carry)(
            jax.nn.one_hot(tokens, 6), self.layers
        )
        x = nnx.vmap(apply, in_axes=(None, 0))(self.last, x)
        return nnx.jit(nnx.remat(apply))(self.last, x), cache


@pytest.mark.slow
@pytest.mark.parametrize("run", [generated, rolled])
def test_weights_that_are_written_back_unchanged_are_no_state(run):
    model, ids = Transformed(), [1, 2]
    following = model((), np.arange(6)[None], None)[0][0].argmax(1).tolist()
    for _ in range(4):
        ids.append(following[ids[-1]])
    assert run(model, [ids[:2]]) == [ids[2:]]
