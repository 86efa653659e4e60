"""Imports examples/recipes without the stacks, which are too large for CI.

Each stand-in has the fields of the stack's class that it is named for. scripts/check_*_recipe.py run the same
recipes in the real stacks.
"""

import dataclasses
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import pytest


class LogprobsTensors(NamedTuple):
    logprob_token_ids: Any
    logprobs: Any
    selected_token_ranks: Any


class LogprobsLists(NamedTuple):
    logprob_token_ids: Any
    logprobs: Any
    sampled_token_ranks: Any
    cu_num_generated_tokens: list


@dataclasses.dataclass
class ModelRunnerOutput:
    req_ids: list
    req_id_to_index: dict
    sampled_token_ids: list
    logprobs: Any = None


class AsyncModelRunnerOutput:
    def __init__(self, output):
        self.output = output

    def get_output(self):
        return self.output


@dataclasses.dataclass
class EngineCoreOutput:
    request_id: str
    new_token_ids: list
    finish_reason: Any = None
    stop_reason: Any = None


@dataclasses.dataclass
class EngineCoreOutputs:
    outputs: list = dataclasses.field(default_factory=list)


class FinishAbort(NamedTuple):
    message: str
    status_code: int
    err_type: str


@flax.struct.dataclass
class TunixState:
    decoding_step: Any
    token_buffer: Any
    logprobs_buffer: Any
    done: Any
    seed: Any
    cache: Any = None
    forbidden_token_ids: Any = None
    beam_search_sampling_state: Any = None
    sampling_mode: str = flax.struct.field(pytree_node=False, default="top_p")
    temperature: float = flax.struct.field(pytree_node=False, default=1.0)
    sampling_parameters: dict = flax.struct.field(pytree_node=False, default=None)


@dataclasses.dataclass
class TunixOutput:
    tokens: Any
    logprobs: Any
    padded_prompt_tokens: Any


class TunixSampler:
    """Tunix's loop, for a prompt of one token, over logits `[steps + 1, B, V]`. The last is not stored."""

    def __init__(self, logits, eos):
        self.logits, self.eos = jnp.asarray(logits), jnp.array([eos])
        self._compiled_decode_fn = jax.jit(self._decode_fn)

    def _step(self, state):
        return self._sample(self.logits[state.decoding_step][:, None], self.eos, None, state)

    def _decode_fn(self, params, state):
        return jax.lax.while_loop(lambda s: s.decoding_step < len(self.logits), self._step, self._step(state))

    def __call__(self, seed, temperature, forbidden_tokens=None, **filters):
        shape = self.logits.shape[1::-1]
        buffers = jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), jnp.zeros(shape[0], bool)
        state = TunixState(0, *buffers, seed, temperature=temperature, sampling_parameters=filters)
        state = state.replace(forbidden_token_ids=forbidden_tokens)
        state = jax.device_get(self._compiled_decode_fn(None, state))
        return TunixOutput(state.token_buffer[:, 1:], state.logprobs_buffer[:, 1:], state.token_buffer[:, :1])


_space = types.SimpleNamespace
_STAND_INS = {
    "vllm.v1.engine": _space(EngineCoreOutput=EngineCoreOutput, EngineCoreOutputs=EngineCoreOutputs),
    "vllm.v1.outputs": _space(
        AsyncModelRunnerOutput=AsyncModelRunnerOutput,
        LogprobsLists=LogprobsLists,
        LogprobsTensors=LogprobsTensors,
        ModelRunnerOutput=ModelRunnerOutput,
    ),
    "vllm.v1.request": _space(RequestStatus=_space(FINISHED_ERROR="error")),
    "sgl_jax.srt.managers.schedule_batch": _space(FINISH_ABORT=FinishAbort),
    "maxtext.inference.maxengine.maxengine": _space(MaxEngine=object, engine_api=_space(ResultTokens=_space)),
    "tunix.generate": _space(
        base_sampler=_space(SamplerOutput=TunixOutput), sampler=_space(Sampler=TunixSampler)
    ),
}


def load(stack):
    """The module examples/recipes/<stack>_recipe.py."""
    path = Path(__file__).parents[2] / "examples" / "recipes" / f"{stack}_recipe.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in _STAND_INS.items():
            patch.setitem(sys.modules, name, stand_in)
        spec.loader.exec_module(module)
    return module
