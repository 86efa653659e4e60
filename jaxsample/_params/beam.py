"""What a beam search asks for."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from jaxsample._params.fields import Bool, Float, Int, List, Positive
from jaxsample._params.sampling import IDS_RULE, TEMPERATURE_RULE, Temperature
from jaxsample._params.static_types import BoolField, FloatField, IdsField, IntField, NestedField
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._params.validated import Validated, field, flag, nested

if TYPE_CHECKING:
    from jaxsample._params.static_types import clone_like


class BeamSearchParams(Validated):
    """The settings of a beam search, with vLLM's names.

    Attributes:
        beam_width: How many sequences are kept at each step, and returned. Required.
        max_tokens: The most tokens to generate. Required.
        ignore_eos: Whether a beam goes on past an EOS token.
        temperature: Above 0, it scales the logits before they are scored.
        length_penalty: Sequences rank by `cumulative_logprob / length ** length_penalty`.
        include_stop_str_in_output: Whether the final EOS token stays in the output.
        structured_outputs: A constraint that every beam obeys.
        skip_special_tokens: Whether special tokens are left out of the text.
        watermarking: A search draws nothing, so True is refused when it starts.
        allowed_token_ids: The only candidates, scored without renormalising.
    """

    beam_width: IntField[Annotated[Positive, Field(le=16384)]] = field(
        "must be an integer in [1, 16384]. Try 4."
    )
    max_tokens: IntField[Positive] = field("must be an integer from 1.")
    ignore_eos: BoolField[Bool] = flag(default=False)
    temperature: FloatField[Temperature] = field(TEMPERATURE_RULE, default=0.0)
    length_penalty: FloatField[Annotated[Float, Field(allow_inf_nan=False)]] = field(
        "must be a finite number. Use 1 to rank by the mean logprob, or 0 by the sum.", default=1.0
    )
    include_stop_str_in_output: BoolField[Bool] = flag(default=False)
    structured_outputs: NestedField[
        Annotated[StructuredOutputsParams | None, nested(StructuredOutputsParams)]
    ] = field("must be a StructuredOutputsParams, or a dict of its arguments.", default=None)
    skip_special_tokens: BoolField[Bool] = flag(default=True)
    watermarking: BoolField[Bool | None] = field("must be False, or left out.", default=None)
    allowed_token_ids: IdsField[List[Int] | None] = field(IDS_RULE, default=None)

    if TYPE_CHECKING:

        @clone_like(lambda: _BeamChanges)
        def clone(self) -> None: ...  # type: ignore[override]


if TYPE_CHECKING:

    class _BeamChanges(BeamSearchParams):
        """The arguments of `clone`, where no field is required."""

        beam_width: IntField[int] = field("", default=None)
        max_tokens: IntField[int] = field("", default=None)
