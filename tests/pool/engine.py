"""An engine that does all that a pool allows, at random, and the plain loop that its outputs must equal."""

import collections
import dataclasses
import functools
import pickle
import random

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from tests.generation.toy import speller

MODEL = speller().with_nan_after(ord("!"))
TOKENIZER = MODEL.tokenizer
VOCAB, EOS = 257, 256
SLOTS, FEW_ROWS, DRAFTS, STEPS = 4, 3, 2, 3
KEY = jax.random.key(5)
EVENTS = ["stop", "length", "error", "abort", "preempt in flight", "move in flight", "accepted draft"]
EVENTS += ["several steps", "one step of several", "recover"]


@flax.struct.dataclass
class Restless(js.StatefulProcessor):
    """Bans a letter that depends on every earlier token and on how often the processor has run."""

    def init(self, prompt):
        return jnp.int32(0)

    def apply(self, state, key, prompt, output, logits):
        return logits.at[97 + state % 8].set(-jnp.inf), state + 1

    def update(self, state, token, logprob):
        return (3 * state + token) % 101


class Counting:
    """A host processor that bans a letter by the number of its calls, so that a repeated call shows."""

    def __init__(self, fails_at=None):
        self.calls, self.fails_at, self.clones = 0, fails_at, []

    def clone(self):
        self.clones.append(Counting(self.fails_at))
        return self.clones[-1]

    def __call__(self, output, logits):
        logits[97 + self.calls % 8] = np.nan if self.calls == self.fails_at else -np.inf
        self.calls += 1


CONFIG = MODEL.sampler_config.clone(
    max_model_len=32, pin={"logprobs", "presence_penalty", "on_host"}, processors=[Restless()], stats=True
)


def _forward(by_token, by_hash, carry, tokens, is_running):
    total, length = carry
    total, length = total + is_running * (tokens + 1) * (length + 1), length + is_running
    logits = by_token[tokens] + by_hash[total % len(by_hash)]
    return (total, length), jnp.where(is_running[:, None], logits, jnp.nan)


FORWARD = jax.tree_util.Partial(_forward, MODEL.by_token, MODEL.by_hash)


def decode_inputs(rows):
    """The carry and the tokens with which `FORWARD` goes on after each row's ids."""
    rows = [ids or [0] for ids in rows]
    totals = [sum((token + 1) * (place + 1) for place, token in enumerate(ids[:-1])) for ids in rows]
    return (np.int32(totals), np.int32([len(ids) - 1 for ids in rows])), np.int32([ids[-1] for ids in rows])


def random_request(rng):
    fields = {
        "temperature": rng.choice([0, 0.7, 1.5]),
        "seed": rng.choice([None, rng.randrange(100)]),
        "n": rng.choice([1, 1, 2]),
        "max_tokens": rng.randint(1, 14),
        "logprobs": rng.choice([None, None, 0, 3]),
        "presence_penalty": rng.choice([0, 1.5]),
        "stop": rng.choice([None, None, "ab", ["h", "cc"]]),
        "output_kind": rng.choice(["DELTA", "DELTA", "CUMULATIVE", "FINAL_ONLY"]),
    } | rng.choice(
        [
            {},
            {"top_k": 3, "stream_interval": 3},
            {"structured_outputs": {"regex": "(ab|cde){2,4}z"}, "stop": None},
            {
                "structured_outputs": {"regex": "[a-h]xy[a-h]!a"},
                "stop": None,
            },  # The model fails after the "!".
            {"logits_processors": [Restless()]},
            {"logits_processors": [js.on_host(Counting(rng.choice([None, 4])))]},
        ]
    )
    prompt = [rng.randrange(97, 105) for _ in range(rng.randint(1, 5))]
    return js.SamplingParams(**fields | ({} if fields["temperature"] else {"n": 1})), prompt


@functools.cache
def _plain_step():
    return jax.jit(js.step, donate_argnums=0)


class Alone:
    """Decodes each request by itself, on plain slots and a stream. They come in the order of their `add`."""

    def __init__(self):
        self.state = js.init_state(CONFIG, 1, KEY)

    def skip(self, count):
        """Passes over the keys of some outputs, as a pool does for those that it attaches."""
        for _ in range(count):
            self.state = js.admit(self.state, 0, js.SamplingParams(), [0])

    def __call__(self, params, prompt):
        stream = js.RequestStream(params, CONFIG, prompt, TOKENIZER)
        for index, child in enumerate(params.children()):
            copies = [getattr(p, "for_one_output", lambda p=p: p)() for p in child.logits_processors]
            self.state = js.admit(self.state, 0, child.clone(logits_processors=copies), prompt)
            ids = list(prompt)
            while not stream.is_finished(index):
                mask = js.grammar_mask([(stream, index)], CONFIG)
                self.state, out = _plain_step()(self.state, MODEL.logits(ids)[None], grammar_mask=mask)
                row = jax.tree.map(lambda leaf: leaf[0], jax.device_get(out))
                if row.status:
                    stream.fail(js.Status(row.status).name, index=index)
                else:
                    stream.push(row.tokens, row.logprobs, index=index, stats=row.stats)
                ids.append(int(row.tokens))
        return [summary([output]) for output in stream.result().outputs]


@dataclasses.dataclass
class Summary:
    text: str
    tokens: list  # For each: its id, its logprobs' ids and values, and its entropy.
    ending: tuple


def summary(pieces):
    tokens = []
    for piece in pieces:
        for place, token in enumerate(piece.token_ids):
            logprobs = piece.logprobs and [(i, entry.logprob) for i, entry in piece.logprobs[place].items()]
            tokens.append((token, logprobs, piece.stats.entropy[place]))
    ending = pieces[-1].finish_reason, pieces[-1].stop_reason
    return Summary("".join(piece.text for piece in pieces), tokens, ending)


def new_pool(**options):
    pool = js.RequestPool(CONFIG, SLOTS, tokenizer=TOKENIZER, key=KEY, **options)
    pool.warm_up([SLOTS, FEW_ROWS], num_drafts=DRAFTS)
    pool.warm_up_decode(FORWARD, *decode_inputs([None] * SLOTS), STEPS)
    return pool


class Engine:
    """Feeds a pool as a model would: each row's logits follow from the tokens of its latest step.

    Attributes:
        done: For each request that has ended: its number, its parameters, its prompt and its outputs.
    """

    def __init__(self, pool, seed):
        self.pool, self.rng = pool, random.Random(seed)
        self.ids = {}  # By slot.
        self.requests, self.pieces = {}, {}
        self.pending = collections.deque()
        self.done, self.events = [], collections.Counter()
        self.attached = collections.Counter()  # How many outputs were attached just before each `add`.

    def turn(self, add=True):
        rng, pool = self.rng, self.pool
        while add and pool.num_unfinished < 6 and rng.random() < 0.4:
            name = str(self.events["add"])
            self.requests[name], self.pieces[name] = random_request(rng), collections.defaultdict(list)
            pool.add(name, *self.requests[name])
            self.events["add"] += 1
        if self.requests and rng.random() < 0.03:
            self.receive(pool.abort(rng.choice(list(self.requests))))
        if rng.random() < 0.25:
            slot = rng.randrange(SLOTS)
            self.events["preempt in flight"] += bool(pool.active[slot] and self.pending)
            pool.preempt(slot)
        if rng.random() < 0.08:
            self.move(rng.choice([*self.requests, "unknown"]))
        if rng.random() < 0.03:
            pool.recover()
            self.events["recover"] += 1
        for started in pool.fill(rng.choice([None, None, 1])):
            self.ids[started.slot] = started.token_ids
        rng.choice([self.step, self.step, self.decode])()
        for _ in range(len(self.pending) - rng.choice([0, 1, 2])):
            for result in pool.collect(self.pending.popleft()):
                self.receive(result)

    def move(self, name):
        """Sends a request through a pickle, and back into the pool."""
        if moved := self.pool.detach(name):
            self.pool.attach(pickle.loads(pickle.dumps(moved)))
            self.attached[self.events["add"]] += self.requests[name][0].n
            self.events["move in flight"] += bool(self.pending)

    def drain(self):
        while self.pool.num_unfinished:
            self.turn(add=False)
        while self.pending:
            assert self.pool.collect(self.pending.popleft()) == []

    def check(self):
        """Asserts that every request has ended as it would alone, and that each kind of event has come up."""
        alone, events = Alone(), self.events
        for number, params, prompt, outputs in sorted(self.done, key=lambda done: done[0]):
            alone.skip(self.attached[number])
            for output, expected in zip(outputs, alone(params, prompt), strict=True):
                if output.ending[0] == "abort":
                    assert output.tokens == expected.tokens[: len(output.tokens)], params
                else:
                    assert output == expected, params
        assert len(self.done) == events["add"] and not self.pool.active.any()
        reasons = collections.Counter()
        for (reason, _), count in self.pool.metrics().finished.items():
            reasons[reason] += count
        assert reasons == collections.Counter(o.ending[0] for *_, outputs in self.done for o in outputs)
        for event in EVENTS:
            assert events[event] >= 3, events

    def step(self):
        rng, active = self.rng, self.pool.active
        slots = rng.choice([None, rng.sample(range(-1, SLOTS), FEW_ROWS)])
        rows = [self.ids[slot] if slot >= 0 and active[slot] else None for slot in slots or range(SLOTS)]
        commit = [rng.random() < 0.9 for _ in rows]
        width = rng.choice([0, DRAFTS])
        logits = np.full((len(rows), width + 1, VOCAB), np.nan, np.float32)
        drafts = np.full((len(rows), width), -1)
        for row, ids in enumerate(rows):
            if ids and commit[row]:
                guess = self.guess(ids, rng.randint(0, width))
                drafts[row, : len(guess)] = guess
                logits[row, : len(guess) + 1] = [MODEL.logits(ids + guess[:n]) for n in range(len(guess) + 1)]
        pending = self.pool.step(logits if width else logits[:, 0], slots, commit, drafts if width else None)
        self.pending.append(pending)
        for row, tokens in enumerate(np.reshape(np.asarray(pending.tokens), (len(rows), -1)).tolist()):
            if rows[row] and commit[row]:
                rows[row] += [token for token in tokens if token >= 0]
                self.events["accepted draft"] += len(tokens) > 1 and tokens[1] >= 0

    def decode(self):
        slots, active = self.rng.sample(range(-1, SLOTS), SLOTS), self.pool.active
        rows = [self.ids[slot] if slot >= 0 and active[slot] else None for slot in slots]
        pending, _ = self.pool.decode(FORWARD, *decode_inputs(rows), STEPS, slots)
        self.pending.append(pending)
        for ids, tokens in zip(rows, np.asarray(pending.tokens).tolist(), strict=True):
            if ids:
                ids += [token for token in tokens if token >= 0]
                self.events["several steps"] += tokens[-1] >= 0
                self.events["one step of several"] += tokens[0] >= 0 > tokens[1]

    def guess(self, ids, count):
        """Drafts that are often right: what a grammar forces, or else the likeliest token."""
        ids = list(ids)
        for _ in range(count):
            forced = {b"x": b"y", b"c": b"d"}.get(bytes([ids[-1] % 256]), b"!" * (ids[-2:-1] == [ord("y")]))
            ids.append(forced[0] if forced else int(np.nanargmax(MODEL.logits(ids))))
        return ids[len(ids) - count :]

    def receive(self, result):
        name = result.request_id
        (params, prompt), pieces = self.requests[name], self.pieces[name]
        for output in result.outputs:
            assert not any(piece.finish_reason for piece in pieces[output.index])
            if params.output_kind is not js.RequestOutputKind.DELTA:
                pieces[output.index].clear()
            pieces[output.index].append(output)
        if result.finished:
            outputs = [summary(pieces[index]) for index in range(params.n)]
            self.events.update(output.ending[0] for output in outputs)
            self.done.append((int(name), params, prompt, outputs))
            del self.requests[name], self.pieces[name]
