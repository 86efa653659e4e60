"""Runs the tpu-inference recipe in vLLM's own engine on two CPU devices. Needs `vllm` and `tpu-inference`.

The input processor, scheduler, grammars, `TPUModelRunner` and output processor are the real ones. The model
is a table of logits, since the real models' kernels need a TPU. MODEL gives only a tokenizer and a config.

From the repository's root: `python -m scripts.check_tpu_inference_recipe MODEL [--overlap] [--drafts]`.
"""

import argparse
import functools
import os
import re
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
from tpu_inference import utils  # noqa: E402
from tpu_inference.layers.common.sharding import ShardingAxisName  # noqa: E402
from tpu_inference.layers.jax.sample.sampling_metadata import TPUSupportedSamplingMetadata  # noqa: E402
from tpu_inference.models.common.interface import ModelInterface, MultiModalInterface  # noqa: E402
from tpu_inference.platforms import TpuPlatform  # noqa: E402
from tpu_inference.runner import tpu_runner  # noqa: E402
from vllm import LLM, SamplingParams  # noqa: E402
from vllm.sampling_params import StructuredOutputsParams  # noqa: E402
from vllm.v1.core.sched.async_scheduler import AsyncScheduler  # noqa: E402
from vllm.v1.core.sched.scheduler import Scheduler  # noqa: E402
from vllm.v1.engine import input_processor  # noqa: E402

import jaxsample as js  # noqa: E402
from examples.recipes import tpu_inference_recipe as recipe  # noqa: E402
from scripts.recipe_edits import replace_lines  # noqa: E402

COMMON = 1000 + np.arange(5)  # The model prefers these ids, so that its text repeats and drafts are accepted.
BREAKS_AT = 70  # The model gives NaN from this position on. Only one request gets so far.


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
        return caches, jnp.stack([ids, positions], axis=1), [], None

    @functools.partial(jax.jit, out_shardings=sharding)
    def compute_logits(table: jax.Array, hidden: jax.Array, lora: Any) -> jax.Array:
        return jnp.where(hidden[:, 1:] >= BREAKS_AT, jnp.nan, table[hidden[:, 0] % 7])

    multimodal = MultiModalInterface(None, None, None, None)
    return ModelInterface(forward, compute_logits, None, None, multimodal, {}, jnp.asarray(table), None, None)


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


def make_engine(model: str, overlap: bool, drafts: bool) -> LLM:
    tpu_runner.get_model = table_model
    tpu_runner.make_optimized_mesh = lambda shape, names, devices: jax.sharding.Mesh(
        np.reshape(devices, shape), names
    )
    utils.hbm_usage_bytes = lambda devices: [(0, 2**26)] * len(devices)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    return LLM(
        model,
        hf_overrides={"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2},
        tensor_parallel_size=2,
        max_model_len=96,
        max_num_seqs=4,
        max_num_batched_tokens=16,
        block_size=16,
        num_gpu_blocks_override=8,  # Too few for four requests, so that some are preempted.
        enable_prefix_caching=False,
        async_scheduling=overlap,
        speculative_config=ngram if drafts else None,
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
            assert len(expected) - 3 <= len(output.token_ids) <= len(expected)
            expected = expected[: len(output.token_ids)]
        assert list(output.token_ids) == expected, (settings, output.token_ids, expected)
        if "logprobs" in settings:
            check_logprobs(result, config.vocab_size)
    print("Five requests beside a grammar got the reference's tokens and logprobs, and one ended on NaN.")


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


def check_replacement_function(runner: Any, config: js.SamplerConfig) -> None:
    logits, key = logits_table(config.vocab_size)[:4], jax.random.key(0)
    settings = {"temperature": np.float32([1, -1, 2, -1]), "top_k": np.int32([3, 0, 0, 0])}
    metadata = TPUSupportedSamplingMetadata(**settings, top_p=np.float32([1, 1, 0.5, 1]), do_sampling=True)
    with jax.set_mesh(runner.mesh):
        tokens, _ = recipe.sample(key, runner.mesh, logits, metadata, config=config)
    assert tokens.tolist()[1::2] == logits.argmax(1).tolist()[1::2]
    assert tokens.tolist()[0] in np.argsort(-logits[0])[:3]
    print("`sample` takes the stack's own metadata.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--overlap", action="store_true", help="use async scheduling")
    parser.add_argument("--drafts", action="store_true", help="use n-gram speculation")
    arguments = parser.parse_args()
    apply_recipe()
    llm = make_engine(**vars(arguments))
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    config = tpu_runner.config_for(runner.model_config)
    check_refusal(llm)
    check_requests(llm, config, arguments.drafts)
    counts = SimpleNamespace(**{m.name[5:]: m.value for m in llm.get_metrics() if hasattr(m, "value")})
    assert counts.num_preemptions > 0
    print(f"vLLM counted {counts.num_preemptions} preemptions.")
    if arguments.drafts:
        accepted, drafted = counts.spec_decode_num_accepted_tokens, counts.spec_decode_num_draft_tokens
        assert 0 < accepted < drafted
        print(f"{accepted} of {drafted} drafts were accepted.")
    check_replacement_function(runner, config)


if __name__ == "__main__":
    main()
