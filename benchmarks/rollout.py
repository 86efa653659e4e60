"""Times what stop strings add to the sampler's time in a step of `rollout`, against the target."""

import argparse
from pathlib import Path

import flax.struct
import jax
import jax.numpy as jnp

import jaxsample as js
from benchmarks.logits import real_rows
from benchmarks.timing import Clock, Contestant, jitted
from benchmarks.training import measure, print_target
from jaxsample.demo.loading import DEFAULT_MODEL

ROWS, STEPS, VOCAB_SIZE = 64, 64, 49152
STOPS = ["</answer>", "</tool_call>"]
REQUESTS = {
    "top_p=0.95, with statistics and kept ids": ({"top_p": 0.95}, {"stats": True, "max_kept": 64}),
    "temperature alone": ({}, {}),
}


@flax.struct.dataclass
class Recorded:
    """A model that takes no time, as it gives the same real logits at each step."""

    logits: jax.Array
    sampler_config = js.SamplerConfig(vocab_size=VOCAB_SIZE)
    tokenizer = None

    def init_cache(self, rows: int, length: int) -> tuple[()]:
        return ()

    def __call__(self, cache: tuple[()], tokens: jax.Array, _: jax.Array) -> tuple[jax.Array, tuple[()]]:
        return jnp.broadcast_to(self.logits[:, None], (*tokens.shape, VOCAB_SIZE)), cache


def rolling(logits: jax.Array, batch: js.Batch) -> Contestant:
    def run(logits: jax.Array, prompts: js.Tokens, batch: js.Batch) -> js.Rollout:
        return js.rollout(Recorded(logits), prompts, batch, STEPS)

    contestant = jitted(run, [logits], js.Tokens.from_lists([[1000]] * ROWS), batch, graph=False)
    assert (contestant.call(0).output.length == STEPS).all(), "A row that stops early saves time."
    contestant.joined = STEPS
    return contestant


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rollout", description=__doc__)
    cache = Path.home() / ".cache/jaxsample/benchmarks"
    parser.add_argument("--cache", type=Path, default=cache, help="for the logits")
    logits, tokenizer = (
        jnp.asarray(real_rows(parser.parse_args().cache)[:ROWS]),
        js.load_tokenizer(DEFAULT_MODEL),
    )
    print(f"One step of {ROWS} rows of {VOCAB_SIZE} real logits, on {jax.devices()[0].device_kind}.")
    for name, (settings, recorded) in REQUESTS.items():
        config, request = (
            Recorded.sampler_config.clone(**recorded),
            js.SamplingParams(n=ROWS, seed=0, **settings),
        )
        plain, stopping = (
            rolling(logits, js.compile_params(own.children(), config, tokenizer=tokenizer))
            for own in (request, request.clone(stop=STOPS))
        )
        clock = Clock(rounds=9, turn_seconds=0.1, budget_seconds=0, graph=False)
        measure({name: plain, "the same with two stop strings": stopping}, clock)
        print_target("the share that stop strings add", stopping.seconds / plain.seconds - 1, "at most", 0.1)


if __name__ == "__main__":
    main()
