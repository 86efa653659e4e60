"""Checking a request's list of processors, once or at each packing."""

from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import unchecked_clone
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.custom.chain import flatten
from jaxsample._stages.custom.functions import Chain
from jaxsample._stages.custom.signature import split


@pytree_dataclass
class _Settled(Chain):
    """Processors that have passed their checks, with leaves that nobody else has."""


def checked_processors(params: SamplingParams, config: SamplerConfig) -> list[BuiltInProcessor]:
    processors = flatten(params.logits_processors)
    if not all(isinstance(given, _Settled) for given in params.logits_processors):
        for processor in processors:
            processor._check(config.vocab_size)
    return processors


def with_settled_processors(params: SamplingParams, config: SamplerConfig) -> SamplingParams:
    """For a request that is packed later: what its user changes until then cannot alter or refuse it."""
    parts = map(split, checked_processors(params, config))
    copies = tuple(signature.with_leaves(leaves) for signature, leaves in parts)
    return unchecked_clone(params, logits_processors=(_Settled(copies),)) if copies else params
