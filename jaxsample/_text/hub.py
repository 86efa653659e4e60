"""Finding a model's files, on disk or on the Hugging Face hub."""

import errno
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxsample._extras import import_extra
from jaxsample._params.errors import ParameterError

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


def model_folder(name_or_folder: str | os.PathLike, patterns: Sequence[str]) -> Path:
    """The folder that holds a model's files.

    Args:
        name_or_folder: A local folder, or the name of a model on the hub.
        patterns: Which of a hub model's files to download, such as `"*.json"`. They are cached.
    """
    name = os.fspath(name_or_folder)
    folder = Path(os.path.expanduser(name))
    if name and os.path.isdir(folder):
        return folder
    if os.path.isfile(folder):
        raise ParameterError("model", name, "is a file. Give the folder that holds the model's files.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # In a notebook, a text bar will do.
        hub = import_extra("huggingface_hub", "text")
        bar: Any = import_extra("huggingface_hub.utils", "text").tqdm

    class LateBar(bar):
        """Appears only if a download lasts, so that a cached model loads in silence."""

        __init__ = functools.partialmethod(bar.__init__, delay=2)

    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=LateBar))
    except Exception as error:  # The hub's client has no base class for its network, name and access errors.
        if fault := _disk_fault(error):
            rule = f"could not be saved to disk: {fault}. Make room, or set HF_HOME to another folder."
            raise ParameterError("model", name, rule) from error
        rule = (
            f"is not a folder, and could not be fetched from the Hugging Face hub ({type(error).__name__}). "
            "Check the name and the connection, or run `hf auth login` for a private model."
        )
        raise ParameterError("model", name, rule) from error


def read_file(path: Path, refusal: Callable[[str], ParameterError]) -> bytes:
    """The bytes of one of a model's files. `refusal` makes the error for a rule."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}. Check the file.") from None


def _disk_fault(error: BaseException | None) -> str | None:
    """The system's words for a failed write behind `error`. The hub's native code passes on only those."""
    while error is not None:
        if isinstance(error, PermissionError) and error.filename:  # A refused connection names no file.
            return error.strerror
        for fault in map(os.strerror, _DISK_FAULTS):
            if fault in str(error):
                return fault
        error = error.__cause__
    return None
