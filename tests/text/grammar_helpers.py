"""Small real tokenizers that have added tokens, and ways to drive a grammar over them."""

import functools
import json

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._streams.masks import grammar_mask
from jaxsample._streams.stream import RequestStream
from tests.text.helpers import unpack

SPECIAL = ["<s>", "</s>", "<|im_end|>", "<|call|>", "[TOOL_CALLS]"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<a b>", "<｜end｜>", "[note]", "\n\n"]
KINDS = ["byte level", "prefix space", "byte fallback", "metaspace", "unigram"]
_CORPUS = ['going on, the cat said yes <think> {"name": "a cat", "age": 12} sing café\n</tool_call> <s>'] * 3


def _byte_level(add_prefix_space):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        _CORPUS, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    return backend


def _byte_fallback(kind):
    merges = [
        ("▁", "a"),
        ("▁", "c"),
        ("a", "t"),
        ("▁c", "at"),
        ("i", "n"),
        ("in", "g"),
        ("<", "s"),
        ("<s", ">"),
    ]
    letters = '▁abcginst<>"{}:,'
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    if kind == "unigram":
        model = models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True)
    else:
        model = models.BPE(
            {p: i for i, p in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True
        )
    backend = tokenizers.Tokenizer(model)
    if kind == "byte fallback":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<unk>"])
    return backend


class Model:
    """A tokenizer and its config. Prompts are one BOS token."""

    def __init__(self, backend, eos=("</s>", "<|im_end|>")):
        self.backend, self.id = backend, backend.token_to_id
        self.config = SamplerConfig(vocab_size=backend.get_vocab_size(), eos_token_ids=[*map(self.id, eos)])
        self.eos = self.config.eos_token_ids[0]

    @functools.cached_property
    def _exact(self):
        """The tokenizer without the steps that change a text."""
        document = json.loads(self.backend.to_str())
        is_byte_level = document["decoder"]["type"] == "ByteLevel"
        exact = tokenizers.Tokenizer.from_str(
            json.dumps(document | {"pre_tokenizer": None, "normalizer": None})
        )
        if is_byte_level:
            exact.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        else:
            exact.normalizer = normalizers.Replace(" ", "▁")
        return exact

    def encode(self, text):
        return self._exact.encode(text, add_special_tokens=False).ids

    def stream(self, constraint, config=None, **fields):
        params = SamplingParams(structured_outputs=constraint, **{"max_tokens": None, **fields})
        return RequestStream(params, config or self.config, [self.id("<s>") or 0], self.backend)

    def allowed(self, stream):
        return np.flatnonzero(unpack(grammar_mask([stream], self.config)[0])).tolist()

    def accepts(self, constraint, text, **fields):
        stream = self.stream(constraint, **fields)
        stream.push([*self.encode(text), self.eos])
        return stream.result().outputs[0].finish_reason == "stop"

    def walk(self, stream, rng):
        """Draws from the masks, hurrying to the end. No mask may be empty, and no token rejected."""
        closing = {token for text in ('"', "}", "]", ")") for token in self.encode(text)}
        favoured = {*self.config.eos_token_ids, *closing, *map(self.id, ADDED)}
        while not stream.finished:
            ids = self.allowed(stream)
            assert ids, stream.fail().outputs[0]
            stream.push(rng.choice((rng.random() < 0.4 and [t for t in ids if t in favoured]) or ids))
        output = stream.result().outputs[0]
        assert output.finish_reason != "error", output
        return output


@functools.cache
def model(kind="byte level"):
    backend = _byte_level(kind == "prefix space") if kind in KINDS[:2] else _byte_fallback(kind)
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
    return Model(backend)
