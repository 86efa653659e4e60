"""The account of one draw, as data and as a table."""

import dataclasses
from typing import TYPE_CHECKING, Literal

from jaxsample._core.status import Status
from jaxsample.plot._explanation_figure import draw_explanation
from jaxsample.plot._figures import GivenAxes, Pictured
from jaxsample.plot._labels import assignment, call, percent, table
from jaxsample.plot._records import Candidate, Stage, gumbel_terms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Method = Literal["race", "watermark", "greedy", "replay"]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Pictured):
    """What `explain` returns. It prints as a table, and a notebook shows its figure.

    Attributes:
        token: The token that `sample` returns.
        status: The status that `sample` returns.
        method: How the token was chosen. `"race"` is the Gumbel-max trick, and `"watermark"` is the same with
            the watermark's noise. The others are `"greedy"` and `"replay"`. None if the status is not `OK`.
        reason: A sentence that says why the token won, or why there is no token.
        winner: The chosen token's candidate. None if the status is not `OK`.
        runner_up: The candidate that came second, if there was one.
        stages: The stages that the request uses, in order.
        candidates: The tokens worth showing, in the order of the model's own logits.
    """

    token: int
    status: Status
    method: Method | None
    reason: str
    winner: Candidate | None
    runner_up: Candidate | None
    stages: tuple[Stage, ...]
    candidates: tuple[Candidate, ...]

    def figure(self, axes: "GivenAxes | None" = None) -> "Figure":
        """Draws each candidate's probability after each stage and, beside that, the Gumbel-max trick.

        Args:
            axes: Your own matplotlib axes for those two panels. A panel whose axes is None or missing is left
                out. By default, a new figure is made.

        Returns:
            The figure that was drawn into.
        """
        noise = "watermark noise" if self.method == "watermark" else "Gumbel noise"
        return draw_explanation(self.stages, self.candidates, self.winner, self.reason, noise, axes)

    def __repr__(self) -> str:
        terms = ["logprob", "gumbel", "sum"] if any(map(gumbel_terms, self.candidates)) else []
        blanks = [""] * len(terms)
        rows = [
            ["token", "rank", *(stage.name for stage in self.stages), *terms, ""],
            ["(kept)", "", *(str(stage.kept) for stage in self.stages), *blanks, ""],
        ]
        for candidate in self.candidates:
            cells = ["-" if p is None else percent(p) for p in candidate.probabilities]
            cells += [f"{term:.2f}" for term in gumbel_terms(candidate) or ()] or blanks
            fate = "wins" if candidate is self.winner else candidate.cut_by and f"cut by {candidate.cut_by}"
            rows.append([candidate.label, str(candidate.rank), *cells, fate or ""])
        stages = [f"Stages: {', '.join(map(_describe, self.stages[1:]))}"] if self.stages[1:] else []
        return "\n".join([self.reason, *stages, table(rows)])


def _describe(stage: Stage) -> str:
    """Such as `top_k=3` or `Boost(token=7, amount=2)`."""
    if stage.name in stage.settings:
        text = " ".join(assignment(*setting) for setting in stage.settings.items())
    else:
        text = call(stage.name, stage.settings)
    return f"{text} ({stage.note})" if stage.note else text
