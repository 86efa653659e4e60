"""GBNF, held to a generator and a recogniser that work on the tests' own trees and never read GBNF."""

import itertools
import json
import random

import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._grammar.syntax import gbnf_to_lark
from tests.text.grammar_helpers import Model, model
from tests.text.helpers import byte_level

NAMES = ["root", "start", "Word", "word", "a-b", "a_b", "1st"]
SHORT_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", **{c: "\\" + c for c in '\\"[]-'}}
REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1), "{2}": (2, 2), "{ 1, }": (1, None), "{0,2}": (0, 2)}
REPEATS |= {"{0}": (0, 0), "{2 , 3}": (2, 3)}


def random_tree(rng, alphabet, depth):
    kind = rng.choice(["text", "set", "rule", "rule", *["sequence", "choice", "repeat"] * depth])
    if kind == "text":
        return kind, "".join(rng.choices(alphabet, k=rng.randint(0, 3)))
    if kind == "set":
        return kind, rng.choice(["in", "in", "range", "not in", "any"]), sorted(rng.sample(alphabet, 2))
    if kind == "rule":
        return kind, rng.choice(NAMES)
    if kind == "repeat":
        return kind, random_tree(rng, alphabet, depth - 1), rng.choice(list(REPEATS))
    return kind, [random_tree(rng, alphabet, depth - 1) for _ in range(rng.randint(2, 3))]


def random_rules(rng, alphabet):
    """Each rule's first alternative is plain text, so that every rule can end."""
    return {
        name: ("choice", [("text", rng.choice(alphabet)), random_tree(rng, alphabet, 2)]) for name in NAMES
    }


def write(tree, rng):
    def character(c):
        forms = [SHORT_ESCAPES.get(c, r"\x5E" if c == "^" else c), rf"\U{ord(c):08x}"]
        return rng.choice(forms + [rf"\u{ord(c):04X}"] * (c < "\uffff") + [rf"\x{ord(c):02x}"] * (c < "\xff"))

    match tree:
        case "text", text:
            return f'"{"".join(map(character, text))}"'
        case "set", how, pair:
            a, b = map(character, pair)
            return {"in": f"[{a}{b}]", "range": f"[{a}-{b}]", "not in": f"[^{a}{b}]", "any": "."}[how]
        case "rule", name:
            return name
        case "repeat", item, operator:
            return write(item, rng) + operator
        case kind, items:
            space = rng.choice([" ", "\t", "\n  ", ' # a "comment" (\n'])
            return "(" + (space + "| " * (kind == "choice")).join(write(item, rng) for item in items) + ")"


def write_rules(rules, rng):
    return "".join(
        f"{name} ::= {' | '.join(write(t, rng) for t in tree[1])}\n" for name, tree in rules.items()
    )


def in_set(character, how, pair):
    is_in = character in pair
    return {"in": is_in, "range": pair[0] <= character <= pair[1], "not in": not is_in, "any": True}[how]


def generate(tree, rules, rng, alphabet, depth=0):
    def inner(item):
        return generate(item, rules, rng, alphabet, depth + 1)

    match tree:
        case "text", text:
            return text
        case "set", how, pair:
            return rng.choice([c for c in alphabet if in_set(c, how, pair)])
        case "rule", name:
            return inner(rules[name][1][depth < 6 and rng.random() < 0.8])
        case "repeat", item, operator:
            least, most = REPEATS[operator]
            return "".join(inner(item) for _ in range(rng.randint(least, 3 if most is None else most)))
        case "sequence", items:
            return "".join(map(inner, items))
        case "choice", items:
            return inner(rng.choice(items))


def recognises(rules, text):
    """Finds where each rule can end from each start, until nothing more is found."""
    found = {(name, start): set() for name in rules for start in range(len(text) + 1)}

    def ends(tree, starts):
        match tree:
            case "text", part:
                return {start + len(part) for start in starts if text.startswith(part, start)}
            case "set", how, pair:
                return {start + 1 for start in starts if start < len(text) and in_set(text[start], how, pair)}
            case "rule", name:
                return {end for start in starts for end in found[name, start]}
            case "choice", items:
                return {end for item in items for end in ends(item, starts)}
            case "sequence", items:
                for item in items:
                    starts = ends(item, starts)
                return starts
            case "repeat", item, operator:
                least, most = REPEATS[operator]
                reached = set()
                for count in range(len(text) + 2 if most is None else most + 1):
                    reached |= starts if count >= least else set()
                    starts = ends(item, starts)
                return reached

    while (again := {(name, start): ends(rules[name], {start}) for name, start in found}) != found:
        found = again
    return len(text) in found["root", 0]


@pytest.mark.slow
@pytest.mark.parametrize("alphabet", ["abc", 'a\n\r\t\\"[]-^/#. яぁ😀\x7f'], ids=["overlapping", "escaped"])
@pytest.mark.parametrize("seed", range(3))
def test_a_random_grammar_accepts_its_sentences_and_no_others(alphabet, seed):
    rng, m = random.Random(seed), model()
    config = m.config.clone(max_grammar_work=200_000)  # Some are too ambiguous for the default.
    for _ in range(25):
        rules = random_rules(rng, alphabet)
        constraint = {"grammar": write_rules(rules, rng)}
        for _ in range(12):
            sentence = generate(("rule", "root"), rules, rng, alphabet)
            assert len(sentence) > 40 or m.accepts(constraint, sentence, config=config), (
                constraint,
                sentence,
            )
        for _ in range(4):
            text = "".join(rng.choices(alphabet, k=rng.randint(0, 4)))
            assert m.accepts(constraint, text, config=config) == recognises(rules, text), (constraint, text)
        output = m.walk(m.stream(constraint, config, max_tokens=5), rng)
        assert output.finish_reason == "length" or recognises(rules, output.text), (constraint, output.text)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "ing"\nword ::= [a-z]+', "going", "ing"),
        ('root ::= word end\nend ::= "ing" | "(" root ")"\nword ::= [a-z]+', "sing(singing)", "a(b)"),
        ('root ::= "a" rest | "abc"\nrest ::= "bd" | "(" root ")"', "abd", "ab"),
        (r"root ::= [\u0430-\u044f]+", "да", "da"),
        ('root ::= start "!"\nstart ::= "a"', "a!", "a"),
        (
            'root ::= root "+" root | root root | "-" root | root "!" | "(" root ")" | "a"',
            "-a!+-(a)a!",
            "a+!",
        ),
        ("root ::= .", "\n", ""),
        ("root ::= [-a] [a-] [a^] [[] [&&~~]", "--^[~", "aab[&"),
        ('root ::= "a" | [] | [z-a]', "a", "z"),
        (r"root ::= [^\x00-\x7F\U00110000-\UFFFFFFFF]", "é", "e"),
        ('root ::=\n  "a" |\n  "b"\n  | | "c"', "", "d"),
        ('root ::= "a"\rroot ::= "b"+? # The last definition holds.', "bb", "a"),
        ('root ::= "a\nb"', "a\nb", "ab"),
        ('root ::= (!<think> "a" | !</think> "b")', "<tool_call>b", "</think>b"),
        ('root ::= "(" ws ")" | "[" root "]"\nws ::= ([ ] ws)?', f"[({' ' * 3000})]", "[( ]"),
    ],
    ids=lambda value: value[:30],
)
def test_the_syntax_of_llama_cpp(grammar, good, bad):
    assert model().accepts({"grammar": grammar}, good)
    assert not model().accepts({"grammar": grammar}, bad)


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('a ::= "a"', "'root' is not defined"),
        ('root ::= "a"\nb ::= ("b"\n', "line 3, a bracket"),
        ('root ::= "a")', "line 1, '\\)' is out of place"),
        ('root ::= "a', "is not closed"),
        (r"root ::= [\d]", "not an escape"),
        ('root ::= "a"{3,2}', "m at most n"),
        ('root ::= * "a"', "out of place"),
        ("root ::= <[99999999]>", "must list ids"),
    ],
)
def test_a_faulty_grammar_is_refused_with_the_cause(grammar, reason):
    with pytest.raises(ParameterError, match=reason):
        model().stream({"grammar": grammar})


def test_long_chains_deep_brackets_and_wide_choices_compile():
    chain = "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(3000)) + 'r3000 ::= "b"'
    assert model().accepts({"grammar": chain}, "a" * 3000 + "b")
    assert model().accepts({"grammar": "root ::= " + "(" * 2000 + '"a"' + ")" * 2000}, "a")
    words = " | ".join(f'"{"".join(word)}"' for word in itertools.product("abcdefgh", repeat=4))
    assert model().accepts({"grammar": f'root ::= "(" root ")" | {words}'}, "((face))")


def test_a_grammar_too_large_to_check_is_refused(monkeypatch):
    monkeypatch.setattr(gbnf_to_lark, "_SEARCH_STEPS", 5)
    with pytest.raises(ParameterError, match="too large to check"):
        model().stream({"grammar": 'root ::= "<" root ">" | "large"'})


@pytest.mark.slow
def test_a_long_list_of_words_keeps_the_sentences_in_which_one_runs_into_what_follows():
    words = " | ".join(f'"{"".join(word)}"' for word in itertools.product("abcdefg", repeat=5))
    grammar = f'root ::= "(" root ")" | ({words}) "-" tail\ntail ::= [x-z]+ end\nend ::= "z!" | "<" root'
    assert model().accepts({"grammar": grammar}, "(faced-xyz!)")


def test_json_in_gbnf_stays_well_within_the_work_limit_on_a_real_vocabulary():
    grammar = r"""
        root ::= (object | list | text | "-"? [0-9]+ | "null") gap
        object ::= "{" gap (text gap ":" gap root ("," gap text gap ":" gap root)*)? "}"
        list ::= "[" gap (root ("," gap root)*)? "]"
        text ::= "\"" ([^"\\] | "\\" ["\\n])* "\""
        gap ::= [ \n]*
    """
    m = Model(byte_level().backend, ["<|im_end|>"])
    stream = m.stream({"grammar": grammar}, m.config.clone(max_grammar_work=5000))
    for token in m.encode(json.dumps({"a key": [1, "some\nwords", {"b": None}]}, indent=1)):
        assert m.allowed(stream)
        stream.push(token)
    assert stream.push(m.eos).outputs[0].finish_reason == "stop"


@pytest.mark.slow
@pytest.mark.parametrize(
    "loop",
    ["root ::= (text | bold)*", "root ::= part+", "root ::= part root?", "root ::= root part | part"],
)
def test_free_text_between_nested_parts_costs_little_however_long(loop):
    grammar = loop + '\npart ::= text | bold\ntext ::= [^<]+\nbold ::= "<b>" root "</b>"'
    m = Model(byte_level().backend, ["<|im_end|>"])
    stream = m.stream({"grammar": grammar}, m.config.clone(max_grammar_work=2000))
    for part in ["Some text. " * 100, "<b>", "More text. " * 100, "</b>"]:
        stream.push(m.encode(part))
        assert len(m.allowed(stream)) > 40000
    assert stream.push(m.eos).outputs[0].finish_reason == "stop"
