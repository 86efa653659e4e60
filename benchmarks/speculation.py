"""Counts the tokens that each step of the target gives, with argmax drafts and with those of `js.draft`.

By default SmolLM2-135M drafts for SmolLM2-360M. It counts steps, and times nothing.
"""

import argparse

import jax
import numpy as np

import jaxsample as js
from jaxsample.demo import load_model
from jaxsample.demo.llama import Llama
from jaxsample.demo.loading import DEFAULT_MODEL

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a story about a lighthouse keeper.",
    "Write a Python function that reverses a list.",
    "How do I make bread?",
]


def argmax_steps(drafter: Llama, results: list[js.RequestOutput], num_drafts: int) -> int:
    """The steps that all outputs would take with argmax drafts.

    A draft matters only while those before it were right. So one pass of the drafter over the outputs shows
    which would be accepted.
    """
    tokens = js.Tokens.from_lists([r.prompt_token_ids + r.outputs[0].token_ids for r in results])
    likeliest = jax.jit(lambda model, ids: (model.hidden_states(ids) @ model.output_head).argmax(-1))
    steps = 0
    for result, guesses in zip(results, np.asarray(likeliest(drafter, tokens)), strict=True):
        output, first = result.outputs[0].token_ids, len(result.prompt_token_ids) - 1
        is_right, place = guesses[first : first + len(output)] == output, 0
        while place < len(output):
            place += 1 + int(np.cumprod(is_right[place : place + num_drafts]).sum())
            steps += 1
    return steps


def report(model: Llama, drafter: Llama, params: js.SamplingParams, num_drafts: int) -> None:
    assert model.tokenizer is not None
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [model.tokenizer.apply_chat_template(chat, tokenize=True) for chat in chats]
    requests = [params.clone(seed=seed, output_kind="DELTA") for seed in range(len(prompts))]
    pieces: list[js.RequestOutput] = []  # One for each step of each output.
    plain = js.generate(model, prompts, requests)
    drafted = js.generate(
        model, prompts, requests, draft_model=drafter, num_drafts=num_drafts, on_output=pieces.append
    )
    expected, actual = ([result.outputs[0].token_ids for result in run] for run in (plain, drafted))
    argmax = sum(map(len, expected)) / argmax_steps(drafter, plain, num_drafts)
    print(
        f"temperature {params.temperature}: {argmax:.2f} tokens a step with argmax drafts, and "
        f"{sum(map(len, actual)) / len(pieces):.2f} with js.draft, over {sum(map(len, actual))} tokens. "
        f"{sum(map(list.__eq__, expected, actual))} of {len(prompts)} outputs equal those of plain decoding.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TARGET, help="the target's name or folder")
    parser.add_argument("--draft-model", default=DEFAULT_MODEL, help="the drafter's name or folder")
    parser.add_argument("--drafts", type=int, default=4, help="how many tokens to draft at each step")
    parser.add_argument("--max-tokens", type=int, default=48, help="the length of each output")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[1.0, 0.7])
    arguments = parser.parse_args()
    model, drafter = load_model(arguments.model), load_model(arguments.draft_model)
    for temperature in arguments.temperatures:
        params = js.SamplingParams(temperature=temperature, max_tokens=arguments.max_tokens)
        report(model, drafter, params, arguments.drafts)


if __name__ == "__main__":
    main()
