"""What every implementation of the draw takes and gives: `draw(DrawInputs) -> DrawOutputs`.

Arrays have the `R` rows of one device as their first axis. What a call does not need is None, and adds
nothing to the program. docs/draw.md defines the token, so all implementations give the same one.
"""

import dataclasses
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from jaxsample._core.result import Logprobs, Stats
from jaxsample._core.tokens import PAD
from jaxsample._kernels.cuts import Filters
from jaxsample._kernels.edits import EditedLogits


@flax.struct.dataclass
class Randomness:
    """Where each row's noise comes from. At most one of the first three is set; none if all rows are greedy.

    Attributes:
        key: uint32 `[R, 2]`: the key of our own noise, `noise.BlockNoise`.
        vllm_words: uint32 `[R, 3]`: the first three words that `vllm_noise.VllmNoise` hashes.
        uniform: float32 `[R]`, in [0, 1]: the number for a draw by inverse CDF.
        watermark_words: uint32 `[R, 6]`: the key and then the state of `watermark_noise.WatermarkNoise`.
        is_marked: bool `[R]`: the rows that take the watermark's noise in place of the other.
    """

    key: jax.Array | None = None
    vllm_words: jax.Array | None = None
    uniform: jax.Array | None = None
    watermark_words: jax.Array | None = None
    is_marked: jax.Array | None = None


@flax.struct.dataclass
class RankingQuery:
    """Asks for what logprobs are made of.

    Attributes:
        count: int32 `[R]`: how many first tokens a row wants, at most `max_count`; -1 if it wants nothing.
        listed: int32 `[R, L]`, padded on the right with -1: ids to rank. A row that lists any has `count` 0.
        max_count: The greatest `count`, at most the vocabulary's size. Static.
        processed: Whether to rank the row that is drawn from: edited, with -inf where a filter cuts, at its
            temperature. If not, the row is only masked, and the temperature is 1. Static.
        normalize: Whether `Ranking.log_total` is needed. Static.
    """

    count: jax.Array
    listed: jax.Array | None
    max_count: int = flax.struct.field(pytree_node=False)
    processed: bool = flax.struct.field(pytree_node=False)
    normalize: bool = flax.struct.field(pytree_node=False)

    @property
    def num_columns(self) -> int:
        """The width of a `Ranking`: the chosen token, then the first or the listed ones."""
        return 1 + max(self.max_count, 0 if self.listed is None else self.listed.shape[-1])

    def nothing(self) -> "Ranking":
        """The answer if no row wants anything."""
        shape, zeros = (*self.count.shape, self.num_columns), jnp.zeros(self.count.shape, jnp.float32)
        ids, logits = jnp.full(shape, PAD, jnp.int32), jnp.full(shape, -jnp.inf, jnp.float32)
        return Ranking(ids, logits, jnp.zeros(shape, jnp.int32), zeros, zeros)


@flax.struct.dataclass
class Ranking:
    """The answer to a `RankingQuery`.

    The chosen token and listed ids have a column even at -inf, but first tokens do not. A spare column has id
    -1, logit -inf and rank 0, as do all those of a row that failed or wants nothing. Its other fields are 0.

    Attributes:
        ids: int32 `[R, num_columns]`.
        logits: float32 `[R, num_columns]`, not divided by the temperature.
        ranks: int32 `[R, num_columns]`: each token's place from 1, by falling logit and then rising id.
        top: float32 `[R]`: the greatest logit.
        log_total: float32 `[R]`: `log(sum(exp((logits - top) / temperature)))` over the row, in ordinary
            floats; 0 if the query does not `normalize`.
    """

    ids: jax.Array
    logits: jax.Array
    ranks: jax.Array
    top: jax.Array
    log_total: jax.Array


@flax.struct.dataclass
class DrawInputs:
    """All that one draw over a batch depends on.

    Attributes:
        logits: The rows. Columns from `vocab_size` on are padding, and may hold anything.
        status: int32 `[R]`. A row that is not `OK` keeps its status, and its other inputs may hold anything
            but an index out of range.
        filters: The temperature and the filters, each `[R]`.
        randomness: The source of the noise.
        vocab_size: The number of ids. Static.
        forced: int32 `[R]`: a token to report in place of the drawn one, or -1.
        ranking: Asks for `DrawOutputs.ranking`.
        with_stats: Asks for `DrawOutputs.stats`. Static.
        max_kept: Asks for this many `Stats.kept_ids`, and for `kept_logmass` over `logits.values`. Static.
        with_kept: Asks for `DrawOutputs.kept`. Static.
        wants_surprise: bool `[R]`: asks for these rows' `DrawOutputs.surprise`.
    """

    logits: EditedLogits
    status: jax.Array
    filters: Filters
    randomness: Randomness
    vocab_size: int = flax.struct.field(pytree_node=False)
    forced: jax.Array | None = None
    ranking: RankingQuery | None = None
    with_stats: bool = flax.struct.field(pytree_node=False, default=False)
    max_kept: int | None = flax.struct.field(pytree_node=False, default=None)
    with_kept: bool = flax.struct.field(pytree_node=False, default=False)
    wants_surprise: jax.Array | None = None

    def with_surprise(self, rows: jax.Array) -> "DrawInputs":
        """Asks for the surprise in some more rows."""
        asked = self.wants_surprise
        return dataclasses.replace(self, wants_surprise=rows if asked is None else asked | rows)


@flax.struct.dataclass
class DrawOutputs:
    """The tokens, and what the inputs asked for.

    Attributes:
        tokens: int32 `[R]`; 0 for a failed row. With no source of noise, each row's first kept token.
        status: int32 `[R]`. A row that was `OK` becomes `INVALID_LOGITS` if it holds NaN or +inf, before the
            mask or after the last edit, and otherwise `ALL_MASKED` if the edits leave only -inf.
        ranking: For logprobs.
        stats: Of the distribution.
        kept: bool `[R, W]`: the tokens above -inf that the filters keep. A greedy row is not filtered, and a
            failed row has none.
        temperature: float32 `[R]`: the one that each row was drawn at, if `filters.is_dynamic`. A failed row
            has that of the filters.
        surprise: float32 `[R]`: `-log2` of the token's probability among the kept ones, in exact arithmetic.
            It is inf for a forced token that is not kept, and 0 in a row that is greedy, failed or did not
            ask.
    """

    tokens: jax.Array
    status: jax.Array
    ranking: Ranking | None = None
    stats: Stats | None = None
    kept: jax.Array | None = None
    temperature: jax.Array | None = None
    surprise: jax.Array | None = None


def output_types(inputs: DrawInputs) -> DrawOutputs:
    """The outputs of a draw, each as a `jax.ShapeDtypeStruct`."""
    rows, width = inputs.logits.values.shape

    def array(dtype: type, *columns: int) -> Any:
        return jax.ShapeDtypeStruct((rows, *columns), dtype)

    ints, floats = array(jnp.int32), array(jnp.float32)
    ranking = None if inputs.ranking is None else jax.eval_shape(inputs.ranking.nothing)
    record = () if inputs.max_kept is None else (array(jnp.int32, inputs.max_kept), floats)
    return DrawOutputs(
        tokens=ints,
        status=ints,
        ranking=ranking,
        stats=Stats(floats, floats, ints, *record) if inputs.with_stats else None,
        kept=array(jnp.bool_, width) if inputs.with_kept else None,
        temperature=floats if inputs.filters.is_dynamic else None,
        surprise=None if inputs.wants_surprise is None else floats,
    )


@jax.named_scope("logprobs")
def logprobs_of(ranking: Ranking, normalize: bool, temperature: jax.Array | None = None) -> Logprobs:
    """A ranking's columns, with logits over the temperature `[R]` or, if it is to `normalize`, logprobs."""
    values = ranking.logits - ranking.top[:, None] if normalize else ranking.logits
    if temperature is not None:
        values = values / jnp.expand_dims(temperature, 1)
    return Logprobs(ranking.ids, values - ranking.log_total[:, None], ranking.ranks)
