#!/bin/bash
# Builds the sdist, and installs it in a fresh environment outside the checkout: first without a compiler, then
# with one. The self-test must pass both times, and name the right implementation. $PYTHON is the interpreter.
# Usage: check_install.sh [FOLDER]. With a folder, the environment is made there, and is kept.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
venv=$(realpath "${1:-$work/venv}")
cd "$work"
unset PYTHONPATH
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Both self-tests check the XLA implementation, and the second need not compile it again.
export JAX_COMPILATION_CACHE_DIR=$work/xla JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0.1

"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install uv
"$venv/bin/uv" build --quiet --python "$venv" --sdist --out-dir dist "$root"

expect() {
    "$venv/bin/python" -m jaxsample --self-test | tee self-test.log
    grep -q "^implementation: $1" self-test.log || { echo "The implementation should be $1." >&2; exit 1; }
    ls "$venv"/lib/*/site-packages/jaxsample/py.typed >/dev/null
    "$venv/bin/pip" uninstall --yes jaxsample
}

# uv is the quicker to install the dependencies, and pip is what the README says.
CC=/no/compiler CXX=/no/compiler "$venv/bin/uv" pip install --quiet --python "$venv" dist/*.tar.gz
expect xla
"$venv/bin/pip" install --no-compile dist/*.tar.gz
expect native
