"""Tables and figures that show what the sampler does with a row of logits.

Each function returns data that prints as a table, and that a notebook shows as a picture. Only the figures
need the `plot` extra.
"""

from jaxsample.plot._explain import explain
from jaxsample.plot._explanation import Explanation
from jaxsample.plot._records import Candidate, Stage
from jaxsample.plot._shade import ShadedText, shade
from jaxsample.plot._sweep import Sweep, sweep

__all__ = ["Candidate", "Explanation", "ShadedText", "Stage", "Sweep", "explain", "shade", "sweep"]
