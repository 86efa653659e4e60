"""The compiler's flags for the kernel. They also record in it what it is built from, for library.py to check.

setup.py runs this file where only jaxlib is installed. As a script, it prints the flags, one on each line.
"""

import hashlib
from pathlib import Path

import jaxlib.version


def source_digest() -> int:
    """63 bits that change with any change to the C++. JAX cannot pass a greater integer as an attribute."""
    folder = Path(__file__).parent
    sources = sorted([*folder.glob("[a-z]*.cc"), *folder.glob("[a-z]*.h")])  # Not an editor's hidden files.
    return int.from_bytes(hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()[:8]) >> 1


def jaxlib_release() -> int:
    """The installed jaxlib's version as one number: 10002 for 0.10.2."""
    major, minor, patch = jaxlib.version.__version_info__[:3]
    return (major * 1000 + minor) * 1000 + patch


def flags() -> list[str]:
    return [
        "-std=c++17",
        *("-isystem", str(Path(jaxlib.version.__file__).with_name("include"))),
        f"-DJAXSAMPLE_SOURCE_DIGEST={source_digest()}ULL",
        f"-DJAXSAMPLE_JAXLIB_RELEASE={jaxlib_release()}",
    ]


if __name__ == "__main__":
    print(*flags(), sep="\n")
