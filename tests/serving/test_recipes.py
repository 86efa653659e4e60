"""Each recipe, called with the shapes, masks, parameter objects and conventions of its stack."""

import dataclasses
from types import SimpleNamespace
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxsample as js
from tests.serving import recipes, traffic

tpu, sglang, maxtext, tunix = map(recipes.load, ["tpu_inference", "sglang_jax", "maxtext", "tunix"])
KEY = np.uint32([3, 4])
LOGITS = np.random.default_rng(0).normal(size=(6, 4, 104)).astype(np.float32) * 2  # Steps, rows, columns.
# Rows 1 to 3 fail: with a NaN, with +inf, and with every token masked.
BROKEN = LOGITS[0].copy()
BROKEN[1, 7], BROKEN[2, 9], BROKEN[3] = np.nan, np.inf, -np.inf
CAUSES = {1: "INVALID_LOGITS", 2: "INVALID_LOGITS", 3: "ALL_MASKED"}


def alone(params, config, prompt, logits):
    """The reference's tokens for one seeded or greedy request, from logits `[steps, V]`."""
    batch, output = js.compile_params([params], config), []
    for row in logits:
        histories = (traffic.history([ids]) for ids in (prompt, output))
        output += js.reference.sample(row[None], batch, *histories).tokens.tolist()
    return output


def only(token):
    """The words of a grammar's mask that allows one token."""
    words = np.zeros(4, np.uint32)
    words[token // 32] = 1 << token % 32
    return words.view(np.int32)


@flax.struct.dataclass
class TpuMetadata:
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    do_sampling: bool = flax.struct.field(pytree_node=False, default=False)


def tpu_mesh_and_logits():
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    padded = np.where(np.arange(104) < 100, LOGITS, np.float32(50))
    return mesh, [jax.device_put(step, NamedSharding(mesh, P("data", "model"))) for step in padded]


@pytest.mark.slow
def test_tpu_inference_sample():
    (mesh, logits), config = tpu_mesh_and_logits(), js.SamplerConfig(vocab_size=100, vocab_axis="model")
    settings = {
        "temperature": np.float32([0.7, -1, 1.5, -1]),
        "top_k": np.int32([5, 0, -1, 0]),
        "top_p": np.float32([1, 1, 0.8, 1]),
    }
    for step in range(6):
        metadata = TpuMetadata(**settings, do_sampling=True)
        tokens, processed = tpu.sample(
            jax.random.key(step), mesh, logits[step], metadata, False, config=config
        )
        params = [
            js.SamplingParams(temperature=max(t, 0), top_k=k, top_p=p)
            for t, k, p in zip(*settings.values(), strict=True)
        ]
        batch = js.compile_params(params, config, key=jax.random.key(step))
        assert tokens.tolist() == js.reference.sample(LOGITS[step], batch, position=0).tokens.tolist()
        assert tokens.is_fully_replicated
        np.testing.assert_allclose(processed, js.reference.process(LOGITS[step], batch), rtol=1e-6)
    tokens, raw = tpu.sample(jax.random.key(0), mesh, logits[0], TpuMetadata(), config=config)
    assert tokens.tolist() == LOGITS[0, :, :100].argmax(-1).tolist()
    np.testing.assert_array_equal(raw, logits[0])


@dataclasses.dataclass
class VllmParams:
    """As vLLM's input processor leaves them: the bad words and the EOS id are in private fields."""

    temperature: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    max_tokens: int = 16
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprob_token_ids: list | None = None
    stop: list = dataclasses.field(default_factory=list)
    structured_outputs: Any = None
    allowed_token_ids: list | None = None
    bad_words: list = dataclasses.field(default_factory=list)
    _bad_words_token_ids: list | None = None
    _eos_token_id: int | None = None

    bad_words_token_ids = property(lambda self: self._bad_words_token_ids)
    eos_token_id = property(lambda self: self._eos_token_id)
    num_logprobs = property(lambda self: self.logprobs)


TPU_CONFIG = tpu.sampler_config(
    SimpleNamespace(
        try_get_generation_config=dict,
        get_vocab_size=lambda: 100,
        max_model_len=40,
        max_logprobs=3,
        logprobs_mode="raw_logprobs",
    ),
    "model",
).clone(pin={"penalties", "bad_words", "logprobs"})


class TpuRunner:
    """The runner's and the scheduler's side, with two data-parallel ranks of two rows each."""

    max_num_reqs, dp_size, model_config = 4, 2, SimpleNamespace(seed=0)
    speculative_config = SimpleNamespace(num_speculative_tokens=2)
    enable_continue_decode = False

    def __init__(self, **params):
        self.requests = {
            req_id: SimpleNamespace(
                sampling_params=given,
                prompt_token_ids=[1],
                output_token_ids=[],
                num_computed_tokens=0,
                num_tokens=1,
            )
            for req_id, given in params.items()
        }
        self.sampler = tpu.PoolSampler(self, TPU_CONFIG)
        self.update(new=list(params))

    def update(self, new=(), resumed=(), preempted=()):
        self.sampler.update(
            SimpleNamespace(
                scheduled_new_reqs=[SimpleNamespace(req_id=req_id) for req_id in new],
                scheduled_cached_reqs=SimpleNamespace(resumed_req_ids=set(resumed)),
                finished_req_ids=set(),
                preempted_req_ids=set(preempted),
            )
        )

    def sample(self, logits, ranks, masks, chunked=(), drafts=None, metadata=None):
        counts = {req_id: int(req_id not in chunked) for req_id in self.requests}
        state = SimpleNamespace(
            logits=jax.device_put(logits, P("data", "model")),
            req_ids_dp=dict(enumerate(ranks)),
            padded_num_reqs=4,
            input_ids=None,
            spec_decode_metadata=metadata,
            scheduler_output=SimpleNamespace(
                num_scheduled_tokens=counts, scheduled_spec_decode_tokens=drafts or {}
            ),
        )
        grammar_output = SimpleNamespace(
            structured_output_request_ids=list(masks), grammar_bitmask=np.concatenate(list(masks.values()))
        )
        return jax.device_get(self.sampler.sample(state, grammar_output))


def test_tpu_inference_refuses_in_the_front_end_what_the_pool_would():
    def check(**fields):
        tpu.check_request(
            SimpleNamespace(sampling_params=VllmParams(**fields), prompt_token_ids=[1, 2]), TPU_CONFIG
        )

    check(seed=1, stop=["."], bad_words=["x"], _bad_words_token_ids=[[7]], prompt_logprobs=1)
    for name, value in {"allowed_token_ids": [3], "logprobs": 4, "prompt_logprob_token_ids": [[1]]}.items():
        with pytest.raises(js.ParameterError, match=name):
            check(**{name: value})
    assert tpu.sampling_params(VllmParams(_eos_token_id=2)).stop_token_ids == [2]


@pytest.mark.slow
def test_tpu_inference_follows_rows_that_move_are_chunked_are_preempted_and_fail():
    (mesh, _), rows = tpu_mesh_and_logits(), [0, 2, 0, 2, 2, 0]
    fields, banned = {"temperature": 0.9, "seed": 7, "presence_penalty": 2.0}, [[t] for t in range(0, 100, 2)]
    given = VllmParams(**fields, logprobs=1, bad_words=["even"], _bad_words_token_ids=banned)
    with jax.set_mesh(mesh):
        runner = TpuRunner(a=given, z=VllmParams(structured_outputs=object()), b=VllmParams())
        output = runner.requests["a"].output_token_ids
        for step, row in enumerate(rows):
            if step == 3:
                runner.update(preempted=["a"])
                runner.update(resumed=["a"])
            logits, ranks = LOGITS[step].copy(), [["a"], ["z", "b"]][:: 1 if row == 0 else -1]
            logits[3 - row] *= np.nan if step == 5 else 1
            masks = {
                "z": [only(40 + step)],
                "b": [only(step)],
            }  # In the scheduler's order, which is not sorted.
            tokens, logprobs = runner.sample(logits, ranks, masks, chunked=["a"] if step == 0 else [])
            sent = runner.sampler.with_failures(
                recipes.AsyncModelRunnerOutput(SimpleNamespace())
            ).get_output()
            assert sent.sampling_failures == ({"b": "INVALID_LOGITS"} if step == 5 else {})
            assert tokens[2 - row] == 40 + step and (step == 5 or tokens[3 - row] == step)
            if step:
                output.append(int(tokens[row]))
                expected, ids = scipy.special.log_softmax(logits[row, :100]), logprobs.logprob_token_ids
                assert ids[row, :2].tolist() == [output[-1], expected.argmax()] and (ids >= 0).all()
                assert ids[row, 2] not in ids[row, :2]  # So that it cannot overwrite an entry of vLLM's dict.
                np.testing.assert_allclose(logprobs.logprobs[row, :2], expected[ids[row, :2]], rtol=1e-5)
                assert logprobs.selected_token_ranks[row] == (expected >= expected[output[-1]]).sum()
    params = js.SamplingParams(**fields, bad_words_token_ids=banned)
    assert output == alone(params, TPU_CONFIG, [1], LOGITS[range(1, 6), rows[1:]])


@pytest.mark.slow
def test_tpu_inference_verifies_drafts_in_the_runners_flat_layout():
    (mesh, _), logits = tpu_mesh_and_logits(), LOGITS.reshape(24, 104)[:12]  # Six rows a rank.
    best = logits[:, :100].argmax(1).tolist()
    drafts = {"a": [best[0], 99 - best[1]], "b": [best[3]], "c": [5, 6]}
    ranks, greedy = [["a", "b"], ["c"]], VllmParams(temperature=0, logprobs=0)
    metadata = SimpleNamespace(
        draft_lengths_cpu=np.int32([2, 1, 2, 0]),
        req_ids_dp=dict(enumerate(ranks)),
        final_logits_indices=None,
        target_logits_indices=None,
    )
    with jax.set_mesh(mesh):
        runner = TpuRunner(a=greedy, b=greedy, c=greedy)
        runner._extract_draft_token_ids = lambda *_: np.int32(
            [*drafts["a"], best[3], 0, 0, 0, 5, 6, 0, 0, 0, 0]
        )
        masks = {"c": [only(5), only(6), only(7)]}
        tokens, logprobs = runner.sample(logits, ranks, masks, drafts=drafts, metadata=metadata)
        metadata.draft_lengths_cpu = np.zeros(4, np.int32)
        plain_tokens, by_row = runner.sample(logits, ranks, {"c": [only(8)]}, metadata=metadata)
    assert plain_tokens[[6, 7, 14]].tolist() == by_row.logprob_token_ids[:3, 0].tolist() == [*best[:2], 8]
    assert tokens[:8].tolist() == [best[0], best[1], best[3], -1, -1, -1, -1, best[4]]
    assert tokens[8:].tolist() == [5, 6, -1, -1, -1, -1, 7, -1]
    assert logprobs.logprob_token_ids[:, 0].tolist() == tokens.tolist()
    np.testing.assert_allclose(
        logprobs.logprobs[7, 0], scipy.special.log_softmax(logits[4, :100]).max(), rtol=1e-5
    )


@pytest.mark.slow
def test_tpu_inference_drafts_the_tokens_that_the_target_draws():
    mesh, _ = tpu_mesh_and_logits()
    fields = {"a": {"seed": 7, "presence_penalty": 2.0}, "b": {"seed": 8, "temperature": 1.5}}
    logits = LOGITS[[0, 0, 0]] / 4
    logits[:, :, 5] += 5  # So that the penalty on an earlier token or draft matters.

    @jax.jit
    def propose(draw, logits):
        drafts = []
        for step in logits:
            drafts.append(draw(step, drafts))
        return jnp.stack(drafts, axis=1)

    with jax.set_mesh(mesh):
        runner = TpuRunner(**{r: VllmParams(**given) for r, given in fields.items()}, z=VllmParams())
        # The stack precompiles its proposer before any step.
        assert jax.eval_shape(propose, runner.sampler.drafter(), logits).shape == (4, 3)
        masks = {"z": [only(9)]}
        tokens, _ = runner.sample(LOGITS[1], [["z", "a"], ["b"]], masks, chunked=["z"])
        runner.max_num_reqs = 6  # The proposer has three rows a rank, where the step had two.
        drafts = np.asarray(propose(runner.sampler.drafter(), logits[:, [0, 1, 0, 2, 0, 0]]))
    for req_id, row, proposers_row in [("a", 1, 1), ("b", 2, 3)]:
        params, steps = js.SamplingParams(**fields[req_id]), [LOGITS[1, row], *logits[:, row]]
        assert [tokens[row], *drafts[proposers_row]] == alone(params, TPU_CONFIG, [1], steps)
        assert drafts[proposers_row].tolist() != logits[:, row].argmax(1).tolist()
    assert (drafts[[0, 2, 4, 5]] == 0).all()


@flax.struct.dataclass
class TpuAttention:
    input_positions: Any
    seq_lens: Any


class LoopingRunner(TpuRunner):
    """With `continue_decode`. Logits go by position, and the cache holds each row's input and length."""

    enable_continue_decode, static_max_decode_steps, speculative_config = True, 3, None
    scheduler_config = SimpleNamespace(async_scheduling=False)
    vllm_config = SimpleNamespace(aux_output_config=SimpleNamespace(enable_return_routed_experts=False))
    lora_utils = SimpleNamespace(extract_lora_metadata=lambda: None)
    is_first_rank = is_last_rank = True

    def __init__(self, logits, ranks, **params):
        super().__init__(**params)
        self.state_leaves, self.ranks, self.layer_name_to_kvcache_index = logits, ranks, {}
        self.rows = [req_id for rank in ranks for req_id in [*rank, None][:2]]
        self.kv_caches, self.model = np.zeros((4, len(logits), 2), np.int32), self
        self.input_batch = SimpleNamespace(
            req_ids=list(params),
            num_reqs=len(params),
            req_id_to_index={req_id: index for index, req_id in enumerate(params)},
            token_ids_cpu=np.ones((len(params), 8), np.int32),
            num_tokens=np.ones(len(params), np.int32),
            num_tokens_no_spec=np.ones(len(params), np.int32),
        )

    def _prepare_inputs(self, scheduler_output):
        batch, tokens, lengths = self.input_batch, np.zeros(4, np.int32), np.zeros(4, np.int32)
        for req_id, index in batch.req_id_to_index.items():
            row = self.rows.index(req_id)
            lengths[row] = batch.num_tokens[index]
            tokens[row] = batch.token_ids_cpu[index, lengths[row] - 1]
        seq_lens = np.pad(lengths.reshape(2, 2), ((0, 0), (0, 1))).ravel()  # Wider than the step's rows.
        attention = TpuAttention(np.maximum(lengths - 1, 0), seq_lens)
        return tokens, None, attention, *[None] * 5, dict(enumerate(self.ranks)), 2, None, attention

    def step_fn_no_options(self, logits, cache, tokens, attention, _, positions, *rest, **named):
        lengths = attention.seq_lens.reshape(2, 3)[:, :2].ravel()
        cache = cache.at[jnp.arange(4), positions].set(jnp.stack([tokens, lengths], axis=1))
        return cache, positions, None, None

    def compute_logits_fn(self, logits, positions, lora):
        return logits[positions, jnp.arange(4)]


@pytest.mark.slow
def test_tpu_inference_takes_several_steps_in_one_program():
    (mesh, _), logits = tpu_mesh_and_logits(), LOGITS.copy()
    logits[4, 2] = np.nan
    fields = {
        "long": {"seed": 7, "presence_penalty": 2.0, "logprobs": 1},
        "short": {"seed": 8, "max_tokens": 5},
        "broken": {"temperature": 0, "logprobs": 0},
    }
    with jax.set_mesh(mesh):
        params = {req_id: VllmParams(**given) for req_id, given in fields.items()}
        runner = LoopingRunner(logits, [["short"], ["broken", "long"]], **params)
        first, second = runner.sampler.decode(None), runner.sampler.decode(None)
    assert (first.failures_after_tokens, second.failures_after_tokens) == ({}, {"broken": "INVALID_LOGITS"})
    assert second.req_ids == list(fields)
    for index, (req_id, row, count) in enumerate([("long", 3, 6), ("short", 0, 5), ("broken", 2, 4)]):
        expected = alone(js.SamplingParams(**fields[req_id]), TPU_CONFIG, [1], logits[:count, row])
        assert first.sampled_token_ids[index] + second.sampled_token_ids[index] == expected
        assert runner.requests[req_id].output_token_ids == expected
        # A row that has stopped neither moves on nor spoils its last entry.
        fed = [1, *expected][: count + (req_id == "broken")]
        written = [[token, length] for length, token in enumerate(fed, 1)]
        assert np.asarray(runner.kv_caches)[row].tolist() == written + [[0, 0]] * (6 - len(fed))
        if "logprobs" in fields[req_id]:
            places = second.logprobs.cu_num_generated_tokens[index] + np.arange(count - 3)
            assert second.logprobs.logprob_token_ids[places, 0].tolist() == expected[3:]
            scores = scipy.special.log_softmax(logits[3:count, row, :100], axis=1)
            chosen = scores[range(count - 3), expected[3:]]
            np.testing.assert_allclose(second.logprobs.logprobs[places, 0], chosen, rtol=1e-5)


def test_tpu_inference_does_not_loop_over_a_chunk_of_one_token():
    sampler = object.__new__(tpu.PoolSampler)
    requests = {r: SimpleNamespace(num_computed_tokens=n, num_tokens=5) for r, n in {"a": 4, "b": 3}.items()}
    sampler.runner = SimpleNamespace(requests=requests)
    assert sampler.can_decode(SimpleNamespace(num_scheduled_tokens={"a": 1}))
    assert not sampler.can_decode(SimpleNamespace(num_scheduled_tokens={"a": 1, "b": 1}))


@pytest.mark.parametrize(
    ("option", "field", "value"),
    [
        ("async_scheduling", "scheduler_config", SimpleNamespace(async_scheduling=True)),
        ("speculative_config", "speculative_config", TpuRunner.speculative_config),
        (
            "enable_return_routed_experts",
            "vllm_config",
            SimpleNamespace(aux_output_config=SimpleNamespace(enable_return_routed_experts=True)),
        ),
    ],
)
def test_tpu_inference_refuses_what_its_loop_cannot_serve(option, field, value, monkeypatch):
    monkeypatch.setattr(LoopingRunner, field, value)
    with pytest.raises(ValueError, match=f"enable_continue_decode with {option}"):
        LoopingRunner(LOGITS, [[], []])


def test_tpu_inference_replaces_the_placeholder_of_a_resumed_request():
    request = SimpleNamespace(prompt_token_ids=[1, 2], output_token_ids=[7, 0])
    cached = SimpleNamespace(resumed_req_ids={"a"}, all_token_ids={"a": [1, 2, 7, 8]})
    sampler = SimpleNamespace(runner=SimpleNamespace(requests={"a": request}))
    tpu.PoolSampler.restore_outputs(sampler, SimpleNamespace(scheduled_cached_reqs=cached))
    assert request.output_token_ids == [7, 8]


class Scheduler:
    """vLLM's. Its outputs here are the ids of the requests whose tokens it reads."""

    def __init__(self, *running):
        self.running = set(running)

    def finish_requests(self, req_ids, status):
        ended, self.running = sorted(self.running & set(req_ids)), self.running - set(req_ids)
        return [
            SimpleNamespace(request_id=r, client_index=3, get_finished_reason=lambda: status) for r in ended
        ]

    def update_from_output(self, scheduler_output, model_runner_output):
        return {0: recipes.EngineCoreOutputs(sorted(self.running))}


class FailingScheduler(tpu.FailsRequests, Scheduler):
    pass


def test_tpu_inference_ends_a_failed_request_before_its_token_is_read(caplog):
    failures = SimpleNamespace(sampling_failures={"b": "ALL_MASKED", "ended": "INACTIVE"})
    assert FailingScheduler("a", "b").update_from_output(None, failures) == {
        0: recipes.EngineCoreOutputs(["a"]),
        3: recipes.EngineCoreOutputs([recipes.EngineCoreOutput("b", [], "error", "ALL_MASKED")]),
    }
    assert caplog.messages == ["Sampling failed for request b: ALL_MASKED."]


def test_tpu_inference_reads_the_tokens_of_a_loop_before_it_ends_a_failed_request():
    output = recipes.ModelRunnerOutput(["a", "b"], {}, [[5, 6], [7]])
    output.failures_after_tokens, scheduler = {"b": "ALL_MASKED"}, FailingScheduler("a", "b")
    assert scheduler.update_from_output(None, output) == {
        0: recipes.EngineCoreOutputs(["a", "b"]),
        3: recipes.EngineCoreOutputs([recipes.EngineCoreOutput("b", [], "error", "ALL_MASKED")]),
    }
    assert scheduler.running == {"a"}


@pytest.mark.slow
@pytest.mark.parametrize("do_sampling", [False, True])
def test_tpu_inference_sample_ends_the_requests_of_failed_rows(do_sampling, caplog):
    ones = np.ones(4, np.float32)
    metadata = TpuMetadata(ones, np.int32(ones), ones, do_sampling)
    tokens, _ = tpu.sample(KEY, None, BROKEN, metadata, config=js.SamplerConfig(vocab_size=104))
    assert tokens[0] == BROKEN[0].argmax()
    output = SimpleNamespace(req_ids=list("01234"), sampled_token_ids=[*tokens[:, None].tolist(), []])
    sent = FailingScheduler(*output.req_ids).update_from_output(None, output)
    assert sent[0].outputs == ["0", "4"]
    assert sent[3].outputs == [
        recipes.EngineCoreOutput(str(row), [], "error", x) for row, x in CAUSES.items()
    ]
    assert caplog.messages == [f"Sampling failed for request {row}: {x}." for row, x in CAUSES.items()]


class SglangMetadata(NamedTuple):
    temperatures: Any
    top_ks: Any
    top_ps: Any
    min_ps: Any
    sampling_seeds: Any
    positions: Any


@pytest.mark.slow
def test_sglang_jax_functions_fit_the_cond_of_the_stack_and_end_failed_requests(caplog):
    mesh, logits = jax.make_mesh((2, 4), ("data", "tensor")), LOGITS[0].astype(jnp.bfloat16)
    settings = {
        "temperature": np.float32([1, 0.7, 1.5, 1]),
        "top_k": np.int32([1, 2**30, 2**30, 8]),
        "top_p": np.float32([1, 0.8, 0.7, 0.6]),
        "min_p": np.float32([0, 0, 0.1, 0]),
    }
    seeds, positions = np.int32([42, 1, 1, 5]), np.int32([9, 3, 4, 0])
    metadata = SglangMetadata(
        settings["temperature"][:, None], *list(settings.values())[1:], seeds, positions
    )

    @jax.jit
    def sampler(logits, metadata, is_all_greedy):
        def regular():
            return sglang.regular_sampling(SimpleNamespace(mesh=mesh), (logits, metadata, KEY, False))

        def greedy():
            return sglang.greedy_sampling(SimpleNamespace(mesh=mesh), (logits, metadata, KEY))

        return jax.lax.cond(is_all_greedy, greedy, regular)

    with jax.set_mesh(mesh):
        arguments = jax.device_put(logits, P("data", "tensor")), jax.device_put(metadata, P("data"))
        tokens, logprobs = sampler(*arguments, False)
        broken = jax.device_put(BROKEN.astype(jnp.bfloat16), P("data", "tensor"))
        failed = [jax.device_get(sampler(broken, arguments[1], is_greedy)) for is_greedy in (False, True)]
        unseeded, _ = jax.eval_shape(sampler, arguments[0], arguments[1]._replace(sampling_seeds=None), False)
    keys = np.stack(
        [jax.random.fold_in(jax.random.PRNGKey(s), p) for s, p in zip(seeds, positions, strict=True)]
    )
    order = ["temperature", "top_p", "top_k"]
    assert tokens.tolist() == js.reference.draw(keys, logits, **settings, filter_order=order).tokens.tolist()
    assert tokens.tolist()[0] == np.float32(logits[0]).argmax() and unseeded.shape == (4,)
    expected = scipy.special.log_softmax(np.float32(logits) / metadata.temperatures, axis=-1)
    np.testing.assert_allclose(np.array(logprobs, np.float32), expected, rtol=0.01)

    for failed_tokens, failed_logprobs in failed:
        assert (failed_tokens[1:] > 104).all()  # The stack ends a request at such a token by itself too.
        assert np.isfinite(np.float32(failed_logprobs)).all()
        reqs = [sglang_req(grammar=object()) for _ in range(4)]
        for req, token in zip(reqs, failed_tokens.tolist(), strict=True):
            req.output_ids += [5, token]
            sglang.end_if_failed(req)
        assert reqs[0].to_finish is None and reqs[0].output_ids == [5, tokens.tolist()[0]]
        for row, cause in CAUSES.items():
            assert reqs[row].to_finish[:2] == (f"Sampling failed: {cause}.", 500)
            assert (reqs[row].finished_len, reqs[row].grammar, max(reqs[row].output_ids)) == (1, None, 5)
    assert caplog.messages == [f"Sampling failed for request id: {cause}." for cause in CAUSES.values()] * 2


SGLANG_CONFIG = sglang.sampler_config(SimpleNamespace(vocab_size=104, hf_eos_token_id=None, context_len=40))


def sglang_req(index=0, top=0, listed=None, grammar=None, **fields):
    """A `Req`, with the stack's defaults. It also serves as a `TokenizedGenerateReqInput`."""
    defaults = {"temperature": 1.0, "top_k": 2**30, "top_p": 1.0, "min_p": 0.0, "ignore_eos": False}
    defaults |= {
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "repetition_penalty": 1.0,
        "logit_bias": None,
    }
    defaults |= {"sampling_seed": None, "min_new_tokens": 0, "max_new_tokens": 128, "stop_token_ids": None}
    return SimpleNamespace(
        **{
            "rid": "id",
            "req_pool_idx": index,
            "input_ids": [1, 2],
            "origin_input_ids": [1, 2],
            "output_ids": [],
        },
        **{"top_logprobs_num": top, "token_ids_logprob": listed, "return_output_logprob_only": False},
        **{"grammar": grammar, "is_retracted": False, "finished": lambda: False, "to_finish": None},
        return_logprob=bool(top or listed),
        sampling_params=SimpleNamespace(**defaults | fields),
    )


def test_sglang_jax_takes_its_nucleus_over_the_whole_row():
    params = sglang.sampling_params(sglang_req(top_k=2, top_p=0.55, sampling_seed=0))
    batch = js.compile_params([params], js.SamplerConfig(vocab_size=3))
    processed = js.reference.process(np.log(np.float32([[0.5, 0.3, 0.2]])), batch)
    assert np.isfinite(processed).tolist() == [
        [True, True, False]
    ]  # After top_k, the first would have 0.625.


def test_sglang_jax_refuses_in_the_front_end_what_the_pool_would():
    sglang.check_request(sglang_req(max_new_tokens=0, listed=[3]), SGLANG_CONFIG)
    for name, req in {
        "temperature": sglang_req(temperature=2.5),
        "repetition_penalty": sglang_req(repetition_penalty=0),
        "token_ids_logprob": sglang_req(top=1, listed=[3]),
    }.items():
        with pytest.raises(js.ParameterError, match=name):
            sglang.check_request(req, SGLANG_CONFIG)
    assert sglang.sampling_params(sglang_req(top_k=1)).temperature == 0
    assert sglang.sampling_params(sglang_req(ignore_eos=True, stop_token_ids={5})).stop_token_ids == []


@pytest.mark.slow
def test_sglang_jax_follows_chunks_retractions_grammars_and_failures():
    mesh = jax.make_mesh((2, 4), ("data", "tensor"))
    sampler = sglang.PoolSampler(SGLANG_CONFIG, 8, mesh, seed=0)
    req = sglang_req(6, temperature=0.8, sampling_seed=42, repetition_penalty=2.0, logit_bias={"9": 8.0})
    grammar = SimpleNamespace(finished=False, is_terminated=lambda: False)
    scored, constrained = sglang_req(1, top=2, top_k=1), sglang_req(2, listed=[50, 7], grammar=grammar)
    reqs, places = [req, scored, constrained], np.int32([0, 2, 3])  # Row 1 pads the first of two ranks.
    for step, logits in enumerate(LOGITS.copy()):
        logits[2] *= np.nan if step == 5 else 1
        req.req_pool_idx = (
            6 if step < 3 else 4
        )  # It is retracted, and prefilled again beside the decoding rows.
        ranks = [
            SimpleNamespace(reqs=[req], decoding_reqs=None, chunked_req=req if step == 0 else None),
            SimpleNamespace(reqs=reqs[1:], decoding_reqs=reqs[1:] if step else None, chunked_req=None),
        ]
        mode = SimpleNamespace(is_extend=lambda step=step: step in (0, 1, 3))
        rows = sglang.rows_of(SimpleNamespace(reqs_info=ranks, forward_mode=mode))
        vocab_mask = np.zeros((4, 4), np.int32)  # Zeros for the rows with no grammar, and indexed by request.
        vocab_mask[2] = only(50)
        batch = SimpleNamespace(
            logits_indices_selector=places,
            sampling_info=SimpleNamespace(vocab_mask=vocab_mask, grammars=[r.grammar for r in reqs]),
        )
        out = SimpleNamespace(
            next_token_logits=jax.device_put(logits, NamedSharding(mesh, P("data", "tensor")))
        )
        tokens = sampler.sample(out, batch, rows)
        assert tokens.sharding.spec == P("data")
        sampler.report_failures()
        assert [r.to_finish is not None for r in reqs] == [False, step == 5, False]
        for each, token in zip(reqs, np.asarray(tokens)[places].tolist(), strict=True):
            each.output_ids += [token] * (step > 0 or each is not req)
        if step < 5:
            expected = scipy.special.log_softmax(logits[2])
            assert out.next_token_top_logprobs_idx == [[], np.argsort(-expected)[:2].tolist(), []]
            np.testing.assert_allclose(out.next_token_top_logprobs_val[1], -np.sort(-expected)[:2], rtol=1e-5)
            np.testing.assert_allclose(out.next_token_logprobs[1:], [expected.max(), 0], atol=1e-5)
        assert out.next_token_token_ids_logprobs_idx == [[], [], [50, 7]]
        assert out.next_token_token_ids_logprobs_val[2] == [0, np.finfo(np.float32).min]
    params = js.SamplingParams(temperature=0.8, seed=42, repetition_penalty=2, logit_bias={9: 8})
    assert req.output_ids == alone(params, SGLANG_CONFIG, [1, 2], LOGITS[1:, 0])
    assert constrained.output_ids == [50] * 6
    assert scored.to_finish[:2] == ("Sampling failed: INVALID_LOGITS.", 500) and scored.finished_len == 5


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("greedy", {"temperature": 0}),
        ("weighted", {}),
        ("topk", {"top_k": 3}),
        ("nucleus", {"top_p": 0.3}),
        ("composite", {"top_k": 3, "top_p": 0.3}),
    ],
)
def test_maxtext_sampling(algorithm, settings, monkeypatch):
    if algorithm != "composite":  # Each would compile a program, for a draw that other tests cover.
        monkeypatch.setattr(js, "draw", js.reference.draw)
    logits = LOGITS.reshape(24, 1, 104)
    tokens = maxtext.sampling(logits, KEY, algorithm, topk=3, nucleus_topp=0.3, temperature=2.0)
    settings = {"temperature": 2.0, "filter_order": ["top_k", "top_p"]} | settings
    assert tokens.tolist() == js.reference.draw(KEY, logits, **settings).tokens.tolist()


def test_maxtext_takes_its_nucleus_before_the_temperature():
    logits = np.tile(np.log(np.float32([0.6, 0.3, 0.1])), (200, 1))  # At 2, they are 0.47, 0.33 and 0.19.
    assert set(maxtext.sampling(logits, KEY, "nucleus", nucleus_topp=0.85, temperature=2.0).tolist()) == {
        0,
        1,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "sample",
    [
        lambda logits, **eos: maxtext.sampling(logits, KEY, "topk", topk=1, **eos)[:, 0],
        lambda logits, **eos: tunix.sample_top_p(logits, KEY, 0.7, 1.0, 1, **eos)[0],
        lambda logits, **eos: tunix.sample_best(logits, **eos)[0],
    ],
    ids=["maxtext", "tunix", "tunix-greedy"],
)
def test_a_stack_that_knows_only_eos_gets_it_for_a_failed_row_and_the_cause_is_logged(sample, caplog):
    with_eos = jax.jit(lambda logits: sample(logits[:, None], eos_token_id=2))
    assert with_eos(LOGITS[0]).tolist() == LOGITS[0].argmax(1).tolist()
    assert with_eos(BROKEN).tolist() == [BROKEN[0].argmax(), 2, 2, 2]
    jax.effects_barrier()
    assert caplog.messages == [f"Sampling failed in row {row}: {cause}." for row, cause in CAUSES.items()]
    with pytest.raises(jax.errors.JaxRuntimeError, match="bind eos_token_id"):
        jax.jit(sample)(BROKEN[:, None]).block_until_ready()


class MaxEngine:
    """Two slots. The logits are those of the step that a slot has reached. Its own token is always -5."""

    max_concurrent_decodes, max_prefill_length = 2, 4
    config = SimpleNamespace(max_target_length=10, return_log_prob=True)

    def init_decode_state(self):
        return {"generated_tokens": np.zeros((2, 1), np.int32), "tokens": np.zeros((2, 1), np.int32)}

    def prefill(self, params, padded_tokens, true_length, algorithm):
        assert padded_tokens.tolist() == [1, 0, 0, 0] and true_length == 1
        return {
            "logits": params[0, :1, None],
            "generated_tokens": np.int32([[0]]),
            "tokens": np.int32([[-5]]),
        }, None

    def insert(self, prefix, state, slot):
        return {
            name: jnp.asarray(state[name]).at[slot].set(prefix[name][0]) for name in self.init_decode_state()
        }

    def generate(self, params, state, algorithm):
        steps = state["generated_tokens"] + 1
        return {"logits": params[steps, 0], "generated_tokens": steps, "tokens": np.full((2, 1), -5)}, None


def test_maxtext_refuses_what_its_engine_cannot_hold():
    server = maxtext.PooledEngine(MaxEngine(), LOGITS, js.SamplerConfig(vocab_size=104, pin={"logprobs"}))
    params = js.SamplingParams(seed=1, max_tokens=6, detokenize=False)
    for name, changes, prompt in [
        ("prompt_ids", {}, [1] * 5),
        ("max_tokens", {"max_tokens": 7}, [1]),
        ("prompt_logprobs", {"prompt_logprobs": 0}, [1]),
        ("presence_penalty", {"presence_penalty": 1}, [1]),
    ]:
        with pytest.raises(js.ParameterError, match=name):
            server.add("a", params.clone(**changes), prompt)
    assert server.pool.num_unfinished == 0


@pytest.mark.slow
def test_maxtext_gets_the_pools_tokens_and_a_failed_slot_is_not_valid():
    config, logits = js.SamplerConfig(vocab_size=104, max_model_len=40, pin={"logprobs"}), LOGITS.copy()
    logits[4] = np.nan
    server, params = (
        maxtext.PooledEngine(MaxEngine(), logits, config),
        js.SamplingParams(temperature=2, top_p=0.5, seed=1),
    )
    server.add("a", params.clone(max_tokens=None, detokenize=False), [1])
    (started,), unpinned = server.pool.fill(), config.clone(pin=False)
    expected = alone(params.clone(filter_order=["top_p"]), unpinned, [1], LOGITS[:4, 0])
    assert expected != alone(params, unpinned, [1], LOGITS[:4, 0])
    for step in range(5):
        pending, result = server.generate() if step else server.prefill(started)
        (sent,) = server.pool.collect(pending)
        assert result.data[:, 1].tolist() == [step < 4] + [0] * bool(step)
        if step < 4:
            assert result.data[0].tolist() == [expected[step], 1, step]
            assert server.decode_state["tokens"][0, 0] == expected[step]
            logprob = scipy.special.log_softmax(LOGITS[step, 0])[expected[step]]
            np.testing.assert_allclose(result.log_prob[0, 0], logprob, rtol=1e-5)
    assert (sent.outputs[0].token_ids, sent.outputs[0].stop_reason) == (expected, "INVALID_LOGITS")


def test_tunix_sample_top_p_inside_a_while_loop():
    logits = jnp.asarray(LOGITS[:, :, None], jnp.bfloat16)

    def body(carry):
        step, tokens, logprobs = carry
        token, logprob = tunix.sample_top_p(logits[step], jax.random.fold_in(KEY, step), 0.7, 0.9, None, True)
        return step + 1, tokens.at[step].set(token), logprobs.at[step].set(logprob)

    start = 0, np.zeros((6, 4), np.int32), np.zeros((6, 4), np.float32)
    _, tokens, logprobs = jax.device_get(jax.lax.while_loop(lambda carry: carry[0] < 6, body, start))
    for step, rows in enumerate(np.array(logits, np.float32)[:, :, 0]):
        expected = js.reference.draw(jax.random.fold_in(KEY, step), rows, temperature=0.7, top_p=0.9).tokens
        assert tokens[step].tolist() == expected.tolist()
        uncut = scipy.special.log_softmax(rows / 0.7, axis=-1)
        np.testing.assert_allclose(logprobs[step], uncut[range(4), expected], rtol=1e-4)


def test_tunix_gives_a_failed_row_no_nan_for_a_logprob():
    _, logprobs = tunix.draw(KEY, BROKEN, 0.0)
    np.testing.assert_allclose(logprobs, [scipy.special.log_softmax(BROKEN[0]).max(), 0, 0, 0], rtol=1e-5)


def test_tunix_records_drawn_logprobs_kept_ids_and_a_failed_row(caplog):
    logits = LOGITS.copy()
    logits[:, :, 0], logits[2, 1], logits[5] = -np.inf, np.nan, np.nan  # The last step is past the buffers.
    out = tunix.Sampler(logits, eos=0, logprobs="drawn", max_kept=6)(KEY, 0.7, top_p=1.0, top_k=4)
    assert out.status.tolist() == [js.Status.OK, js.Status.INVALID_LOGITS, js.Status.OK, js.Status.OK]
    assert caplog.messages == ["Sampling failed in row 1: INVALID_LOGITS."]
    assert out.tokens[1, 2] == 0 and (out.kept_ids[1, 2:] == -1).all() and out.kept_ids.shape == (4, 5, 6)
    for step in range(5):
        tokens = js.reference.draw(
            jax.random.fold_in(KEY, step), logits[step], temperature=0.7, top_k=4
        ).tokens
        for row in [0, 2, 3] + [1] * (step < 2):
            kept = np.argsort(-logits[step, row])[:4].tolist()
            assert out.tokens[row, step] == tokens[row] and out.kept_ids[row, step].tolist() == [
                *kept,
                -1,
                -1,
            ]
            expected = scipy.special.log_softmax(logits[step, row, kept] / 0.7)[kept.index(tokens[row])]
            np.testing.assert_allclose(out.logprobs[row, step], expected, atol=1e-5)


@pytest.mark.slow
def test_tunix_records_the_models_own_mass_on_a_set_that_does_not_fit():
    sampler = tunix.Sampler(LOGITS, eos=0, logprobs="drawn", max_kept=2)
    out = sampler(KEY, 1.5, forbidden_tokens=(0, *range(50, 104)), top_p=0.99, top_k=None)
    assert (out.kept_ids == -2).all()
    uncut = scipy.special.log_softmax(LOGITS[:5].swapaxes(0, 1) / 1.5, axis=-1)
    chosen = np.take_along_axis(uncut, out.tokens[..., None], axis=-1)[..., 0]
    np.testing.assert_allclose(chosen - out.kept_logmass, out.logprobs, atol=1e-5)


def test_tunix_refuses_before_it_draws():
    with pytest.raises(js.ParameterError, match="logprobs"):
        tunix.Sampler(LOGITS, eos=0, logprobs="raw")(KEY, 0.7, top_p=1.0, top_k=4)
