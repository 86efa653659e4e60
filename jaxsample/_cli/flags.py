"""The flags, and the requests that they add up to."""

import argparse
import functools
import os
import reprlib
import sys
from typing import Any, BinaryIO, NoReturn

from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._params.internal import parse_field, parse_fields
from jaxsample._params.json_text import parse_json
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.spellings import RENAMED, without_fields
from jaxsample._text.one_line import one_line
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
# For each of the methods' numbers: its placeholder, and what it does.
_METHOD_FLAGS = {
    "no_repeat_ngram_size": ("N", "never repeat N tokens in a row"),
    "dry_multiplier": ("X", "DRY: penalise a token that extends a repeat, by this much at first"),
    "dry_base": ("X", "DRY: the penalty's growth with each repeated token"),
    "dry_allowed_length": ("N", "DRY: the shortest repeat that counts"),
    "dry_penalty_last_n": ("N", "DRY: how many of the last tokens to search"),
    "top_n_sigma": ("X", "keep logits within X standard deviations of the greatest"),
    "dynatemp_range": ("X", "move the temperature by up to X, with the entropy"),
    "dynatemp_exponent": ("X", "the power to which that entropy is raised"),
    "typical_p": ("P", "keep the most typical tokens with this share of the mass"),
    "epsilon_cutoff": ("P", "keep tokens at least this probable"),
    "eta_cutoff": ("P", "the same, with a cutoff that falls as the entropy rises"),
    "xtc_probability": ("P", "XTC: the chance of excluding the top choices at a step"),
    "xtc_threshold": ("P", "XTC: the probability from which a token is a top choice"),
    "mirostat": ("2", "hold the mean surprise steady, with Mirostat 2"),
    "mirostat_tau": ("X", "mirostat: the surprise to aim for, in bits"),
    "mirostat_eta": ("X", "mirostat: the rate of correction"),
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
    parser.add_argument("--self-test", action="store_true", help="check the sampler on this machine")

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
    for name, (metavar, effect) in _METHOD_FLAGS.items():
        default = getattr(SamplingParams(), name)
        keys = [name, *(key for key, field in RENAMED.items() if field == name)]
        spellings = (f"--{key.replace('_', '-')}" for key in keys)
        add(*spellings, type=type(default), metavar=metavar, help=f"{effect} ({default:g})")
    add(
        "--dry-sequence-breaker",
        dest="dry_sequence_breakers",
        action="append",
        type=lambda text: text.replace(r"\n", "\n").replace(r"\t", "\t"),
        metavar="TEXT",
        help=r'DRY: a text that ends a repeat, or "none"; may be repeated (\n, :, " and *)',
    )

    add = parser.add_argument_group("other ways to decode").add_argument
    add("--drafts", type=int, default=0, metavar="K", help="draft K tokens a step by prompt lookup")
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
    if flags.prompt is None:
        parser.error('give a prompt, such as "Why is the sky blue?"')

    flags.params, flags.config = _document("params", flags.params), _document("config", flags.config)
    if flags.dry_sequence_breakers == ["none"]:
        flags.dry_sequence_breakers = []
    names = (*_FIELD_FLAGS, *_METHOD_FLAGS, "dry_sequence_breakers", "beam_width")
    given = {name: value for name in names if (value := getattr(flags, name)) is not None}
    flags.params = without_fields(flags.params, given) | given
    if "beam_width" in flags.params and (flags.drafts or flags.model_defaults):
        parser.error("a beam search takes neither --drafts nor --model-defaults")
    if "version" in flags.params and "beam_width" in flags.params:
        parser.error('--params has a "version", so it holds stored sampling parameters, not a beam search')
    if "version" in flags.params and flags.model_defaults:
        parser.error(
            "--model-defaults has no unset field to fill, since --params holds stored parameters. "
            'Remove the flag, or their "version"'
        )
    return flags


def request(
    fields: dict[str, Any], generation_config: dict[str, Any] | None = None
) -> SamplingParams | BeamSearchParams:
    """The request that `params` describes: a search, stored parameters or the body of an API request."""
    if "version" in fields:
        return SamplingParams.from_json(fields)
    if without_fields(fields, ["max_tokens"]) == fields:
        fields = {"max_tokens": _MAX_TOKENS} | fields
    if "beam_width" in fields:
        return BeamSearchParams(**parse_fields(BeamSearchParams, fields, strict=False))
    return SamplingParams.from_request(fields, generation_config=generation_config)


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
        return _bounded("prompt", sys.stdin.buffer).decode("utf-8-sig")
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
