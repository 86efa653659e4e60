"""Finding a model's files, on disk or on the Hugging Face hub."""

import contextlib
import errno
import fnmatch
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxsample._core.errors import ParameterError
from jaxsample._core.extras import import_extra
from jaxsample._core.one_line import one_line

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
        if cached := getattr(error, "snapshot_path", None):  # The cache lacks files that it knows to exist.
            files = [
                file
                for file in _listing(name, Path(cached).name) or ()
                if any(fnmatch.fnmatch(file, p) for p in patterns)
            ]
            raise _not_cached(name, [file for file in files if not Path(cached, file).exists()]) from error
        if fault := _disk_fault(error):
            rule = f"could not be saved to disk: {fault}. Make room, or set HF_HOME to another folder."
            raise ParameterError("model", name, rule) from error
        rule = (
            f"is not a folder, and could not be fetched from the Hugging Face hub ({type(error).__name__}). "
            "Check the name and the connection, or run `hf auth login` for a private model."
        )
        raise ParameterError("model", name, rule) from error


def check_cached(name_or_folder: str | os.PathLike, folder: Path, files: Sequence[str]) -> None:
    """Refuses a hub model whose `folder` lacks one of these optional files, unless the model lacks it too.

    Without a connection, the hub's client returns whatever part of a model is cached.
    """
    name = os.fspath(name_or_folder)
    if os.path.isdir(os.path.expanduser(name)):
        return
    absent = folder.parents[1] / ".no_exist" / folder.name  # The cache's record of files that a commit lacks.
    missing = [file for file in files if not (folder / file).exists() and not (absent / file).exists()]
    listing = _listing(name, folder.name) if missing else []
    if unknown := [file for file in missing if listing is None or file in listing]:
        raise _not_cached(name, unknown)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        for file in missing:
            absent.mkdir(parents=True, exist_ok=True)
            (absent / file).touch()


def _listing(name: str, commit: str) -> list[str] | None:
    """The names of all of a model's files, from the cache or else from the hub. None if neither can tell."""
    hub = import_extra("huggingface_hub", "text")
    with contextlib.suppress(Exception):  # Only newer clients cache the list.
        return [file.path for file in hub.get_cached_repo_tree(name, revision=commit)]
    with contextlib.suppress(Exception):
        return hub.list_repo_files(name, revision=commit)
    return None


def _not_cached(name: str, files: Sequence[str]) -> ParameterError:
    rule = (
        f"may have {one_line(', '.join(files))}, which the cache lacks, and the Hugging Face hub cannot be "
        "reached. Load it once with a connection, or give the folder that holds its files."
    )
    return ParameterError("model", name, rule)


def read_file(path: Path, refusal: Callable[[str], ParameterError]) -> bytes:
    """The bytes of one of a model's files. `refusal` makes the error for a rule."""
    try:
        return path.read_bytes()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and path.is_symlink():
            rule = "is a link to a missing file. Download the model again, or copy its folder with `cp -rL`."
            raise refusal(rule) from None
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
