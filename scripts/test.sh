#!/bin/sh
# Runs the quick tests, after installing what they need. Arguments go to pytest: add -m "" for the slow ones too.
set -eu
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # Without bytecode, each process takes seconds longer to import JAX.
scripts/setup.sh dev
exec "${VENV:-.venv}/bin/python" -m pytest --numprocesses auto --dist loadfile -m "not slow" "$@"
