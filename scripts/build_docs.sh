#!/bin/sh
# Writes the API reference from the docstrings, and builds the site in build/site.
set -eu
cd "$(dirname "$0")/.."
scripts/setup.sh dev
python=${VENV:-.venv}/bin/python
"$python" scripts/write_api_reference.py
# The pages link to each other by their paths in the repository, so the site keeps that layout.
rm -rf build/pages
mkdir -p build/pages/tests/data
cp tests/data/README.md build/pages/tests/data
cp -r README.md CONTRIBUTING.md LICENSE docs examples notebooks scripts build/pages
"$python" -m mkdocs build --strict --quiet
