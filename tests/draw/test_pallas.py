"""The Pallas kernel, interpreted on CPU, against the NumPy reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._core.id_lists import IdLists
from jaxsample._core.masks import pack_ids
from jaxsample._core.status import Status
from jaxsample._kernels import pallas
from jaxsample._kernels.edits import Edit, EditedLogits, Operation
from jaxsample._kernels.interface import DrawInputs, Randomness, RankingQuery
from tests.draw import kernel_reference, rows
from tests.draw.cut_cases import Reference, each_row, filters_of

slow = pytest.mark.slow
TOLERANCES = {"logprob": 1e-5, "log_total": 1e-5, "entropy": 5e-5, "kept_logmass": 5e-5}


@dataclasses.dataclass
class Case:
    """Seeded rows with settings. Over 16,384 ids, a row has more blocks than the kernel gathers."""

    count: int
    size: int
    dtype: type = np.float32
    padding: int = 0
    source: str | None = "key"
    watermark: bool = False
    filters: tuple = ("min_p", "top_k", "top_p")

    def __post_init__(self):
        self.rng = np.random.default_rng([self.count, self.size])
        self.logits = rows.logits(self.rng, self.count, self.size, self.dtype)
        settings = rows.settings(self.rng, self.count, self.size)
        self.settings = {name: settings[name] for name in ("temperature", *self.filters)}

    def inputs(self, mask=None, edits=(), **asked):
        words = self.rng.integers(2**32, size=(self.count, 6), dtype=np.uint32)
        uniform = np.float32(self.rng.choice([0, 1, *self.rng.random(8)], self.count))
        sources = {"key": words[:, :2], "vllm_words": words[:, :3], "uniform": uniform}
        randomness = Randomness(**{name: x for name, x in sources.items() if name == self.source})
        if self.watermark:
            randomness = randomness.replace(
                watermark_words=words, is_marked=self.rng.random(self.count) < 0.5
            )
        padded = np.pad(self.logits, [(0, 0), (0, self.padding)], constant_values=np.nan)
        filters = filters_of(self.settings)
        status = np.zeros(self.count, np.int32)
        return DrawInputs(EditedLogits(padded, mask, edits), status, filters, randomness, self.size, **asked)

    def query(self, max_count, num_listed, processed):
        count = self.rng.choice([-1, 0, 1, max_count // 2, max_count], self.count).astype(np.int32)
        listed = self.rng.integers(self.size, size=(self.count, num_listed), dtype=np.int32)
        lengths = np.where(count == 0, self.rng.integers(num_listed + 1, size=self.count), 0)
        listed[np.arange(num_listed) >= lengths[:, None]] = -1
        return RankingQuery(count, listed if num_listed else None, max_count, processed, normalize=True)

    def check(self, inputs, interpreter="plain"):
        """Compares every output with the reference's, and returns them."""
        with pallas.interpreter(interpreter):
            outputs = jax.jit(pallas.draw)(inputs)
        self.compare(jax.device_get(inputs), outputs)
        return outputs

    def compare(self, inputs, outputs):
        settings = each_row(self.settings)
        expected = [
            kernel_reference.draw_row(inputs, row, Reference(**own)) for row, own in enumerate(settings)
        ]
        actual = kernel_reference.named(outputs)
        assert actual.keys() == expected[0].keys()
        for name, values in actual.items():
            wanted = np.array([row[name] for row in expected])
            if (
                name in TOLERANCES
            ):  # A gap between logits can overflow float32, where the reference has float64.
                values, wanted = np.maximum(values, -1e20), np.maximum(wanted, -1e20)
                np.testing.assert_allclose(values, wanted, 1e-6, TOLERANCES[name], err_msg=name)
            else:
                np.testing.assert_array_equal(values, wanted, err_msg=name)


def test_the_kernel_draws_the_reference_token():
    case = Case(18, 4500, filters=("min_p",))
    case.check(case.inputs())


@slow
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"count": 270, "size": 20011}, id="an odd width"),
        pytest.param({"count": 90, "size": 32000, "dtype": jnp.bfloat16, "padding": 768}, id="bfloat16"),
        pytest.param({"count": 90, "size": 8192, "dtype": np.float16}, id="float16"),
        pytest.param({"count": 90, "size": 131, "padding": 5000}, id="mostly padding"),
        pytest.param({"count": 1, "size": 1}, id="one logit"),
        pytest.param({"count": 18, "size": 2**20}, id="the largest vocabulary"),
        pytest.param({"count": 9, "size": 4097, "source": None, "filters": ()}, id="no noise"),
        pytest.param({"count": 90, "size": 17000, "source": "uniform"}, id="inverse CDF"),
        pytest.param({"count": 90, "size": 17001, "source": "vllm_words", "watermark": True}, id="vLLM"),
        pytest.param({"count": 45, "size": 300, "watermark": True, "filters": ("top_p",)}, id="watermark"),
    ],
)
def test_tokens_match_at_any_width_dtype_and_noise(options):
    case = Case(**options)
    case.check(case.inputs())


@slow
@pytest.mark.parametrize(
    ("size", "max_count", "num_listed", "processed"),
    [(20011, 20, 4, True), (17000, 128, 0, False), (300, 300, 3, True), (5000, 129, 0, False)],
)
def test_rankings_stats_and_kept_tokens_match(size, max_count, num_listed, processed):
    case = Case(135, size, padding=3)
    forced = np.where(case.rng.random(case.count) < 0.3, case.rng.integers(size, size=case.count), -1)
    inputs = case.inputs(
        forced=forced.astype(np.int32),
        ranking=case.query(max_count, num_listed, processed),
        with_stats=True,
        max_kept=max_count + 2 * (max_count > 128),
        with_kept=True,
    )
    case.check(inputs)


@slow
def test_kept_tokens_are_listed_when_they_lie_beyond_the_best_blocks():
    """XTC takes the first token of each of 30 blocks, and the 16 best of those hold no other."""
    case = Case(2, 17001, filters=())
    case.logits[:] = -np.inf
    case.logits[:, : 30 * 128 : 128] = 5 - np.arange(30) / 64
    case.logits[:, [9000, 17000]] = 0
    case.settings = {"temperature": np.float32([1, 0.9]), "xtc_threshold": np.float32([0.01, 0.01])}
    query = RankingQuery(np.int32([3, 2]), None, 3, processed=True, normalize=True)
    outputs = case.check(case.inputs(ranking=query, with_stats=True, max_kept=3))
    assert outputs.stats.kept_ids.tolist() == [[29 * 128, 9000, 17000]] * 2


@slow
def test_a_raw_ranking_sees_the_mask_and_no_edit():
    case = Case(45, 4200, filters=())
    allowed = case.rng.random(case.logits.shape) < 0.7
    allowed[:3] = False
    mask = np.stack([pack_ids(np.flatnonzero(row), case.size) for row in allowed])
    likeliest = np.argsort(np.where(allowed, -case.logits, np.inf))[:, :2].astype(np.int32)
    ids, is_forced = IdLists.of(jnp.asarray(likeliest)), ~allowed.any(1)
    edits = (
        Edit(Operation.BAN, ids, ~is_forced),
        Edit(Operation.FORCE, ids, is_forced, np.ones((45, 1), np.float32)),
    )
    query = case.query(5, 2, processed=False)
    query.count[0], query.listed[0] = 5, -1
    case.check(case.inputs(mask, edits, ranking=query))


@slow
def test_top_p_is_exact_at_its_border():
    """With ten equal tokens, a share that is nearly a multiple of 0.1 is too close to call in floats."""
    case = Case(200, 20000, filters=("top_p",))
    case.logits[:] = -np.inf
    case.logits[:, 5::2000] = 1
    shares = case.rng.integers(10, size=200) / 10 + case.rng.integers(4, size=200) * 2**-24
    case.settings = {"temperature": np.ones(200, np.float32), "top_p": np.float32(shares)}
    case.check(case.inputs())


@slow
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_failed_row_has_a_status_and_nothing_else(is_masked):
    case = Case(6, 4100, filters=())
    case.logits[0, 7] = case.logits[1, -1] = np.nan
    case.logits[2, 7], case.logits[3], case.logits[4] = np.inf, -np.inf, np.nan
    mask = np.tile(pack_ids(range(8, 4099), case.size), (6, 1)) if is_masked else None
    query = RankingQuery(np.full(6, 2, np.int32), None, 2, processed=True, normalize=True)
    inputs = case.inputs(mask, ranking=query, with_stats=True, max_kept=2, with_kept=True)
    inputs.status[4] = Status.INACTIVE
    failures = [Status.INVALID_LOGITS] * 3 + [Status.ALL_MASKED, Status.INACTIVE]
    assert case.check(inputs).status.tolist() == [*failures, Status.OK]


@slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Mosaic GPU's interpreter came with jax 0.11")
@pytest.mark.each_jax
def test_no_read_is_out_of_bounds_in_simulated_gpu_memory():
    case = Case(3, 4500)
    case.settings.update(
        temperature=np.ones(3, np.float32), top_k=np.int32([5, 0, 200]), top_p=np.float32([0.9] * 3)
    )
    query = RankingQuery(
        np.int32([2, 0, -1]), np.int32([[-1], [4499], [-1]]), 2, processed=True, normalize=True
    )
    case.check(case.inputs(ranking=query, with_stats=True, max_kept=2), "mosaic_gpu")


@slow
def test_the_public_draw_uses_the_kernel_with_x64_and_strict_promotion():
    case = Case(18, 4500)
    keys = rows.keys(case.rng, case.count)
    expected = js.reference.draw(keys, case.logits, **case.settings, stats=True)
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with pallas.interpreter("plain"), jax.enable_x64(True), strict[0], strict[1]:
        actual = js.draw(keys, case.logits, **case.settings, stats=True, implementation="pallas")
    assert actual.tokens.tolist() == expected.tokens.tolist()
    assert actual.stats.num_kept.tolist() == expected.stats.num_kept.tolist()


@slow
def test_a_pinned_step_matches_the_reference():
    config = js.SamplerConfig(vocab_size=300, max_model_len=16, implementation="pallas")
    requests = [
        js.SamplingParams(seed=1, top_k=9, top_p=0.9, frequency_penalty=1, logprobs=3),
        js.SamplingParams(seed=2, min_p=0.1, logit_bias={4: 5}, logprob_token_ids=[4, 7]),
        js.SamplingParams(temperature=0, repetition_penalty=1.5, logprobs=0),
    ]
    logits = np.random.default_rng(0).gumbel(size=(3, 300)).astype(np.float32)
    state = js.init_state(config, 3)
    for slot, params in enumerate(requests):
        state = js.admit(state, slot, params, prompt_ids=[int(logits[slot].argmax())])
    for _ in range(3):
        expected = js.reference.sample(logits, state.batch, state.prompt, state.output)
        with pallas.interpreter("plain"):
            state, actual = js.step(state, logits)
        assert actual.tokens.tolist() == expected.tokens.tolist()
        assert actual.logprobs.token_ids.tolist() == expected.logprobs.token_ids.tolist()
        assert actual.logprobs.ranks.tolist() == expected.logprobs.ranks.tolist()
        np.testing.assert_allclose(actual.logprobs.values, expected.logprobs.values, atol=1e-5)
