"""Marking the requests that have a grammar, which are an error without a mask."""

from jaxsample._features.feature import Feature
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig


class GrammarFeature(Feature[tuple[()]]):
    """It has no arrays: a batch only records which rows use it."""

    field = "structured_outputs"
    pin = None

    def pack(self, request: Request) -> tuple[()] | None:
        return None if request.params.structured_outputs is None else ()

    def pinned(self, config: SamplerConfig) -> tuple[()]:
        return ()


GRAMMAR = GrammarFeature()
