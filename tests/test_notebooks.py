"""The notebooks run, and are stored fit to be read.

To store new outputs: python tests/test_notebooks.py notebooks/*.ipynb
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kinds_of_output(notebook):
    """For each cell, the streams that it writes to and the MIME types that it shows."""
    return [
        {kind for output in cell.outputs for kind in output.get("data", [output.get("name", "error")])}
        for cell in code_cells(notebook)
    ]


def tokens_shown(notebook):
    """For each cell, the words of its output, without the numbers that a CPU's rounding can change.

    Those are all numbers in a table, which shows its tokens as text, and the fractions in printed lines.
    """

    def words(output):
        if output.output_type == "stream":
            return re.sub(r"-?\d+\.\d+(e[-+]\d+)?", "#", output.text).split()
        return re.sub(r"-?\d[\d.,]*(e[-+]\d+)?", "#", output.data.get("text/plain", "")).split()

    return [[word for output in cell.outputs for word in words(output)] for cell in code_cells(notebook)]


def run(path, folder):
    # A first download must not count as output.
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=600, coalesce_streams=True, record_timing=False)
    return client.execute(cwd=folder, env=environment)


@pytest.mark.slow
@each_notebook
def test_it_runs_and_gives_the_output_that_is_stored(path, tmp_path):
    stored, fresh = nbformat.read(path, as_version=4), run(path, tmp_path)
    assert kinds_of_output(fresh) == kinds_of_output(stored)
    if path.stem != "grpo":  # Training magnifies a difference in rounding until the tokens differ.
        assert tokens_shown(fresh) == tokens_shown(stored)


@pytest.mark.parametrize(
    ("name", "old", "new", "is_stale"),
    [
        ("seeds", "[361, 291,", "[361, 292,", True),
        ("tour", "' John'", "' Jack'", True),
        ("tour", "17.8%", "17.9%", False),
    ],
)
def test_another_token_is_noticed_and_another_rounding_is_not(name, old, new, is_stale):
    text = (FOLDER / f"{name}.ipynb").read_text("utf-8")
    stored, changed = (
        tokens_shown(nbformat.reads(each, as_version=4)) for each in (text, text.replace(old, new))
    )
    assert old in text and (stored != changed) == is_stale


@each_notebook
def test_it_is_stored_small_and_clean_after_one_whole_run(path):
    notebook, text = nbformat.read(path, as_version=4), path.read_text("utf-8")
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert set().union(*kinds_of_output(notebook)) <= {"stdout", "text/plain", "text/html", "image/png"}
    assert not re.search(r"site-packages|\W/(home|root|tmp|Users)/", re.sub('"image/png": .*', "", text))
    assert all(
        sum(output.output_type == "stream" for output in cell.outputs) <= 1 for cell in code_cells(notebook)
    )
    assert len(text) < 300_000
    for link in re.findall(r"\]\(([\w./]+)\)", text):
        assert (path.parent / link).exists()


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            nbformat.write(run(path, folder), path)
