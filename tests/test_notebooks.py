"""The notebooks run, and are stored fit to be read."""

import os
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kinds_of_output(notebook):
    """For each cell, the streams that it writes to and the MIME types that it shows."""
    return [
        {kind for output in cell.outputs for kind in output.get("data", [output.get("name", "error")])}
        for cell in code_cells(notebook)
    ]


@pytest.mark.slow
@each_notebook
def test_it_runs_and_gives_the_kinds_of_output_that_are_stored(path, tmp_path):
    stored = nbformat.read(path, as_version=4)
    # A first download must not count as output.
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
    client = nbclient.NotebookClient(nbformat.read(path, as_version=4), timeout=600)
    assert kinds_of_output(client.execute(cwd=tmp_path, env=environment)) == kinds_of_output(stored)


@each_notebook
def test_it_is_stored_small_and_clean_after_one_whole_run(path):
    notebook, text = nbformat.read(path, as_version=4), path.read_text("utf-8")
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert set().union(*kinds_of_output(notebook)) <= {"stdout", "text/plain", "text/html", "image/png"}
    assert not re.search(r"site-packages|\W/(home|root|tmp|Users)/", re.sub('"image/png": .*', "", text))
    assert len(text) < 300_000
    for link in re.findall(r"\]\(([\w./]+)\)", text):
        assert (path.parent / link).exists()
