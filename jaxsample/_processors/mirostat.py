"""Mirostat 2 (Basu et al., 2021), which steers the tokens' mean surprise to a target."""

from typing import ClassVar, NoReturn

import jax
import jax.numpy as jnp

from jaxsample._draw.arithmetic import flush, multiply
from jaxsample._draw.manual_axes import vary_like
from jaxsample._features.context import Context, Values
from jaxsample._features.feature import number
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.built_in import BuiltInProcessor
from jaxsample._processors.filters import keep
from jaxsample._processors.method import MethodFeature
from jaxsample._processors.stateful import needs_a_request
from jaxsample._pytrees import pytree_dataclass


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

    _checked_as: ClassVar[dict[str, str]] = {"tau": "mirostat_tau", "eta": "mirostat_eta"}

    def init(self, context: Context) -> jax.Array:
        """Each row's `mu` before its first token."""
        tau = context.scalars(self.tau)
        return vary_like(flush(tau + tau), context.used)

    def apply(self, logits: jax.Array, context: Context) -> NoReturn:
        raise needs_a_request(type(self).__name__)

    def apply_with_state(
        self, mu: jax.Array, logits: jax.Array, context: Context
    ) -> tuple[jax.Array, jax.Array]:
        is_valid = ~jnp.isnan(context.scalars(self.eta))
        return keep(logits, context, mirostat_mu=jnp.where(is_valid, mu, jnp.nan)), mu

    def update(self, mu: jax.Array, surprise: jax.Array) -> jax.Array:
        """`mu` after a token. A replayed one that was cut has an infinite surprise, and changes nothing."""
        tau, eta = (flush(jnp.asarray(x, jnp.float32).reshape(mu.shape)) for x in (self.tau, self.eta))
        step = flush(multiply(eta, flush(surprise - tau)))
        return jnp.where(surprise < jnp.inf, flush(mu - step), mu)


class MirostatFeature(MethodFeature[Mirostat]):
    field = "mirostat"
    pin = "mirostat"

    def pack(self, request: Request) -> Mirostat | None:
        params = request.params
        return Mirostat(number(params.mirostat_tau), number(params.mirostat_eta)) if params.mirostat else None

    def pinned(self, config: SamplerConfig) -> Mirostat:
        return Mirostat(number(0), number(0))


MIROSTAT = MirostatFeature()
