"""What became of each row."""

import enum

import jax
import jax.numpy as jnp
import numpy as np


class Status(enum.IntEnum):
    """The values of a result's `status`. Any but `OK` comes with token 0, which must not be used."""

    OK = 0
    """The token is good."""
    INACTIVE = 1
    """A padding row, an empty slot or a finished request."""
    INVALID_LOGITS = 2
    """The row holds NaN or +inf, on arrival or after a processor; or its host processor raised."""
    ALL_MASKED = 3
    """No token is left."""
    INVALID_SETTINGS = 4
    """A traced setting, uniform, draft probability, position or history length is NaN or out of range.

    Or a stateful processor lacks its state, or a traced `rollout` cannot serve the row.
    """
    MISSING_MASK = 5
    """The request has `structured_outputs`, and the call has no `grammar_mask`."""
    INVALID_SLOT = 6
    """The row's slot is out of range, or another row names it too."""


def fail(status: jax.Array, failed: jax.Array, reason: Status) -> jax.Array:
    """Records a failure, unless there was an earlier one."""
    return jnp.where((status == np.int32(Status.OK)) & failed, np.int32(reason), status)


def check_top(status: jax.Array, top: jax.Array) -> jax.Array:
    """Records what a row's greatest logit shows: +inf stands for NaN too."""
    return fail(fail(status, top == jnp.inf, Status.INVALID_LOGITS), top == -jnp.inf, Status.ALL_MASKED)
