import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsample as js
from jaxsample._params import watermark
from tests.params import typed_client


@pytest.mark.slow
def test_mypy_accepts_every_right_form_and_flags_every_mistake():
    command = [sys.executable, "-m", "mypy", "--warn-unused-ignores", "--follow-imports=silent"]
    result = subprocess.run(
        [*command, typed_client.__file__], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("mistake", typed_client.MISTAKES)
def test_what_a_type_checker_flags_is_refused_at_run_time_too(mistake):
    with pytest.raises(js.ParameterError):
        mistake()


def public_fields(cls):
    return {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}


def test_the_typed_keywords_of_a_watermark_are_its_fields():
    assert watermark._Settings.__annotations__.keys() == public_fields(js.WatermarkConfig)


@pytest.mark.parametrize(
    "cls",
    [
        js.SamplingParams,
        js.SamplerConfig,
        js.BeamSearchParams,
        js.RepetitionDetectionParams,
        js.StructuredOutputsParams,
        js.ThinkingMarkers,
        js.WatermarkConfig,
    ],
)
def test_a_docstring_describes_every_field(cls):
    section = re.split(r"\n\n", cls.__doc__.partition("Attributes:")[2])[0]
    assert set(re.findall(r"^ +(\w+): ", section, re.MULTILINE)) == public_fields(cls)
