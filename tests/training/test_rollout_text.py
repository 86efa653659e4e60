"""Stop strings and grammars end a row of `rollout` where they end an output of `generate`."""

import functools
import itertools
import pickle
import random
import re

import flax.struct
import jax
import numpy as np
import pytest
import tokenizers
from jax import P
from jax.sharding import AxisType

import jaxsample as js
from jaxsample import SamplingParams, Status, StructuredOutputsParams
from jaxsample._sampler.batch import text_rules_of
from jaxsample._streams.detokenizer import _is_unfinished
from jaxsample._tokenizer.token_bytes import token_bytes
from jaxsample._training.stop_matcher import StopMatcher, _Ending
from tests.generation.toy import Toy, byte_tokenizer, speller
from tests.text.helpers import sentencepiece
from tests.training.test_rollout import outputs_of

pytestmark = pytest.mark.slow

ROWS, STEPS = 256, 150
TEXTS = ["a", "b", " ", " ", "cat", "é", "€", "😀", "\n", "\ufffd", "<s>", "</s>", "<t>"]


@functools.cache
def byte_level():
    """Its tokens begin and end inside characters."""
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().backend.to_str())
    letters = {token: letter for letter, token in backend.get_vocab(with_added_tokens=False).items()}
    data = "a€ b😀é cat\ufffda€€".encode()
    pieces = [data[start : start + size] for size in (2, 3, 5, 11) for start in range(len(data) - size + 1)]
    spellings = [letters[byte] for byte in range(256)] + ["".join(map(letters.get, own)) for own in pieces]
    vocabulary = {spelling: token for token, spelling in enumerate(dict.fromkeys(spellings))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["<t>"])
    return backend


@functools.cache
def byte_fallback():
    backend = tokenizers.Tokenizer.from_str(sentencepiece().backend.to_str())
    backend.add_tokens(["<t>", "a\ufffd"])
    return backend


@functools.cache
def tokens_by_bytes(backend):
    table, by_bytes = token_bytes(backend, backend.get_vocab_size()), {}
    for token, (start, end) in enumerate(zip(table.start, table.end, strict=True)):
        by_bytes.setdefault(table.text[start:end].tobytes(), []).append(token)
    return by_bytes


def random_case(rng, backend):
    """A prompt, an output and a request. The tokens spell text, with stray ones among them."""
    size = backend.get_vocab_size()
    stray = [backend.token_to_id(name) for name in ("<0xFF>", "<0xE2>", "<0x82>", "ÿ", "â", "<s>", "</s>")]
    stray = [token for token in stray if token is not None] + [size]
    by_bytes = tokens_by_bytes(backend)
    only_bytes, noise = rng.random() < 0.2, rng.choice([0, 0.02, 0.2])
    data, ids = "".join(rng.choices(TEXTS[: 9 if only_bytes else None], k=2 * STEPS)).encode(), []
    while len(ids) < STEPS + 8:
        count = rng.choice([n for n in range(1, 2 if only_bytes else 12) if data[:n] in by_bytes])
        ids.append(by_bytes[data[:count]][0] if only_bytes else rng.choice(by_bytes[data[:count]]))
        ids += [rng.choice(stray)] * (rng.choice([1] * 20 + [70]) if rng.random() < noise else 0)
        data = data[count:]
    split = rng.randint(1, 8)
    prompt = [backend.token_to_id("<s>")] if rng.random() < 0.2 else ids[:split]
    words = [text for text in TEXTS if text != "\ufffd"]
    stops = ["".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(2)]
    if rng.random() < 0.2:  # One that is longer than a word of the matcher.
        stops = [backend.decode(ids[20:90], skip_special_tokens=False).replace("\ufffd", "")[-30:] or "a"]
    params = SamplingParams(
        temperature=0,
        stop=stops,
        max_tokens=STEPS + 1,
        min_tokens=rng.choice([0, 0, 5, 60]),
        skip_special_tokens=rng.random() < 0.7,
    )
    return prompt, ids[split : split + STEPS], params


@jax.jit
def stops_at(stops, table, prompts, outputs):
    matcher = StopMatcher(stops, table, np.zeros(len(outputs), bool), ())

    def push(matches, column):
        return matcher.push(matches, *column)

    return jax.lax.scan(push, matcher.start(prompts), (outputs.T, np.arange(1, STEPS + 1)))[1].T


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
def test_the_device_stops_at_the_token_at_which_a_stream_does(backend):
    backend, rng = backend(), random.Random(0)
    config = js.SamplerConfig(vocab_size=backend.get_vocab_size() + 1)
    prompts, outputs, requests = zip(*(random_case(rng, backend) for _ in range(ROWS)), strict=True)
    stops = text_rules_of(js.compile_params(requests, config, tokenizer=backend)).stops
    table = token_bytes(backend, config.vocab_size)
    found = np.asarray(stops_at(stops, table, js.Tokens.from_lists(prompts, 8), np.int32(outputs)))
    for prompt, output, params, row in zip(prompts, outputs, requests, found, strict=True):
        stream = js.RequestStream(params, config, prompt, backend)
        stream.push(output)
        wanted = len(stream.result().outputs[0].token_ids) if stream.finished else None
        assert (row.argmax() + 1 if row.any() else None) == wanted, (prompt, output, params)
    assert 0.3 < found.any(1).mean() < 0.95


def test_the_end_of_a_text_is_read_as_python_decodes_it():
    edges = [
        0x41,
        0x80,
        0x8F,
        0x90,
        0x9F,
        0xA0,
        0xBD,
        0xBF,
        0xC1,
        0xC2,
        0xE0,
        0xE1,
        0xED,
        0xEF,
        0xF0,
        0xF4,
        0xF5,
    ]
    texts = list(map(bytes, itertools.product(edges, repeat=4)))
    ending = jax.jit(_Ending.of)(np.array([int.from_bytes(text) for text in texts], np.uint32))
    assert ending.is_whole.tolist() == [text.decode(errors="replace")[-1] != "\ufffd" for text in texts]
    unfinished = [next((n for n in (1, 2, 3) if _is_unfinished(text[-n:])), 0) for text in texts]
    assert ending.num_unfinished.tolist() == unfinished


MODEL = speller()
PINNED, LIMIT = MODEL.sampler_config, 24
CONFIG = PINNED.clone(pin=False)
PROMPTS = [list(text.encode()) for text in ("a", "hello", "b", "ab", "cd", "x", "y", "z")]


def request(seed, constraint=None, **fields):
    grammar = constraint and StructuredOutputsParams(**constraint)
    return SamplingParams(**{"max_tokens": LIMIT} | fields, seed=seed, structured_outputs=grammar)


OUT_OF_ORDER = [
    list(pair) for pair in itertools.product("€".encode(), repeat=2) if bytes(pair) not in "€€".encode()
]
PAIR = {
    "type": "array",
    "items": {"type": "integer", "minimum": 1, "maximum": 9},
    "minItems": 2,
    "maxItems": 2,
    "uniqueItems": True,
}
STOPPED = [
    request(1, stop=["a", "b"], min_tokens=3),
    request(2, stop="never"),
    request(3),
    request(4, stop="€", allowed_token_ids=list("€".encode()), bad_words_token_ids=OUT_OF_ORDER),
    request(5, stop="</s>", ignore_eos=True, logit_bias={256: 6.0}),
    request(6, stop="a", allowed_token_ids=[ord("a")], max_tokens=1),
    request(7, stop="aa", allowed_token_ids=[ord("a")], max_tokens=1),
    request(8, stop=["cc", "de"]),
]
CONSTRAINED = [
    request(1, {"regex": "[a-c]{2,5}-[0-9]€"}),
    request(2, {"regex": "[a-c]{2,5}-[0-9]€"}),
    request(
        3,
        {"json": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}, "disable_any_whitespace": True},
    ),
    request(4, {"regex": "[a-h]+"}, stop=["ab", "c"]),
    request(5, {"choice": ["yes", "no"]}, min_tokens=5),
    request(6, {"json": {"const": "a long text"}}, stop="long"),
    request(7, {"json": PAIR, "disable_any_whitespace": True}, logit_bias={ord("1"): 50.0}),
    request(8),
]


def compiled(requests, config=CONFIG):
    return js.compile_params(requests, config, tokenizer=MODEL.tokenizer)


def roll(batch, model=MODEL, prompts=None, **options):
    prompts = prompts or js.Tokens.from_lists(PROMPTS[: len(batch.active)])
    return js.rollout(model, prompts, batch, LIMIT, **options)


def assert_as_generate(out, requests, prompts=PROMPTS):
    wanted = [result.outputs[0] for result in js.generate(MODEL, prompts, requests)]
    assert outputs_of(out) == [own.token_ids for own in wanted]
    assert out.truncated.tolist() == [own.finish_reason == "length" for own in wanted]
    assert (out.status != 0).tolist() == [own.finish_reason == "error" for own in wanted]
    return wanted


def test_stop_strings_end_a_row_as_in_generate_with_no_callback():
    run = jax.jit(functools.partial(roll, model=MODEL.replace(tokenizer=None)))
    wanted = assert_as_generate(run(compiled(STOPPED)), STOPPED)
    assert [own.stop_reason for own in wanted[3:7]] == ["€", "</s>", "a", None]
    for batch in (compiled(STOPPED), compiled(STOPPED, PINNED)):
        assert "callback" not in str(jax.make_jaxpr(roll)(batch))


def test_grammars_give_the_tokens_of_generate_in_each_turn():
    batch = compiled(CONSTRAINED)
    first = roll(batch, cache_length=128)
    wanted = assert_as_generate(first, CONSTRAINED)
    assert [own.finish_reason for own in wanted[:7]] == ["stop"] * 5 + ["error"] * 2
    second = roll(batch, after=first)
    assert re.fullmatch("[a-c]{2,5}-[0-9]€", MODEL.tokenizer.decode(outputs_of(second)[0]))
    assert second.status.tolist() == first.status.tolist()


def test_under_a_pin_neither_changes_the_structure():
    config = PINNED.clone(pin={"structured_outputs", "min_tokens", "logit_bias"})
    plain, batch = js.compile_params([request(1)] * 8, config), compiled(CONSTRAINED, config)
    assert jax.tree.map(np.shape, plain) == jax.tree.map(np.shape, batch)
    run = jax.jit(roll)
    assert_as_generate(run(batch), CONSTRAINED)
    broken = [request(1, {"regex": "("}), request(1, stop="a" * 65), *CONSTRAINED[2:]]
    assert run(compiled(broken, config)).status[:3].tolist() == [Status.INVALID_SETTINGS] * 2 + [Status.OK]


@flax.struct.dataclass
class OneHot(Toy):
    """A model that an Explicit mesh can follow."""

    def __call__(self, cache, tokens, positions):
        return jax.nn.one_hot((tokens + positions) % 61, 61, dtype=np.float32) @ self.by_hash, cache


@pytest.mark.each_jax
def test_they_work_on_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Explicit,))
    prompts = jax.device_put(js.Tokens.from_lists(PROMPTS[:4]), jax.NamedSharding(mesh, P("d")))
    batch, model = compiled(CONSTRAINED[:4]), OneHot(MODEL.by_token, MODEL.by_hash, CONFIG)
    with jax.set_mesh(mesh):
        out = roll(batch, model, prompts)
    assert outputs_of(out) == outputs_of(roll(batch, model))


@pytest.mark.each_jax
def test_each_device_of_a_shard_map_follows_its_own_rows():
    requests, mesh = CONSTRAINED[:4], jax.make_mesh((2,), ("d",))
    run = jax.shard_map(
        lambda prompts, batch: roll(batch, prompts=prompts), mesh=mesh, in_specs=P("d"), out_specs=P("d")
    )
    arguments = js.Tokens.from_lists(PROMPTS[:4]), compiled(requests)
    out = jax.jit(run)(*jax.device_put(arguments, jax.NamedSharding(mesh, P("d"))))
    assert_as_generate(jax.device_get(out), requests, PROMPTS[:4])


def test_a_batch_says_that_its_tokenizer_recompiles_but_not_a_copy_of_it():
    batch = compiled(STOPPED)
    assert list(batch.why_recompile(js.compile_params(STOPPED, CONFIG))) == ["tokenizer"]
    assert not batch.why_recompile(pickle.loads(pickle.dumps(batch)))


def word_pieces():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"a": 0, "##b": 1}, unk_token="a"))
    backend.decoder = tokenizers.decoders.WordPiece()
    return backend


def with_added_marker():
    return tokenizers.Tokenizer.from_str(byte_tokenizer().backend.to_str().replace("</s>", "ĠĠ"))


@pytest.mark.parametrize(
    ("params", "tokenizer", "message"),
    [
        (request(1, stop="a"), word_pieces, "tokenizer=... is one whose text rollout cannot follow"),
        (request(1, stop="a\ufffd"), byte_tokenizer, "cannot match U.FFFD"),
        (request(1, stop="é" * 513), byte_tokenizer, "has room for"),
        (request(1, stop="a", spaces_between_special_tokens=False), with_added_marker, "added tokens"),
        (request(1, {"regex": "("}), byte_tokenizer, "cannot be compiled"),
        (request(1, stop="a"), lambda: None, "Pass tokenizer= to compile_params"),
    ],
)
def test_what_cannot_be_promised_is_refused_by_rollout_alone(params, tokenizer, message):
    batch = js.compile_params([params], CONFIG, tokenizer=tokenizer())
    with pytest.raises(js.ParameterError, match=message):
        roll(batch)


def test_an_episode_with_both_traces_under_any_flags():
    def play(batch):
        model = OneHot(MODEL.by_token, MODEL.by_hash, CONFIG)
        return roll(batch, model, after=roll(batch, model, cache_length=64))

    batch = compiled(CONSTRAINED)
    wanted = jax.eval_shape(play, batch)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(play, batch) == wanted
