"""From whatever users list as processors to a flat list of batched ones."""

from collections.abc import Iterable

from jaxsample._processors.built_in import BuiltInProcessor
from jaxsample._processors.functions import Chain, Function, Processor, as_pytree, form_of, name_of
from jaxsample._processors.stateful import Stateful, StatefulProcessor


def flatten(processors: Iterable[object]) -> list[BuiltInProcessor]:
    """Checks processors, and unpacks the chains and lists among them."""
    flat: list[BuiltInProcessor] = []
    for processor in processors:
        if isinstance(processor, Chain):
            flat += processor.transforms
        elif (
            isinstance(processor, BuiltInProcessor) and type(processor).__call__ is BuiltInProcessor.__call__
        ):
            flat.append(processor)
        elif isinstance(processor, StatefulProcessor):
            flat.append(Stateful(as_pytree(processor), name_of(processor)))
        elif isinstance(processor, tuple | list) and not callable(processor):
            flat += flatten(processor)
        else:
            flat.append(_function(processor))  # type: ignore[arg-type]
    return flat


def _function(processor: Processor) -> Function:
    form = form_of(processor)
    return Function(as_pytree(processor), form.reads_prompt, name_of(processor), form.takes_key)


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
