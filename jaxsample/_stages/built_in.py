"""What the library's own processors have in common.

To users, each is a function of one row. Inside, it works on a batch, and each of its leaves has the row as
its first axis.
"""

import abc
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import flush, widen
from jaxsample._core.errors import ParameterError
from jaxsample._core.id_lists import IdLists
from jaxsample._core.manual_axes import vary_like
from jaxsample._core.pytrees import jit_by_class
from jaxsample._core.tokens import PAD, Tokens, check_fits_32_bits
from jaxsample._kernels.edits import Edit, EditedLogits
from jaxsample._kernels.xla.edits import apply_edits
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig, check_ids
from jaxsample._params.fields import plain
from jaxsample._params.sampling import IDS_RULE, SamplingParams
from jaxsample._params.validated import parse_field
from jaxsample._stages.context import Context
from jaxsample._stages.custom.host_functions import keep_in_program
from jaxsample._stages.plan import Plan
from jaxsample._stages.stage import PyTree, Stage

_ID_LISTS = ("allowed_token_ids", "stop_token_ids", "bad_words_token_ids", "dry_sequence_breaker_ids")
_LISTS = (*_ID_LISTS, "logit_bias")


class BuiltInProcessor(Stage, abc.ABC):
    """A stage that can also work on a copy of the logits: in a request's own list, or called by itself."""

    reads_surprise: ClassVar[bool] = False
    """Whether its `update` reads `DrawOutputs.surprise`."""

    @property
    def reads_logprob(self) -> bool:
        """Whether its `update` reads `DrawOutputs.stats`."""
        return False

    @abc.abstractmethod
    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        """Maps whole rows, float32 `[R, V]`, to others. Only those that the context `used` count."""

    def apply_with_state(
        self, state: PyTree, logits: jax.Array, context: Context
    ) -> tuple[jax.Array, PyTree]:
        """`apply`, with the state that it has, if any."""
        return self.apply(logits, context), state

    def __call__(self, prompt: Tokens | None, output: Tokens | None, logits: jax.Array) -> jax.Array:
        """Maps one row of logits `[V]` to float32 `[V]`. A history that is not read may be None."""
        self._check(np.shape(logits)[-1] if np.ndim(logits) else 0)
        check_fits_32_bits("prompt", prompt)
        check_fits_32_bits("output", output)
        keep_in_program(self.leases())
        return _apply_to_one_row(self, prompt, output, logits)

    def _check_ranges(self, vocab_size: int) -> None:
        """Refuses a value that the field of the same meaning would refuse. Tracers have none to check."""
        for attribute, field in self.request_fields.items():
            if (values := self._known(attribute)) is not None:
                try:
                    _check_as(field, values, vocab_size)
                    check_fits_32_bits(field, values.tolist() if values.dtype == object else values)
                except ParameterError as error:
                    raise self._refusal(attribute, error.rule) from None

    def _check(self, vocab_size: int) -> None:
        """Refuses what cannot run. An example in a pin only stands for its shapes, so it is spared this."""
        self._check_ranges(vocab_size)
        for attribute, field in self.request_fields.items():
            if field not in _LISTS and (values := self._known(attribute)) is not None and values.size != 1:
                raise self._refusal(attribute, "must be a single number.")

    def _known(self, attribute: str) -> np.ndarray | None:
        """An attribute's values, or None if they are traced."""
        value = getattr(self, attribute)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            return None
        try:
            return np.asarray(jax.device_get(value))
        except ValueError:
            raise self._refusal(attribute, "is ragged. Pass a flat list.") from None

    def _refusal(self, attribute: str, rule: str) -> ParameterError:
        part = f"{type(self).__name__}.{attribute}"
        return ParameterError("logits_processors", plain(getattr(self, attribute)), rule, part=part)


class EditingProcessor(BuiltInProcessor):
    """A processor that changes only some listed ids. The draw makes its edits without copying the logits."""

    @abc.abstractmethod
    def edits(self, context: Context) -> tuple[Edit, ...]:
        """What it does to the rows that the context `used`."""

    def plan(self, plan: Plan, context: Context) -> Plan:
        return plan.with_edits(self.field, self.edits(context))

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return apply_edits(EditedLogits(logits, edits=self.edits(context)), context.vocab_size)


def _check_as(field: str, values: np.ndarray, vocab_size: int) -> None:
    """Holds each of some values to a field's rule. Lists of ids may be padded."""
    if field in _ID_LISTS:
        if values.size and values.dtype.kind not in "iu":
            raise ParameterError(field, ..., IDS_RULE)
        check_ids(field, [int(values.min(initial=0)), int(values.max(initial=0))], vocab_size, lowest=PAD)
    elif field == "logit_bias":
        parse_field(SamplingParams, field, dict(enumerate(set(values.ravel().tolist()))))
    else:
        for value in values.ravel().tolist():
            value = "None" if value is None else value
            if field != "temperature":
                parse_field(SamplingParams, field, value)
            elif not (isinstance(value, float) and 0 < value < 1):  # The field would raise a tiny one.
                parse_field(BeamSearchParams, field, value)  # This one has the plain range, up to 2.


@jax.custom_jvp
def with_gradient_of(model: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the gradient of `model`. A setting that is skipped when it is neutral still has one."""
    return value


with_gradient_of.defjvps(lambda tangent, *_: tangent, None)


@jit_by_class()
def _apply_to_one_row(*arguments: object) -> jax.Array:
    processor, prompt, output, logits = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], arguments)
    chex.assert_rank(logits[0], 1)

    def history(tokens: Tokens | None) -> IdLists | None:
        if tokens is None:
            return None
        chex.assert_rank(tokens.ids[0], 1)
        return IdLists.of(tokens.ids, tokens.length)

    used, config = vary_like(jnp.ones(1, bool), arguments), SamplerConfig(vocab_size=logits.shape[1])
    position = None if output is None else output.length
    context = Context(used, config, history(prompt), history(output), position)
    return processor.apply(flush(widen(logits)), context)[0]
