#!/bin/sh
# Installs this checkout, with one extra, in a virtual environment. Does nothing if that is up to date.
# Usage: setup.sh EXTRA. $VENV is the folder (.venv by default), and $PYTHON the interpreter that makes it.
set -eu
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
stamp="$venv/installed-$1"
# The native kernel is built again when its source changes, or when its library is deleted.
state() { cksum pyproject.toml setup.py jaxsample/_core/version.py jaxsample/_kernels/native/*.cc jaxsample/_kernels/native/*.h; find jaxsample -name '*.so'; }
state | cmp -s - "$stamp" && exit
echo "Installing jaxsample[$1] in $venv" >&2
rm -f jaxsample/_kernels/native/*.so # If the build fails, an old library must not stay in use.
"${PYTHON:-python3}" -m venv "$venv"
# uv is several times faster than pip, and builds the kernel while it downloads.
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv >&2
"$venv/bin/uv" pip install --quiet --python "$venv" --reinstall-package jaxsample --editable ".[$1]" >&2
state >"$stamp"
