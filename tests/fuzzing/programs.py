"""`sample` against the reference, on random requests. The tests take a few seeds, and scripts/fuzz.py many.

Compiling takes the time, so there are few programs, and each serves every seed.
"""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jaxsample as js
from tests.draw import rows
from tests.fuzzing import requests
from tests.fuzzing.requests import one_of
from tests.implementations import preferred
from tests.methods import mixed

ROWS, STEPS, CAPACITY = 32, 2, 600


def assert_same_result(actual, expected):
    """Tokens, statuses, ranks, kept sets and states are exact. Reported floats are close."""
    actual = jax.device_get(actual)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, own), other in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        tolerance = {"logprobs": 1e-5, "stats": 1e-4}.get(path[0].name)
        if own.dtype.kind == "f" and tolerance:
            np.testing.assert_allclose(own, other, tolerance, tolerance, err_msg=str(path), strict=True)
        else:
            np.testing.assert_array_equal(own, other, err_msg=str(path), strict=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """All that is static in a call of `sample`.

    Attributes:
        seeds: How many seeds the tests take.
        groups: The groups of fields that its requests use: "usual", "methods", "lists" and "repeats".
        usual: Which of the usual fields they may set.
        common_ids: Lists and histories take most of their ids from these, which are so few that they meet.
        largest: The greatest logit. Reported floats lose their digits beside a very large one.
    """

    config: js.SamplerConfig
    implementation: str | None = None
    seeds: int = 4
    groups: tuple[str, ...] = ("usual",)
    usual: frozenset[str] = requests.USUAL
    common_ids: tuple[int, ...] = tuple(range(8))
    padding: int = 0
    dtype: type = np.float32
    largest: float = 1e4
    has_mask: bool = False
    has_uniforms: bool = False
    x64: bool = False

    def check(self, seed):
        """Compares some steps of one random batch. Returns the share of the rows that gave a token."""
        rng, statuses = np.random.default_rng(seed), []
        with self.context():
            call = self.random_call(rng)
            for _ in range(STEPS):
                expected = js.reference.sample(**call)
                assert_same_result(self.sample(call), expected)
                statuses.append(expected.status)
                call = _next_call(rng, call, expected)
        return np.mean(np.equal(statuses, js.Status.OK))

    @contextlib.contextmanager
    def context(self):
        promotion = jax.numpy_rank_promotion("raise" if self.x64 else "allow")
        with preferred(self.implementation), jax.enable_x64(self.x64), promotion:
            yield

    @functools.cached_property
    def sample(self):
        """A function of the call's arguments. A config with a `vocab_axis` runs on 2 x 4 devices."""
        if self.config.vocab_axis is None:
            return lambda call: js.sample(**call)
        mesh = jax.make_mesh((2, 4), ("d", "v"), axis_types=(jax.sharding.AxisType.Auto,) * 2)

        def sharded(call):
            specs = {name: P("d", "v") if name == "logits" else P("d") for name in call}
            f = jax.shard_map(lambda call: js.sample(**call), mesh=mesh, in_specs=(specs,), out_specs=P("d"))
            return f(call)

        return jax.jit(sharded)

    def random_call(self, rng):
        """The arguments of `sample`, by name, with NumPy leaves."""
        size = self.config.vocab_size
        shapes = rows.logits(rng, ROWS, size + self.padding)
        params, logits, prompts, outputs = zip(
            *map(self._row, [rng] * ROWS, range(ROWS), shapes), strict=True
        )
        order = rng.permutation(ROWS)
        logits = np.float32(logits)[order]
        logits[rng.integers(ROWS, size=3), [5, size - 1, -1]] = np.nan
        logits[rng.integers(ROWS, size=rng.integers(2))] = -np.inf
        prompt, output = (
            jax.device_get(js.Tokens.from_lists([lists[row] for row in order], CAPACITY))
            for lists in (prompts, outputs)
        )
        wrong_lengths = np.int32(rng.choice([-1, CAPACITY + 1], ROWS))
        batch = js.compile_params([params[row] for row in order], self.config, key=rows.keys(rng, 1)[0])
        call = {
            "logits": logits.astype(self.dtype),
            "batch": jax.device_get(batch),
            "prompt": prompt,
            "output": output.replace(length=np.where(rng.random(ROWS) < 0.02, wrong_lengths, output.length)),
        }
        if self.has_mask:
            words = rng.integers(2**32, size=(rng.integers(1, 4), ROWS, -(-size // 32)), dtype=np.uint32)
            call["grammar_mask"] = np.bitwise_or.reduce(words).view(np.int32)
        if self.has_uniforms:
            call["uniforms"] = np.float32([0, 1, np.nan, *rng.random(ROWS - 3)])
        if {"methods", "lists"} & {*self.groups}:
            call["processor_state"] = _random_state(rng, call)
        return call

    def _row(self, rng, index, logits):
        """A request, its logits, its prompt and its output."""
        size, common = self.config.vocab_size, list(self.common_ids)
        groups = one_of(rng, *([group] for group in self.groups), self.groups)
        loop_ids = rng.permutation([*common, 33, size - 1])[:4].tolist()
        # The first two rows use every field between them, so that unpinned batches have one shape.
        usual = requests.usual_fields(rng, self.config, common, most=index < 2)
        if index < 2:
            names = self.usual if index else self.usual - {"logprob_token_ids", "trace_decode_token_ids"}
        elif "usual" in groups:
            names = requests.some_of(rng, self.usual)
        else:
            names = self.usual & {"logprobs", one_of(rng, "seed", "sample_index")}
        fields = {name: usual[name] for name in sorted(names)}
        fields |= requests.repeat_fields(rng, loop_ids) if "repeats" in groups else {}
        fields |= requests.method_fields(rng) if "methods" in groups else {}
        fields |= requests.list_fields(rng) if "lists" in groups else {}

        logits = logits.clip(-self.largest, self.largest, where=logits > -np.inf, out=logits.copy())
        if "usual" in groups and rng.random() < 0.7:
            logits[common] = logits[:size].max() + rng.normal(size=len(common))
        if "repeats" in groups:
            history = requests.looping_history(rng, loop_ids)
            prompt, output = np.split(history, [rng.integers(len(history) + 1)])
            logits[:], near = -np.inf, [*loop_ids, *range(40)]
            logits[near] = rng.integers(-4, 4, len(near)) / rng.choice([1, 3.3])
            logits[loop_ids] += 5
            logits[rng.random(len(logits)) < rng.choice([0, 0, 0.3, 0.95])] = -np.inf
        else:
            prompt, output = (
                rng.choice(one_of(rng, common[:5], [*common, *range(30)], size), rng.choice(lengths))
                for lengths in ([1, 4, 255, 290], [0, 0, 1, 2, 5, 9, 14, 256, 257, CAPACITY])
            )
            logits[rng.random(len(logits)) < rng.choice([0, 0.02])] = -np.inf
        return None if index == 2 else requests.request_of(fields), logits, prompt, output


def _random_state(rng, call):
    """States that have seen each row's output, with any value of mirostat's mu."""

    def random(leaf):
        return np.float32(rng.uniform(0, 16, leaf.shape)) if leaf.dtype.kind == "f" else leaf

    first_row = js.reference.sample(**jax.tree.map(lambda leaf: leaf[:1], call)).processor_state
    values = jax.tree.map(lambda leaf: random(leaf.repeat(ROWS, 0)), first_row.values)
    return js.ProcessorState(call["output"].length, values)


def _next_call(rng, call, result):
    """The call after this result, with slightly different logits."""
    ids, length = call["output"].ids.copy(), call["output"].length
    grows = (result.status == js.Status.OK) & (length >= 0) & (length < CAPACITY)
    ids[grows, length[grows]] = result.tokens[grows]
    logits = call["logits"].copy()
    logits[:, :40] = rng.permuted(logits[:, :40], axis=1)
    call = call | {"logits": logits, "output": js.Tokens(ids, length + grows)}
    return call | ({"processor_state": result.processor_state} if "processor_state" in call else {})


def config(vocab_size, **settings):
    usual = {"eos_token_ids": [0], "thinking": requests.MARKERS, "max_logprobs": -1}
    return js.SamplerConfig(vocab_size=vocab_size, **usual | settings)


def watermark(**settings):
    return js.WatermarkConfig(2**63 + 5, **settings)


FULL_PIN = {
    "pin": {"all", "on_host", "trace_replay", "no_repeat_ngram", "dry", "filter_order", *mixed.PIN},
    "processors": requests.OWN_PROCESSORS,
    "max_model_len": CAPACITY,
    "max_logprobs": 5,
}
FULL = {"seeds": 16, "groups": ("usual", "methods", "repeats"), "padding": 60, "largest": 1e30}

PROGRAMS = {
    "unpinned": Program(
        config(
            300,
            logprobs_mode="processed_logits",
            noise="vllm",
            masked_token_ids=[6, 200],
            watermark=watermark(context_width=1, deduplicate_contexts_max_history=3, enforce=True),
        ),
        dtype=jnp.bfloat16,
        has_mask=True,
    ),
    "unpinned-xla-x64": Program(
        config(
            1000,
            logprobs_mode="raw_logits",
            watermark=watermark(algorithm="dual_key_gumbel", alpha=0.5, context_width=3),
        ),
        "xla",
        padding=152,
        has_mask=True,
        x64=True,
    ),
    "uniforms": Program(
        config(2048, pin={"frequency_penalty", "logprobs"}),
        usual=requests.DRAW | {"frequency_penalty", "logprobs", "structured_outputs"},
        dtype=np.float16,
        has_uniforms=True,
    ),
    "full": Program(
        config(
            2500,
            **FULL_PIN,
            masked_token_ids=[6],
            watermark=watermark(
                algorithm="dual_key_gumbel",
                alpha=0.4,
                context_width=2,
                deduplicate_contexts="all",
                deduplicate_contexts_max_history=20,
            ),
        ),
        **FULL,
        has_mask=True,
    ),
    "full-xla": Program(
        config(2500, **FULL_PIN, noise="vllm", logprobs_mode="processed_logprobs", stats=True, max_kept=20),
        "xla",
        **FULL,
    ),
    "methods": Program(
        config(
            300,
            pin={"logprobs", "filter_order", *mixed.PIN},
            processors=mixed.PROCESSORS,
            max_logprobs=3,
            logprobs_mode="processed_logprobs",
            stats=True,
            max_kept=20,
        ),
        seeds=6,
        groups=("methods", "lists"),
        usual=requests.DRAW | {"logprobs"},
        largest=3.3e38,
    ),
    # Four shards of 1,126 columns: none but the first begins with a block, and the last ends in padding.
    "sharded": Program(
        config(
            4500,
            **FULL_PIN | {"pin": {"all", "trace_replay", "no_repeat_ngram", "dry"}},
            vocab_axis="v",
            logprobs_mode="processed_logprobs",
            watermark=watermark(context_width=2),
        ),
        seeds=8,
        groups=("usual", "repeats"),
        common_ids=(*range(5), 1125, 1126, 1151, 1152, 2251, 2252, 3377, 3378),
        padding=4,
        has_mask=True,
    ),
    "sharded-methods": Program(
        config(32660, pin={"filter_order", *mixed.PIN}, vocab_axis="v"),
        seeds=2,
        groups=("methods",),
        usual=requests.DRAW,
        padding=4,
        largest=3.3e38,
    ),
}
