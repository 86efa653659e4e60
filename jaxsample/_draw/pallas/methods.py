"""Calls with the methods of docs/methods-spec.md, for which the kernel has no code.

The portable implementation finds the kept tokens and the temperature, and the kernel draws among them.
"""

import dataclasses

import jax.numpy as jnp

from jaxsample._draw import xla
from jaxsample._draw.edits import EditedLogits
from jaxsample._draw.pallas import call
from jaxsample._draw.seam import DrawInputs, DrawOutputs, Randomness
from jaxsample._draw.shard import Shard
from jaxsample._draw.xla.edits import apply_edits


def draw(inputs: DrawInputs) -> DrawOutputs:
    """The kernel's draw, after any methods."""
    if inputs.filters.methods is None and inputs.wants_surprise is None:
        return call.draw(inputs)
    logits, size, query = inputs.logits, inputs.vocab_size, inputs.ranking
    cut = xla.draw(DrawInputs(logits, inputs.status, inputs.filters, Randomness(), size, with_kept=True))
    assert cut.kept is not None
    kept = EditedLogits(jnp.where(cut.kept, apply_edits(logits, Shard(size, cut.kept.shape[1])), -jnp.inf))
    filters = dataclasses.replace(inputs.filters, max_depth=None, top_k=None, top_p=None, methods=None)
    if cut.temperature is not None:
        filters = filters.at_temperature(cut.temperature)

    is_raw = query is not None and not query.processed
    plain = dataclasses.replace(inputs, logits=kept, status=cut.status, filters=filters, wants_surprise=None)
    outputs = call.draw(dataclasses.replace(plain, ranking=None) if is_raw else plain)
    chosen = DrawInputs(kept, outputs.status, filters, Randomness(), size, forced=outputs.tokens)
    if is_raw:
        raw = dataclasses.replace(chosen, logits=EditedLogits(logits.values, logits.mask), ranking=query)
        outputs = dataclasses.replace(outputs, ranking=call.draw(raw).ranking)
    if inputs.wants_surprise is not None:
        surprise = xla.draw(dataclasses.replace(chosen, wants_surprise=inputs.wants_surprise)).surprise
        outputs = dataclasses.replace(outputs, surprise=surprise)
    return dataclasses.replace(outputs, temperature=cut.temperature)
