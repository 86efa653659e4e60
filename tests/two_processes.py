"""One of two processes that share a vocabulary: `python -m tests.two_processes PORT INDEX`."""

import json
import sys

import jax
import numpy as np

import jaxsample as js
from tests import collectives, compiling

CONFIG = js.SamplerConfig(
    vocab_size=398, max_model_len=16, vocab_axis="v", pin={"all", "dry", "xtc", "mirostat"}
)
PARAMS = [
    js.SamplingParams(temperature=0),
    js.SamplingParams(seed=1, top_p=0.6),
    js.SamplingParams(seed=2, top_k=20),
    js.SamplingParams(seed=3, top_k=100, top_p=0.9),
]
LOGITS = np.random.default_rng(0).normal(size=(4, 4, 400)).astype(np.float32)


def main(port, index):
    """Prints this process's tokens, and the collectives of its step."""
    jax.config.update("jax_num_cpu_devices", 2)
    compiling.spend_little_effort()
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((2, 2), ("v", "d"))  # Each process has half of every row.
    sharding, tokens = jax.NamedSharding(mesh, jax.P("d", "v")), []
    with jax.set_mesh(mesh):
        state, step = js.init_state(CONFIG, len(PARAMS)), jax.jit(js.step, donate_argnums=0)
        for slot, params in enumerate(PARAMS):
            state = js.admit(state, slot, params, [1])
        for logits in LOGITS:
            sharded = jax.make_array_from_callback(logits.shape, sharding, logits.__getitem__)
            state, result = step(state, sharded)
            tokens.append(result.tokens.tolist())
        names = collectives.names(step.lower(state, sharded).compile().as_text())
    print(json.dumps([tokens, names]))


if __name__ == "__main__":
    main(*sys.argv[1:])
