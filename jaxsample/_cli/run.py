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
from jaxsample._core.errors import ParameterError, blame
from jaxsample._generation.beam_search import beam_search
from jaxsample._generation.generate import generate
from jaxsample._generation.model import Model
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import RequestOutputKind, SamplingParams, SamplingType
from jaxsample._streams.outputs import RequestOutput
from jaxsample._tokenizer.tokenizer import Tokenizer
from jaxsample.demo.loading import load_model, load_settings

_FAILED, _REFUSED = 1, 2
_LONG_PROMPT = 2**15  # Characters.


def run(argv: list[str]) -> int:
    """Returns the exit status: 0, 1 if generation failed, or 2 if the command was refused."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say(message)  # type: ignore[assignment]
        try:
            flags = flags_module.parse(argv)
            if flags.self_test:
                return _self_test.main()
            if flags.report:
                return _self_test.main(flags.report)
            return _answer(flags)
        except (flags_module.UsageError, ParameterError, ModuleNotFoundError) as error:
            say(error)
            return _REFUSED
        except jax.errors.JaxRuntimeError as error:  # Such as running out of memory.
            say(str(error).partition("\n")[0])
            return _FAILED


def _answer(flags: argparse.Namespace) -> int:
    # What can be refused without the model is refused before it is downloaded.
    params = flags_module.request(flags.params, dialect=flags.dialect)
    changes = flags_module.config_changes(flags.config)
    text = flags_module.prompt_text(flags.prompt)
    if len(text) > _LONG_PROMPT:  # It may well not fit, and that can be told without the weights.
        _, _, config, tokenizer = load_settings(flags.model)
        _read_prompt(flags, text, tokenizer, config.clone(**changes))
    model = load_model(flags.model)
    config = model.sampler_config.clone(**changes)
    text, ids = _read_prompt(flags, text, model.tokenizer, config)
    if flags.model_defaults and model.tokenizer:
        params = flags_module.request(flags.params, model.tokenizer.generation_config, flags.dialect)

    streamed = as_ids = False
    if isinstance(params, BeamSearchParams):
        (result,) = beam_search(model, [ids], params, config=config)
    else:
        as_ids = not params.detokenize
        final_only = params.output_kind is RequestOutputKind.FINAL_ONLY
        streamed = params.n == 1 and not (flags.json or as_ids or final_only)
        result = _sample(model, ids, params, config, flags, streamed)

    if flags.json:
        print(json.dumps(dataclasses.replace(result, prompt=text).to_dict(), allow_nan=False))
    else:
        write_result(result, streamed=streamed, as_ids=as_ids)
    failures = [output for output in result.outputs if output.finish_reason == "error"]
    for output in failures:
        say(f"output {output.index} failed: {output.stop_reason}")
    return _FAILED if failures else 0


def _read_prompt(
    flags: argparse.Namespace, text: str, tokenizer: Tokenizer | None, config: SamplerConfig
) -> tuple[str, list[int]]:
    """The whole prompt, as text and as ids."""
    if tokenizer is None:
        raise ParameterError("model", flags.model, "has no tokenizer.json. Use a model that has one.")
    if flags.raw:
        return text, tokenizer.encode(text, max_model_len=config.max_model_len)
    chat = [{"role": "user", "content": text}]
    ids = tokenizer.apply_chat_template(chat, tokenize=True, max_model_len=config.max_model_len)
    return tokenizer.apply_chat_template(chat), ids


def _sample(
    model: Model,
    ids: list[int],
    params: SamplingParams,
    config: SamplerConfig,
    flags: argparse.Namespace,
    streamed: bool,
) -> RequestOutput:
    with blame("draft_model", flags.draft_model):
        drafter = None if flags.draft_model is None else load_model(flags.draft_model)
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
    return generate(
        model, [ids], params, config=config, num_drafts=flags.drafts, draft_model=drafter, on_output=show
    )[0]
