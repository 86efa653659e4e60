"""What is left of a distribution as one setting varies."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.special
from jax.typing import ArrayLike

from jaxsample._draw.status import Status
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._params.sampling import SamplingParams
from jaxsample.plot._figures import BLUE, LITERAL, Pictured, new_figure
from jaxsample.plot._labels import percent, table
from jaxsample.plot._step import Snapshot, Step, check_params, run_step
from jaxsample.reference._filters import only

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_VALUES = 1000


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sweep(Pictured):
    """What `sweep` returns. Each array is `[N]`, with an entry for each value.

    Attributes:
        setting: The field that varies.
        values: Its values, as given.
        kept: How many tokens can be drawn.
        mass: The share of the model's own probability, before any stage, that those tokens have.
        entropy: That of the distribution drawn from, in bits.
    """

    setting: str
    values: np.ndarray
    kept: np.ndarray
    mass: np.ndarray
    entropy: np.ndarray

    def figure(self) -> "Figure":
        """A new matplotlib figure, with a panel for each of `kept`, `mass` and `entropy`."""
        figure = new_figure(8.5, 2.3)
        curves = {"tokens kept": self.kept, "model's mass kept": self.mass, "entropy, bits": self.entropy}
        rising, panels = np.argsort(self.values), figure.subplots(1, 3, sharex=True)
        for axes, (title, curve) in zip(panels, curves.items(), strict=True):
            axes.plot(self.values[rising], curve[rising], ".-", color=BLUE, clip_on=False)
            axes.set_title(title, fontsize=10)
            axes.set_xlabel(self.setting, fontsize=9, **LITERAL)
            axes.set_xscale("log" if _is_geometric(self.values) else "linear")
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        panels[0].set(yscale="log", ylim=(1, max(10, 1.5 * self.kept.max())))
        panels[1].set_ylim(0, 1.02)
        panels[2].set_ylim(bottom=0)
        return figure

    def __repr__(self) -> str:
        points = zip(self.values, self.kept, self.mass, self.entropy, strict=True)
        rows = [
            [f"{value:.4g}", str(kept), percent(mass), f"{bits:.2f}"] for value, kept, mass, bits in points
        ]
        return table([[self.setting, "kept", "mass", "entropy"], *rows])


def sweep(
    logits: ArrayLike,
    setting: str,
    values: Sequence[float] | ArrayLike,
    params: SamplingParams | None = None,
    config: SamplerConfig | None = None,
    prompt_ids: Sequence[int] = (),
    output_ids: Sequence[int] = (),
    *,
    tokenizer: Any = None,
    grammar_mask: ArrayLike | None = None,
) -> Sweep:
    """Measures the tokens kept, their mass and the entropy, at each value of one setting.

    Args:
        logits: One row, `[V]`.
        setting: A numeric field of `SamplingParams`, such as `"top_p"` or `"repetition_penalty"`.
        values: Its `N` values.
        params: The other settings. Nothing is drawn, so they need no seed.
        config: As for `explain`.
        prompt_ids: As for `explain`.
        output_ids: As for `explain`.
        tokenizer: Needed only for `bad_words` and for DRY's string breakers.
        grammar_mask: As for `explain`.

    Returns:
        `kept`, `mass` and `entropy`, each `[N]`; and `figure()` to draw them.

    Examples:
        >>> sweep(np.log([0.5, 0.25, 0.25]), "top_k", [1, 2, 3])
        top_k  kept    mass  entropy
        1         1   50.0%     0.00
        2         2   75.0%     0.92
        3         3  100.0%     1.50
    """
    params = SamplingParams() if params is None else params
    check_params(params)
    if not isinstance(setting, str):
        raise ParameterError("setting", setting, 'is not the name of a field. Pass one, such as "top_p".')
    values = _checked_values(values)
    requests = [params.clone(**{"seed": 0, "n": 1, setting: value}) for value in values.tolist()]
    given = {"key": None, "tokenizer": tokenizer, "grammar_mask": grammar_mask}
    points = [_measure(run_step(logits, r, config, prompt_ids, output_ids, **given)) for r in requests]
    return Sweep(setting, values, *map(np.array, zip(*points, strict=True)))


def _checked_values(values: Any) -> np.ndarray:
    rule = f"is not a list of 1 to {_MAX_VALUES} numbers. Pass one, such as np.linspace(0.1, 1, 10)."
    try:
        array = np.array(values) if 0 < len(values) <= _MAX_VALUES else np.empty(())
    except (TypeError, ValueError):  # It has no length, or is ragged.
        raise ParameterError("values", values, rule) from None
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise ParameterError("values", values, rule)
    return array


def _measure(step: Step) -> tuple[int, float, float]:
    if step.status != Status.OK:
        raise ParameterError("logits", ..., f"give no distribution: {step.failure()}")
    last = step.snapshots[-1]
    if step.request.filters.is_greedy:
        last = Snapshot("greedy", only(last.logits, last.logits.argmax()))
    is_kept = last.logits > -np.inf
    entropy = scipy.special.entr(last.probabilities()).sum() / np.log(2)
    return int(is_kept.sum()), step.snapshots[0].probabilities()[is_kept].sum(), entropy


def _is_geometric(values: np.ndarray) -> bool:
    """Whether values crowd at the low end, as those of `np.geomspace` do."""
    return bool(values.min() > 0 and np.median(values) < values.max() / 5)
