"""Handing the requests' decoding methods to the draw."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.filters import METHODS_OFF, Filters
from jaxsample._draw.processor_state import ProcessorState
from jaxsample._params.errors import ParameterError
from jaxsample._processors.built_in import with_gradient_of
from jaxsample._processors.dynamic_temperature import DYNAMIC_TEMPERATURE
from jaxsample._processors.filters import keep
from jaxsample._processors.mirostat import MIROSTAT
from jaxsample._processors.top_n_sigma import TOP_N_SIGMA
from jaxsample._processors.xtc import EXCLUDE_TOP_CHOICES
from jaxsample._sampler.batch import column_of
from jaxsample._sampler.features import METHODS
from jaxsample._sampler.randomness import step_keys
from jaxsample._sampler.rows import Rows


def filters_at_this_step(rows: Rows, state: ProcessorState | None) -> Filters:
    """The rows' filters with their methods, of which XTC depends on the key and mirostat on the state."""
    context, settings = rows.context, dict[str, jax.Array]()
    if column_of(rows.batch, EXCLUDE_TOP_CHOICES):
        if rows.uniform is not None:
            rule = "cannot serve xtc_probability, whose coin needs a key. Leave out one of the two."
            raise ParameterError("uniforms", ..., rule)
        context = dataclasses.replace(context, given_key=step_keys(rows))
    for feature in METHODS:
        if column := column_of(rows.batch, feature):
            if feature is MIROSTAT and state is not None:
                own = {"mirostat_mu": state.values[MIROSTAT.field]}
            else:
                own = column.data.settings(context)
            settings |= {name: jnp.where(column.used, x, METHODS_OFF[name]) for name, x in own.items()}
    return rows.filters.with_methods(settings)


def temperature_with_gradient(
    rows: Rows, logits: jax.Array, status: jax.Array, exact: jax.Array
) -> jax.Array:
    """The draw's `exact` temperature, with a gradient to the batch's and, if it is dynamic, to the logits."""
    middle = jnp.where(rows.filters.is_random, rows.batch.temperature, np.float32(1))
    if not (dynamic := column_of(rows.batch, DYNAMIC_TEMPERATURE)):
        return middle
    context = rows.context.only_if(dynamic.used & rows.filters.is_random & (status == 0))
    logits = jnp.where(context.shard.owns(context.shard.column_ids())[None], logits, -jnp.inf)
    if sigma := column_of(rows.batch, TOP_N_SIGMA):
        logits = keep(logits, context.only_if(sigma.used), **sigma.data.settings(context))
    return with_gradient_of(dynamic.data.in_floats(logits, middle, context), exact)
