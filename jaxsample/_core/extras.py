"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says which of jaxsample's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f"This needs {error.name}, which is not installed. Run: pip install 'jaxsample[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from error
