"""SmolLM2 through `generate`. All calls share their shapes and one pin, so each program compiles once."""

import functools
import json
import re

import jsonschema
import pytest

import jaxsample as js
from jaxsample._cli import run as cli
from jaxsample.demo.loading import DEFAULT_MODEL, load_model

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

KEY = 0x1234_5678_9ABC_DEF0


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def fits(schema):
    constraint = {"json": schema, "disable_any_whitespace": True}
    return constraint, lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def matches(pattern, **constraint):
    return constraint or {"regex": pattern}, functools.partial(re.fullmatch, pattern)


WORD = {"type": "string", "maxLength": 10}
DIGIT = {"type": "integer", "minimum": 1, "maximum": 9}
CONSTRAINED = {
    "Describe a person in JSON.": fits(
        closed(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 99})
    ),
    "List some digits.": fits({"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4}),
    "Is it on, and what colour?": fits(
        closed(on={"type": "boolean"}, colour={"enum": ["red", "grün", None]})
    ),
    "Give a point.": fits(closed(at={"$ref": "#/$defs/at"}) | {"$defs": {"at": closed(x=DIGIT, y=DIGIT)}}),
    "Give a code or a digit.": fits({"anyOf": [DIGIT, {"type": "string", "pattern": "^[A-Z]{3}$"}]}),
    "Reply with an empty JSON object: {}": (
        {"json_object": True},
        lambda text: type(json.loads(text)) is dict,
    ),
    "What is the date?": matches(r"(19|20)[0-9]{2}-(0[1-9]|1[0-2])-[0-2][0-9]"),
    "Write in Greek, and give a price.": matches(r"[α-ω]{3,6} [0-9]€"),
    "Is ice cold?": matches(r"Yes\.|No\.|不知道", choice=["Yes.", "No.", "不知道"]),
    "Write a sum.": matches(r"\d([+*]\d){1,3}", grammar='start: D (("+" | "*") D){1,3}\nD: /[0-9]/'),
    "Greet me.": matches(
        r"(Hi|Hello), [A-Z][a-z]{2}!", grammar='root ::= ("Hi" | "Hello") ", " [A-Z] [a-z] [a-z] "!"'
    ),
}


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.fixture(scope="module")
def generate(model):
    config = model.sampler_config.clone(max_model_len=256, pin={"watermarking"}, watermark={"key": KEY})

    def generate(questions, requests):
        chats = [model.tokenizer.apply_chat_template([{"role": "user", "content": q}]) for q in questions]
        results = js.generate(model, chats, requests, config=config, num_slots=1)
        return [result.outputs[0] for result in results]

    return generate


def test_constrained_answers_pass_independent_validators(generate):
    requests = [
        js.SamplingParams(seed=seed, max_tokens=None, structured_outputs=constraint, watermarking=False)
        for seed, (constraint, _) in enumerate(CONSTRAINED.values())
    ]
    for output, (_, accepts) in zip(generate(CONSTRAINED, requests), CONSTRAINED.values(), strict=True):
        assert output.finish_reason == "stop" and accepts(output.text), output.text


@pytest.fixture(scope="module")
def stories(generate):
    """One with the watermark, a plain one, and the starts of plain ones with the same seed and another."""
    marked = js.SamplingParams(seed=7, max_tokens=200, ignore_eos=True)
    plain = marked.clone(watermarking=False)
    starts = [plain.clone(seed=seed, max_tokens=20) for seed in (7, 8)]
    return generate(["Tell me a long story."] * 4, [marked, plain, *starts])


def test_the_same_seed_gives_the_same_text(stories):
    _, first, again, other = stories
    assert (
        len(again.text) > 20 and first.text.startswith(again.text) and not first.text.startswith(other.text)
    )


def test_only_watermarked_text_is_detected_and_only_with_its_key(model, stories):
    marked, plain, *_ = stories
    right, wrong = js.WatermarkConfig(key=KEY), js.WatermarkConfig(key=KEY + 1)
    assert len(marked.token_ids) == 200
    assert js.detect_watermark(marked.token_ids, right).is_watermarked
    assert js.detect_watermark(marked.text, right, tokenizer=model.tokenizer).is_watermarked
    assert not js.detect_watermark(marked.token_ids, wrong).is_watermarked
    assert not js.detect_watermark(plain.token_ids, right).is_watermarked


def test_the_command_line_prints_the_librarys_text(model, stories, monkeypatch, capsys):
    config = {"max_model_len": 256, "pin": ["watermarking"], "watermark": {"key": KEY}}
    argv = ["Tell me a long story.", "--seed", "7", "--config", json.dumps(config)]
    monkeypatch.setattr(cli, "load_model", lambda name: model)
    assert cli.run([*argv, "--stop", " the"]) == 0
    start = stories[0].text.partition(" the")[0]
    assert capsys.readouterr().out == f"{start}\n"


def test_cached_files_load_without_a_progress_bar(model, capsys):
    js.load_tokenizer(DEFAULT_MODEL)
    assert capsys.readouterr() == ("", "")
