"""No grammar ends or stalls the process, or harms another output."""

import json
import random
import subprocess
import sys
from pathlib import Path

import llguidance
import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._streams.masks import grammar_mask
from tests.text.grammar_helpers import Model, model
from tests.text.helpers import byte_level, unpack


def doubling(levels, last='"c" | ""', start="start: T0", step="{0} {0}", define=":"):
    rules = "".join(f"T{i}{define} {step.format(f'T{i + 1}')}\n" for i in range(levels))
    return f"{start}\n{rules}T{levels}{define} {last}"


@pytest.mark.parametrize(
    "constraint",
    [
        {"grammar": doubling(16)},
        {"grammar": doubling(14, "/c*/", "start: HIDDEN\nHIDDEN: /[ab]{99}/ T0")},
        {"grammar": doubling(10, '["c"]', "start: a\na[lazy]: /[ab]/ T0 T0 T0 /d/")},
        {"grammar": doubling(60, "/[cd]/", 'start: "a"\n%ignore T0')},
        {"grammar": "start: %lark {\n" + doubling(16) + "\n}"},
        {"grammar": json.dumps({"grammars": [{"lark_grammar": doubling(16)}]})},
        {"regex": "[ab][cd]" + "c?" * 9000},
        {"json": {"type": "string", "pattern": "^[ab]" + "(c|)" * 9000}},
    ],
)
def test_a_terminal_that_is_huge_when_written_out_is_refused(constraint):
    with pytest.raises(ParameterError, match="written out, it has over"):
        model().stream(constraint)


@pytest.mark.slow
def test_a_grammar_that_exhausts_the_compiler_is_refused_and_the_next_is_served():
    twice = [{name: {"$ref": f"#/$defs/{i + 1}", "type": "object"} for name in "ab"} for i in range(40)]
    definitions = {str(i): {"properties": properties} for i, properties in enumerate([*twice, {}])}
    with pytest.raises(ParameterError, match=r"would take over 1\.5 s or 1 GB"):
        model().stream({"json": {"$ref": "#/$defs/0", "$defs": definitions}})
    assert model().accepts({"regex": "afterwards"}, "afterwards")


AMBIGUOUS = {"grammar": "start: item+\nitem: /[a-z ]/+ | item item"}
AFTER_A_DIGIT = {"grammar": "start: /[0-9]/ item+\nitem: /[a-z ]/+ | item item"}  # So it is not refused.


@pytest.mark.parametrize("limit", [1, 2000, None])
def test_an_output_that_goes_over_the_work_limit_ends_alone(limit):
    m = Model(byte_level().backend, ["<|im_end|>"])
    costly = m.stream(AFTER_A_DIGIT, m.config.clone(max_grammar_work=limit))
    costly.push(m.encode("1"))
    cheap = m.stream({"regex": "[a-z]+"})
    for _ in range(100):
        counts = unpack(grammar_mask([costly, cheap], m.config)).sum(-1)
        assert counts[1] > 1000
        if not counts[0]:
            break
        costly.push(m.encode(" the"))
    costly.fail()
    output = costly.result().outputs[0]
    assert output.finish_reason == "error"
    assert f"went over max_grammar_work={limit or 12500} " in output.stop_reason


def test_a_gbnf_rule_that_only_joins_itself_costs_little():
    m = Model(byte_level().backend, ["<|im_end|>"])
    grammar = "root ::= item+\nitem ::= [a-z ]+ | item item"
    stream = m.stream({"grammar": grammar}, m.config.clone(max_grammar_work=2000))
    stream.push(m.encode(" the" * 500))
    assert m.eos in m.allowed(stream)


def test_a_higher_work_limit_lets_an_output_go_further():
    def steps(limit):
        stream = model().stream(AMBIGUOUS, model().config.clone(max_grammar_work=limit))
        while not stream.finished and model().allowed(stream):
            stream.push(model().encode("a"))
        return len(stream.result().outputs[0].token_ids)

    assert 0 < steps(1000) == steps(1000) < steps(4000)


@pytest.mark.parametrize("first", ["mask", "token", "stop"])
def test_an_output_that_exhausts_its_lexer_harms_no_other_request_with_that_grammar(first):
    m, constraint = model(), {"regex": f"a[cd]{'c?' * 900}|b[a-z]{{1,9}}|{first}"}
    guilty, innocent = m.stream(constraint), m.stream(constraint)
    innocent.push(m.encode("bx"))
    guilty.push(m.encode("a"))
    m.allowed(guilty)
    guilty.push(m.encode("c"))
    assert m.allowed(guilty) == []
    assert "max_grammar_work" in guilty.fail().outputs[0].stop_reason
    if first == "mask":
        assert m.eos in m.allowed(innocent)
    if first != "stop":
        innocent.push(m.encode("yz"))
    assert innocent.push(m.eos).outputs[0].finish_reason == "stop"
    assert m.accepts(constraint, "blater")


def test_a_long_output_resumes_and_leaves_its_schema_as_good_as_new():
    m, constraint = model(), {"json": {"type": "string", "maxLength": 25000}}
    config = m.config.clone(max_model_len=30000)
    assert m.accepts(constraint, '"' + " going" * 4100 + '"', config=config)
    assert not m.accepts(constraint, '"' + " going" * 4200 + '"', config=config)
    assert m.accepts(constraint, '"later"')


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"regex": "[a-z ]{1,9000}"}, " cat" * 300),
        ({"regex": "[a-z ]*a[a-z ]{40}"}, "a cat" * 8 + " a going cat" * 9 + " " * 39),
        (
            {"json": {"items": {"type": "string", "maxLength": 900}}},
            json.dumps(["café " * 150] * 2, ensure_ascii=False),
        ),
        ({"grammar": 'root ::= "(" root ")" | [a-z]{1,900}'}, "((" + "sing" * 200 + "))"),
    ],
    ids=["counted", "many states", "schema", "gbnf"],
)
def test_tokens_without_masks_pass_at_the_lowest_limit_that_plain_decoding_passes(constraint, text):
    m = model()

    def decodes(config):
        stream = m.stream(constraint, config)
        for token in m.encode(text):
            if not m.allowed(stream):
                return False
            stream.push(token)
        return m.eos in m.allowed(stream)

    configs = (m.config.clone(max_grammar_work=50 * 2**power) for power in range(10))
    assert m.accepts(constraint, text, config=next(filter(decodes, configs)))


def test_a_replay_of_a_requests_own_tokens_computes_no_mask(monkeypatch):
    m = model()
    stream, tokens = m.stream({"regex": "[a-z ]{1,900}"}, n=2), m.encode(" the cat" * 20)
    stream.push(tokens)
    monkeypatch.setattr(llguidance.LLMatcher, "compute_bitmask", None)
    assert not stream.push(tokens, index=1).finished


def random_regex(rng, depth):
    if not depth:
        return rng.choice(["a", ".", r"\w", r"\p{L}", "[^a]", "", "(a|)", "(?i:é)"])
    a, b = random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth))
    count = rng.choice([2, 30, 1000, 10**6, 2**31])
    return rng.choice([a + b, f"({a}|{b})", f"({a})*{b}", f"({a}){{{count}}}", f"({a}){{0,{count}}}", a * 3])


def random_schema(rng, depth):
    count = rng.choice([0, 3, 1000, 10**5, 10**9, 2**64])
    if not depth:
        return rng.choice(
            [
                {"$ref": f"#/$defs/{rng.randrange(12)}"},
                {"type": "string", "pattern": random_regex(rng, 3), "minLength": count},
                {"type": "number", "multipleOf": rng.choice([count, 1e-300, 0.07]), "maximum": count},
                {"enum": list(range(40))},
            ]
        )
    inner = [random_schema(rng, depth - 1) for _ in range(2)]
    return rng.choice(
        [
            {rng.choice(["allOf", "anyOf", "oneOf"]): inner},
            {"properties": dict(zip("ab", inner, strict=True)), "required": ["a"]},
            {"type": "array", "items": inner[0], rng.choice(["minItems", "maxItems"]): count},
        ]
    )


def random_constraint(rng):
    step = rng.choice(
        ["{0} {0}", "{0} | {0} {0}", '({0} "a")* {0}', "{0}? {0}{{2,900}}", '{0} "a"', "{0}+ {0}"]
    )
    levels, last = rng.choice([3, 9, 14, 17, 40, 900]), rng.choice(['"c" | ""', '"c"', '"c"* "d"?'])
    definitions = {str(i): random_schema(rng, 2) for i in range(12)}
    chained = {
        str(i): {rng.choice(["allOf", "anyOf"]): [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)
    }
    grammar = rng.choice(
        [
            doubling(levels, last, step=step),
            doubling(levels, last, "start: X\nX: /[ab]{2}/ T0", step),
            doubling(levels, last, step=step).lower(),
            doubling(levels, last, "root ::= T0", step, " ::="),
            doubling(levels, last + " | T0", "root ::= T0", step, " ::="),
        ]
    )
    cut = rng.randrange(len(grammar))
    return rng.choice(
        [
            {"grammar": grammar},
            {"grammar": grammar},
            {"grammar": grammar[:cut] + rng.choice('"/([{<%~&:\\\0') * rng.choice([1, 5000]) + grammar[cut:]},
            {"regex": random_regex(rng, 5)},
            {
                "json": random_schema(rng, 2) | {"$defs": definitions},
                "disable_additional_properties": cut % 2 == 0,
            },
            {"json": {"$ref": "#/$defs/0", "$defs": chained | {"40": random_schema(rng, 1)}}},
        ]
    )


def fuzz(seed, count):
    """Admits and follows random constraints. Prints how many it admitted, and the memory that it took."""
    import resource

    resource.setrlimit(resource.RLIMIT_CPU, (300, 300))
    rng, m, admitted = random.Random(seed), model(), 0
    m.stream({"regex": "warm"})
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(count):
        constraint = random_constraint(rng)
        try:
            stream = m.stream(constraint, max_tokens=8)
        except ParameterError:
            stream = None
        admitted += stream is not None
        while stream and not stream.finished and (ids := m.allowed(stream)):
            stream.push(rng.choice(ids))
    print(admitted, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory)


def test_a_union_that_doubles_with_each_definition_is_refused():
    defs = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(40)}
    with pytest.raises(ParameterError, match="one of its unions has over 100000 alternatives"):
        model().stream({"json": {"$ref": "#/$defs/d0", "$defs": defs | {"d40": {"type": "array"}}}})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads memory in Linux's unit.")
def test_a_fuzz_of_grammars_and_schemas_never_ends_the_process():
    command = [sys.executable, "-c", "from tests.text.test_grammar_limits import fuzz; fuzz(0, 150)"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=1200)
    admitted, kibibytes = map(float, printed.split())
    assert 30 < admitted < 150
    assert kibibytes < 1 << 20
