"""The last check of an output's JSON: what breaks its schema ends with "error", and nothing else does."""

import http.server
import json
import threading

import llguidance
import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._grammar.guard.guards import WholeGuard
from jaxsample._grammar.guard.work import WorkCount
from jaxsample._grammar.schemas import SchemaReader
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._streams.masks import grammar_mask
from jaxsample._streams.stream import completion_of
from tests.text.grammar_helpers import KINDS, model

LENIENT = {"x-guidance": {"lenient": True}}
UNIQUE = {"type": "array", "uniqueItems": True}
SIZE = {"type": "object", "properties": {"größe": {"type": "integer"}}}
GOOD_SIZE, BAD_SIZE = r'{"gr\u00f6\u00dfe": 1}', r'{"gr\u00f6\u00dfe": "x"}'
TWICE = '{"a": 1, "a": 2}'
TOO_MUCH = "too much work"


def ending(constraint, text, kind="byte level", config=None, **fields):
    """The reason for an output's error, or "stop"."""
    m = model(kind)
    stream = m.stream(constraint, config, **fields)
    stream.push([*m.encode(text), m.eos])
    output = stream.result().outputs[0]
    return output.stop_reason if output.finish_reason == "error" else output.finish_reason


def fault(schema, value):
    """The guard's own answer, for texts that are too long to push one token at a time."""
    text = value if isinstance(value, str) else json.dumps(value)
    return WholeGuard(SchemaReader().read(schema)).fault(text, None, WorkCount(len(text)), is_cut=False)


def ref(index):
    return {"$ref": f"#/$defs/{index}"}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "reason"),
    [
        (SIZE, GOOD_SIZE, BAD_SIZE, "$['größe']: the value is not of type \"integer\""),
        (SIZE, '{"a": 1, "b": {"a": 2}}', TWICE, 'the key "a" twice'),
        (SIZE, '{"größe": 1}', r'{"größe": 1, "\u0067röße": 1}', 'the key "größe" twice'),
        ({"items": {}}, '[{"a": 1}, {"a": 1}]', f"[[{TWICE}]]", "twice"),
        ({"items": [{}], "unevaluatedItems": False, **LENIENT}, "[1]", "[1, 2]", "nevaluated"),
        ({"minProperties": 2}, '{"a": 1, "b": 2}', TWICE, "twice"),
        ({"patternProperties": {"^a": {"type": "null"}}}, r'{"\u0061": null}', r'{"\u0061": 1}', "$['a']"),
        ({"anyOf": [SIZE, {"type": "null"}]}, "null", BAD_SIZE, "none of the alternatives of anyOf"),
        ({"format": "hostname"}, '"a.b"', f'"{"a." * 130}b"', '"hostname"'),
        ({"format": "email"}, '"a@localhost"', f'"{"a" * 65}@b.c"', '"email"'),
        (UNIQUE, '[1, true, "1", [1], 10]', "[1,1]", "an item twice"),
        (UNIQUE, f"[1, 1.{'0' * 20}1]", "[100, 1.0e2]", "an item twice"),
        (UNIQUE, f"[{2**70}, {2**70 + 1}]", "[0, -0.0]", "an item twice"),
        (UNIQUE, "[[], {}]", '[{"a": 1, "b": 2}, {"b": 2, "a": 1}]', "twice"),
        ({"type": "number", "not": {"minimum": 1}, **LENIENT}, f"0.{'9' * 20}", "1.0", "under not"),
        ({"type": "integer", "not": {"const": 2**62}, **LENIENT}, str(2**62 + 1), str(2**62), "under not"),
        ({"type": "string", "not": {"pattern": r"^\d$"}, **LENIENT}, '"٣"', '"3"', "under not"),
        ({"type": "string", "format": "json-pointer", **LENIENT}, '"/a"', '"a"', "json-pointer"),
        ({"type": "object", "dependencies": {"a": ["b"]}, **LENIENT}, '{"b": 1}', '{"a": 1}', "required"),
        ({"properties": {"a": {}}, "maxProperties": 1, **LENIENT}, '{"a": 1}', '{"a": 1, "b": 1}', "more"),
        (
            {"oneOf": [{"minimum": 0}, {"maximum": 5}], "x-guidance": {"coerce_one_of": True}},
            "7",
            "3",
            "exactly one alternative",
        ),
        ({"type": "array", "x-guidance": {"item_separator": "[,;]"}}, "[1,2]", "[1;2]", "is not JSON"),
    ],
)
def test_an_output_that_the_mask_lets_through_ends_with_its_fault(schema, good, bad, reason):
    assert ending({"json": schema}, good) == "stop"
    assert reason in ending({"json": schema}, bad)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "number", "exclusiveMaximum": 1}, "0." + "9" * 20),
        ({"type": "number", "exclusiveMaximum": 0.1, "multipleOf": 0.01}, "0.09"),
        ({"type": "number"}, "1e" + "9" * 30),
        ({"type": "integer", "minimum": 0}, "9" * 400),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, "1.5"),
        ({"items": [{"type": "integer"}, {"$ref": "#/items/0"}], "additionalItems": False}, "[1, 2]"),
        (
            {"properties": {"a": {"type": "string", "required": True, "minimum": "x", "title": 5}}},
            '{"a": ""}',
        ),
        ({"type": "object", "required": ["a", "a"], "$defs": {"unused": {"type": "text"}}}, '{"a": 1}'),
        ({"$ref": "#/components/a", "components": {"a": {"type": "null"}}}, "null"),
        ({"$ref": "b", "$id": "a://b/", "$defs": {"b": {"$id": "b", "$ref": "#/x", "x": {"const": 1}}}}, "1"),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [False], "minItems": 1},
            "[1]",
        ),
        ({"type": "string", "pattern": r"^\p{L}+\s\W/$"}, '"é\u00a0é/"'),
        ({"type": "string", "pattern": r"(?i)^[a-z&&[^b]]+\z"}, '"Ac"'),
        ({"properties": {"a": {"pattern": "^.{0,60000}$"}, "b": {"format": "email"}}}, '{"a": "x"}'),
        ({"format": "hostname"}, '"r3---sn.ab--cd.example"'),
        ({"format": "email"}, '"a@ab--cd.example"'),
        ({"format": "regex", **LENIENT}, '"(?<=a+)b"'),
        ({"type": "string", "maxLength": 1}, '"😀"'),
        ({"type": "integer", "format": "int32", "nullable": True}, "1"),
    ],
)
def test_a_valid_output_stops_whatever_the_dialect_of_its_schema(schema, text):
    assert ending({"json": schema}, text) == "stop"


def test_whitespace_that_is_not_whitespace_is_an_error():
    constraint = {"json": {"type": "array"}, "whitespace_pattern": "[ _]+"}
    assert ending(constraint, "[1, 2]") == "stop"
    assert "is not JSON" in ending(constraint, "[1,_2]")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("detokenize", [True, False])
def test_any_object_has_each_key_once(kind, detokenize):
    assert ending({"json_object": True}, '{"é <think>": 1, "é": 2}', kind, detokenize=detokenize) == "stop"
    assert "twice" in ending({"json_object": True}, '{"é\\n": 1, "é\\n": 2}', kind, detokenize=detokenize)


def test_a_forced_tool_call_is_checked():
    tools = [{"type": "function", "function": {"name": "f", "parameters": SIZE}}]
    constraint = SamplingParams.from_request({"tools": tools, "tool_choice": "required"}).structured_outputs
    assert ending(constraint, f'[{{"name": "f", "parameters": {GOOD_SIZE}}}]') == "stop"
    assert "breaks its schema" in ending(constraint, f'[{{"name": "f", "parameters": {BAD_SIZE}}}]')


def test_only_the_answer_after_a_thought_is_checked():
    m = model()
    config = m.config.clone(thinking=ThinkingMarkers([m.id("<think>")], [m.id("</think>")]))
    assert ending({"json": SIZE}, f"<think>{TWICE}</think>{{}}", config=config) == "stop"
    assert "twice" in ending({"json": SIZE}, f"<think>{{}}</think>{TWICE}", config=config)


def test_a_resumed_output_is_checked_with_the_tokens_that_it_resumed_from():
    m = model()
    stream = m.stream({"json": SIZE})
    completion_of(stream, 0).resume(m.encode('{"a": 1,'))
    assert "twice" in stream.push([*m.encode('"a": 2}'), m.eos]).outputs[0].stop_reason


def test_a_draft_that_would_fail_does_not_end_its_output():
    m = model()
    stream = m.stream({"json": SIZE})
    grammar_mask([stream], m.config, drafts=[[*m.encode(TWICE), m.eos]])
    assert stream.push([*m.encode("{}"), m.eos]).outputs[0].finish_reason == "stop"


def test_a_stop_id_of_the_request_is_checked_too():
    m = model()
    stream = m.stream({"json": SIZE}, stop_token_ids=[m.id("<|call|>")])
    output = stream.push([*m.encode(TWICE), m.id("<|call|>")]).outputs[0]
    assert (output.finish_reason, output.text) == ("error", TWICE)


def tags(*structures, triggers=("<f",)):
    parts = [{"begin": begin, "schema": schema, "end": end} for begin, schema, end in structures]
    return {"structural_tag": {"triggers": list(triggers), "structures": parts}}


@pytest.mark.parametrize(
    ("constraint", "form"),
    [
        (tags(("<f>", SIZE, "</f>")), TWICE + " is free. <f>{}</f> So is this. <f>@</f>"),
        (tags(("<f>", SIZE, "</f>")), '<f>{"a": "</f><f>"}</f><f>@</f>'),
        (tags(("<f>\n", SIZE, "\n</f>"), ("<f=2>", {}, "")), '<f=2>{"größe": "x"}<f>\n@\n</f>'),
        (tags(("<f>", {"type": "null"}, ""), ("<f>", SIZE, "")), "<f>null<f>@"),
        (tags(("[TOOL_CALLS]", SIZE, "<|call|>"), triggers=["[TOOL_CALLS]"]), "[TOOL_CALLS]@<|call|>"),
        (tags(("<|call|>", SIZE, ""), ("call:", {}, ""), triggers=["<|call|>", "call"]), "<|call|>@"),
        (tags(("<f>", SIZE, "a"), ("<g>", {}, "a"), triggers=["<g", "<f"]), "<g>1a<f>@a<g>2a"),
    ],
)
def test_each_tagged_part_is_checked_and_the_free_text_is_not(constraint, form):
    assert ending(constraint, form.replace("@", GOOD_SIZE)) == "stop"
    assert "größe" in ending(constraint, form.replace("@", BAD_SIZE))


@pytest.mark.parametrize(
    ("constraint", "text", "fields", "reason"),
    [
        ({"json": SIZE}, '{"a": 1,\n"b": 2}', {"stop": "\n"}, "stop string '\\n', the output is not JSON"),
        ({"json": SIZE}, '{"a": 1}', {"stop": "}"}, "is not JSON"),
        ({"json": SIZE}, '{"a": 1}', {"stop": "}", "include_stop_str_in_output": True}, None),
        ({"json": SIZE}, TWICE, {"stop": "}", "include_stop_str_in_output": True}, "twice"),
        ({"json": SIZE}, "{}", {"stop": "</s>"}, None),
        ({"json": {"minimum": 100}}, "123", {"stop": "3"}, "less than the minimum"),
        (tags(("<f>", SIZE, "\n</f>")), "<f>{}\n</f>", {"stop": "</f>"}, None),
        (tags(("<f>", SIZE, "</f>")), f"<f>{BAD_SIZE}</f>", {"stop": "</f>"}, "größe"),
        (tags(("<f>", SIZE, "</f>")), '<f>{"a": "!"}</f>', {"stop": "!"}, "is not JSON"),
        (tags(("<f>", SIZE, "</f>")), "<f>{}</f> Done!", {"stop": "!"}, None),
        (tags(("<f=1>", SIZE, "</f>")), "<f=1>{}</f>", {"stop": "1>"}, None),
        ({"regex": "a!b"}, "a!b", {"stop": "!"}, None),
    ],
)
def test_json_that_a_stop_string_ends_isrequest_fields_it_is_delivered(constraint, text, fields, reason):
    found = ending(constraint, text, **fields)
    assert reason in found if reason else found == "stop"


def test_a_part_need_fit_only_one_of_the_tags_that_begin_alike():
    assert ending(tags(("<f>", SIZE, ""), ("<f>", {"type": "object"}, "")), f"<f>{BAD_SIZE}") == "stop"


def test_a_number_may_run_into_the_end_of_its_tag():
    assert ending(tags(("<f>", {"enum": [1]}, "0!")), "<f>10! And more.") == "stop"
    assert ending(tags(("<f>", {"enum": [15]}, "5")), "<f>155") == "stop"


@pytest.mark.skipif(not hasattr(llguidance.LLMatcher, "get_captures"), reason="It needs llguidance 1.7.")
@pytest.mark.parametrize(
    ("grammar", "form"),
    [
        (f"start: %json {json.dumps(SIZE)}", "@"),
        (f'start: ("x" part)+\npart: %json {json.dumps(SIZE)}', "x@x{}"),
        (f'start: %json {{"type": "object"}} "," %json {json.dumps(SIZE)}', '{"größe": "x"},@'),
        (json.dumps({"grammars": [{"json_schema": SIZE}]}), "@"),
        (
            json.dumps({"grammars": [{"lark_grammar": 'start: "x" @s'}, {"name": "s", "json_schema": SIZE}]}),
            "x@",
        ),
    ],
)
def test_the_json_in_a_lark_grammar_is_checked(grammar, form):
    assert ending({"grammar": grammar}, form.replace("@", GOOD_SIZE)) == "stop"
    assert "größe" in ending({"grammar": grammar}, form.replace("@", BAD_SIZE))


@pytest.fixture
def server():
    """The address of a server of schemas on loopback, and the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        thread = threading.Thread(target=mock.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{mock.server_port}", asked
        mock.shutdown()
        thread.join()


def test_no_reference_is_fetched(server, tmp_path):
    address, asked = server
    (tmp_path / "a.json").write_text("{}")
    for uri in (f"{address}/a.json", (tmp_path / "a.json").as_uri()):
        for schema in (
            {"$ref": uri},
            {"not": {"$ref": uri}},
            {"$id": uri.replace("a.json", "b.json"), "$ref": "a.json"},
            {"$ref": "#/other", "other": {"$ref": uri}},
            {"$dynamicRef": uri},
        ):
            with pytest.raises(ValueError):
                WholeGuard(SchemaReader().read(schema))
            with pytest.raises(ParameterError):
                model().stream({"json": {"type": "object", **schema, **LENIENT}})
        assert fault({"$schema": uri, "$id": uri, "type": "null"}, "null") is None
    assert asked == []


def nest(keyword, last, depth=60):
    """A schema that has 2 ** depth paths to `last`."""
    levels = {str(i): {keyword: [ref(i + 1), ref(i + 1) | {"minLength": 0}]} for i in range(depth)}
    return {"$defs": levels | {str(depth): last}, **ref(0), **LENIENT}


def nested(depth, inside="", around="[]"):
    return around[:-1] * depth + inside + around[-1] * depth


def unevaluated(depth):
    inner = unevaluated(depth - 1) if depth else {"properties": {"a": {}}}
    return {"anyOf": [inner, {"type": "null"}], "unevaluatedProperties": False}


TREE = {"anyOf": [{"items": {"$ref": "#"}, "maxItems": most, "type": "array"} for most in (1, 2)], **LENIENT}


# Each of these would take a plain validator from minutes to centuries.
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": "^(a+)+$", **LENIENT}, f'"{"a" * 100}"', f'"{"a" * 100}b"'),
        ({"patternProperties": {"^(a|a)*$": False}}, {"a" * 100 + "b": 1}, {"a" * 100: 1}),
        (nest("anyOf", {"type": "null"}), "null", "1"),
        (nest("allOf", {"minimum": 1}) | {"maximum": 5, "not": {"const": 3}}, "2", "3"),
        (TREE, nested(60), nested(60, "1")),
        (unevaluated(30) | LENIENT, '{"a": 1}', '{"b": 1}'),
        (UNIQUE, [10**30 + i for i in range(4000)], [*range(20_000), 0]),
    ],
    ids=["pattern", "keys", "anyOf", "allOf", "tree", "unevaluated", "unique"],
)
def test_a_hostile_schema_still_gets_the_right_answers(schema, good, bad):
    assert fault(schema, good) is None
    assert "breaks its schema" in fault(schema, bad)


CHAIN = {str(i): {"anyOf": [ref(i + 1), {"type": "null"}]} for i in range(100)} | {"100": {"items": ref(0)}}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"minimum": 0.5}, "1e999999999"),
        ({"items": {"minimum": 0.5}}, "[" + ", ".join(["0." + "7" * 3000] * 100) + "]"),
        ({"items": {"enum": [i + 0.5 for i in range(3000)]}}, [2999.5] * 1000),
        ({"items": {"anyOf": [{"minLength": i} for i in range(1000, 0, -1)]}}, ["a"] * 5000),
        ({"pattern": "[ab]*a[ab]{3000}", "not": False}, f'"{"ab" * 20_000}"'),
        ({"$defs": CHAIN, **ref(0)}, nested(200)),
    ],
    ids=["exponent", "digits", "enum", "wide", "pattern", "deep"],
)
def test_a_check_over_the_limit_fails_unless_the_mask_has_enforced_the_schema(schema, text):
    assert TOO_MUCH in fault(schema | LENIENT, text)
    assert fault({key: value for key, value in schema.items() if key != "not"}, text) is None


def test_the_limit_counts_the_repeated_work_of_unevaluated_properties():
    assert TOO_MUCH in fault({"items": unevaluated(30), **LENIENT}, [{"a": 1}] * 1000)


def test_the_limit_holds_for_all_the_tagged_parts_of_an_output_together():
    wide = {"type": "array", "items": {"enum": [i + 0.5 for i in range(1000)]}, **LENIENT}
    assert ending(tags(("<f>", wide, "")), "<f>[0.5]") == "stop"
    assert TOO_MUCH in ending(tags(("<f>", wide, "")), "<f>[0.5]" * 20)


def test_a_key_that_the_mask_may_have_misread_is_never_left_to_it():
    schema = {"properties": {"a": {"pattern": "^x{0,60000}$"}}}
    assert TOO_MUCH in ending({"json": schema}, r'{"\u0061": "y"}')
    assert ending({"json": schema}, r'{"a": "x", "C:\\users\"": "\u001b"}') == "stop"


def test_a_schema_that_applies_itself_is_left_to_the_mask():
    assert ending({"json": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "null") == "stop"


def test_a_value_too_deep_to_read_is_an_error():
    assert "nested too deeply" in fault({}, nested(200_000))


def test_length_alone_fails_no_output():
    fields = {"price": {"minimum": 0, "multipleOf": 0.01}, "mail": {"format": "email", "pattern": "@b"}}
    schema = {
        "items": {"anyOf": [{"properties": fields, "required": [*fields]}, {"type": "null"}]},
        **LENIENT,
    }
    assert fault(schema, [{"price": 19.99, "mail": "a@b.c"}] * 12_000) is None


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"not": {"pattern": "^.{0,60000}$"}}, "patterns too large"),
        ({"not": {"$ref": "#"}}, "endless"),
        (
            {"allOf": [{"unevaluatedItems": False, "not": ref(0)}] * 30, "$defs": nest("allOf", {})["$defs"]},
            "many",
        ),
        ({"$dynamicRef": "#"}, "use \\$ref"),
    ],
)
def test_a_schema_that_nothing_can_enforce_is_refused(schema, reason):
    with pytest.raises(ParameterError, match=reason):
        model().stream({"json": {"type": "string", **schema, **LENIENT}})


def test_the_outputs_of_a_request_share_the_limit():
    wide = {"json": {"type": "array", "items": {"enum": [i + 0.5 for i in range(1000)]}, **LENIENT}}
    assert ending(wide, "[0.5, 0.5]") == "stop"
    stream = model().stream(wide, n=8)
    assert TOO_MUCH in stream.push([*model().encode("[0.5, 0.5]"), model().eos]).outputs[0].stop_reason


@pytest.mark.parametrize(
    ("text", "reason"), [('{"a": 1, "b": 2}', "error"), ("[[1], 2]", "error"), ("1, ", "stop")]
)
def test_a_stop_string_is_checked_without_a_replay_where_the_grammar_is_ahead(text, reason, monkeypatch):
    m = model()
    stream = m.stream(tags(("<f>", {}, "")), stop=",")
    completion, tokens = completion_of(stream, 0), m.encode("<f>" + text)
    monkeypatch.setattr(completion, "replay_grammar", None)
    completion.foresee(tokens)
    assert stream.push(tokens).outputs[0].finish_reason == reason
