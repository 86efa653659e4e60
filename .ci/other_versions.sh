#!/bin/bash
# The part of CI that runs on Python 3.12, in a new environment. Usage: other_versions.sh FOLDER.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$1

# Its self-tests check the golden tokens of both implementations on the newest JAX.
PYTHON=python3.12 scripts/check_install.sh "$venv"

# The demo extra holds JAX back, and these tests do not need the demo. They use the kernel in the checkout.
"$venv/bin/uv" pip install --quiet --python "$venv" --requirements pyproject.toml --extra dev llguidance==1.3.0 \
    --overrides <(echo "jax<0.13")
"$venv/bin/python" -c "import jax; print('jax', jax.__version__)"
pytest() { "$venv/bin/python" -m pytest -q --numprocesses auto --dist loadfile "$@"; }
# Only the files with the marker are collected, since others import the demo's NNX.
mapfile -t marked < <(grep -rl --include='test_*.py' each_jax tests)
pytest -m each_jax "${marked[@]}"
pytest -m "" tests/released tests/text/test_grammar*.py tests/text/test_gbnf.py
