#!/bin/bash
# Checks the native kernel's C++: its format, its lint, and its tests under AddressSanitizer and UBSan.
# It needs GCC on Linux, and the dev extra in the virtual environment $VENV (.venv by default).
set -euo pipefail
cd "$(dirname "$0")/.."
bin=$(realpath "${VENV:-.venv}")/bin
native=jaxsample/_kernels/native
mapfile -t flags < <("$bin/python" $native/build_flags.py)
each() { xargs -I {} -P "$(nproc)" "$@"; }

"$bin/clang-format" --dry-run --Werror $native/*.cc $native/*.h
# All three levels are the same headers, so one of them is enough to lint.
printf "%s\n" $native/handler.cc $native/level_avx2.cc |
    each "$bin/clang-tidy" --quiet {} -- "${flags[@]}" -Wall -Wextra

# The sanitized library goes into a copy of the checkout, which leaves the one in use as it is.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r jaxsample tests conftest.py pyproject.toml "$copy"
cd "$copy"
sanitize=(-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
printf "%s\n" $native/*.cc | each g++ "${flags[@]}" "${sanitize[@]}" -O1 -g1 -D_GLIBCXX_ASSERTIONS -fPIC -c {}
g++ "${sanitize[@]}" -shared ./*.o -o $native/_kernel.abi3.so

# Python is not sanitized, so the run-time library has to be loaded first, and Python's own leaks ignored.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
"$bin/python" -c "from jaxsample._kernels import native; print('Sanitizing', *native.instruction_sets())"
"$bin/python" -m pytest -q --capture=sys -m "slow or not slow" -k native tests/draw/test_{native,orders}.py
