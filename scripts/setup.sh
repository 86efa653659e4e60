#!/bin/sh
# Installs this checkout, with one extra, in a virtual environment. Does nothing if that is up to date.
# Usage: setup.sh EXTRA. $VENV is the folder (.venv by default), and $PYTHON the interpreter that makes it.
set -eu
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
stamp="$venv/installed-$1"
# The native kernel is built again when its source changes, or when its library is deleted.
state() { cksum pyproject.toml setup.py jaxsample/_draw/native/*.cc jaxsample/_draw/native/*.h; find jaxsample -name '*.so'; }
state | cmp -s - "$stamp" && exit
echo "Installing jaxsample[$1] in $venv" >&2
rm -f jaxsample/_draw/native/*.so # If the build fails, an old library must not stay in use.
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$1]" >&2
state >"$stamp"
