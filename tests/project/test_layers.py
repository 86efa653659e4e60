import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "jaxsample"

# From the bottom up. A module may import from its own layer and from those before it.
LAYERS = [
    {"_core"},
    {"_params", "_requests"},
    {"_kernels"},
    {"_stages", "processors"},
    {"_sampler"},
    {"_slots", "reference"},
    {"_tokenizer"},
    {"_grammar", "_watermark_detection"},
    {"_streams"},
    {"_pool"},
    {"_generation", "_training"},
    {"__init__", "_pickles"},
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
        "import jaxsample as js\nfrom jaxsample import demo\ndef f():\n  from jaxsample._kernels import xla"
    )
    assert list(imported_parts(source)) == ["__init__", "demo", "_kernels"]


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda p: str(p.relative_to(PACKAGE)))
def test_imports_point_only_down(path):
    own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    assert [part for part in imported_parts(path.read_text("utf-8")) if HEIGHT[part] > HEIGHT[own]] == []


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions, and those for type checkers, count too."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = graphlib.TopologicalSorter()
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph.add(module, *(alias.name for alias in node.names))
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph.add(module, *(name if name in paths else node.module for name in names))
    graph.prepare()  # It raises CycleError, with the modules of the cycle.


@pytest.mark.slow
def test_importing_the_library_and_its_command_loads_no_extra_and_starts_no_backend():
    program = """
import sys, jaxsample.__main__
from jax._src import xla_bridge
extras = {"tokenizers", "huggingface_hub", "tqdm", "llguidance", "matplotlib", "safetensors", "jinja2"}
print(sorted((extras | {"flax.nnx"}) & set(sys.modules)), xla_bridge.backends_are_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[] False"
