"""Mirostat 2 (Basu et al., 2021), which steers the tokens' mean surprise to a target."""

from typing import ClassVar, NoReturn

import jax
import jax.numpy as jnp

from jaxsample._core.arithmetic import flush, multiply
from jaxsample._core.manual_axes import vary_like
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import KeepDepth
from jaxsample._kernels.interface import DrawInputs, DrawOutputs
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.context import Context, Values
from jaxsample._stages.custom.stateful import needs_a_request
from jaxsample._stages.filter import cut_copy, plan_for_copy, with_checked_cut
from jaxsample._stages.plan import Plan
from jaxsample._stages.stage import Pin


@pytree_dataclass
class Mirostat(BuiltInProcessor):
    """Keeps the tokens whose surprise is at most `mu` bits, or the likeliest if there are none.

    `mu` starts at `2 * tau`, and falls by `eta * (surprise - tau)` after each token. The surprise is the
    token's in the distribution that it was drawn from. `mu` is a state, so this runs only in a request's
    `logits_processors`, and its row accepts no drafts.

    Attributes:
        tau: Scalar: the mean surprise to aim for, in bits.
        eta: Scalar: the learning rate.

    Examples:
        >>> import jaxsample as js
        >>> params = js.SamplingParams(seed=0, logits_processors=[Mirostat(tau=1.5)])
        >>> batch = js.compile_params([params], js.SamplerConfig(vocab_size=3))
        >>> js.process([[2.0, 1.0, 0.0]], batch, position=0).tolist()
        [[2.0, 1.0, -inf]]
    """

    tau: Values = 5.0
    eta: Values = 0.1

    field = "mirostat"
    pin = Pin.NAMED
    has_state = True
    reads_surprise = True
    request_fields: ClassVar = {"tau": "mirostat_tau", "eta": "mirostat_eta"}

    def init(self, context: Context) -> jax.Array:
        """Each row's `mu` before its first token."""
        tau = context.scalars(self.tau)
        return vary_like(flush(tau + tau), context.used)

    def plan(self, plan: Plan, context: Context) -> Plan:
        mu = flush(plan.states[self.field])
        cut = KeepDepth(mu < jnp.inf, depth=mu, total_power=-1)
        return with_checked_cut(plan, self.field, cut, ~jnp.isnan(mu), context)

    def amend_draw(self, inputs: DrawInputs, context: Context) -> DrawInputs:
        return inputs.with_surprise(context.used)

    def update(self, mu: jax.Array, drawn: DrawOutputs) -> jax.Array:
        """`mu` after a token. A replayed one that was cut has an infinite surprise, and changes nothing."""
        assert drawn.surprise is not None
        tau, eta = (flush(jnp.asarray(x, jnp.float32).reshape(mu.shape)) for x in (self.tau, self.eta))
        step = flush(multiply(eta, flush(drawn.surprise - tau)))
        return jnp.where(drawn.surprise < jnp.inf, flush(mu - step), mu)

    def apply(self, logits: jax.Array, context: Context) -> NoReturn:
        raise needs_a_request(type(self).__name__)

    def apply_with_state(
        self, mu: jax.Array, logits: jax.Array, context: Context
    ) -> tuple[jax.Array, jax.Array]:
        plan = plan_for_copy(logits, context).failing(jnp.isnan(context.scalars(self.eta)))
        return cut_copy(self.plan(plan.replace(states={self.field: mu}), context), context), mu
