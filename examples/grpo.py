"""Takes real GRPO steps on SmolLM2, in episodes of two turns with a calculator between them.

It needs the `demo` extra and optax:

    python examples/grpo.py --steps 10
"""

import argparse
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsample as js
from jaxsample.demo import load_model

SYSTEM = "Use the calculator, as in <calc>12 * 34</calc>."
CALL = r"<calc>([0-9]{1,3}) \* ([0-9]{1,3})</calc>"
# The call ends at its stop string, so the reply first closes the model's turn.
REPLY = "<|im_end|>\n<|im_start|>user\nThe result is {}.<|im_end|>\n<|im_start|>assistant\n"
MAX_TOKENS, PROMPT_ROOM, REPLY_ROOM, CACHE_LENGTH = 24, 48, 24, 112
CLIP, ENTROPY_BONUS = 0.2, 0.001


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--questions", type=int, default=2, help="in each step")
    parser.add_argument("--group", type=int, default=4, help="episodes for each question")
    parser.add_argument("--learning-rate", type=float, default=3e-6)
    return parser.parse_args()


def play(model: js.Model, factors: list[list[int]], key: jax.Array) -> tuple[js.Rollout, np.ndarray]:
    """An episode for each pair of factors, and its reward: half for the right call, half for the answer."""
    tokenizer, config = model.tokenizer, model.sampler_config.clone(stats=True, max_kept=64)

    def batch(**fields: object) -> js.Batch:
        requests = [js.SamplingParams(top_p=0.95, **fields)] * len(factors)
        return js.compile_params(requests, config, key, tokenizer)

    def question(a: int, b: int) -> list[int]:
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"What is {a} times {b}?"}]
        return tokenizer.apply_chat_template(chat, tokenize=True)

    def texts(turn: js.Rollout) -> list[str]:
        return [tokenizer.decode(ids[ids >= 0]) for ids in np.asarray(turn.output.ids)]

    prompts = js.Tokens.from_lists([question(*pair) for pair in factors], PROMPT_ROOM)
    calling = batch(structured_outputs=js.StructuredOutputsParams(regex=CALL), stop="</calc>")
    first = js.rollout(model, prompts, calling, MAX_TOKENS, cache_length=CACHE_LENGTH)

    # A call that was cut short gets an empty reply, which ends its episode.
    calls = [re.fullmatch(CALL, text) for text in texts(first)]
    results = [call and int(call[1]) * int(call[2]) for call in calls]
    replies = [[] if result is None else tokenizer.encode(REPLY.format(result)) for result in results]
    second = js.rollout(
        model, js.Tokens.from_lists(replies, REPLY_ROOM), batch(stop="."), MAX_TOKENS, after=first
    )

    rewards = [
        0.5 * (result == a * b) + 0.5 * (str(a * b) in re.findall("[0-9]+", answer.replace(",", "")))
        for (a, b), result, answer in zip(factors, results, texts(second), strict=True)
    ]
    return second, np.array(rewards, np.float32)


def loss(model: js.Model, episodes: js.Rollout, advantages: jax.Array) -> tuple[jax.Array, jax.Array]:
    """PPO's clipped loss with an entropy bonus, and each token's importance ratio."""
    # The hidden state at one place scores the token at the next.
    hidden = model.hidden_states(episodes.transcript)[:, :-1]
    ids, is_drawn, stats = jax.tree.map(
        lambda leaf: leaf[:, 1:], (episodes.transcript.ids, episodes.generated, episodes.transcript_stats)
    )
    ids = jnp.where(is_drawn, ids, -1)
    scores = js.scores_from_hidden(hidden, model.output_head, ids[..., None], stats=stats)
    ratio = jnp.exp(scores.logprobs[..., 0] - stats.logprob)
    gain = jnp.minimum(ratio * advantages[:, None], ratio.clip(1 - CLIP, 1 + CLIP) * advantages[:, None])
    return -(gain + ENTROPY_BONUS * scores.entropy).mean(where=is_drawn), ratio


def main() -> None:
    options, model = parse_options(), load_model()
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(options.learning_rate))
    state, rng = optimizer.init(model), np.random.default_rng(0)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(
        model: js.Model, state: optax.OptState, episodes: js.Rollout, rewards: jax.Array
    ) -> tuple[js.Model, optax.OptState, jax.Array, jax.Array]:
        groups = rewards.reshape(-1, options.group)
        advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-4)
        gradient, ratio = jax.grad(loss, has_aux=True)(model, episodes, advantages.reshape(-1))
        changes, state = optimizer.update(gradient, state)
        return optax.apply_updates(model, changes), state, ratio, optax.tree.norm(gradient)

    for step in range(options.steps):
        factors = rng.integers(11, 100, (options.questions, 2)).repeat(options.group, axis=0).tolist()
        episodes, rewards = play(model, factors, jax.random.key(step))
        model, state, ratio, norm = update(model, state, episodes, rewards)
        ids, stats = np.asarray(episodes.transcript.ids[0]), episodes.transcript_stats
        print(repr(model.tokenizer.decode(ids[ids >= 0], skip_special_tokens=False)))
        print(
            f"Step {step}: mean reward {rewards.mean():.2f}, gradient norm {norm:.2f}. "
            f"Of {episodes.generated.sum()} tokens, {(stats.num_kept > 64).sum()} kept over 64 ids. "
            f"Before the update, every ratio was within {abs(ratio - 1).max():.1e} of 1.",
            flush=True,
        )


if __name__ == "__main__":
    main()
