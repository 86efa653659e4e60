"""Whether an output is over, as far as the device can tell: all but stop strings."""

import jax
import jax.numpy as jnp

from jaxsample._draw.schedule import take
from jaxsample._processors.history import History
from jaxsample._processors.repetition_detection import RepetitionDetection
from jaxsample._processors.stops import Stops
from jaxsample._sampler.batch import Batch


def is_finished(
    batch: Batch, slot: jax.Array, prompt_length: jax.Array | int, output: History, is_wanted: jax.Array
) -> jax.Array:
    """Whether a request's last token ends it. False unless the answer `is_wanted`."""
    finished = jnp.bool_(False)
    if column := batch._features.get(Stops.field):
        room = batch.config.max_model_len - jnp.asarray(prompt_length, jnp.int32)
        finished |= take(column.data, slot).is_met(output.at(output.length - 1), output.length, room)
    if column := batch._features.get(RepetitionDetection.field):
        finished |= take(column.data, slot).is_met(output, is_wanted & take(column.used, slot))
    return finished & is_wanted
