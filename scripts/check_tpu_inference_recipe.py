"""Runs the tpu-inference recipe in vLLM's own engine on two CPU devices. Needs `vllm` and `tpu-inference`.

The input processor, scheduler, grammars, `TPUModelRunner` and output processor are the real ones. The model
is a table of logits, since the real models' kernels need a TPU. MODEL gives only a tokenizer and a config.

From the repository's root: `python -m scripts.check_tpu_inference_recipe MODEL`. `--help` lists the options.
"""

import argparse
import functools
import os
import re
import tempfile
from types import SimpleNamespace
from typing import Any

# Without the first three, importing tpu-inference asks Google Cloud's metadata server for them.
os.environ |= {"TPU_NAME": "none", "TPU_ACCELERATOR_TYPE": "v6e-1", "TPU_WORKER_ID": "0"}
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "SKIP_JAX_PRECOMPILE": "1"}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

import vllm.platforms

vllm.platforms.builtin_platform_plugins = {"tpu": lambda: "tpu_inference.platforms.TpuPlatform"}

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import scipy.special  # noqa: E402
import torch  # noqa: E402
from tpu_inference import utils  # noqa: E402
from tpu_inference.layers.common.sharding import ShardingAxisName  # noqa: E402
from tpu_inference.models.common.interface import ModelInterface, MultiModalInterface  # noqa: E402
from tpu_inference.platforms import TpuPlatform  # noqa: E402
from tpu_inference.runner import tpu_runner  # noqa: E402
from tpu_inference.spec_decode.jax.eagle3 import Eagle3Proposer  # noqa: E402
from transformers import AutoConfig  # noqa: E402
from vllm import LLM, SamplingParams  # noqa: E402
from vllm.sampling_params import StructuredOutputsParams  # noqa: E402
from vllm.v1.core.sched.async_scheduler import AsyncScheduler  # noqa: E402
from vllm.v1.core.sched.scheduler import Scheduler  # noqa: E402
from vllm.v1.engine import input_processor  # noqa: E402

import jaxsample as js  # noqa: E402
from examples.recipes import tpu_inference_recipe as recipe  # noqa: E402
from scripts.recipe_edits import replace_lines, replace_text  # noqa: E402

COMMON = 1000 + np.arange(5)  # The model prefers these ids, so that its text repeats and drafts are accepted.
BREAKS_AT = 70  # The model gives NaN from this position on. Only one request gets so far.
NUM_STEPS = 4
TOKENS_OF_A_LOOP: list[int] = []  # How many each request took, in each call of `decode`.
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}


@functools.cache
def logits_table(vocab_size: int) -> np.ndarray:
    """The next logits, by the last token's id modulo 7."""
    table = np.random.default_rng(0).normal(size=(7, vocab_size)).astype(np.float32)
    table[:, COMMON] = 14 + 2 * table[:, COMMON]
    return table


def table_model(vllm_config: Any, rng: Any, mesh: jax.sharding.Mesh) -> ModelInterface:
    table = logits_table(vllm_config.model_config.get_vocab_size())
    sharding = jax.NamedSharding(mesh, jax.P(ShardingAxisName.ATTN_DATA, ShardingAxisName.MLP_TENSOR))

    def forward(
        _: Any, caches: Any, ids: Any, __: Any, ___: Any, positions: Any, *rest: Any, **named: Any
    ) -> tuple:
        hidden = jnp.stack([ids, positions], axis=1)
        return caches, hidden, [hidden], None

    def forward_in_loop(
        weights: Any, caches: Any, ids: Any, attention: Any, _: Any, positions: Any, *rest: Any, **named: Any
    ) -> tuple:
        """It also breaks for a row whose length does not follow its position."""
        lengths = jnp.pad(attention.seq_lens, (0, len(ids)))[: len(ids)]
        return forward(
            weights, caches, ids, None, None, jnp.where(lengths == positions + 1, positions, BREAKS_AT)
        )

    @functools.partial(jax.jit, out_shardings=sharding)
    def compute_logits(table: jax.Array, hidden: jax.Array, lora: Any) -> jax.Array:
        return jnp.where(hidden[:, 1:] >= BREAKS_AT, jnp.nan, table[hidden[:, 0] % 7])

    multimodal = MultiModalInterface(None, None, None, None)
    model = torch.nn.Module()  # vLLM's clean-up expects one.
    model.step_fn_no_options = forward_in_loop
    return ModelInterface(
        forward, compute_logits, None, None, multimodal, {}, jnp.asarray(table), None, model
    )


def load_table_drafter(self: Eagle3Proposer, target_state: Any) -> None:
    """The drafter has the target's own table. So `js.draft` must give the tokens that the target draws."""

    def forward(_: Any, caches: Any, ids: Any, *rest: Any, **named: Any) -> tuple:
        hidden = jnp.stack([ids, jnp.zeros_like(ids)], axis=1)
        return caches, hidden, [hidden], None

    table = table_model(self.vllm_config, None, self.mesh)
    self.model_fn, self.compute_logits_fn = forward, table.compute_logits_fn
    self.state_leaves, self.combine_hidden_states_fn = table.state_leaves, lambda _, hidden: hidden


def apply_recipe() -> None:
    """The edits of docs/recipes.md."""
    for module in (tpu_runner, input_processor):
        module.recipe = recipe
        module.config_for = functools.partial(recipe.sampler_config, vocab_axis=ShardingAxisName.MLP_TENSOR)
    TpuPlatform.validate_request = classmethod(lambda *_: None)
    process_inputs, runner = input_processor.InputProcessor.process_inputs, tpu_runner.TPUModelRunner

    def process_and_check(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs(self, *args, **kwargs)
        recipe.check_request(request, input_processor.config_for(self.model_config))
        return request

    input_processor.InputProcessor.process_inputs = process_and_check
    make = (
        "with jax.set_mesh(self.mesh): self.sampler = recipe.PoolSampler(self, config_for(self.model_config))"
    )
    replace_lines(runner, "load_model", "rng_key = nnx", "rng_key = nnx", make)
    update = "self.persistent_batch_manager.update_states"
    replace_lines(runner, "_execute_model", update, update, "self.sampler.restore_outputs(scheduler_output)")
    after_update = "if self.aux_output_worker is not None"
    replace_lines(
        runner, "_execute_model", after_update, after_update, "self.sampler.update(scheduler_output)"
    )
    replace_lines(
        runner,
        "_sample_from_logits",
        "if tpu_sampling_metadata.do_sampling",
        "if full_logits is not None",
        "next_tokens, logprobs = self.sampled",
    )
    replace_lines(
        runner, "_sample_from_logits", "if tpu_sampling_metadata.logprobs", "prompt_logprobs_async =", ""
    )
    sample_tokens = runner.sample_tokens

    def sample_with_pool(self: Any, grammar_output: Any) -> Any:
        if self.execute_model_state is None:
            return sample_tokens(self, grammar_output)
        with jax.set_mesh(self.mesh):
            self.sampled = self.sampler.sample(self.execute_model_state, grammar_output)
        return self.sampler.with_failures(sample_tokens(self, None))

    runner.sample_tokens = sample_with_pool


def apply_continue_decode() -> None:
    """The further edits for `enable_continue_decode`."""
    runner = tpu_runner.TPUModelRunner
    condition = "is_decode_only = is_decode_only and self.sampler.can_decode(scheduler_output)"
    anchor = "has_structured_output = getattr"
    replace_lines(runner, "_execute_model", anchor, anchor, condition)

    def decode_with_pool(self: Any, scheduler_output: Any) -> None:
        with (
            tpu_runner.set_forward_context(None, self.vllm_config),
            self.maybe_get_kv_connector_output(scheduler_output) as kv_connector_output,
        ):
            self._continue_decode_output = self.sampler.decode(scheduler_output)
        self._continue_decode_output.kv_connector_output = kv_connector_output
        TOKENS_OF_A_LOOP.extend(map(len, self._continue_decode_output.sampled_token_ids))

    runner._execute_continue_decode = decode_with_pool


def apply_drafter() -> None:
    """The further edits for Eagle3 and MTP."""
    edit = functools.partial(replace_text, Eagle3Proposer)
    edit("_get_draft_token_ids", "draft_token_ids = jnp.argmax(logits, axis=-1)", "return logits")
    edit("propose", "kv_caches=kv_caches,", "kv_caches=kv_caches, draw=self.runner.sampler.drafter(),")
    edit("_propose", "layer_name_to_kvcache_index: tuple,", "layer_name_to_kvcache_index: tuple, draw,")
    only_draft = """
        if num_speculative_tokens == 1:
            logits = self._select_draft_token_ids(state_leaves, hidden_states, last_token_indices)
            return kv_caches, draw(logits, [])
    """
    replace_lines(
        Eagle3Proposer, "_propose", "if num_speculative_tokens == 1", "positions, hidden", only_draft
    )
    edit("_propose", "= [draft_token_ids]", "= [draw(draft_token_ids, [])]")
    edit("_propose", ".append(draft_token_ids)", ".append(draw(draft_token_ids, draft_token_ids_list))")
    replace_lines(Eagle3Proposer, "_propose", "compiler_options=", "static_argnums=", "")  # The CPU has none.


def speculative_config(model: str, method: str | None, folder: str) -> dict[str, Any] | None:
    if method == "eagle3":
        AutoConfig.from_pretrained(model, **SMALL, architectures=["LlamaForCausalLMEagle3"]).save_pretrained(
            folder
        )
        return {"method": method, "num_speculative_tokens": 3, "model": folder}
    if method == "ngram":
        return {"method": method, "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    return None


def make_engine(arguments: argparse.Namespace, folder: str) -> LLM:
    model, overlap = arguments.model, arguments.overlap
    Eagle3Proposer.load_model = load_table_drafter
    tpu_runner.get_model = table_model
    tpu_runner.make_optimized_mesh = lambda shape, names, devices: jax.sharding.Mesh(
        np.reshape(devices, shape), names
    )
    utils.hbm_usage_bytes = lambda devices: [(0, 2**26)] * len(devices)
    return LLM(
        model,
        hf_overrides=SMALL,
        tensor_parallel_size=2,
        max_model_len=96,
        max_num_seqs=4,
        max_num_batched_tokens=16,
        block_size=16,
        num_gpu_blocks_override=8,  # Too few for four requests, so that some are preempted.
        enable_prefix_caching=False,
        async_scheduling=overlap,
        speculative_config=speculative_config(model, arguments.drafts, folder),
        additional_config={
            "enable_continue_decode": arguments.continue_decode,
            "max_decode_steps": NUM_STEPS,
        },
        scheduler_cls=type("Scheduler", (recipe.FailsRequests, AsyncScheduler if overlap else Scheduler), {}),
        structured_outputs_config={"backend": "guidance"},
        disable_log_stats=False,
    )


def expected_tokens(params: js.SamplingParams, config: js.SamplerConfig, prompt: list[int]) -> list[int]:
    """What the reference draws for a request alone."""
    batch, output = js.compile_params([params], config.clone(pin=False, vocab_axis=None)), []
    while len(output) < params.max_tokens and len(prompt + output) <= BREAKS_AT:
        logits = logits_table(config.vocab_size)[None, (prompt + output)[-1] % 7]
        histories = (js.Tokens.from_lists([ids], 96) for ids in (prompt, output))
        output += js.reference.sample(logits, batch, *histories).tokens.tolist()
    return output


def check_logprobs(result: Any, vocab_size: int) -> None:
    output = result.outputs[0]
    before = [result.prompt_token_ids[-1], *output.token_ids[:-1]]
    for last, token, position in zip(before, output.token_ids, output.logprobs, strict=True):
        expected = scipy.special.log_softmax(np.float64(logits_table(vocab_size)[last % 7]))
        assert set(position) == {token, *np.argsort(-expected)[:2].tolist()}
        for candidate, entry in position.items():
            np.testing.assert_allclose(entry.logprob, expected[candidate], atol=1e-4)
            assert entry.rank == (expected >= expected[candidate]).sum()


def check_requests(llm: LLM, config: js.SamplerConfig, drafts: bool) -> None:
    extra = {} if drafts else {"min_p": 0.01, "logit_bias": {1001: 2.0}}  # vLLM refuses these with drafts.
    tokenizer = llm.get_tokenizer()
    word = next(text for text in map(tokenizer.decode, COMMON.tolist()) if text.startswith(" ")).strip()
    banned = [tokenizer.encode(text, add_special_tokens=False) for text in (word, " " + word)]
    cases = [
        ({"temperature": 0, "logprobs": 2}, 20),
        ({"seed": 1, "top_p": 0.9, "frequency_penalty": 0.3, "logprobs": 2}, 14),
        ({"seed": 2, "repetition_penalty": 1.1, **extra}, 30),
        ({"seed": 3, "top_k": 4, "bad_words": [word]}, 9),
        ({"seed": 4}, BREAKS_AT - 6),
    ]
    grammar = StructuredOutputsParams(regex="(ab){12}[0-9]{3}")
    params = [SamplingParams(max_tokens=24, **settings) for settings, _ in cases]
    params.insert(1, SamplingParams(seed=5, max_tokens=40, structured_outputs=grammar))
    prompts = [{"prompt_token_ids": list(range(100, 100 + length))} for _, length in cases]
    prompts.insert(1, {"prompt_token_ids": [7, 8]})
    results = llm.generate(prompts, params, use_tqdm=False)

    constrained = results.pop(1).outputs[0]
    assert re.fullmatch(grammar.regex, constrained.text) and constrained.finish_reason == "stop", constrained
    for (settings, _), result in zip(cases, results, strict=True):
        if "bad_words" in settings:
            settings = settings | {"bad_words": [], "bad_words_token_ids": banned}
        expected = expected_tokens(
            js.SamplingParams(max_tokens=24, **settings), config, result.prompt_token_ids
        )
        output = result.outputs[0]
        if len(expected) < 24:  # With drafts, the tokens of the step that fails are lost too.
            assert (output.finish_reason, output.stop_reason) == ("error", "INVALID_LOGITS"), output
            assert len(expected) - 3 * drafts <= len(output.token_ids) <= len(expected)
            expected = expected[: len(output.token_ids)]
        assert list(output.token_ids) == expected, (settings, output.token_ids, expected)
        if "logprobs" in settings:
            check_logprobs(result, config.vocab_size)
    print("Five requests beside a grammar got the reference's tokens and logprobs, and one ended on NaN.")


def counters(llm: LLM) -> SimpleNamespace:
    return SimpleNamespace(**{m.name[5:]: m.value for m in llm.get_metrics() if hasattr(m, "value")})


def check_coupled_drafts(llm: LLM) -> None:
    """Call it first, since it reads vLLM's counters."""
    params = [
        SamplingParams(seed=seed, temperature=1.5, frequency_penalty=0.5, max_tokens=13, ignore_eos=True)
        for seed in (1, 2, None)
    ]
    llm.generate([{"prompt_token_ids": list(range(10 + 4 * i))} for i in range(3)], params, use_tqdm=False)
    counts = counters(llm)
    assert counts.spec_decode_num_accepted_tokens == counts.spec_decode_num_draft_tokens == 27, counts
    print("At a temperature of 1.5 and with a penalty, all 27 drafts from the target's logits were accepted.")


def check_loop(llm: LLM, config: js.SamplerConfig) -> None:
    """Requests end at different steps of one call, and one goes on past EOS."""
    eos = config.eos_token_ids[0]
    cases = [
        ({"seed": 1, "max_tokens": 11, "logit_bias": {eos: 16.0}, "ignore_eos": True}, 3),
        ({"seed": 2, "max_tokens": 7, "presence_penalty": 1.0, "logprobs": 2}, 1),
        ({"seed": 3, "max_tokens": 24, "logprobs": 2}, BREAKS_AT - 6),
    ]
    prompts = [list(range(100, 100 + length)) for _, length in cases]
    params = [SamplingParams(**settings) for settings, _ in cases]
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    for (settings, _), prompt, result in zip(cases, prompts, results, strict=True):
        expected = expected_tokens(js.SamplingParams(**settings), config, prompt)
        assert list(result.outputs[0].token_ids) == expected, (settings, result.outputs[0], expected)
        if "logprobs" in settings:
            check_logprobs(result, config.vocab_size)
    assert eos in results[0].outputs[0].token_ids[:-1]
    assert [result.outputs[0].finish_reason for result in results] == ["length", "length", "error"]
    assert min(TOKENS_OF_A_LOOP) < max(TOKENS_OF_A_LOOP) == NUM_STEPS
    print(f"The loop drew {sum(TOKENS_OF_A_LOOP)} tokens, in {len(TOKENS_OF_A_LOOP)} rows of its calls.")


def check_refusal(llm: LLM) -> None:
    try:
        llm.generate(
            "Hello",
            SamplingParams(allowed_token_ids=[5], min_tokens=1, stop_token_ids=[5]),
        )
    except ValueError as error:
        print("Refused:", error)
    else:
        raise AssertionError("A request that leaves no token was accepted.")
    assert not llm.llm_engine.has_unfinished_requests()


def check_replacement(arguments: argparse.Namespace, folder: str) -> None:
    """The other way in of docs/recipes.md: `sample`, and the scheduler's mixin."""

    def sample(*args: Any, **kwargs: Any) -> tuple:
        return recipe.sample(*args, **kwargs, config=config)

    tpu_runner.sample = sample
    llm = make_engine(arguments, folder)
    config = recipe.sampler_config(llm.llm_engine.model_config, ShardingAxisName.MLP_TENSOR)
    prompts = [list(range(100, 100 + length)) for length in (9, BREAKS_AT - 2)]
    for temperature in (0, 1):
        params = SamplingParams(temperature=temperature, top_k=1, max_tokens=8, ignore_eos=True, logprobs=1)
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        outputs, greedy = (
            [result.outputs[0] for result in results],
            js.SamplingParams(temperature=0, max_tokens=8),
        )
        assert [list(x.token_ids) for x in outputs] == [
            expected_tokens(greedy, config, ids) for ids in prompts
        ]
        assert [(x.finish_reason, x.stop_reason) for x in outputs] == [
            ("length", None),
            ("error", "INVALID_LOGITS"),
        ]
    print("With `sample` replaced, greedy and random requests end at a row of NaN, and another goes on.")


def check_full_recipe(arguments: argparse.Namespace, folder: str) -> None:
    apply_recipe()
    apply_continue_decode()
    apply_drafter()
    llm = make_engine(arguments, folder)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    config = tpu_runner.config_for(runner.model_config)
    check_refusal(llm)
    if arguments.drafts == "eagle3":
        check_coupled_drafts(llm)
    check_requests(llm, config, bool(arguments.drafts))
    if arguments.continue_decode:
        check_loop(llm, config)
    counts = counters(llm)
    assert counts.num_preemptions > 0
    print(f"vLLM counted {counts.num_preemptions} preemptions.")
    if arguments.drafts:
        accepted, drafted = counts.spec_decode_num_accepted_tokens, counts.spec_decode_num_draft_tokens
        assert 0 < accepted < drafted
        print(f"{accepted} of {drafted} drafts were accepted.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--overlap", action="store_true", help="use async scheduling")
    parser.add_argument("--drafts", choices=["ngram", "eagle3"], help="speculate with this method")
    parser.add_argument("--continue-decode", action="store_true", help="take several steps in one program")
    parser.add_argument("--replacement", action="store_true", help="check that, and not the full recipe")
    arguments = parser.parse_args()
    if arguments.replacement and (arguments.drafts or arguments.continue_decode):
        parser.error("--drafts and --continue-decode need the full recipe")
    with tempfile.TemporaryDirectory() as folder:
        (check_replacement if arguments.replacement else check_full_recipe)(arguments, folder)


if __name__ == "__main__":
    main()
