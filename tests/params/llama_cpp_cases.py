"""The model under the cases recorded from llama.cpp's server, and our side of the comparison."""

import string
from pathlib import Path

import numpy as np
import tokenizers

import jaxsample as js

RECORDED = Path(__file__).with_suffix(".json")
TOKENS = ["<unk>", "<s>", "</s>", *string.digits, *string.ascii_lowercase[:15], "\n", ":", '"', "*"]
EOS = 2
# The logits after each token. NumPy keeps the stream of this generator fixed.
LOGITS = np.random.RandomState(0).normal(0, 2, (len(TOKENS), len(TOKENS))).astype(np.float32)
LOGITS[:, EOS] = -4  # Never a top choice, which XTC would spare here and cut there.


def our_distributions(bodies):
    """The probabilities of the next token, `[B, V]`. The last five tokens of a prompt stand as the output."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: i for i, text in enumerate(TOKENS)}, []))
    config = js.SamplerConfig(vocab_size=len(TOKENS), eos_token_ids=[EOS])
    requests = [js.SamplingParams.from_request(body | {"seed": 0}, dialect="llama.cpp") for body in bodies]
    histories = [body["prompt"] for body in bodies]
    # Mirostat is only compared at its first step, where it needs no state.
    starts = [len(body["prompt"]) - (0 if body.get("mirostat") else 5) for body in bodies]
    prompt = js.Tokens.from_lists([history[:start] for history, start in zip(histories, starts, strict=True)])
    output = js.Tokens.from_lists([history[start:] for history, start in zip(histories, starts, strict=True)])
    logits = LOGITS[[history[-1] for history in histories]]
    rows = np.float64(
        js.process(logits, js.compile_params(requests, config, tokenizer=tokenizer), prompt, output)
    )
    weights = np.exp(rows - rows.max(1, keepdims=True))
    is_greedy = np.array([request.temperature == 0 for request in requests])
    weights[is_greedy] = weights[is_greedy] == 1
    return weights / weights.sum(1, keepdims=True)


def agrees(case, ours):
    is_same_set = np.flatnonzero(ours).tolist() == case["kept"]
    return is_same_set and np.allclose(ours[case["kept"]], case["probabilities"], rtol=0, atol=1e-5)
