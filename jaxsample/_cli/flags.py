"""The flags, and the requests that they add up to."""

import argparse
import dataclasses
import functools
import os
import reprlib
import sys
from typing import Any, BinaryIO, NoReturn

from jaxsample._core import saved_text
from jaxsample._core.errors import ParameterError
from jaxsample._core.one_line import one_line
from jaxsample._core.version import __version__
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.filter_order import FILTER_FIELDS
from jaxsample._params.json_text import parse_json
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import (
    parse_field,
    parse_fields,
)
from jaxsample._requests.dialects import DialectName
from jaxsample._requests.dialects.llama_cpp import LLAMA_CPP
from jaxsample._requests.nested_settings import without_fields
from jaxsample._requests.request_body import dialect_of
from jaxsample.demo.loading import DEFAULT_MODEL

_MAX_TOKENS = 256
_MAX_INPUT_BYTES = 2**24
_FIELD_FLAGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "seed",
    "max_tokens",
    "n",
    "stop",
    "logprobs",
)
# `from_request` leaves these keys to a server.
_PROMPT_KEYS = """
    chat_template chat_template_kwargs continue_final_message documents instructions lora raw reasoning
    reasoning_effort suffix system template think truncate_prompt_tokens
""".split()  # noqa: SIM905
# The methods' fields that are numbers, each with its line of help.
_METHOD_FLAGS = {
    spec.name: spec.metadata["help"] for spec in dataclasses.fields(SamplingParams) if spec.metadata["help"]
}


class UsageError(Exception):
    """A command line that cannot be read."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{one_line(message)}. See --help.")


def parse(argv: list[str]) -> argparse.Namespace:
    """Reads the flags. `params` and `config` come back as dicts, with the flags merged into `params`."""
    parser = _Parser(prog="jaxsample", description="Generate text with a Llama or Qwen.", allow_abbrev=False)
    parser.add_argument("prompt", nargs="?", help="the user's message, or - to read it from standard input")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (%(default)s)")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    parser.add_argument("--version", action="version", version=f"jaxsample {__version__}")
    parser.add_argument("--self-test", action="store_true", help="check the sampler on this machine")
    parser.add_argument(
        "--report",
        nargs="?",
        const="full",
        choices=["full", "small"],
        help="check it further, and time it beside other samplers, in under 10 minutes (full)",
    )

    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", "--temp", type=float, metavar="T", help="0 is greedy (1)")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the fewest tokens with this share of the mass")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times as likely as the first")
    add("--repetition-penalty", "--repeat-penalty", type=float, metavar="X", help="over 1, repeat less (1)")
    add("--seed", type=int, help="left out, one is picked and printed")
    add("--max-tokens", type=int, metavar="N", help=f"the most to generate ({_MAX_TOKENS})")
    add("-n", type=int, help="how many outputs (1)")
    add("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
    add("--logprobs", type=int, metavar="N", help="list each token's logprob, and the top N")
    add("--params", metavar="JSON", help="any request fields, as JSON or @FILE; the flags above win")
    add("--model-defaults", action="store_true", help="fill unset fields from generation_config.json")
    add("--config", metavar="JSON", help="changes to the model's SamplerConfig, as JSON or @FILE")

    add = parser.add_argument_group("methods of transformers and llama.cpp").add_argument
    for name, effect in _METHOD_FLAGS.items():
        default = getattr(SamplingParams(), name)
        keys = [name, *(key for key, field in LLAMA_CPP.keys.renamed.items() if field == name)]
        spellings = (f"--{key.replace('_', '-')}" for key in keys)
        kind, metavar = (float, "X") if isinstance(default, float) else (int, "N")
        add(
            *spellings,
            type=kind,
            metavar=metavar,
            help=effect + ("" if default is None else f" ({default:g})"),
        )
    add(
        "--filter-order",
        type=lambda text: text.replace(",", " ").split(),
        metavar="A,B",
        help=f"the filters to run first ({', '.join(FILTER_FIELDS)})",
    )
    add(
        "--dry-sequence-breaker",
        dest="dry_sequence_breakers",
        action="append",
        type=lambda text: text.replace(r"\n", "\n").replace(r"\t", "\t"),
        metavar="TEXT",
        help=r'DRY: a text that ends a repeat, or "none"; may be repeated (\n, :, " and *)',
    )

    add = parser.add_argument_group("other ways to decode").add_argument
    add(
        "--drafts", type=int, default=0, metavar="K", help="draft K tokens a step, by lookup or --draft-model"
    )
    add("--draft-model", metavar="NAME", help="a smaller model with the same tokenizer (4 drafts a step)")
    add("--beam-width", type=int, metavar="W", help="search with W beams instead of sampling")

    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        hint = (
            ". Other fields go in --params"
            if unknown[0].startswith("-")
            else ". Put the whole prompt in quotes"
        )
        parser.error(f"unrecognized argument {reprlib.repr(unknown[0])}{hint}")
    if flags.self_test:
        if len(argv) > 1:
            parser.error("--self-test takes no other arguments")
        return flags
    if flags.report:
        if any(word not in ("--report", flags.report, f"--report={flags.report}") for word in argv):
            parser.error("--report takes no other arguments")
        return flags
    if flags.prompt is None:
        parser.error('give a prompt, such as "Why is the sky blue?"')

    flags.params, flags.config = _document("params", flags.params), _document("config", flags.config)
    if flags.dry_sequence_breakers == ["none"]:
        flags.dry_sequence_breakers = []
    names = (*_FIELD_FLAGS, *_METHOD_FLAGS, "filter_order", "dry_sequence_breakers", "beam_width")
    given = {name: value for name in names if (value := getattr(flags, name)) is not None}
    flags.dialect = dialect_of(SamplingParams, flags.params)  # A flag may replace the key that tells it.
    flags.params = without_fields(flags.params, given) | given
    if "beam_width" in flags.params and (flags.drafts or flags.draft_model or flags.model_defaults):
        parser.error("a beam search takes none of --drafts, --draft-model and --model-defaults")
    if "version" in flags.params and "beam_width" in flags.params:
        parser.error('--params has a "version", so it holds stored sampling parameters, not a beam search')
    if "version" in flags.params and flags.model_defaults:
        parser.error(
            "--model-defaults has no unset field to fill, since --params holds stored parameters. "
            'Remove the flag, or their "version"'
        )
    return flags


def request(
    fields: dict[str, Any],
    generation_config: dict[str, Any] | None = None,
    dialect: DialectName | None = None,
) -> SamplingParams | BeamSearchParams:
    """The request that `params` describes: a search, stored parameters or the body of an API request."""
    for key in _PROMPT_KEYS:
        if fields.get(key):
            rule = "would change the prompt, which --params cannot do. Remove it, or use --raw."
            raise ParameterError(key, fields[key], rule)
    if "beam_width" in fields:
        if without_fields(fields, ["max_tokens"]) == fields:
            fields = {"max_tokens": _MAX_TOKENS} | fields
        return BeamSearchParams(**parse_fields(BeamSearchParams, fields))
    if "version" in fields:
        return SamplingParams.from_json(fields)
    defaults = {"max_tokens": _MAX_TOKENS} | (generation_config or {})
    params = SamplingParams.from_request(fields, generation_config=defaults, dialect=dialect)
    if params.extra_args:
        raise ParameterError(
            "extra_args", params.extra_args, "is for an engine, and none reads it. Remove it."
        )
    return params


def config_changes(fields: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `SamplerConfig.clone` that `config` describes."""
    return {name: parse_field(SamplerConfig, name, value) for name, value in fields.items()}


def prompt_text(prompt: str) -> str:
    """The prompt itself, or standard input for `-`."""
    if prompt != "-":
        return prompt
    if sys.stdin is None:
        raise ParameterError("prompt", "-", "needs standard input, which is closed. Give the text itself.")
    try:
        return saved_text.decode(_bounded("prompt", sys.stdin.buffer))
    except OSError as error:
        raise ParameterError("prompt", "-", f"cannot be read: {error.strerror}. Check the input.") from None
    except UnicodeDecodeError:
        raise ParameterError("prompt", "-", "is not UTF-8 text. Save it as UTF-8.") from None


def _document(name: str, given: str | None) -> dict[str, Any]:
    """A JSON object from a flag or the file that it names. Null is unset, except in stored parameters."""
    text: str | bytes = "{}" if given is None else given
    if given and given.startswith("@"):
        try:
            with open(os.path.expanduser(given[1:]), "rb") as file:
                text = _bounded(name, file)
        except OSError as error:
            raise ParameterError(name, given, f"cannot be read: {error.strerror}. Check the path.") from None
    entries = parse_json(text, functools.partial(ParameterError, name, ...))  # A config may hold a secret.
    return {key: value for key, value in entries.items() if value is not None or "version" in entries}


def _bounded(name: str, file: BinaryIO) -> bytes:
    data = file.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise ParameterError(name, ..., f"is over {_MAX_INPUT_BYTES >> 20} MiB, the limit. Shorten it.")
    return data
