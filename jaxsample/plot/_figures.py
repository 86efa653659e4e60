"""What the figures share. They are made without pyplot, so they need no display and leave no global state."""

import abc
import io
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxsample._core.errors import ParameterError
from jaxsample._core.extras import import_extra
from jaxsample.plot._labels import escape

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GivenAxes: TypeAlias = "Axes | Iterable[Axes | None]"

BLUE, ORANGE, RED, GREY = "#2a6fb0", "#e08214", "#b2182b", "#707070"

# The width of an average character of 10 points, in inches.
CHARACTER = 0.08
# Text properties under which a `$` or a `_` is only a character.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


class Pictured(abc.ABC):
    """Data that a notebook shows as a figure."""

    @abc.abstractmethod
    def figure(self) -> "Figure":
        """A new figure."""

    def _repr_png_(self) -> bytes:
        full, small = io.BytesIO(), io.BytesIO()
        self.figure().savefig(full, format="png")
        # A notebook stores its pictures, and a palette more than halves them.
        import_extra("PIL.Image", "plot").open(full).convert("RGB").quantize().save(small, format="png")
        return small.getvalue()


def new_figure(width: float, height: float) -> "Figure":
    return import_extra("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def panels_of(axes: GivenAxes, count: int) -> tuple["Figure", list["Axes | None"]]:
    """The figure that a caller's axes belong to, and the axes for each of `count` panels, or None."""
    axes_class = import_extra("matplotlib.axes", "plot").Axes
    panels = list(axes) if isinstance(axes, Iterable) else [axes]
    given = [panel for panel in panels if panel is not None]
    if not given or len(panels) > count or not all(isinstance(panel, axes_class) for panel in given):
        rule = f"is not a list of up to {count} matplotlib Axes. Pass one for each panel, or None to skip it."
        raise ParameterError("axes", axes, rule)
    # A subfigure's `figure` is the whole one, and a whole figure's is itself.
    return given[0].figure.figure, panels + [None] * (count - len(panels))


def inches_wide(axes: "Axes") -> float:
    return axes.bbox.width / axes.figure.dpi


def wrap(text: str, width: int, max_lines: int | None = None) -> list[str]:
    """Lines of up to `width` characters, which the user's fonts can draw."""
    return textwrap.wrap(
        drawable(text), width, break_on_hyphens=False, max_lines=max_lines, placeholder="..."
    )


def drawable(text: str) -> str:
    """Spells out the characters that none of the user's fonts has."""
    fonts = import_extra("matplotlib.font_manager", "plot")
    families = fonts.FontProperties().get_family()
    faces = [fonts.get_font(fonts.findfont(fonts.FontProperties(family=[name]))) for name in families]
    return "".join(c if any(face.get_char_index(ord(c)) for face in faces) else escape(c) for c in text)
