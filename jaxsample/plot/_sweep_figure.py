"""The figure of a sweep: a panel for the tokens kept, one for their mass and one for the entropy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsample._core.extras import import_extra
from jaxsample.plot._figures import (
    BLUE,
    CHARACTER,
    LITERAL,
    GivenAxes,
    drawable,
    inches_wide,
    new_figure,
    panels_of,
    wrap,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDTH = 9.0
_TITLES = ("tokens kept", "model's probability kept", "entropy in bits")
_DASHES = {"off": "--", "greedy": ":", "all": "-."}
_UNDER_THE_AXIS: dict[str, Any] = {
    "loc": "upper center",
    "bbox_to_anchor": (0.5, 0),
    "borderaxespad": 4,
    "frameon": False,
}


def draw_sweep(
    setting: str,
    values: np.ndarray,
    special: Sequence[str],
    curves: Sequence[np.ndarray],
    caption: str,
    axes: "GivenAxes | None",
) -> "Figure":
    """Draws into a caller's axes, or else into a new figure.

    In a caller's axes the caption goes into the legend, so that several sweeps can share them.
    """
    if axes is None:
        title = wrap(caption, int(_WIDTH / CHARACTER))
        figure = new_figure(_WIDTH, 2.5 + 0.2 * len(title) + 0.2 * len(set(special) - {""}))
        figure.suptitle("\n".join(title), x=0.01, ha="left", fontsize=10, **LITERAL)
        _, panels = panels_of(figure.subplots(1, 3, sharex=True), 3)
    else:
        figure, panels = panels_of(axes, 3)

    meanings = np.array(special)
    on_curve = np.flatnonzero(meanings == "")
    on_curve = on_curve[np.argsort(values[on_curve])]
    first = next(panel for panel in panels if panel)
    label = None if axes is None else "\n".join(wrap(caption, max(int(inches_wide(first) / CHARACTER), 20)))
    color = BLUE if axes is None else None  # None takes the next of the caller's colours.
    for index, (panel, curve) in enumerate(zip(panels, curves, strict=True)):
        if panel is None:
            continue
        (line,) = panel.plot(values[on_curve], curve[on_curve], ".-", color=color, label=label)
        color = color or line.get_color()  # type: ignore[assignment]
        # A value such as top_k=0 has no place on the axis, so it is drawn as a level to compare with.
        for meaning in dict.fromkeys(filter(None, special)):
            at = special.index(meaning)
            name = drawable(f"{setting}={values[at]:g} ({meaning})")
            panel.axhline(curve[at], color=color, linestyle=_DASHES[meaning], linewidth=1, label=name)
        _scale_x(panel, values[on_curve])
        _scale_y(panel, index)
        panel.set_title(_TITLES[index], fontsize=10)
        panel.set_xlabel(drawable(setting), fontsize=9, **LITERAL)
        panel.tick_params(labelsize=8)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    if label or any(special):
        # Our own figure has room under the axis, where the legend cannot meet a curve.
        for text in first.legend(fontsize=8, **(_UNDER_THE_AXIS if axes is None else {})).get_texts():
            text.set(**LITERAL)
    return figure


def _scale_x(axes: "Axes", values: np.ndarray) -> None:
    """A log scale if the values crowd at the low end, as those of `np.geomspace` do."""
    if len(values) and axes.dataLim.x0 > 0 and np.median(values) < values.max() / 5:
        axes.set_xscale("log")
    elif len(values) and values.min() <= 0:
        axes.set_xscale("linear")  # An earlier sweep's log scale would hide these.
    if values.dtype.kind in "iu" and axes.get_xscale() == "linear":
        axes.locator_params("x", integer=True, nbins=6)


def _scale_y(axes: "Axes", panel: int) -> None:
    """Limits that hold every line in the axes, and that start at the least value possible."""
    ticker = import_extra("matplotlib.ticker", "plot")
    highest = max(np.max(line.get_ydata(), initial=0) for line in axes.lines)
    if panel == 0:
        axes.set(yscale="log", ylim=(0.8, max(10, 1.6 * highest)))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif panel == 1:
        axes.set_ylim(-0.03, 1.04)
        axes.yaxis.set_major_formatter("{x:.0%}")
    else:
        top = max(highest, 1)
        axes.set_ylim(-0.03 * top, 1.05 * top)
