"""Grammars over tokenizers that have added and special tokens."""

import json
import random
import re

import jsonschema
import llguidance
import pytest
import tokenizers

from jaxsample._core.errors import ParameterError
from jaxsample._streams.masks import prepare_grammars
from jaxsample._tokenizer.tokenizer import load_tokenizer
from tests.text.grammar_helpers import ADDED, KINDS, SPECIAL, Model, model
from tests.text.helpers import matches, satisfies

CALL = {
    "type": "object",
    "properties": {"name": {"enum": ["<think>", "a cat"]}, "note": {"type": "string", "maxLength": 12}},
    "required": ["name", "note"],
    "additionalProperties": False,
}
AWKWARD = [*ADDED, *SPECIAL, " cat", "  a", " ", "e\u0301", "a▁b", "▁", "😀", "<thin", "ing", "\n", "Ａ", "<"]


def tag(begin, end, trigger=None):
    structure = {"begin": begin, "schema": CALL, "end": end}
    return {"structural_tag": {"triggers": [trigger or begin], "structures": [structure]}}


def calls_are_valid(trigger, begin, end):
    def is_valid(text):
        while trigger in text:
            text = text[text.index(trigger) :]
            assert text.startswith(begin)
            call, length = json.JSONDecoder().raw_decode(text := text[len(begin) :].lstrip())
            jsonschema.validate(call, CALL)
            text = text[length + re.match(r"\s*?" + re.escape(end), text[length:]).end() :]
        return True

    return is_valid


def random_case(rng):
    """A constraint, and a validator that does not use llguidance."""
    a, b, c = ("".join(rng.choices(AWKWARD, k=rng.randint(1, 3))) for _ in range(3))
    pattern = f"{re.escape(a)}[a-z<>]{{1,9}}{re.escape(b)}"
    quoted = [json.dumps(text, ensure_ascii=False) for text in (a, b, c)]
    schema = {"type": "object", "properties": {a: {"enum": [b, c]}}, "required": [a], "maxProperties": 1}
    in_rust = [re.sub(r"[][|]", r"\\\g<0>", text) for text in (a, b)]
    return rng.choice(
        [
            ({"choice": [a, b, c]}, [a, b, c].__contains__),
            ({"choice": [a]}, a.__eq__),
            ({"regex": "[a-z<>]{1,9}".join(in_rust)}, matches(pattern)),
            ({"grammar": f"root ::= {quoted[0]} [a-z<>]{{1,9}} {quoted[1]}"}, matches(pattern)),
            (
                {"grammar": f"start: {quoted[0]} /[0-9]/ {quoted[1]}"},
                matches(rf"{re.escape(a)}\d{re.escape(b)}"),
            ),
            ({"json": schema | {"additionalProperties": False}}, satisfies(schema)),
            ({"json": CALL}, satisfies(CALL)),
            ({"regex": "(?s).{0,12}"}, matches("(?s).{0,12}")),
        ]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_walk_through_the_masks_never_fails_and_gives_text_that_a_validator_accepts(kind):
    rng = random.Random(kind)
    for _ in range(60):
        constraint, is_valid = random_case(rng)
        output = model(kind).walk(model(kind).stream(constraint), rng)
        assert output.finish_reason == "stop"
        assert is_valid(output.text), (constraint, output.text)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("trigger", "begin", "end"),
    [
        ("<tool_call>", "<tool_call>\n", "\n</tool_call>"),
        ("<tool", "<tool_call>", "</tool_call>"),
        ("<|call|>", "<|call|>a", "<|call|>"[:3]),
        ("[TOOL_CALLS]", "[TOOL_CALLS]", "<s>"),
        ("<|ca", "<|call|><think>", "."),
        ("a<|call|>", "a<|call|>", "<s></think>"),
    ],
)
def test_a_tag_may_hold_added_and_special_tokens_anywhere(kind, trigger, begin, end):
    m, rng, constraint = model(kind), random.Random(0), tag(begin, end, trigger)
    assert m.accepts(constraint, f'Hi {begin}{{"name": "<think>", "note": "</tool_call>"}}{end} bye')
    assert not m.accepts(constraint, f"Hi {begin}{{}}{end}")
    for _ in range(3):
        stream = m.stream(constraint, skip_special_tokens=False)
        stream.push(m.encode("Hi " + begin))
        assert calls_are_valid(trigger, begin, end)(m.walk(stream, rng).text)


def test_a_special_trigger_that_is_spelled_out_is_a_trigger_too():
    m = model()
    stream = m.stream(tag("<|call|>", "."))
    stream.push([*m.encode("<|ca"), *m.encode("ll|>")])
    assert m.eos not in m.allowed(stream)


@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_are_text_and_special_ones_are_not(kind):
    m = model(kind)
    free = set(m.allowed(m.stream({"regex": "(?s).+"})))
    assert free >= set(map(m.id, ADDED))
    assert free.isdisjoint(map(m.id, SPECIAL))
    assert m.allowed(m.stream({"regex": "<think>[a-z]+</think>yes"})) == [m.id("<think>")]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "grammar", ["start: <think> /(.|\\n)*/ </think> /[0-9]/", "root ::= <think> !</think>* </think> [0-9]"]
)
def test_an_added_token_can_be_named_bare(kind, grammar):
    m = model(kind)
    assert m.accepts({"grammar": grammar}, "<think>a <tool_call></think>7")
    assert not m.accepts({"grammar": grammar}, "<think>a</think>x")
    assert re.fullmatch(
        r"(?s)<think>.*</think>\d", m.walk(m.stream({"grammar": grammar}), random.Random(0)).text
    )


@pytest.mark.parametrize("form", ['start: "a" {}', 'root ::= "a" {}', 'start: /a+/ {} | "a" "b"'])
@pytest.mark.parametrize("name", ["</s>", "<|im_end|>", "<|call|>", "</tool_call>"])
@pytest.mark.parametrize("by_id", [False, True])
def test_a_grammar_may_end_with_a_stop_token(form, name, by_id):
    m = model()
    stop_ids = [m.id("<|call|>"), m.id("</tool_call>")]
    grammar = form.format(f"<[{m.id(name)}]>" if by_id else name)
    stream = m.stream({"grammar": grammar}, stop_token_ids=stop_ids)
    stream.push(m.encode("a"))
    assert {*m.allowed(stream)} & {*stop_ids, *m.config.eos_token_ids} == {m.id(name)}
    output = stream.push(m.id(name)).outputs[0]
    assert (output.text, output.finish_reason) == ("a", "stop")


def test_a_tag_may_end_with_an_eos_token():
    m = model()
    stream = m.stream(tag("<tool_call>", "<|im_end|>"))
    stream.push(m.encode('<tool_call>{"name":"a cat","note":""}'))
    assert stream.push(m.id("<|im_end|>")).outputs[0].finish_reason == "stop"


def test_an_eos_token_inside_a_grammar_needs_ignore_eos():
    m, constraint = model(), {"grammar": 'start: "a" </s> "b"'}
    stream = m.stream(constraint)
    stream.push(m.encode("a"))
    assert m.allowed(stream) == []
    assert f"needs stop id {m.eos} before its end" in stream.fail().outputs[0].stop_reason
    assert m.walk(m.stream(constraint, ignore_eos=True, max_tokens=4), random.Random(0)).text == "ab"


@pytest.mark.parametrize("text", ["</tool_call>", "going"])
def test_forced_text_is_spelled_out_if_its_token_is_a_stop_id(text):
    m = model()
    stream = m.stream({"choice": [text + "7"]}, stop_token_ids=m.encode(text))
    assert m.walk(stream, random.Random(0)).text == text + "7"


def test_a_bare_name_that_is_no_token_is_refused():
    with pytest.raises(ParameterError, match="<nothing> is not a token"):
        model().stream({"grammar": "start: <nothing>"})


def test_a_tokenizer_without_bytes_is_refused_for_a_grammar_but_can_be_prepared():
    m = Model(tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1}, "<s>")), ["</s>"])
    prepare_grammars(m.backend, m.config)
    with pytest.raises(ParameterError, match="byte-level or byte-fallback"):
        m.stream({"regex": "a"})


def test_after_preparing_a_first_grammar_builds_no_tables(monkeypatch):
    m = Model(tokenizers.Tokenizer.from_str(model().backend.to_str()))
    prepare_grammars(m.backend, m.config)
    monkeypatch.setattr(llguidance, "LLTokenizer", None)
    assert m.accepts({"regex": "new"}, "new")


@pytest.mark.slow
def test_a_tool_call_with_the_tokenizer_of_smollm3():
    m = Model(load_tokenizer("HuggingFaceTB/SmolLM3-3B").backend, ["<|im_end|>"])
    constraint = tag("<tool_call>\n", "\n</tool_call>", "<tool_call>")
    text = '<think>\nHm.\n</think>\n<tool_call>\n{"name": "a cat", "note": "<code>"}\n</tool_call>'
    stream = m.stream(constraint)
    for token in [*m.backend.encode(text).ids, m.eos]:
        assert token in m.allowed(stream)
        stream.push(token)
    output = stream.result().outputs[0]
    assert (output.text, output.finish_reason) == (text, "stop")

    stream = m.stream(constraint)
    stream.push(m.id("<tool_call>"))
    assert calls_are_valid("<tool_call>", "<tool_call>\n", "\n</tool_call>")(
        m.walk(stream, random.Random(0)).text
    )
