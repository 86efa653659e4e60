"""What is left of a distribution as one setting varies."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.special
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.status import Status
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import Processor, SamplingParams
from jaxsample._params.validated import unchecked_clone
from jaxsample._stages.custom.chain import flatten
from jaxsample._tokenizer.tokenizer import AnyTokenizer
from jaxsample.plot._figures import GivenAxes, Pictured
from jaxsample.plot._labels import assignment, call, percent, table
from jaxsample.plot._settings import Settings, processor_name, processor_settings
from jaxsample.plot._step import Snapshot, Step, check_params, run_step
from jaxsample.plot._sweep_figure import draw_sweep
from jaxsample.plot._swept import Swept, sweep_field, sweep_processor
from jaxsample.reference._filters import only

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_VALUES = 1000


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sweep(Pictured):
    """What `sweep` returns. It prints as a table, and a notebook shows its figure.

    Each array is `[N]`, with an entry for each value.

    Attributes:
        setting: The name of what varies, such as `"top_p"` or `"TopK.top_k"`.
        values: Its values, as given.
        kept: How many tokens can be drawn.
        mass: The probability that the model gave those tokens, before any stage.
        entropy: The entropy of the distribution that the token is drawn from, in bits.
        fixed: The other settings that act on the logits, each as a text such as `"temperature=0.8"`.
        special: For each value, `"off"`, `"greedy"` or `"all"` if it has that meaning, and otherwise `""`.
    """

    setting: str
    values: np.ndarray
    kept: np.ndarray
    mass: np.ndarray
    entropy: np.ndarray
    fixed: tuple[str, ...] = ()
    special: tuple[str, ...] = ()

    def figure(self, axes: "GivenAxes | None" = None) -> "Figure":
        """Draws a panel for each of `kept`, `mass` and `entropy`. A special value is a horizontal line.

        Args:
            axes: Your own matplotlib axes for the three panels, which several sweeps may share. A panel whose
                axes is None or missing is left out. By default, a new figure is made.

        Returns:
            The figure that was drawn into.
        """
        caption = f"Fixed: {', '.join(self.fixed)}" if self.fixed else "Every other setting is at its default"
        curves = self.kept, self.mass, self.entropy
        return draw_sweep(self.setting, self.values, self._meanings(), curves, caption, axes)

    def _meanings(self) -> tuple[str, ...]:
        return self.special or ("",) * len(self.values)

    def __repr__(self) -> str:
        rows = [[self.setting, "kept", "mass", "entropy"]]
        points = zip(self.values.tolist(), self._meanings(), self.kept, self.mass, self.entropy, strict=True)
        for value, meaning, kept, mass, bits in points:
            name = f"{value:g} ({meaning})" if meaning else f"{value:g}"
            rows.append([name, str(kept), percent(mass), f"{bits:.2f}"])
        return f"Fixed: {', '.join(self.fixed)}\n{table(rows)}" if self.fixed else table(rows)


def sweep(
    logits: ArrayLike,
    setting: str | Callable[..., Processor],
    values: Sequence[float] | ArrayLike,
    params: SamplingParams | None = None,
    config: SamplerConfig | None = None,
    prompt_ids: Sequence[int] = (),
    output_ids: Sequence[int] = (),
    *,
    tokenizer: AnyTokenizer | None = None,
    grammar_mask: ArrayLike | None = None,
    processor_state: ProcessorState | None = None,
    off: float | None = None,
) -> Sweep:
    """Measures the tokens kept, their probability and the entropy, at each value of one setting.

    Args:
        logits: One row, `[V]`.
        setting: A numeric field of `SamplingParams`, such as `"top_p"`. Or a class or function that makes a
            processor from one value, such as `processors.TopK`. That processor runs after those of `params`.
        values: The setting's `N` values.
        params: The settings to hold fixed. A seed matters only to a processor that takes a key, and is 0 if
            there is none. The `xtc_probability` field is averaged over both outcomes of its coin.
        config: As for `explain`.
        prompt_ids: As for `explain`.
        output_ids: As for `explain`.
        tokenizer: Needed only for settings that hold text, such as `bad_words`.
        grammar_mask: As for `explain`.
        processor_state: As for `explain`.
        off: The value that turns your own processor off, to be drawn apart from the curve. The off values of
            the fields and of the built-in filters are known already.

    Returns:
        `kept`, `mass` and `entropy`, each `[N]`, and `figure()` to draw them.

    Examples:
        >>> sweep(np.log([0.5, 0.25, 0.25]), "top_k", [0, 1, 2])
        top_k    kept    mass  entropy
        0 (off)     3  100.0%     1.50
        1           1   50.0%     0.00
        2           2   75.0%     0.92
    """
    params = SamplingParams() if params is None else params
    check_params(params)
    if not (isinstance(setting, str) or callable(setting)):
        raise ParameterError("setting", setting, 'is not the name of a field. Pass one, such as "top_p".')
    if not isinstance(off, int | float | np.number | None):
        raise ParameterError("off", off, "is not a number. Pass the one value that turns the setting off.")
    values = _checked_values(values)
    params = params.clone(n=1, seed=params.seed or 0)
    if isinstance(setting, str):
        swept = sweep_field(setting, values.tolist(), params)
    else:
        swept = sweep_processor(setting, values.tolist(), params)

    run = functools.partial(
        run_step,
        logits,
        config=config,
        prompt_ids=prompt_ids,
        output_ids=output_ids,
        key=None,
        tokenizer=tokenizer,
        grammar_mask=grammar_mask,
        processor_state=processor_state,
    )
    points = [_measure(run, request) for request in swept.requests]
    kept, mass, entropy = (np.array(column) for column in zip(*(point[:3] for point in points), strict=True))
    special = ("off" if value == off else own for value, own in zip(values, swept.special, strict=True))
    return Sweep(swept.name, values, kept, mass, entropy, _fixed(swept, params, points), tuple(special))


def _checked_values(values: Sequence[float] | ArrayLike) -> np.ndarray:
    rule = f"is not a list of 1 to {_MAX_VALUES} numbers. Pass one, such as np.linspace(0.1, 1, 10)."
    try:
        array = np.array(values) if 0 < len(values) <= _MAX_VALUES else np.empty(())  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It has no length, or is ragged.
        raise ParameterError("values", values, rule) from None
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise ParameterError("values", values, rule)
    return array


class _Point(NamedTuple):
    """The measurements at one value, and the masks and fields that were at work there."""

    kept: int
    mass: float
    entropy: float
    masks: list[str]
    fields: Settings


def _measure(run: Callable[[SamplingParams], Step], params: SamplingParams) -> _Point:
    is_kept, probabilities = np.array(False), np.array(0.0)
    fields: Settings = {"temperature": 0} if params.temperature == 0 else {}
    for chance, outcome in _outcomes(params):
        step = run(outcome)
        if step.status != Status.OK:
            raise ParameterError("logits", ..., f"give no distribution: {step.failure()}")
        last = step.snapshots[-1]
        if step.request.filters.is_greedy:
            last = Snapshot("greedy", only(last.logits, last.logits.argmax()))
        is_kept = is_kept | (last.logits > -np.inf)
        probabilities = probabilities + chance * last.probabilities()

    model, *stages = (snapshot for snapshot in step.snapshots if snapshot.processor is None)
    for stage in stages:
        fields |= stage.settings(params)
    if params.filter_order:
        fields["filter_order"] = f"[{', '.join(params.filter_order)}]"
    if step.request.user_list and step.request.user_list.packed.takes_key:
        fields["seed"] = params.seed or 0
    masks = [stage.stage for stage in stages if not stage.settings(params)]
    entropy = scipy.special.entr(probabilities).sum() / np.log(2)
    return _Point(int(is_kept.sum()), model.probabilities()[is_kept].sum(), entropy, masks, fields)


def _outcomes(params: SamplingParams) -> Iterator[tuple[float, SamplingParams]]:
    """The request with XTC's coin settled each way that it can fall, and the chance of that."""
    chance = params.xtc_probability
    if chance < 1:
        yield 1 - chance, unchecked_clone(params, xtc_probability=0.0)
    if chance > 0:
        yield chance, unchecked_clone(params, xtc_probability=1.0)


def _fixed(swept: Swept, params: SamplingParams, points: Sequence[_Point]) -> tuple[str, ...]:
    settings = {name: value for point in points for name, value in point.fields.items()} | swept.fixed
    return (
        *points[0].masks,
        *(call(processor_name(own), processor_settings(own)) for own in flatten(params.logits_processors)),
        *(assignment(name, value) for name, value in settings.items() if name != swept.name),
    )
