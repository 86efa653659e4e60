"""The account of one draw, as data and as a table."""

import dataclasses
from typing import TYPE_CHECKING, Literal

from jaxsample._draw.status import Status
from jaxsample.plot._figures import Pictured
from jaxsample.plot._labels import percent, table, token_label
from jaxsample.plot._race_figure import race_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Method = Literal["race", "watermark", "greedy", "replay"]


@dataclasses.dataclass(frozen=True)
class Stage:
    """A step on the way from the model's logits to the draw.

    Attributes:
        name: `"model"`, the name of a field or of a mask, or that of a custom processor.
        value: The field's value, if it is a number.
        kept: How many tokens are left after it.
    """

    name: str
    value: float | None
    kept: int


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One token's way through the stages and the race.

    Attributes:
        token: Its id.
        text: The whole characters that it would add. None without a tokenizer.
        rank: Its place in the model's own logits, from 1.
        probabilities: Its probability after each stage. None where it is out.
        cut_by: The name of the stage that put it out for good, or None if it reaches the draw.
        depth: How many bits less likely it is than the likeliest in the draw. None if it is cut.
        noise: The log2 of its exponential. None if it is cut, or there is no race.
        score: `depth + noise`, of which the least wins. None likewise.
    """

    token: int
    text: str | None
    rank: int
    probabilities: tuple[float | None, ...]
    cut_by: str | None
    depth: float | None
    noise: float | None
    score: float | None

    @property
    def label(self) -> str:
        """The text in quotes, with control characters spelled out; or else `#` and the id."""
        return token_label(self.token, self.text)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Pictured):
    """What `explain` returns.

    Attributes:
        token: The token of `sample`.
        status: The status of `sample`.
        method: How the token was chosen: by a `"race"`, a race on the `"watermark"`'s noise, `"greedy"`
            decoding or a `"replay"`. None if the status is not `OK`.
        reason: Why it won, or why there is no token, in a sentence.
        winner: The token's candidate. None if the status is not `OK`.
        runner_up: The one that came second, if there was a contest.
        stages: The stages that the request uses, in order.
        candidates: The tokens worth showing, by rank.
    """

    token: int
    status: Status
    method: Method | None
    reason: str
    winner: Candidate | None
    runner_up: Candidate | None
    stages: tuple[Stage, ...]
    candidates: tuple[Candidate, ...]

    def figure(self) -> "Figure":
        """A new matplotlib figure: each candidate's probability after each stage, and the race."""
        return race_figure(self)

    def __repr__(self) -> str:
        race = ("depth", "noise", "score")
        rows = [
            ["token", "rank", *(stage.name for stage in self.stages), *race, ""],
            ["(kept)", "", *(str(stage.kept) for stage in self.stages), "", "", "", ""],
        ]
        for candidate in self.candidates:
            cells = ["-" if p is None else percent(p) for p in candidate.probabilities]
            cells += ["" if (x := getattr(candidate, name)) is None else f"{x:.2f}" for name in race]
            fate = "wins" if candidate is self.winner else candidate.cut_by and f"cut by {candidate.cut_by}"
            rows.append([candidate.label, str(candidate.rank), *cells, fate or ""])
        return f"{self.reason}\n{table(rows)}"
