"""The labels of runs, as an array of bytes that follows its runs through indexing and `jit`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._numerics.trees import is_traced

# Rows are padded to a multiple of this, so that the shape seldom depends on the labels.
_WIDTH = 128


def encoded_labels(names: Iterable[Any] | None, runs: int) -> Any:
    if names is None:
        return np.zeros((runs, _WIDTH), np.uint8)
    texts = [str(name).encode(errors="backslashreplace") for name in names]
    if isinstance(names, str) or len(texts) != runs:
        raise ValueError(f"`run_names` must list one label for each of {runs} runs, got {names!r}.")
    width = _WIDTH * (max(map(len, texts)) // _WIDTH + 1)
    return np.array(texts, f"S{width}").view(np.uint8).reshape(runs, width)


def decoded_labels(labels: Any) -> tuple[str, ...]:
    rows = np.zeros((len(labels), 0)) if is_traced(labels) else np.asarray(labels)
    return tuple(row.tobytes().rstrip(b"\0").decode() or str(k) for k, row in enumerate(rows))
