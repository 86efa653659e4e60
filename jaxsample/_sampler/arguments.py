"""The arguments of a call on requests, and their checks."""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.masks import mask_words
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.tokens import Tokens, to_int32
from jaxsample._sampler.batch import Batch, keep_host_functions, with_text_rules
from jaxsample._sampler.inputs import as_array, checked_logits, per_row
from jaxsample._sampler.mesh import full_width, replicate


@flax.struct.dataclass
class RequestTable:
    """Requests and all that they have so far, `[S, ...]`."""

    batch: Batch
    prompt: Tokens | None
    output: Tokens | None
    processor_state: ProcessorState | None = None

    @classmethod
    def of(
        cls,
        batch: Batch,
        prompt: Tokens | None,
        output: Tokens | None,
        processor_state: ProcessorState | None = None,
    ) -> "RequestTable":
        """From a caller's arguments."""
        if not isinstance(batch, Batch):
            raise ParameterError("batch", batch, "is not a Batch. Make one with compile_params.")
        check_processor_state(processor_state)
        keep_host_functions(batch)
        batch = with_text_rules(batch, None)  # The sampler reads none, so they must not recompile it.
        return cls(batch, _history("prompt", prompt), _history("output", output), processor_state)


@flax.struct.dataclass
class StepArrays:
    """What one call brings beside the logits, `[B, ...]`.

    Attributes:
        slots: Which request each row serves, in range. None if row `i` serves request `i`.
        status: What is already known to be wrong with a row.
        drafts: `[B, K]`. With them the logits and the mask have an axis `K + 1` after the first.
        earlier_steps: How many tokens a row drew in the earlier turns of its episode.
    """

    slots: jax.Array | None = None
    status: jax.Array | None = None
    position: jax.Array | None = None
    grammar_mask: jax.Array | None = None
    uniforms: jax.Array | None = None
    drafts: jax.Array | None = None
    earlier_steps: jax.Array | None = None

    @classmethod
    def of(cls, **given: ArrayLike | None) -> "StepArrays":
        """From a caller's arguments."""
        return cls(**{name: as_array(name, value) for name, value in given.items() if value is not None})


def check_processor_state(value: object) -> None:
    if value is not None and not isinstance(value, ProcessorState):
        rule = "is not a state of processors. Pass a result's processor_state, or a slot's."
        raise ParameterError("processor_state", ..., rule)


def checked_shapes(logits: jax.Array, table: RequestTable, arrays: StepArrays) -> StepArrays:
    """Refuses arguments whose shapes disagree. Returns the arrays with a value for each row, in 32 bits."""
    config, num_requests = table.batch.config, len(table.batch.active)
    width = full_width(checked_logits(logits, config.vocab_axis), config.vocab_axis)
    shape: tuple[int, ...] = (num_requests if arrays.slots is None else len(arrays.slots),)
    if (drafts := arrays.drafts) is not None:
        if drafts.ndim != 2 or len(drafts) != shape[0] or drafts.dtype.kind != "i":
            rule = f"has the type {jax.typeof(drafts)}. Pass integers [{shape[0]}, K], padded with -1."
            raise ParameterError("drafts", ..., rule)
        if table.output is None:
            raise ParameterError("output", None, "is what the drafts follow. Pass the outputs as Tokens.")
        arrays = dataclasses.replace(arrays, drafts=to_int32(drafts))
        shape += (drafts.shape[1] + 1,)
    if logits.shape[:-1] != shape or width < config.vocab_size:
        rule = f"has the shape {logits.shape}. Pass {(*shape, config.vocab_size)}, or more columns."
        raise ParameterError("logits", ..., rule)
    _check_history("prompt", table.prompt, num_requests)
    _check_history("output", table.output, num_requests)
    if any(x.shape[:1] != (num_requests,) for x in jax.tree.leaves(table.processor_state)):
        rule = f"does not have the batch's {num_requests} rows. Pass the last result's, for this batch."
        raise ParameterError("processor_state", ..., rule)
    if arrays.grammar_mask is not None:
        check_mask(arrays.grammar_mask, shape, config.vocab_size, width)
    for name, dtype in {"position": jnp.int32, "uniforms": jnp.float32}.items():
        if (value := getattr(arrays, name)) is not None:
            value = per_row(name, replicate(value, logits), shape[:1], dtype)
            arrays = dataclasses.replace(arrays, **{name: value})
    return arrays


def _history(name: str, tokens: Tokens | None) -> Tokens | None:
    if tokens is None:
        return None
    if not isinstance(tokens, Tokens):
        raise ParameterError(name, tokens, "is not Tokens. Make them with Tokens.from_lists.")
    return Tokens(as_array(name, tokens.ids), as_array(name, tokens.length))


def _check_history(name: str, tokens: Tokens | None, rows: int) -> None:
    if tokens is None:
        return
    are_integers = all(x.dtype.kind in "iu" or not x.size for x in (tokens.ids, tokens.length))
    if not (are_integers and tokens.ids.ndim == 2 and tokens.ids.shape[:1] == tokens.length.shape == (rows,)):
        rule = f"must have integer ids [{rows}, capacity] and lengths [{rows}]. Use Tokens.from_lists."
        raise ParameterError(name, ..., rule)


def check_mask(mask: jax.Array, rows: tuple[int, ...], vocab_size: int, width: int) -> None:
    # It may cover padding too, but a word for each token means that it was never packed.
    fewest, most = mask_words(vocab_size), max(vocab_size - 1, mask_words(width))
    if (
        mask.dtype not in (jnp.int32, jnp.uint32)
        or mask.shape[:-1] != rows
        or not fewest <= mask.shape[-1] <= most
    ):
        rule = f"has the type {jax.typeof(mask)}. Pass packed int32 {[*rows, fewest]}, a bit for each token."
        raise ParameterError("grammar_mask", ..., rule)
