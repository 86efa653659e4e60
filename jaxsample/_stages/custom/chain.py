"""From whatever users list as processors to a flat list of batched ones."""

import copyreg
from collections.abc import Iterable

from jaxsample._params.sampling import Processor
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.custom.functions import (
    Chain,
    Function,
    as_pytree,
    checked_statics,
    form_of,
    is_built_in,
    name_of,
    unwrap,
)
from jaxsample._stages.custom.stateful import Stateful, StatefulProcessor


def flatten(processors: Iterable[object]) -> list[BuiltInProcessor]:
    """Checks processors, and unpacks the chains and lists among them."""
    flat: list[BuiltInProcessor] = []
    for processor in processors:
        if isinstance(processor, Chain):
            flat += processor.transforms
        elif is_built_in(processor):
            flat.append(processor)
        elif isinstance(processor, StatefulProcessor):
            tree, name = as_pytree(processor), name_of(processor)
            flat.append(Stateful(tree, name, checked_statics(name, tree)))
        elif isinstance(processor, tuple | list) and not callable(processor):
            flat += flatten(processor)
        else:
            flat.append(_function(processor))  # type: ignore[arg-type]
    return flat


def _function(processor: Processor) -> Function:
    form, tree, name = form_of(processor), as_pytree(processor), name_of(processor)
    return Function(tree, form.reads_prompt, name, form.takes_key, checked_statics(name, tree))


def chain(*processors: Processor) -> Processor:
    """Makes one processor, `f(prompt, output, logits)` of a row `[V]`, that runs several in order.

    A chain whose parts take a key or have a state runs only as a part of a request.

    Examples:
        >>> from jaxsample import Tokens, processors
        >>> both = chain(lambda output, logits: -logits, processors.TopK(1))
        >>> both(None, Tokens(jnp.array([-1]), jnp.array(0)), jnp.array([1.0, 2.0])).tolist()
        [-1.0, -inf]
    """
    return Chain(tuple(flatten(processors)))


def _as_given(processor: BuiltInProcessor) -> Processor:
    """The inverse of `flatten`, for one processor."""
    if isinstance(processor, Stateful):
        return unwrap(processor.processor)
    return unwrap(processor.call) if isinstance(processor, Function) else processor


# A pickle holds the call that makes the chain, and so names none of the private classes in it.
copyreg.pickle(Chain, lambda made: (chain, tuple(map(_as_given, made.transforms))))  # type: ignore[arg-type, return-value]
