"""The samplers of three JAX stacks, as contestants."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxsample as js
from benchmarks.peers.sources import source
from benchmarks.timing import Contestant, Peer, jitted
from jaxsample._self_test import peers


def load(stack: Callable[[peers.Find], peers.JaxDraw], cache: Path) -> Peer:
    draw = stack(functools.partial(source, cache))

    def enter(params: js.SamplingParams, buffers: Sequence[jax.Array], graph: bool) -> Contestant | None:
        def function(logits: jax.Array, key: jax.Array) -> jax.Array:
            return draw(logits.astype(jnp.float32), key, params)

        return None if params.min_p else jitted(function, buffers, jax.random.key(0), graph=graph)

    return enter


tpu_inference = functools.partial(load, peers.tpu_inference)
maxtext = functools.partial(load, peers.maxtext)
tunix = functools.partial(load, peers.tunix)
