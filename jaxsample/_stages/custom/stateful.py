"""Users' processors that carry a state from one token to the next."""

import abc
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxsample._core.keys import typed_key
from jaxsample._core.manual_axes import vary_like
from jaxsample._core.pytrees import pytree_dataclass, static_field
from jaxsample._core.tokens import Tokens
from jaxsample._kernels.interface import DrawOutputs
from jaxsample._params.sampling import Processor
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.context import Context
from jaxsample._stages.custom.closures import noting_variables
from jaxsample._stages.custom.functions import check_users_code, checked_row, name_of, refusal, traced, unwrap
from jaxsample._stages.stage import PyTree


class StatefulProcessor(abc.ABC):
    """The base of a processor with a state. Subclass it as a `flax.struct.dataclass`.

    Each output of a request has a state of its own: a pytree of arrays, whose shapes and dtypes never change.
    The methods are pure JAX functions of one row, and its row accepts no drafts.

    Examples:
        >>> import flax.struct
        >>> @flax.struct.dataclass
        ... class BanTheLast(StatefulProcessor):
        ...     def init(self, prompt):
        ...         return prompt.ids[prompt.length - 1]
        ...
        ...     def apply(self, state, key, prompt, output, logits):
        ...         return logits.at[state].set(-jnp.inf), state
        ...
        ...     def update(self, state, token, logprob):
        ...         return token
    """

    @abc.abstractmethod
    def init(self, prompt: Tokens) -> PyTree:
        """The state before the first token."""

    @abc.abstractmethod
    def apply(
        self, state: PyTree, key: jax.Array, prompt: Tokens, output: Tokens, logits: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """The new logits, float32 `[V]`, and the new state. `key` is this row's for this step."""

    def update(self, state: PyTree, token: jax.Array, logprob: jax.Array) -> PyTree:
        """The state after the draw. `logprob` is the token's, in the distribution that it was drawn from."""
        return state

    def __call__(self, *arguments: object) -> NoReturn:
        raise needs_a_request(name_of(self))


@pytree_dataclass
class Stateful(BuiltInProcessor):
    """A user's `StatefulProcessor`, over a batch. Each leaf of a state has the row as its first axis."""

    processor: Processor
    name: str = static_field()
    statics: object = static_field(default=None)

    takes_key = has_state = True

    def _check_ranges(self, vocab_size: int) -> None:
        check_users_code(self.name, self.processor, vocab_size)

    @property
    def reads_logprob(self) -> bool:
        """Whether the processor has an `update` of its own."""
        return type(unwrap(self.processor)).update is not StatefulProcessor.update

    def init(self, context: Context) -> PyTree:
        def one_row(processor: Processor, prompt: Tokens) -> PyTree:
            return traced(self.name, lambda: jax.tree.map(_array, unwrap(processor).init(prompt)))

        with noting_variables(self.processor):
            return vary_like(jax.vmap(one_row)(self.processor, context.prompt.tokens()), context.used)

    def apply(self, logits: jax.Array, context: Context) -> NoReturn:
        raise needs_a_request(self.name)

    def apply_with_state(
        self, state: PyTree, logits: jax.Array, context: Context
    ) -> tuple[jax.Array, PyTree]:
        def one_row(processor: Processor, state: PyTree, *arguments: Any) -> tuple[jax.Array, PyTree]:
            result = traced(self.name, lambda: unwrap(processor).apply(state, *arguments))
            if not isinstance(result, tuple) or len(result) != 2:
                raise refusal(self.name, "did not return a pair from apply. Return (logits, state).")
            return checked_row(self.name, arguments[-1], result[0]), self._checked("apply", state, result[1])

        histories = context.prompt.tokens(), context.output.tokens()
        with noting_variables(self.processor):
            return jax.vmap(one_row)(self.processor, state, typed_key(context.key), *histories, logits)

    def update(self, state: PyTree, drawn: DrawOutputs) -> PyTree:
        if not self.reads_logprob:
            return state
        assert drawn.stats is not None

        def one_row(processor: Processor, state: PyTree, token: jax.Array, logprob: jax.Array) -> PyTree:
            new = traced(self.name, lambda: unwrap(processor).update(state, token, logprob))
            return self._checked("update", state, new)

        with noting_variables(self.processor):
            return jax.vmap(one_row)(self.processor, state, drawn.tokens, drawn.stats.logprob)

    def uses_key(self, vocab_size: int) -> bool:
        """Whether one row's `apply` reads its key. If it does not, a greedy request needs no seed."""
        tokens = Tokens(jnp.zeros(_SOME_CAPACITY, jnp.int32), jnp.int32(0))

        def apply(key: jax.Array, wrapped: Processor) -> Any:
            processor = unwrap(wrapped)
            return processor.apply(
                processor.init(tokens), key, tokens, tokens, jnp.zeros(vocab_size, jnp.float32)
            )

        program = traced(self.name, lambda: jax.make_jaxpr(apply)(jax.random.key(0), self.processor)).jaxpr
        read = [*program.outvars, *(value for equation in program.eqns for value in equation.invars)]
        return any(value is program.invars[0] for value in read)

    def _checked(self, method: str, old: PyTree, new: PyTree) -> PyTree:
        """The new state, in which a Python number takes the dtype of the array that it replaces."""
        if jax.tree.structure(old) == jax.tree.structure(new):  # type: ignore[operator]
            new = traced(self.name, lambda: jax.tree.map(_array, new, old))
            if _types(old) == _types(new):
                return new
        rule = (
            f"changes its state from {_types(old)} to {_types(new)} in {method}. Keep its shapes and dtypes."
        )
        raise refusal(self.name, rule)


_SOME_CAPACITY = 1024


def _array(leaf: Any, like: jax.Array | None = None) -> jax.Array:
    array = jnp.asarray(leaf)
    if not jax.typeof(array).weak_type:
        return array
    return array.astype(array.dtype if like is None else jnp.result_type(array, like))


def _types(state: PyTree) -> str:
    return str(jax.tree.map(lambda x: f"{getattr(x, 'dtype', type(x).__name__)}{list(jnp.shape(x))}", state))


def needs_a_request(name: str) -> Exception:
    return refusal(name, "has a state, which only a request can carry. List it in logits_processors.")
