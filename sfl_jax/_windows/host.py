"""Windows that stay in the host's memory, because the device could not hold them."""

from typing import Any

import jax
import numpy as np

from .._numerics.band import block_rows
from .._numerics.streaming import HostStack
from .._numerics.trees import replace
from .windows import Windows


def host_segments(windows: Windows, height: int) -> HostStack:
    """Windows of `height` rows each, between empty rows that bring the nodes they reach."""
    rows, stride = len(windows.labels), windows.nodes_per_sample
    margin = block_rows(sum(windows.extent))
    local = np.arange(height + 2 * margin)
    inside = (local >= margin) & (local < margin + height)

    def segment(start: int) -> Windows:
        own = slice(start, start + height)
        missing = height + margin - len(windows.labels[own])

        def padded(values: Any, fill: int = 0) -> np.ndarray:
            widths = [(margin, missing)] + [(0, 0)] * (values.ndim - 1)
            return np.pad(values[own], widths, constant_values=fill)

        first = stride * (start - margin)
        nodes = np.clip(first + np.arange(stride * len(local)), 0, stride * rows - 1)
        real = (inside & (start + local - margin < rows))[:, None]
        index = np.where(real, padded(windows.index) - first, stride * local[:, None])
        by_row = ("a", "b", "labels", "valid", "lowered", "guarded")
        return replace(
            windows,
            nodes=windows.nodes[nodes],
            index=index.astype(np.int32),
            steps=padded(windows.steps, 1),
            **{name: padded(getattr(windows, name)) for name in by_row},
        )

    def take(indices: np.ndarray) -> Windows:
        return jax.tree.map(lambda *each: np.stack(each), *map(segment, height * indices))

    return HostStack(-(-rows // height), take)
