"""The filters, dynamic temperature and mirostat, against cases recorded from transformers and llama.cpp."""

import numpy as np
import pytest

import jaxsample as js
from jaxsample import processors
from tests import conformance
from tests.implementations import NATIVE, preferred

RECORDED = conformance.load("methods")
CASES = [
    case for case in RECORDED["cases"] if not any("dry" in key or "ngram" in key for key in case["params"])
]
WAYS = ["reference", NATIVE, pytest.param("xla", marks=pytest.mark.slow)]
FORMS = [pytest.param(True, id="fields"), pytest.param(False, id="processors", marks=pytest.mark.slow)]


@pytest.fixture(params=WAYS)
def library(request):
    with preferred(None if request.param == "reference" else request.param):
        yield js.reference if request.param == "reference" else js


def table(name, cases):
    return np.float32([[-np.inf if x is None else x for x in case[name]] for case in cases])


def as_processors(params):
    """The same request, as a list of processors in the order of the stages."""
    p = js.SamplingParams(**params)
    return [
        processors.TopNSigma(p.top_n_sigma),
        processors.DynamicTemperature(p.temperature, p.dynatemp_range, p.dynatemp_exponent),
        processors.MinP(p.min_p),
        processors.TopK(p.top_k),
        processors.TopP(p.top_p),
        processors.Typical(p.typical_p),
        processors.Epsilon(p.epsilon_cutoff),
        processors.Eta(p.eta_cutoff),
        processors.XTC(p.xtc_probability, p.xtc_threshold),
    ]


@pytest.mark.parametrize("as_fields", FORMS)
def test_process_gives_the_recorded_logits(library, as_fields):
    assert len(CASES) == 84
    fields = [c["params"] if as_fields else {"logits_processors": as_processors(c["params"])} for c in CASES]
    batch = js.compile_params(
        [js.SamplingParams(seed=0, **own) for own in fields], js.SamplerConfig(vocab_size=48)
    )
    actual = library.process(table("logits", CASES), batch, position=0)
    np.testing.assert_allclose(actual, table("processed", CASES), rtol=0, atol=1e-4)


@pytest.mark.parametrize("as_fields", FORMS)
def test_mirostat_keeps_what_llama_cpp_kept_at_every_step(library, as_fields):
    runs, requests, state = RECORDED["mirostat"], [], None
    for run in runs:
        own = processors.Mirostat(run["params"]["mirostat_tau"], run["params"]["mirostat_eta"])
        fields = run["params"] if as_fields else {"logits_processors": [own]}
        requests.append(
            js.SamplingParams(trace_decode_token_ids=[s["token"] for s in run["steps"]], **fields)
        )
    batch = js.compile_params(requests, js.SamplerConfig(vocab_size=48))
    for position, steps in enumerate(zip(*(run["steps"] for run in runs), strict=True)):
        arguments = {"logits": table("logits", steps), "position": position, "processor_state": state}
        kept = np.isfinite(library.process(batch=batch, **arguments))
        assert [np.flatnonzero(row).tolist() for row in kept] == [step["kept"] for step in steps]
        state = library.sample(batch=batch, **arguments).processor_state
