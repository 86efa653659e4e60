"""The servers whose bodies `from_request` reads, each as a table of data."""

from collections.abc import Collection
from typing import Literal

from jaxsample._core.errors import ParameterError
from jaxsample._requests.dialects.llama_cpp import LLAMA_CPP
from jaxsample._requests.dialects.ollama import OLLAMA
from jaxsample._requests.dialects.openai import OPENAI
from jaxsample._requests.dialects.other_programs import FRONT_ENDS, TRANSFORMERS
from jaxsample._requests.dialects.table import Dialect

DialectName = Literal["openai", "llama.cpp", "ollama"]
_DIALECTS: dict[DialectName, Dialect] = {"openai": OPENAI, "llama.cpp": LLAMA_CPP, "ollama": OLLAMA}

# The keys of all tables together.
_KEYS = (OPENAI.keys, LLAMA_CPP.keys, OLLAMA.keys, FRONT_ENDS, TRANSFORMERS)
RENAMED = {key: name for keys in _KEYS for key, name in keys.renamed.items()}
PASSED_OVER = frozenset(key for keys in _KEYS for key in keys.passed_over)
NOT_OFFERED = {key: neutral for keys in _KEYS for key, neutral in keys.not_offered.items()}
TUNING = frozenset(key for keys in _KEYS for key in keys.tuning)
# While these are false, older releases of llama.cpp and Ollama spare the newline from the penalties.
NEWLINE_KEYS = ("penalize_nl", "penalize_newline")


def named(name: DialectName) -> Dialect:
    if not isinstance(name, str) or name not in _DIALECTS:
        rule = 'must be "openai", "llama.cpp" or "ollama". Leave it out to let the body\'s keys decide.'
        raise ParameterError("dialect", name, rule)
    return _DIALECTS[name]


def detect(keys: Collection[str]) -> DialectName:
    """The server that has most of these keys to itself, or OpenAI if neither of the others has any."""
    return max(_DIALECTS, key=lambda name: len(_DIALECTS[name].marks.intersection(keys)))
