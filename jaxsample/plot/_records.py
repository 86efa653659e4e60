"""The columns and the rows of an explanation: its stages and its candidate tokens."""

import dataclasses
import math

from jaxsample.plot._labels import token_label


@dataclasses.dataclass(frozen=True)
class Stage:
    """One step on the way from the model's logits to the draw.

    Attributes:
        name: `"model"`, or the name of a field, a mask or a processor.
        value: The value of the field that names the stage, if that is a number.
        kept: How many tokens are left after it.
        settings: The request's fields that the stage reads, or the processor's own values, by name. A value
            that is not a number is given as a short text.
        note: What the stage decided at this step, such as the temperature that `dynatemp_range` chose.
    """

    name: str
    value: float | None
    kept: int
    settings: dict[str, float | str] = dataclasses.field(default_factory=dict, hash=False)
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Candidate:
    """What happens to one token in each stage, and in the draw.

    The draw uses the Gumbel-max trick: the token with the highest `logprob + gumbel` wins. The sampler
    computes the same comparison in bits and with the sign reversed, as the lowest `depth + noise`.

    Attributes:
        token: Its id.
        text: The whole characters that it would add to the text. None without a tokenizer.
        rank: Its place in the model's own logits, counted from 1.
        probabilities: Its probability after each stage. None where it has been removed.
        cut_by: The name of the stage that removed it for good, or None if it reaches the draw.
        depth: How many bits less likely it is than the likeliest token in the draw. None if it is cut.
        noise: The log2 of its exponential random number. None if it is cut, or if nothing is drawn at random.
        score: `depth + noise`. None where `noise` is None.
        logprob: The natural log of its probability after the last stage. None if it is cut.
    """

    token: int
    text: str | None
    rank: int
    probabilities: tuple[float | None, ...]
    cut_by: str | None
    depth: float | None
    noise: float | None
    score: float | None
    logprob: float | None = None

    @property
    def gumbel(self) -> float | None:
        """Its standard Gumbel noise, `-noise * ln(2)`. None where `noise` is None."""
        return None if self.noise is None else -self.noise * math.log(2)

    @property
    def label(self) -> str:
        """Its text in quotes, with control characters spelled out. If it has no text, `#` and its id."""
        return token_label(self.token, self.text)


def gumbel_terms(candidate: Candidate) -> tuple[float, float, float] | None:
    """A token's logprob, its Gumbel noise and their sum, if it takes part in a random draw."""
    if candidate.logprob is None or candidate.gumbel is None:
        return None
    return candidate.logprob, candidate.gumbel, candidate.logprob + candidate.gumbel
