import json
import re

import llguidance
import numpy as np
import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._grammar import compiler
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._streams.masks import grammar_mask
from tests.text.helpers import (
    CONFIG,
    EOS,
    PROMPT,
    allowed,
    encode,
    matches,
    random_walk,
    satisfies,
    sentencepiece,
    stream,
    unpack,
)

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "age"],
}
CLOSED_PERSON = PERSON | {"additionalProperties": False}
TREE = {"type": "array", "items": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}, "maxItems": 1}
CHOICES = ["yes", "", "naïve 😀", 'a"b\\\n\x7f']
TAG = {"triggers": ["<fn"], "structures": [{"begin": "<fn=f>", "schema": CLOSED_PERSON, "end": "</fn>"}]}
NEW_TAG = {
    "format": {
        "type": "triggered_tags",
        "triggers": ["<fn"],
        "tags": [
            {
                "begin": "<fn=f>",
                "content": {"type": "json_schema", "json_schema": CLOSED_PERSON},
                "end": "</fn>",
            }
        ],
    }
}
DIGITS = {"regex": "[0-9]{2}"}
ONE, TWO, WORD = 33, 34, 2644


def accepts(constraint, text, **fields):
    s = stream(structured_outputs=constraint, **fields)
    return s.push([*encode(text), EOS]).outputs[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("constraint", "is_valid"),
    [
        ({"json": PERSON}, satisfies(PERSON)),
        ({"json": "\ufeff" + json.dumps(TREE, indent=2).replace("\n", "\r\n")}, satisfies(TREE)),
        ({"json": PERSON, "disable_additional_properties": True}, satisfies(CLOSED_PERSON)),
        ({"json_object": True}, satisfies({"type": "object"})),
        ({"regex": r"^\d{3}-[a-f]{2}/é$"}, matches("[0-9]{3}-[a-f]{2}/é")),
        ({"regex": r"[\w.]{9}"}, matches("[0-9a-zA-Z_.]{9}")),
        ({"regex": "a\ufffd"}, matches("a\ufffd")),
        ({"regex": ""}, matches("")),
        ({"choice": CHOICES}, CHOICES.__contains__),
        ({"choice": [f"w{i}" for i in range(5000)]}, matches(r"w\d{1,4}")),
        ({"grammar": '?start: "(" /[0-9]{1,3}/ ")"'}, matches(r"\(\d{1,3}\)")),
        ({"grammar": '\ufeff# Sums\r\nroot ::= d "+" d\r\nd ::= [0-9]\r\n'}, matches(r"\d\+\d")),
    ],
)
def test_random_logits_under_the_mask_give_text_that_an_independent_validator_accepts(constraint, is_valid):
    outputs = random_walk([stream(structured_outputs=constraint, max_tokens=400) for _ in range(4)], seed=0)
    assert [output.finish_reason for output in outputs] == ["stop"] * 4
    assert all(is_valid(output.text) for output in outputs)


@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_can_be_written(choice):
    assert accepts({"choice": CHOICES}, choice)


@pytest.mark.parametrize("tag", [TAG, json.dumps(TAG), NEW_TAG])
def test_a_structural_tag_constrains_what_follows_its_trigger(tag):
    s = stream(structured_outputs={"structural_tag": tag}, max_tokens=400)
    s.push(encode("Any text <fn"))
    (output,) = random_walk([s], seed=1)
    assert output.finish_reason == "stop"
    assert satisfies(CLOSED_PERSON)(re.match(r"Any text <fn=f>(.*?)</fn>", output.text, re.DOTALL)[1])


@pytest.mark.parametrize("trigger", ["<repo_name>", "<tool>"], ids=["special token", "text"])
def test_a_trigger_may_be_a_special_token_or_only_look_like_one(trigger):
    tag = {"triggers": [trigger], "structures": [{"begin": trigger, "schema": {"type": "null"}, "end": "!"}]}
    assert accepts({"structural_tag": tag}, f"Hi {trigger}null!")
    assert not accepts({"structural_tag": tag}, f"Hi {trigger}7!")


def test_a_special_token_is_written_bare_in_lark_and_is_spelled_out_in_quotes():
    assert accepts({"grammar": 'start: "a" <repo_name>'}, "a<repo_name>")
    (output,) = random_walk([stream(structured_outputs={"grammar": 'start: "a<repo_name>"'})], seed=0)
    assert (output.text, output.finish_reason) == ("a<repo_name>", "stop")


@pytest.mark.parametrize(
    ("option", "good", "bad"),
    [
        ({"disable_any_whitespace": True}, '{"name": "a", "age": 1}', '{\n"name": "a", "age": 1}'),
        ({"whitespace_pattern": r"\t"}, '{\t"name":"a","age":1}', '{ "name":"a","age":1}'),
        ({"disable_additional_properties": True}, '{"name":"a","age":1}', '{"name":"a","age":1,"x":2}'),
    ],
)
def test_each_json_option_is_honoured_for_schemas_and_tags(option, good, bad):
    tag = {"triggers": ["<f"], "structures": [{"begin": "<f>", "schema": PERSON, "end": "!"}]}
    for constraint, form in (({"json": PERSON}, "{}"), ({"structural_tag": tag}, "<f>{}!")):
        assert accepts(constraint, form.format(bad))
        assert accepts(constraint | option, form.format(good))
        assert not accepts(constraint | option, form.format(bad))


def test_closing_objects_reaches_nested_schemas_but_not_data():
    schema = {
        "properties": {"properties": {"const": {"properties": 1}}, "who": {"$ref": "#/$defs/p"}},
        "$defs": {"p": PERSON},
    }
    closed = {"json": schema, "disable_additional_properties": True}
    assert accepts(closed, '{"properties":{"properties":1},"who":{"name":"a","age":1}}')
    assert not accepts(closed, '{"who":{"name":"a","age":1,"x":2}}')


def test_schemas_that_differ_only_in_key_order_are_not_confused():
    swapped = PERSON | {"properties": dict(reversed(PERSON["properties"].items()))}
    assert accepts({"json": PERSON}, '{"name":"a","age":1}')
    assert accepts({"json": swapped}, '{"age":1,"name":"a"}')


def test_stop_ids_are_masked_until_the_grammar_may_end_and_add_no_text():
    config = CONFIG.clone(eos_token_ids=[EOS, 0])
    s = stream(config, structured_outputs=DIGITS, stop_token_ids=[TWO, WORD], include_stop_str_in_output=True)
    assert allowed(s, config) == set(encode("013456789"))
    s.push([ONE, ONE])
    assert allowed(s, config) == {EOS, 0, TWO, WORD}
    output = s.push(WORD).outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == ("11", "stop", WORD)


def test_min_tokens_does_not_keep_a_complete_answer_from_stopping():
    (output,) = random_walk([stream(structured_outputs={"choice": ["a"]}, min_tokens=5)], seed=0)
    assert (output.text, output.finish_reason) == ("a", "stop")


def test_under_ignore_eos_a_complete_answer_runs_to_its_length():
    (output,) = random_walk([stream(structured_outputs=DIGITS, ignore_eos=True, max_tokens=5)], seed=0)
    assert (len(output.text), output.token_ids[2:], output.finish_reason) == (2, [EOS] * 3, "length")


@pytest.mark.parametrize("token", [WORD, EOS])
def test_a_token_that_breaks_the_grammar_ends_only_its_own_output(token):
    s = stream(structured_outputs=DIGITS, n=2)
    output = s.push([ONE, token, ONE]).outputs[0]
    assert (output.text, output.token_ids, output.finish_reason) == ("1", [ONE], "error")
    assert output.stop_reason == f"token {token} breaks the grammar"
    assert allowed((s, 1)) == set(encode("0123456789"))


@pytest.mark.parametrize("end", [lambda s: s.fail("no token left"), lambda s: s.push(EOS)])
@pytest.mark.parametrize(
    ("rest", "reason"),
    [("s\ns: s s | /[a-z]/ | /[a-z ]/ | /[A-Za-z]/", "Too many items"), (r"/[^\s\S]/", "no token can come")],
    ids=["limit", "dead end"],
)
def test_a_grammar_that_fails_midway_empties_the_mask_and_is_an_error_not_a_stop(rest, reason, end):
    s = stream(structured_outputs={"grammar": f"start: /[12]{{2}}/ {rest}"})
    assert not s.push([ONE, TWO]).finished
    assert allowed(s) == set()
    output = end(s).outputs[0]
    assert (output.text, output.finish_reason) == ("12", "error")
    assert reason in output.stop_reason


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no token can come next"),
        ({"json": {"type": "array", "contains": {}}}, "contains"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_object": True, "whitespace_pattern": "("}, "unclosed group"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'start: "\x1b[2J'}, "lexer error"),
        ({"structural_tag": {"triggers": ["<"]}}, "must look like"),
        ({"structural_tag": TAG | {"triggers": ["<x"]}}, "none of the triggers"),
    ],
)
def test_a_grammar_that_cannot_compile_is_refused_with_the_reason(constraint, reason):
    with pytest.raises(ParameterError, match=reason) as refusal:
        stream(structured_outputs=constraint)
    assert refusal.value.parameter == "structured_outputs"
    assert str(refusal.value).isprintable()


def test_the_longest_chain_of_rules_within_the_limits_compiles():
    chain = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(9998)) + 'r9998: "b"'
    assert allowed(stream(structured_outputs={"grammar": chain}))


def test_a_grammar_needs_an_eos_id():
    with pytest.raises(ParameterError, match=r"^eos_token_ids="):
        stream(CONFIG.clone(eos_token_ids=()), structured_outputs=DIGITS)


def test_a_known_grammar_needs_no_second_trial_and_the_cache_is_bounded(monkeypatch):
    stream(structured_outputs={"regex": "shared"})
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "check_compiles_within_limits", None)
        patch.setattr(llguidance, "LLTokenizer", None)
        assert accepts({"regex": "shared"}, "shared", stop_token_ids=[7])
    assert compiler._tried_shape.cache_info().maxsize == 64


def test_a_batch_mixes_free_finished_and_repeated_rows_and_gets_a_new_array():
    digits, finished = stream(structured_outputs=DIGITS), stream(structured_outputs=DIGITS)
    finished.abort()
    rows = [None, digits, stream(), finished, digits]
    mask = grammar_mask(rows, CONFIG)
    assert (mask.dtype, mask.shape) == (np.int32, (5, 1536))
    assert unpack(mask).sum(-1).tolist() == [49152, 10, 49152, 49152, 10]
    assert not np.shares_memory(mask, grammar_mask(rows, CONFIG))
    with pytest.raises(ParameterError, match=r"^rows="):
        grammar_mask([stream(n=2)], CONFIG)


@pytest.mark.parametrize("vocab_size", [49280, 49100])
def test_the_mask_has_the_width_of_the_config_whatever_the_tokenizer(vocab_size):
    config = CONFIG.clone(vocab_size=vocab_size)
    s = stream(config, structured_outputs=DIGITS)
    assert grammar_mask([s], config).shape == (1, -(-vocab_size // 32))
    assert allowed(s, config) == set(encode("0123456789"))


def test_masks_for_drafts_are_those_of_plain_decoding_and_move_nothing():
    rows = [stream(structured_outputs=DIGITS) for _ in range(3)] + [None]
    before = grammar_mask(rows, CONFIG)
    mask = grammar_mask(rows, CONFIG, drafts=[[ONE, TWO], [WORD, ONE], [ONE], [ONE]])
    assert unpack(mask).sum(-1).tolist() == [[10, 10, 1], [10, 49152, 49152], [10, 10, 49152], [49152] * 3]
    padded = np.int32([[ONE, TWO], [WORD, ONE], [ONE, -1], [ONE, -1]])
    np.testing.assert_array_equal(grammar_mask(rows, CONFIG, padded), mask)
    np.testing.assert_array_equal(grammar_mask(rows, CONFIG), before)
    rows[0].push([ONE, TWO])
    np.testing.assert_array_equal(grammar_mask(rows, CONFIG)[0], mask[0, 2])


def test_a_grammar_works_with_a_sentencepiece_tokenizer():
    tokenizer = sentencepiece()
    config = CONFIG.clone(vocab_size=tokenizer.vocab_size)
    s = stream(config, tokenizer.encode("a"), tokenizer, structured_outputs={"regex": "[ab] cat€"})
    while not s.finished:
        s.push(max(allowed(s, config)))
    assert re.fullmatch("[ab] cat€", s.result().outputs[0].text)


class TestThinking:
    START, END = (ONE, 4), (5, 6)  # The start marker begins as an answer could.
    config = CONFIG.clone(thinking=ThinkingMarkers(START, END))

    def stream(self, prompt, constraint=DIGITS):
        return stream(self.config, prompt, structured_outputs=constraint)

    def test_the_grammar_waits_for_a_thought_that_the_prompt_opened(self):
        s = self.stream([*self.END, *self.START, WORD, 5])
        assert allowed(s) == set(range(49152)) - {EOS}
        assert unpack(grammar_mask([s], CONFIG, [[6, ONE, ONE]])).sum(-1).tolist() == [[49151, 10, 10, 1]]
        assert s.push([WORD, *self.END, ONE, TWO, EOS]).outputs[0].finish_reason == "stop"

    def test_the_grammar_applies_at_once_after_a_closed_thought(self):
        assert allowed(self.stream([*self.START, *self.END, WORD], {"choice": ["2"]})) == {TWO}

    def test_without_markers_in_the_prompt_the_model_may_think_first(self):
        s = self.stream(PROMPT, {"choice": ["2"]})
        assert allowed(s) == {TWO, ONE}
        s.push(ONE)
        assert allowed(s) == {4}
        s.push([4, WORD, *self.END])
        assert allowed(s) == {TWO}

    @pytest.mark.parametrize("tokens", [[ONE, TWO], [*START, WORD, *END, TWO, TWO]])
    def test_a_token_that_could_begin_either_leaves_both_open(self, tokens):
        assert self.stream(PROMPT).push([*tokens, EOS]).outputs[0].finish_reason == "stop"

    @pytest.mark.parametrize(
        ("prompt", "expected"),
        [
            ([*START, WORD, *END, WORD, EOS, WORD], {TWO, ONE}),
            ([*START, WORD, EOS, WORD], {TWO, ONE}),
            ([*START, *END, EOS], {TWO, ONE}),
            ([*START, *END, EOS, *START, *END], {TWO}),
            ([*START, *END, EOS, *START], set(range(49152)) - {EOS}),
        ],
    )
    def test_only_the_current_turn_decides_where_the_grammar_starts(self, prompt, expected):
        assert allowed(self.stream(prompt, {"choice": ["2"]})) == expected
