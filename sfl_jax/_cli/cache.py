"""Compiled programs, kept from one command to the next."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

MOST_BYTES = 2**29

# JAX's name for an entry: the program's name, a hash and this ending. No other file is touched.
_ENTRY = "jit_*-cache"
_FAILURE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(\w+)'")


@contextlib.contextmanager
def kept_programs() -> Iterator[None]:
    """Turn JAX's persistent cache on, unless the user has set it up already."""
    import jax

    folder = None if jax.config.values["jax_compilation_cache_dir"] else _folder()
    if folder is None:
        yield
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # XLA's own caches would fail in a read-only folder, and escape the bound on its size.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    with warnings.catch_warnings():
        show = warnings.showwarning

        def repair_or_show(message: Any, *details: Any) -> None:
            if (failure := _FAILURE.match(str(message))) is None:
                show(message, *details)
            else:  # JAX compiles the program anew, but would never replace the damaged entry.
                _trim(folder, f"{failure[2]}-*-cache", 0)

        warnings.showwarning = repair_or_show
        warnings.filterwarnings("always", _FAILURE.pattern)
        try:
            yield
        finally:
            _trim(folder, _ENTRY, MOST_BYTES)


def _folder() -> Path | None:
    try:
        chosen = os.environ.get("SFL_CACHE_DIR")
        folder = Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("sfl_jax")
        folder.mkdir(0o700, parents=True, exist_ok=True)  # Private, because it holds machine code.
    except (OSError, RuntimeError):
        return None
    return folder


def _trim(folder: Path, pattern: str, most_bytes: int) -> None:
    """Delete the least recently used entries. JAX's own bound lists the folder on every write."""
    with contextlib.suppress(OSError):
        entries = [(path.stat(), path) for path in folder.glob(pattern)]
        total = 0
        for facts, path in sorted(entries, key=lambda e: -max(e[0].st_atime, e[0].st_mtime)):
            total += facts.st_size
            if total >= most_bytes:
                path.unlink(missing_ok=True)
