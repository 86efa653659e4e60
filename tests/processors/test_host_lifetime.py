"""A host processor lives as long as a batch or a slot could call it, and outputs do not share its state."""

import copy
import functools
import gc
import threading
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import jaxsample as js
from jaxsample._params.outputs import for_one_output, wrap_host_functions

CONFIG = js.SamplerConfig(vocab_size=3, max_model_len=8, pin={"on_host"})
LOGITS, OUTPUT = np.zeros((2, 3), np.float32), js.Tokens.from_lists([[0]] * 2)


class Force:
    def __init__(self, token):
        self.token = token

    def __call__(self, output, logits):
        logits[self.token] = 9


def request(token, alive):
    """`alive` has the token for as long as the request's object lives."""
    alive[token] = force = Force(token)
    return js.SamplingParams(temperature=0, logits_processors=[js.on_host(force)])


@pytest.fixture
def alive():
    return weakref.WeakValueDictionary()


def living(alive):
    gc.collect(0)
    return sorted(alive)


def batch_of(alive):
    return js.compile_params([request(1, alive), request(2, alive)], CONFIG)


def tokens(batch, logits=LOGITS):
    return js.sample(logits, batch, OUTPUT, OUTPUT).tokens


def through_its_leaves(batch):
    leaves, structure = jax.tree.flatten(batch.pop())
    return structure.unflatten(leaves)


IDENTITY = jax.jit(lambda batch: batch)


@pytest.mark.parametrize(
    "change",
    [
        lambda box: box.pop(),
        lambda box: IDENTITY(box.pop()),
        lambda box: jax.device_put(jax.device_get(box.pop())),
        lambda box: jax.tree.map(np.array, box.pop()),
        lambda box: jax.tree.map(jnp.copy, box.pop()),
        lambda box: copy.deepcopy(box.pop()),
        through_its_leaves,
    ],
    ids=range(7),
)
def test_an_object_lives_as_long_as_its_batch_or_a_copy_of_it(change, alive):
    batch = change([batch_of(alive)])
    assert living(alive) == [1, 2] and tokens(batch).tolist() == [1, 2]
    del batch
    assert living(alive) == []


def test_picking_rows_lets_go_of_the_others(alive):
    batch = jax.tree.map(lambda leaf: np.asarray(leaf)[[1, 1]], batch_of(alive))
    assert living(alive) == [2] and tokens(batch).tolist() == [2, 2]


def test_a_batch_outlasts_any_number_of_other_functions(alive):
    batch = batch_of(alive)
    others = [js.on_host(Force(0)) for _ in range(5000)]
    jax.tree.leaves(others)
    assert tokens(batch).tolist() == [1, 2]


def test_an_object_that_refers_to_its_own_batch_is_collected(alive):
    batch = batch_of(alive)
    alive[1].batch = batch
    del batch
    gc.collect()
    assert living(alive) == []


def test_a_config_that_lists_an_object_does_not_keep_it_once_it_is_gone(alive):
    js.compile_params([None], CONFIG.clone(processors=request(1, alive).logits_processors))
    assert living(alive) == []


@pytest.mark.slow
def test_a_slot_keeps_its_object_until_it_is_released_or_taken_over(alive):
    step = jax.jit(lambda *args: js.step(*args), donate_argnums=0)  # A new function has a cache of its own.
    state = js.admit(js.admit(js.init_state(CONFIG, 2), 0, request(1, alive), [0]), 1, request(2, alive), [0])
    state, out = step(step(state, LOGITS)[0], LOGITS)
    assert living(alive) == [1, 2] and out.tokens.tolist() == [1, 2]
    saved, state = jax.tree.map(jnp.copy, state), js.admit(state, 1, request(0, alive), [0])
    assert living(alive) == [0, 1, 2] and step(saved, LOGITS)[1].tokens.tolist() == [1, 2]
    del saved
    assert living(alive) == [0, 1]
    state = js.release(state, 0)
    state, out = step(state, LOGITS + np.float32([0, 0, 1]))
    assert living(alive) == [0] and out.status[1] == out.tokens[1] == 0 and step._cache_size() == 1
    del state
    assert living(alive) == []


HEAVY = jax.jit(lambda x: jnp.tanh(jnp.linalg.matrix_power(jnp.full((512, 512), x[0, 0]), 8))[:2, :3])
PAUSED = jax.jit(lambda x: io_callback(lambda x: time.sleep(0.3) or x, x, x))


def late(logits):
    """Logits that are not ready when their step starts. XLA would run a light program at once."""
    return PAUSED(HEAVY(logits))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dropped", "collected", "in another thread"])
def test_an_object_outlives_a_step_that_has_not_called_it_yet(how, alive):
    tokens(batch_of({}), late(LOGITS)).block_until_ready()
    gc.collect()
    box, results, done = [batch_of(alive)], [], threading.Event()

    def start():
        results.append(tokens(box[0], late(LOGITS)))
        done.wait(how == "in another thread" and 10)

    thread = threading.Thread(target=start)
    thread.start() if how == "in another thread" else start()
    while not results:
        time.sleep(0.001)
    if how == "collected":
        box.append(box)
        box = None
        gc.collect(1)
    else:
        box.clear()
    done.set()
    assert results[0].tolist() == [1, 2]
    deadline = time.monotonic() + 10
    while living(alive) and time.monotonic() < deadline:
        time.sleep(0.001)
    assert living(alive) == []


@pytest.mark.slow
@pytest.mark.parametrize("how", ["closed over", "compiled inside", "called alone"])
def test_a_program_keeps_the_objects_of_its_constants(how, alive):
    box = [batch_of(alive)] if how == "closed over" else []

    def run(logits):
        if how == "called alone":
            history = js.Tokens(OUTPUT.ids[0], OUTPUT.length[0])
            chains = [js.chain(*request(token, alive).logits_processors) for token in (1, 2)]
            return jnp.stack([f(None, history, logits[0]).argmax() for f in chains])
        return tokens(box.pop() if box else batch_of(alive), logits)

    program = jax.jit(run).lower(LOGITS).compile()
    gc.collect()
    assert program(LOGITS).tolist() == [1, 2]
    del program, run
    gc.collect()
    assert living(alive) == []


def force(token, output, logits):
    logits[token] = 9


@pytest.mark.parametrize(
    "function",
    [
        Force(1),
        Force(1).__call__,
        functools.partial(Force(1)),
        functools.partial(Force.__call__, Force(1)),
        functools.partial(force, [1]),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("wrap", [js.on_host, lambda f: js.chain(js.on_host(f))], ids=["alone", "chain"])
def test_several_outputs_may_not_share_an_object(function, wrap):
    params = js.SamplingParams(n=2, logits_processors=[processor := wrap(function)])
    with pytest.raises(js.ParameterError, match=r"several outputs would share.*clone\(\)"):
        params.children()
    assert params.clone(n=1).children()[0].logits_processors[0] is for_one_output(processor) is processor


@pytest.mark.parametrize("function", [lambda output, logits: None, functools.partial(force, 1)], ids=range(2))
def test_several_outputs_share_a_plain_function(function):
    params = js.SamplingParams(n=2, logits_processors=[js.on_host(function)])
    assert all(child.logits_processors is params.logits_processors for child in params.children())


def test_a_wrapper_is_called_in_place_of_a_host_function():
    def shifted(function):
        return lambda *arguments: function(*arguments) or np.roll(arguments[-1], 1)

    own = wrap_host_functions(js.chain(js.on_host(Force(1))), shifted)
    batch = js.compile_params([js.SamplingParams(temperature=0, logits_processors=[own])] * 2, CONFIG)
    assert tokens(batch).tolist() == [2, 2]


def test_a_clone_that_returns_nothing_is_named():
    class Forgetful:
        def __call__(self, output, logits):
            pass

        def clone(self):
            pass

    with pytest.raises(js.ParameterError, match=r"Forgetful' has a clone\(\) that returned NoneType"):
        js.SamplingParams(n=2, logits_processors=[js.on_host(Forgetful())]).children()
