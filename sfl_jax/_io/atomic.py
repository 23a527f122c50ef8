"""Writing a file so that a failure leaves the old one as it was."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


def writable(path: PathLike) -> Path:
    """The file that `path` stands for, if it can be written."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {target.parent} first.")
    if not all(os.access(place, os.W_OK) for place in (target, target.parent) if place.exists()):
        raise PermissionError(f"Cannot write {path}: it is read-only. Choose another place.")
    return target


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it is complete."""
    target = writable(path)
    draft = target.with_name(f".sfl-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
