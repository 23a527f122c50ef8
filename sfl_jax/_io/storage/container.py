"""The bytes of a model file. The prefix and the checksum are the same in every version."""

import hashlib
import json
import struct
import zlib
from pathlib import Path
from typing import Any

from ..atomic import PathLike, replacing

_MAGIC = b"\x89SFL\r\n\x1a\n"
# The magic, the format's version, and the lengths of the JSON header and of the arrays.
_PREFIX = struct.Struct("<8sIQQ")
_DIGEST_SIZE = hashlib.sha256().digest_size


def write(path: PathLike, version: int, header: Any, arrays: bytes | bytearray) -> None:
    text = json.dumps(header, separators=(",", ":")).encode()
    # The unused part of a fitted model's kernel is zeros and ones, which then take no room.
    arrays = zlib.compress(arrays) if version > 1 else arrays
    digest = hashlib.sha256()
    with replacing(path) as file:
        for part in (_PREFIX.pack(_MAGIC, version, len(text), len(arrays)), text, arrays):
            digest.update(part)
            file.write(part)
        file.write(digest.digest())


def read(path: PathLike) -> tuple[int, bytes, bytes]:
    """The version, header and arrays of an intact file."""
    source = Path(path).expanduser()
    if source.exists() and not source.is_file():
        raise ValueError(f"{path} is a folder or a device, not a model file.")
    with source.open("rb") as file:
        prefix, size = file.read(_PREFIX.size), source.stat().st_size
        if not _MAGIC.startswith(prefix[: len(_MAGIC)]):
            raise ValueError(f"{path} is not a model file from `sfl.save` or `sfl fit`.")
        _, version, *lengths = _PREFIX.unpack(prefix.ljust(_PREFIX.size, b"\0"))
        expected = _PREFIX.size + sum(lengths) + _DIGEST_SIZE
        if size != expected:
            raise ValueError(
                f"{path} is {'truncated' if size < expected else 'damaged'}: it has {size} bytes "
                f"where {expected} are expected. Copy it again, or save the model again."
            )
        text, arrays = (file.read(length) for length in lengths)
        digest = hashlib.sha256(prefix + text)
        digest.update(arrays)
        if file.read() != digest.digest():
            raise ValueError(
                f"{path} is damaged: its checksum is wrong. Copy it again, or save the model again."
            )
    try:
        return version, text, zlib.decompress(arrays) if version > 1 else arrays
    except zlib.error as error:
        raise ValueError(f"{path} cannot be read: {error}. Upgrade sfl_jax.") from None
