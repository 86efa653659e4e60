#!/bin/sh
# Builds the site in build/site, with an API reference from the docstrings.
set -eu
cd "$(dirname "$0")/.."
scripts/setup.sh dev
# The pages link to each other by their paths in the repository, so the site keeps that layout.
rm -rf build/pages
mkdir -p build/pages/tests/data
cp tests/data/README.md build/pages/tests/data
cp -r README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples notebooks scripts build/pages
"${VENV:-.venv}/bin/zensical" build --strict --clean
