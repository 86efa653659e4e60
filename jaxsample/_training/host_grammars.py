"""The grammars of a rollout, which the host follows through a callback at each step.

The callbacks are pure functions of each row's request, prompt and output. So JAX may repeat them, and one
program may run in several threads or on several devices. The host only remembers each row's stream from one
step to the next, to save reading the whole output again.
"""

import functools
import logging
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.branching import if_any
from jaxsample._core.errors import ParameterError
from jaxsample._core.masks import mask_words
from jaxsample._core.status import Status
from jaxsample._core.tokens import Tokens
from jaxsample._params.backend import Backend
from jaxsample._params.config import SamplerConfig
from jaxsample._sampler.text_rules import read_grammar
from jaxsample._streams.masks import grammar_mask
from jaxsample._streams.stream import RequestStream

T = TypeVar("T")

_TOKEN_BYTES = 4


class _Row(NamedTuple):
    """All that a stream's state depends on. The tokens are the bytes of int32 arrays."""

    grammar: bytes
    prompt: bytes
    output: bytes


class HostGrammars:
    """Runs a `RequestStream` for each row that has a grammar, so that its tokens are those of `generate`."""

    def __init__(self, config: SamplerConfig, backend: Backend, num_rows: int) -> None:
        self._config, self._backend = config, backend
        self._streams: dict[_Row, list[RequestStream]] = {}
        # Only a program that was interrupted leaves any behind.
        self._most_remembered = 4 * num_rows * jax.local_device_count()
        self._lock = threading.Lock()

    def masks(self, is_wanted: jax.Array, packed: jax.Array, prompts: Tokens, outputs: Tokens) -> jax.Array:
        """The tokens that each row may draw next, int32 `[B, words]`. Other rows may draw any."""
        ones = jnp.full((len(is_wanted), mask_words(self._config.vocab_size)), -1, jnp.int32)
        rows = is_wanted, packed, prompts, outputs
        return if_any(is_wanted, lambda: _call(self._masks, ones, rows), ones, like=rows)

    def verdicts(
        self, is_wanted: jax.Array, packed: jax.Array, prompts: Tokens, outputs: Tokens
    ) -> tuple[jax.Array, jax.Array]:
        """For outputs that have ended, how many of their tokens stand, and their status, `[B]`.

        A mask cannot block every fault, such as JSON that breaks its schema in a way that shows at its end.
        """
        fine = outputs.length, jnp.zeros_like(outputs.length)
        rows = is_wanted, packed, prompts, outputs
        return if_any(is_wanted, lambda: _call(self._verdicts, fine, rows), fine, like=rows)

    def _masks(self, *arrays: np.ndarray) -> np.ndarray:
        rows = _rows(*arrays)
        streams = {place: self._stream(row) for place, row in rows.items()}
        masks = grammar_mask([streams.get(place) for place in range(len(arrays[0]))], self._config)
        for place, stream in streams.items():
            if stream is None or stream.finished:  # The device has seen no end, so this is an error.
                masks[place] = 0
            if stream is not None:
                self._remember(rows[place], stream)
        return masks

    def _verdicts(self, *arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        length, status = np.array(arrays[-1]), np.zeros_like(arrays[-1])
        for place, row in _rows(*arrays).items():
            if (stream := self._recall(row) or self._stream(row)) is None:
                status[place] = Status.INVALID_SETTINGS
            elif (output := stream.result().outputs[0]).finish_reason == "error":
                length[place], status[place] = len(output.token_ids), Status.ALL_MASKED
        return length, status

    def _stream(self, row: _Row) -> RequestStream | None:
        """A stream that has taken the row's output, or None if its grammar cannot be compiled."""
        tokens = np.frombuffer(row.output, np.int32)
        if row.output and (stream := self._recall(row._replace(output=row.output[:-_TOKEN_BYTES]))):
            stream.push(tokens[-1])
            return stream
        try:
            prompt = np.frombuffer(row.prompt, np.int32).tolist()
            stream = RequestStream(read_grammar(row.grammar), self._config, prompt, self._backend)
        except ParameterError as error:
            logging.getLogger("jaxsample").error("A row of a rollout gets an error status: %s", error)
            return None
        stream.push(tokens)
        return stream

    def _remember(self, row: _Row, stream: RequestStream) -> None:
        with self._lock:
            self._streams.setdefault(row, []).append(stream)
            if len(self._streams) > self._most_remembered:
                del self._streams[next(iter(self._streams))]

    def _recall(self, row: _Row) -> RequestStream | None:
        with self._lock:
            streams = self._streams.get(row, [])
            if len(streams) == 1:
                del self._streams[row]
            return streams.pop() if streams else None


@functools.lru_cache(maxsize=256)
def check_compiles(packed: bytes, config: SamplerConfig, backend: Backend) -> None:
    """Refuses a grammar that `generate` would refuse."""
    RequestStream(read_grammar(packed), config, [0], backend)


def _call(function: Callable[..., object], like: T, rows: tuple[jax.Array, jax.Array, Tokens, Tokens]) -> T:
    def on_host(*arrays: jax.Array) -> object:
        return function(*map(np.asarray, arrays))

    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    return jax.pure_callback(on_host, types, *jax.tree.leaves(rows), vmap_method="sequential")


def _rows(*arrays: np.ndarray) -> dict[int, _Row]:
    """The rows that are wanted, by their places in the batch."""
    is_wanted, packed, prompt_ids, prompt_length, output_ids, output_length = arrays
    return {
        place: _Row(
            packed[place].tobytes(),
            prompt_ids[place, : prompt_length[place]].tobytes(),
            output_ids[place, : output_length[place]].tobytes(),
        )
        for place in np.flatnonzero(is_wanted).tolist()
    }
