"""Runs the sglang-jax recipe end to end on CPU, in the stack's own `Engine`. Needs `sglang-jax` from source.

From the repository's root: `python -m scripts.check_sglang_jax_recipe MODEL_FOLDER`, with a small Llama such
as SmolLM2-135M-Instruct. `--help` lists the options. The engine runs as threads of this process.
If one of them fails, the stack sends SIGQUIT to the parent process, so start this under `timeout`.
"""

import argparse
import dataclasses
import json
import os
import sys
import traceback
from typing import Any

os.environ |= {"JAX_PLATFORMS": "cpu", "SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}

import jax
import jax.numpy as jnp
import numpy as np
from sgl_jax.srt.entrypoints.engine import Engine
from sgl_jax.srt.layers.attention.native_backend import NativeAttention
from sgl_jax.srt.layers.sampler import Sampler
from sgl_jax.srt.managers import schedule_batch, scheduler, tokenizer_manager, tp_worker
from sgl_jax.srt.managers.io_struct import GenerateReqInput

import jaxsample as js
from examples.recipes import sglang_jax_recipe as recipe
from scripts.recipe_edits import replace_lines, replace_text

LONG = (
    "Here is a list of the planets, from the nearest to the Sun to the farthest from it. " * 2 + "First comes"
)
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
BROKEN_POSITION = 20


@dataclasses.dataclass
class Watch:
    """Stands between the model and the recipe: it keeps each request's logits, and spoils one request's."""

    logits: dict[tuple[str, int], np.ndarray] = dataclasses.field(default_factory=dict)
    resumed: int = 0
    chunks: int = 0

    def __call__(self, logits_output: Any, batch: Any) -> None:
        logits = np.array(logits_output.next_token_logits)
        for row, place in zip(batch.rows, batch.logits_indices_selector, strict=True):
            position = int(batch.seq_lens[place]) - len(row.req.origin_input_ids)
            if row.req.rid == "nan" and position == 3:
                logits[place] = np.nan
            self.logits[row.req.rid, position] = logits[place]
            self.resumed += bool(row.history and row.history[1])
            self.chunks += not row.takes_token
        logits_output.next_token_logits = jax.device_put(logits, logits_output.next_token_logits.sharding)


def mend_cpu_attention() -> None:
    """The stack pads heads to 128 columns, and its CPU attention does not cut the padding off again."""
    attend = NativeAttention.__call__

    def attend_and_cut(self: Any, q: Any, k: Any, v: Any, layer: Any, *args: Any, **kwargs: Any) -> tuple:
        output, cache = attend(self, q, k, v, layer, *args, **kwargs)
        heads = output.reshape(len(output), layer.q_head_num, -1)
        return heads[..., : layer.head_dim].reshape(len(output), -1), cache

    NativeAttention.__call__ = attend_and_cut


def copy_cache_locations() -> None:
    """The stack writes each batch's to one host buffer, which a CPU device may still read without a copy."""
    view = "cache_loc_host_buf[:total_cache_loc_size]"
    replace_text(schedule_batch.ScheduleBatch, "_merge_cache_loc", view, view + ".copy()")


def apply_recipe(watch: Watch) -> None:
    """The edits of docs/recipes.md."""
    scheduler.recipe = tokenizer_manager.recipe = tp_worker.recipe = recipe
    tp_worker.watch = watch
    check = "recipe.check_request(tokenized_obj, recipe.sampler_config(self.model_config))"
    anchor = "disagg_mode = getattr"
    replace_lines(tokenizer_manager.TokenizerManager, "_create_tokenized_object", anchor, anchor, check)
    anchor = "if self.enable_overlap and not (self.pd"
    replace_lines(
        scheduler.Scheduler, "run_batch", anchor, anchor, "model_worker_batch.rows = recipe.rows_of(batch)"
    )
    report = """
        if batch.forward_mode.is_decode() or batch.forward_mode.is_extend():
            self.tp_worker.get_model_runner().pool_sampler.report_failures()
    """
    anchor = "if batch.forward_mode.is_decode()"
    replace_lines(scheduler.Scheduler, "process_batch_result", anchor, anchor, report)
    sample = """
        if model_worker_batch.return_logprob:
            selector = model_worker_batch.logits_indices_selector
            self._materialize_logprobs_to_host(logits_output, model_worker_batch, selector)
        watch(logits_output, model_worker_batch)
        sampler = self.model_runner.pool_sampler
        next_token_ids_device = sampler.sample(logits_output, model_worker_batch, model_worker_batch.rows)
    """
    replace_lines(
        tp_worker.ModelWorker, "forward_batch_generation", "with jtu.count_pjit", "return (", sample
    )
    make_worker = tp_worker.ModelWorker.__init__

    def make_worker_and_sampler(self: Any, server_args: Any, *args: Any, **kwargs: Any) -> None:
        make_worker(self, server_args, *args, **kwargs)
        config, num_slots = recipe.sampler_config(self.model_config), self.model_runner.req_to_token_pool.size
        self.model_runner.pool_sampler = recipe.PoolSampler(
            config, num_slots, self.mesh, server_args.random_seed
        )

    tp_worker.ModelWorker.__init__ = make_worker_and_sampler


def make_engine(model: str, no_overlap: bool) -> Engine:
    return Engine(
        model_path=model,
        device="cpu",
        dtype="float32",
        host="127.0.0.1",
        attention_backend="native",
        enable_single_process=True,
        disable_overlap_schedule=no_overlap,
        disable_precompile=True,
        disable_radix_cache=True,
        context_length=96,
        max_total_tokens=512,
        max_running_requests=4,
        chunked_prefill_size=32,
        page_size=1,
        precompile_bs_paddings=[4],
        precompile_token_paddings=[32],
        watchdog_timeout=900,
        random_seed=0,
    )


def check_refusals(engine: Engine) -> None:
    both = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5]}
    for params, options in [({"temperature": 2.5}, {}), ({"repetition_penalty": 0}, {}), ({}, both)]:
        try:
            engine.generate("Hello", params, **options)
        except js.ParameterError as error:
            print("Refused:", error)
        else:
            raise AssertionError(f"{params | options} was accepted.")


def check_requests(engine: Engine, watch: Watch) -> None:
    cases = {
        "biased": ("My favourite", {"sampling_seed": 8, "logit_bias": {"504": 9}, "frequency_penalty": 1}),
        "greedy": ("The capital of France is", {"temperature": 0}),
        "json": ("Is the sky blue? Answer in JSON.", {"temperature": 0, "json_schema": json.dumps(SCHEMA)}),
        "seeded": (LONG, {"sampling_seed": 7, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.5}),
        "nan": ("Once upon a time", {"sampling_seed": 9}),
        "none": ("Hello", {"max_new_tokens": 0, "sampling_seed": 1}),
    }
    request = GenerateReqInput(
        text=[text for text, _ in cases.values()],
        sampling_params=[{"max_new_tokens": 14} | params for _, params in cases.values()],
        rid=list(cases),
        return_logprob=True,
        top_logprobs_num=[0, 2, 1, 1, 1, 1],  # The stack misplaces logprobs if a row has neither option.
        token_ids_logprob=[[504, 17], None, None, None, None, None],
    )
    manager = engine.tokenizer_manager
    replies = engine.loop.run_until_complete(anext(manager.generate_request(request, None)))
    results = dict(zip(cases, replies, strict=True))
    config = recipe.sampler_config(manager.model_config).clone(pin=False)
    for name, result in results.items():
        print(f"{name}: {result['text']!r}, {result['meta_info']['finish_reason']}")
        if name in ("json", "none"):
            continue
        settings = {key.removeprefix("sampling_"): value for key, value in cases[name][1].items()}
        listed = {"logprob_token_ids": [504, 17]} if name == "biased" else {"logprobs": 2}
        batch = js.compile_params(
            [js.SamplingParams(**settings, **listed, filter_order=recipe.FILTER_ORDER)], config
        )
        prompt, output, info = (
            manager.tokenizer.encode(cases[name][0]),
            result["output_ids"],
            result["meta_info"],
        )
        for position, token in enumerate(output):
            histories = (js.Tokens.from_lists([ids], 96) for ids in (prompt, output[:position]))
            expected = js.reference.sample(watch.logits[name, position][None], batch, *histories)
            assert expected.tokens[0] == token, (name, position)
            entries = [info["output_token_logprobs"][position]]
            if field := {"greedy": "output_top_logprobs", "biased": "output_token_ids_logprobs"}.get(name):
                entries += info[field][position]
                assert [entry[1] for entry in entries] == expected.logprobs.token_ids[0, :3].tolist()
            values = expected.logprobs.values[0, : len(entries)]
            np.testing.assert_allclose([entry[0] for entry in entries], values, atol=1e-4)
    assert "Paris" in results["greedy"]["text"] and isinstance(
        json.loads(results["json"]["text"])["ok"], bool
    )
    assert len(results["nan"]["output_ids"]) == 3 and len(results["seeded"]["output_ids"]) == 14
    assert "INVALID_LOGITS" in results["nan"]["meta_info"]["finish_reason"]["message"]
    assert results["none"]["meta_info"]["finish_reason"]["type"] == "length"
    assert watch.resumed and watch.chunks
    print(f"All match the reference, over {watch.resumed} retractions and {watch.chunks} chunks.")


def check_prompt_logprobs(engine: Engine) -> None:
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    info = engine.generate("The capital of France is", {"max_new_tokens": 2}, **options)["meta_info"]
    assert [len(top or ()) for top in info["input_top_logprobs"]] == [0, 2, 2, 2, 2]
    assert [len(top) for top in info["output_top_logprobs"]] == [2, 2]
    brief = engine.generate("The capital of France is", {"max_new_tokens": 2}, return_logprob=True)
    logprobs = [entry[0] for entry in brief["meta_info"]["output_token_logprobs"]]
    assert len(logprobs) == 2 and all(-30 < logprob < 0 for logprob in logprobs)
    print("The stack's own prompt logprobs still arrive, and so do output logprobs alone.")


def apply_replacements() -> None:
    """The other way in of docs/recipes.md, behind a model that gives NaN at one position."""
    Sampler._regular_sampling, Sampler._greedy_sampling = recipe.regular_sampling, recipe.greedy_sampling
    schedule_batch.recipe, anchor = recipe, "if self.finished()"
    replace_lines(schedule_batch.Req, "check_finished", anchor, anchor, "recipe.end_if_failed(self)")
    anchor, info = "for i, grammar in", schedule_batch.ModelWorkerSamplingInfo
    replace_lines(info, "update_grammar_vocab_mask", anchor, anchor, "self.vocab_mask.fill(-1)")
    sample = Sampler.__call__

    def spoil_and_sample(self: Any, output: Any, metadata: Any, *args: Any, **kwargs: Any) -> tuple:
        is_broken = (metadata.positions == BROKEN_POSITION)[:, None]
        output.next_token_logits = jnp.where(is_broken, jnp.nan, output.next_token_logits)
        return sample(self, output, metadata, *args, **kwargs)

    Sampler.__call__ = spoil_and_sample


def check_replacements(engine: Engine) -> None:
    manager = engine.tokenizer_manager
    healthy, long = manager.tokenizer.encode("The capital of France is"), manager.tokenizer.encode(LONG)
    for temperature in (0, 0.7):
        # The second fails at its third token, and the third at its first.
        request = GenerateReqInput(
            input_ids=[healthy, long[: BROKEN_POSITION - 1], long[: BROKEN_POSITION + 1]],
            sampling_params=[
                {"max_new_tokens": 5, "temperature": 0},
                {"max_new_tokens": 5, "temperature": temperature, "ignore_eos": True, "presence_penalty": 1},
                {"max_new_tokens": 5, "temperature": temperature, "json_schema": json.dumps(SCHEMA)},
            ],
        )
        whole, *failed = engine.loop.run_until_complete(anext(manager.generate_request(request, None)))
        assert "Paris" in whole["text"] and len(whole["output_ids"]) == 5, whole
        assert [len(result["output_ids"]) for result in failed] == [2, 0]
        for result in failed:
            assert "INVALID_LOGITS" in result["meta_info"]["finish_reason"]["message"]
    print("With the replacements, greedy and random requests end at a row of NaN, and another goes on.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--no-overlap", action="store_true")
    parser.add_argument("--replacements", action="store_true", help="check these, and not the full recipe")
    arguments, watch = parser.parse_args(), Watch()
    mend_cpu_attention()
    copy_cache_locations()
    if arguments.replacements:
        apply_replacements()
        check_replacements(make_engine(arguments.model, arguments.no_overlap))
        return
    apply_recipe(watch)
    engine = make_engine(arguments.model, arguments.no_overlap)
    check_refusals(engine)
    check_requests(engine, watch)
    check_prompt_logprobs(engine)


if __name__ == "__main__":
    exit_status = 0
    try:
        main()
    except Exception:
        traceback.print_exc()
        exit_status = 1
    sys.stdout.flush()
    os._exit(exit_status)  # The engine's threads have no way to end.
