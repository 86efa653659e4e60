import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "jaxsample"

# From the bottom up. A module may import from its own layer and from those before it.
LAYERS = [
    {"_params", "_tokens", "_extras", "_pytrees"},
    {"_draw"},
    {"_features"},
    {"_processors", "processors"},
    {"_sampler"},
    {"_serving", "reference"},
    {"_text"},
    {"_pool"},
    {"_generation", "_training"},
    {"__init__"},
    {"demo", "plot", "_self_test", "_cli", "__main__"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def imported_parts(source):
    """The parts of the package that some code imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports are absolute."
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for package, part, *_ in (f"{module}.".split(".") for module in modules):
            if package == "jaxsample":
                yield part if part in HEIGHT else "__init__"


def test_every_form_of_import_is_seen():
    source = (
        "import jaxsample as js\nfrom jaxsample import demo\ndef f():\n  from jaxsample._draw.seam import Row"
    )
    assert list(imported_parts(source)) == ["__init__", "demo", "_draw"]


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda p: str(p.relative_to(PACKAGE)))
def test_imports_point_only_down(path):
    own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    assert [part for part in imported_parts(path.read_text("utf-8")) if HEIGHT[part] > HEIGHT[own]] == []


def test_importing_the_library_and_its_command_loads_no_extra_and_starts_no_backend():
    program = """
import sys, jaxsample.__main__
from jax._src import xla_bridge
extras = {"tokenizers", "huggingface_hub", "tqdm", "llguidance", "matplotlib", "safetensors", "jinja2"}
print(sorted((extras | {"flax.nnx"}) & set(sys.modules)), xla_bridge.backends_are_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[] False"
