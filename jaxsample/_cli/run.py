"""Running one command line."""

import argparse
import dataclasses
import json
import secrets
import warnings

import jax

from jaxsample import _self_test
from jaxsample._cli import flags as flags_module
from jaxsample._cli.terminal import say, write, write_result
from jaxsample._generation.beam_search import beam_search
from jaxsample._generation.generate import generate
from jaxsample._generation.inputs import encode_prompt
from jaxsample._generation.model import Model
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._params.sampling import RequestOutputKind, SamplingParams, SamplingType
from jaxsample._text.outputs import RequestOutput
from jaxsample.demo import load_model

_FAILED, _REFUSED = 1, 2


def run(argv: list[str]) -> int:
    """Returns the exit status: 0, 1 if generation failed, or 2 if the command was refused."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say(message)  # type: ignore[assignment]
        try:
            flags = flags_module.parse(argv)
            if flags.self_test:
                return _self_test.main()
            return _answer(flags)
        except (flags_module.UsageError, ParameterError, ModuleNotFoundError) as error:
            say(error)
            return _REFUSED
        except jax.errors.JaxRuntimeError as error:  # Such as running out of memory.
            say(str(error).partition("\n")[0])
            return _FAILED


def _answer(flags: argparse.Namespace) -> int:
    # What can be refused without the model is refused before it is downloaded.
    params, changes = flags_module.request(flags.params), flags_module.config_changes(flags.config)
    text = flags_module.prompt_text(flags.prompt)
    model = load_model(flags.model)
    if model.tokenizer is None:
        raise ParameterError("model", flags.model, "has no tokenizer.json. Use a model that has one.")
    if flags.model_defaults:
        params = flags_module.request(flags.params, model.tokenizer.generation_config)
    config = model.sampler_config.clone(**changes)
    if not flags.raw:
        text = model.tokenizer.apply_chat_template([{"role": "user", "content": text}])
    ids = encode_prompt(model.tokenizer, text, config, add_special_tokens=None if flags.raw else False)

    streamed = as_ids = False
    if isinstance(params, BeamSearchParams):
        (result,) = beam_search(model, [ids], params, config=config)
    else:
        as_ids = not params.detokenize
        final_only = params.output_kind is RequestOutputKind.FINAL_ONLY
        streamed = params.n == 1 and not (flags.json or as_ids or final_only)
        result = _sample(model, ids, params, config, flags.drafts, streamed)

    if flags.json:
        print(json.dumps(dataclasses.replace(result, prompt=text).to_dict(), allow_nan=False))
    else:
        write_result(result, streamed=streamed, as_ids=as_ids)
    failures = [output for output in result.outputs if output.finish_reason == "error"]
    for output in failures:
        say(f"output {output.index} failed: {output.stop_reason}")
    return _FAILED if failures else 0


def _sample(
    model: Model, ids: list[int], params: SamplingParams, config: SamplerConfig, drafts: int, streamed: bool
) -> RequestOutput:
    unsaid = []
    if params.sampling_type is SamplingType.RANDOM:
        params = params.clone(seed=secrets.randbelow(10**9))
        unsaid.append(f"repeat this with --seed {params.seed}")

    def show(piece: RequestOutput) -> None:
        if unsaid:  # Not before the first token, so that a refusal is the only line.
            say(unsaid.pop())
        if streamed:
            write(piece.outputs[0].text)

    params = params.clone(output_kind=RequestOutputKind.DELTA)
    return generate(model, [ids], params, config=config, num_drafts=drafts, on_output=show)[0]
