"""Tokenizers, and a decode loop in NumPy, for the tests of the text layer."""

import functools
import json
import re
from types import SimpleNamespace

import jsonschema
import numpy as np
import tokenizers

from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._streams.masks import grammar_mask
from jaxsample._streams.stream import RequestStream
from jaxsample._tokenizer.tokenizer import Tokenizer, load_tokenizer

EOS = 2
PROMPT = [21350, 42]  # "Answer:"
CONFIG = SamplerConfig(vocab_size=49152, eos_token_ids=[EOS])


@functools.cache
def byte_level():
    return load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")


@functools.cache
def sentencepiece():
    """As Llama 2's: a marker for spaces, a token for each byte, and a decoder that strips the first space."""
    merges = [("▁", "a"), ("▁", "c"), ("a", "t"), ("▁c", "at"), ("a", "b")]
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abct.",
        *map("".join, merges),
    ]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(pieces[:3])
    return Tokenizer(backend, {"eos_token": "</s>"})


def encode(text):
    return byte_level().encode(text)


def stream(config=CONFIG, prompt=PROMPT, tokenizer=None, **fields):
    return RequestStream(
        SamplingParams(**{"max_tokens": None, **fields}), config, prompt, tokenizer or byte_level()
    )


def scores(token_ids, values, ranks):
    return SimpleNamespace(token_ids=np.int32(token_ids), values=np.float32(values), ranks=np.int32(ranks))


def satisfies(schema):
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def matches(pattern):
    return functools.partial(re.fullmatch, pattern)


def unpack(mask):
    """bool `[..., 32 * words]`."""
    return ((mask[..., None] >> np.arange(32)) & 1).astype(bool).reshape(*mask.shape[:-1], -1)


def allowed(row, config=CONFIG):
    return set(np.flatnonzero(unpack(grammar_mask([row], config)[0])).tolist())


@functools.cache
def _bias():
    """Favours the tokens that close things, as a model would, so that random walks end."""
    bias = np.zeros(CONFIG.vocab_size)
    for text in ('"', "}", "]", ",", ":", ")", "<|im_end|>"):
        bias[encode(text)] = 9
    return bias


def random_walk(streams, seed):
    """Decodes a batch of streams from random logits under their masks. Returns each one's output."""
    rng = np.random.default_rng(seed)
    while not all(s.finished for s in streams):
        for s, permitted in zip(streams, unpack(grammar_mask(streams, CONFIG)), strict=True):
            if not s.finished:
                ids = np.flatnonzero(permitted)
                s.push(ids[np.argmax(_bias()[ids] + rng.gumbel(size=len(ids)))])
    return [s.result().outputs[0] for s in streams]
