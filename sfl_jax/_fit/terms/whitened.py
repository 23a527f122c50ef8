"""A linearised problem in NumPy: from a function's values at the nodes to whitened equations."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .subsets import ignored


class LinearMap(NamedTuple):
    """`labels = Σ image(output, its function) + unit noise`. Each function is a *row* of values.

    Attributes:
        forcing: The stencil's weights, from the nodes to the intervals.
        own: The blocks of a `Whitener`, with `carried`.
        mixing: What each output adds to each state's rate.
        raw_labels: Before whitening.
        by_output: Under a law, each output's map to all states' intervals, in place of `forcing`
            and `mixing`.
        ignored: The axes of a nuisance that is integrated out.
    """

    forcing: Any
    own: np.ndarray
    carried: np.ndarray
    mixing: np.ndarray
    raw_labels: np.ndarray
    by_output: list[Any] | None = None
    ignored: np.ndarray | None = None

    @property
    def labels(self) -> np.ndarray:
        return self._whitened(self.own @ self.raw_labels.reshape(len(self.own), -1, 1))[0]

    def _forcing_for(self, output: int) -> Any:
        return self.forcing if self.by_output is None else self.by_output[output]

    def _own_for(self, output: int) -> np.ndarray:
        if self.by_output is not None:
            return self.own
        return self.own.reshape(*self.own.shape[:2], -1, len(self.mixing)) @ self.mixing[:, output]

    def _whitened(self, blocks: np.ndarray) -> np.ndarray:
        for b in range(1, len(blocks)):
            blocks[b] -= self.carried[b] @ blocks[b - 1]
        rows = blocks.reshape(len(blocks) * blocks.shape[1], blocks.shape[2]).T
        return ignored(rows, self.ignored)

    def image(self, output: int, functions: np.ndarray) -> np.ndarray:
        return self.image_of_forced(output, self._forcing_for(output) @ functions.T)

    def image_of_forced(self, output: int, forced: np.ndarray) -> np.ndarray:
        own = self._own_for(output)
        return self._whitened(own @ forced.reshape(len(own), own.shape[2], forced.shape[1]))

    def pulled_back(self, outputs: list[int], tests: np.ndarray) -> dict[int, np.ndarray]:
        """For each output, the matrix `M` with `f @ M = image(output, f) @ tests.T`."""
        tests = ignored(tests, self.ignored)
        blocks = np.array(tests.T, order="C").reshape(len(self.own), -1, len(tests))
        for b in range(len(blocks) - 2, -1, -1):
            blocks[b] -= self.carried[b + 1].T @ blocks[b + 1]
        return {
            o: self._forcing_for(o).T @ (self._own_for(o).mT @ blocks).reshape(-1, len(tests))
            for o in outputs
        }


def sparse_forcing(band: Any, height: int, used: np.ndarray) -> Any:
    """A `Band` on the host, padded to `height` rows and without the columns of idle nodes."""
    rows = np.broadcast_to(np.arange(band.rows)[:, None], band.offsets.shape)
    places = rows.ravel(), (band.stride * rows + np.asarray(band.offsets)).ravel()
    values = np.asarray(band.values, float).ravel()
    return csr_array((values, places), (height, band.columns))[:, np.flatnonzero(used)]
