"""Marking the requests that have stop strings, which only the host can see."""

import numpy as np

from jaxsample._features.feature import Feature
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig


class StopStringsFeature(Feature[np.ndarray]):
    """One flag, for a loop that never visits the host. Every request has it, so that it never recompiles."""

    field = "stop"
    pin = None

    def pack(self, request: Request) -> np.ndarray:
        return np.array(bool(request.params.stop))

    def pinned(self, config: SamplerConfig) -> np.ndarray:
        return np.array(False)


STOP_STRINGS = StopStringsFeature()
