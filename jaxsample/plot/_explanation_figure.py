"""The figure of an explanation: a row for each candidate, a column for each stage, and then the draw."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxsample.plot._figures import (
    BLUE,
    CHARACTER,
    GREY,
    LITERAL,
    ORANGE,
    RED,
    GivenAxes,
    drawable,
    inches_wide,
    new_figure,
    panels_of,
    wrap,
)
from jaxsample.plot._labels import assignment, percent
from jaxsample.plot._records import Candidate, Stage, gumbel_terms

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In inches.
_ROW, _HEADING_LINE, _NARROWEST_COLUMN, _GUMBEL_PANEL = 0.25, 0.14, 1.05, 3.4
# In characters, and in lines.
_HEADING_WIDTH, _HEADING_HEIGHT = 24, 8
# The part of a column's width that the ranks take.
_RANKS = 0.5
# How far under the winner's logprob the draw's axis may reach, in nats.
_REACH = 12


def draw_explanation(
    stages: Sequence[Stage],
    candidates: Sequence[Candidate],
    winner: Candidate | None,
    reason: str,
    noise: str,
    axes: "GivenAxes | None",
) -> "Figure":
    """Draws into a caller's axes, or else into a new figure that fits. `noise` names the draw's noise."""
    labels = [drawable(candidate.label) for candidate in candidates]
    headings = [_heading(stage) for stage in stages]
    is_contest = sum(gumbel_terms(candidate) is not None for candidate in candidates) > 1
    if axes is None:
        column = max(_NARROWEST_COLUMN, 0.9 * CHARACTER * max(len(s) for lines in headings for s in lines))
        widths = [column * (len(stages) + _RANKS)] + [_GUMBEL_PANEL] * is_contest
        width = max(sum(widths) + CHARACTER * max(map(len, labels), default=0) + 0.3, 4)
        title = _title(reason, candidates, width)
        height = _ROW * (len(labels) + len(title)) + _HEADING_LINE * max(map(len, headings)) + 0.85
        figure = new_figure(width, height)
        figure.suptitle("\n".join(title), x=0.01, ha="left", fontsize=10, **LITERAL)
        _, (table, draw) = panels_of(figure.subplots(1, len(widths), width_ratios=widths), 2)
    else:
        figure, (table, draw) = panels_of(axes, 2)
        if first := table or draw:
            title = _title(reason, candidates, inches_wide(first))
            first.set_title("\n".join(title), loc="left", fontsize=10, **LITERAL)

    if table:
        _draw_rows(table, candidates, winner, labels)
        _draw_stages(table, candidates, headings)
    if draw and winner and is_contest:
        _draw_rows(draw, candidates, winner, labels)
        draw.tick_params(labelleft=table is None)
        _draw_gumbel_max(draw, candidates, winner, noise)
    elif draw:
        draw.set_axis_off()
    return figure


def _title(reason: str, candidates: Sequence[Candidate], inches: float) -> list[str]:
    """The reason, in lines that break between sentences where they can, and never inside a token."""
    for candidate in candidates:
        reason = reason.replace(candidate.label, candidate.label.replace(" ", "\N{NO-BREAK SPACE}"))
    width = max(int(inches / CHARACTER), 20)
    sentences = [reason] if len(reason) <= width else re.split(r"(?<=\.) ", reason)
    return [line for sentence in sentences for line in wrap(sentence, width)]


def _heading(stage: Stage) -> list[str]:
    parts = [] if stage.name in stage.settings else [stage.name]
    parts += [assignment(*setting) for setting in stage.settings.items()]
    lines = []
    for part in parts:
        # A name that is too long for one line with its value gets a line to itself.
        lines += wrap(part.replace("=", "= ", 1) if len(part) > _HEADING_WIDTH else part, _HEADING_WIDTH, 3)
    if len(lines) > _HEADING_HEIGHT:
        lines[_HEADING_HEIGHT - 1 :] = ["..."]
    return [*lines, *wrap(stage.note and f"({stage.note})", _HEADING_WIDTH), f"{stage.kept:,} kept"]


def _draw_rows(
    axes: "Axes", candidates: Sequence[Candidate], winner: Candidate | None, labels: Sequence[str]
) -> None:
    axes.set_ylim(max(len(labels), 1) - 0.5, -0.5)
    axes.set_yticks(range(len(labels)), labels, fontsize=9, **LITERAL)
    axes.tick_params(axis="y", length=0)
    axes.spines[:].set_visible(False)
    axes.grid(False)
    for row, (candidate, label) in enumerate(zip(candidates, axes.get_yticklabels(), strict=False)):
        label.set_alpha(0.55 if candidate.cut_by else 1)
        if candidate is winner:
            axes.axhspan(row - 0.5, row + 0.5, color=ORANGE, alpha=0.15, linewidth=0)


def _draw_stages(axes: "Axes", candidates: Sequence[Candidate], headings: Sequence[Sequence[str]]) -> None:
    centres = [-_RANKS / 2, *(column + 0.45 for column in range(len(headings)))]
    axes.set_xticks(centres, ["rank", *map("\n".join, headings)], fontsize=8, **LITERAL)
    axes.tick_params(axis="x", length=0, labeltop=True, labelbottom=False, labelsize=8)
    for heading in axes.get_xticklabels():
        heading.set(**LITERAL)
    axes.set_xlim(-_RANKS, len(headings))
    axes.set_xlabel("probability after each stage", fontsize=9)
    for row, candidate in enumerate(candidates):
        axes.text(centres[0], row, f"{candidate.rank:,}", ha="center", va="center", color=GREY, fontsize=8)
        for column, probability in enumerate(candidate.probabilities):
            if probability is not None:
                axes.barh(row, 0.9, 0.8, column, color=GREY, alpha=0.1)
                axes.barh(row, 0.9 * probability, 0.8, column, color=BLUE, alpha=0.5)
                text = percent(probability)
                axes.text(column + 0.87, row, text, ha="right", va="center", fontsize=8, **LITERAL)
            elif column == 0 or candidate.probabilities[column - 1] is not None:
                axes.text(column + 0.45, row, "cut", ha="center", va="center", color=RED, fontsize=8)


def _draw_gumbel_max(axes: "Axes", candidates: Sequence[Candidate], winner: Candidate, noise: str) -> None:
    """For each token, a line from its logprob to the sum of that and its noise."""
    ends = {row: terms[::2] for row, each in enumerate(candidates) if (terms := gumbel_terms(each))}
    winning_logprob, winning_sum = ends[candidates.index(winner)]
    left = max(min(map(min, ends.values())), winning_logprob - _REACH) - 0.5
    axes.set_xlim(left, max(map(max, ends.values())) + 0.5)
    for row, (logprob, total) in ends.items():
        color = ORANGE if candidates[row] is winner else BLUE
        if total < left:
            axes.text(left, row, f"\N{LEFTWARDS ARROW} {total:.3g}", va="center", color=color, fontsize=8)
        else:
            axes.plot([logprob, total], [row, row], "o-", color=color, markerfacecolor="white", linewidth=1.2)
            axes.plot(total, row, "o", color=color)
    axes.axvline(winning_sum, color=ORANGE, linewidth=0.8, linestyle=":")
    axes.set_xlabel(f"logprob + {noise}: the highest wins", fontsize=9)
    axes.tick_params(axis="x", labelsize=8)
    axes.spines["bottom"].set_visible(True)

    keys = [axes.plot([], [], "o", color=BLUE, markerfacecolor=fill)[0] for fill in ("white", BLUE)]
    axes.legend(
        keys,
        ["logprob", f"logprob + {noise}"],
        title="the Gumbel-max trick",
        title_fontsize=8,
        fontsize=8,
        ncols=2,
        frameon=False,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        borderaxespad=0,
        columnspacing=0.5,
        handletextpad=0,
    )
    if title := axes.get_title("left"):
        axes.set_title(title, loc="left", fontsize=10, pad=34, **LITERAL)  # Above the legend.
