#!/bin/bash
# Builds the sdist, and installs it in a fresh environment outside the checkout: first without a compiler, then
# with one. The self-test must pass both times, and name the right implementation. $PYTHON is the interpreter.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

"${PYTHON:-python3}" -m venv venv
venv/bin/pip install build
venv/bin/python -m build --sdist --outdir dist "$root" >build.log 2>&1 || { cat build.log; exit 1; }

expect() {
    venv/bin/python -m jaxsample --self-test | tee self-test.log
    grep -q "^implementation: $1" self-test.log || { echo "The implementation should be $1." >&2; exit 1; }
    ls venv/lib/*/site-packages/jaxsample/py.typed >/dev/null
    venv/bin/pip uninstall --yes jaxsample
}

# pip keeps the wheels that it builds, so each install gets the sdist at a path of its own.
mkdir without with
cp dist/*.tar.gz without
cp dist/*.tar.gz with
CC=/no/compiler CXX=/no/compiler venv/bin/pip install --no-compile without/*.tar.gz
expect xla
venv/bin/pip install --no-compile with/*.tar.gz
expect native
