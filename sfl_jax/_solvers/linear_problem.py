from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._kernels import Points
from .._numerics.band import Band, block_rows, pad_axis
from .._numerics.streaming import first
from .._numerics.trees import replace, shapes_of
from .._windows import Windows
from .covariance import Covariance
from .penalty import Penalty
from .whitener import AnyWhitener, Unweighted

# Streaming solvers take this many rows at a time, and whiten each such segment on its own.
SEGMENT_ROWS = 4096


class LinearProblem(eqx.Module):
    """`labels = forcing @ F(nodes) + noise`: what every estimator reduces to.

    Rows that are not `valid` are zero, with unit variance. Without a covariance, every row has
    unit variance. A `penalty` adds rows of its own, which count as part of the prior.
    """

    nodes: Points
    used: Bool[Array, "*pieces nodes"]
    forcing: Band
    labels: Float[Array, "*pieces rows n"]
    valid: Bool[Array, "*pieces rows"]
    covariance: Covariance | None
    penalty: Penalty | None = None

    @classmethod
    def from_windows(
        cls,
        windows: Windows,
        labels: Float[Array, "rows n"],
        sensitivity: Float[Array, "rows width groups coupled sources"] | None = None,
        variance: Float[Array, "rows groups coupled"] | None = None,
    ) -> "LinearProblem":
        """The windows' forcing with these labels.

        The noise in a row is `sensitivity` times unit noise at each of its samples, plus
        independent noise of the given `variance`.
        """
        back, ahead = windows.extent
        stride, reach = windows.nodes_per_sample, back + ahead
        corner = jnp.arange(len(labels), dtype=windows.index.dtype)[:, None] - back
        covariance = None
        if sensitivity is not None and variance is not None:
            root = Band(sensitivity, windows.samples - corner, 1, reach)
            covariance = Covariance(root, jnp.where(windows.valid[:, None, None], variance, 1))
        before, after = stride * back, stride * (block_rows(reach) - back)
        problem = cls(
            nodes=jax.tree.map(lambda z: pad_axis(z, after, before, mode="edge"), windows.nodes),
            used=pad_axis(windows.used, after, before),
            forcing=Band(windows.b, windows.index - stride * corner, stride, reach),
            labels=labels,
            valid=windows.valid,
            covariance=covariance,
        )
        return problem.padded(problem.forcing.block)

    @property
    def count(self) -> Float[Array, ""]:
        return self.valid.sum().astype(self.labels.dtype)

    @property
    def equations(self) -> Float[Array, ""]:
        return self.count * self.labels.shape[1]

    @property
    def is_coupled(self) -> bool:
        """Whether the noise or a penalty ties the outputs together."""
        by_noise = self.covariance is not None and self.covariance.variance.shape[2] > 1
        return by_noise or self.penalty is not None

    def placed_penalty(self) -> Penalty | None:
        return self.penalty and self.penalty.placed(self.nodes, self.used).summed_over(self.count)

    def padded(self, multiple: int) -> "LinearProblem":
        extra = -len(self.labels) % multiple
        if extra == 0:
            return self
        more_nodes = self.forcing.stride * extra

        def pad(tree: Any) -> Any:
            return jax.tree.map(lambda rows: pad_axis(rows, extra), tree)

        covariance = self.covariance
        if covariance is not None:
            ones = jnp.ones((extra, *covariance.variance.shape[1:]), covariance.variance.dtype)
            covariance = Covariance(pad(covariance.root), jnp.vstack([covariance.variance, ones]))
        return replace(
            self,
            nodes=jax.tree.map(lambda z: pad_axis(z, more_nodes, mode="edge"), self.nodes),
            used=pad_axis(self.used, more_nodes),
            covariance=covariance,
            **pad({"forcing": self.forcing, "labels": self.labels, "valid": self.valid}),
        )

    def split(self, height: int) -> "LinearProblem":
        """A stack of problems of `height` rows each, without a penalty or noise between them."""
        whole = self.padded(height)
        pieces, stride = len(whole.labels) // height, self.forcing.stride
        span = stride * (height + self.forcing.block)
        index = stride * height * jnp.arange(pieces)[:, None] + np.arange(span)[None]
        by_row = (whole.forcing, whole.labels, whole.valid, whole.covariance)
        return LinearProblem(
            whole.nodes[index],
            whole.used[index],
            *jax.tree.map(lambda rows: rows.reshape(pieces, height, *rows.shape[1:]), by_row),
        )

    def noise(self, coupled: bool) -> Covariance | None:
        if coupled and self.covariance is not None:
            return self.covariance.coupled(self.labels.shape[1])
        return self.covariance

    def whitener(self, coupled: bool) -> AnyWhitener:
        noise = self.noise(coupled)
        return Unweighted() if noise is None else noise.whitener()

    def stacked_labels(self, groups: int, coupled: bool) -> Float[Array, "groups size shared"]:
        """The labels as right-hand sides: one long one, one per group, or several for one group."""
        if coupled:
            return self.labels.reshape(1, -1, 1)
        if self.covariance is not None:
            groups = max(groups, self.covariance.variance.shape[1])
        return self.labels[None] if groups == 1 else self.labels.T[:, :, None]


class Segments(eqx.Module):
    """A problem in independent parts, each of which exists only while it is worked on.

    Attributes:
        build: Makes a part, without a penalty, from one of the `pieces`.
        pieces: A stack of arrays, or a `HostStack`.
        count: The valid rows of all parts.
        placed: Any penalty, with its points.
    """

    build: Callable[[Any], LinearProblem]
    pieces: Any
    count: Float[Array, ""]
    placed: Penalty | None = None

    @classmethod
    def of(cls, problem: LinearProblem) -> "Segments":
        placed = problem.penalty and problem.penalty.placed(problem.nodes, problem.used)
        if len(problem.labels) > SEGMENT_ROWS:
            pieces = problem.split(SEGMENT_ROWS)
        else:
            pieces = jax.tree.map(lambda x: x[None], replace(problem, penalty=None))
        return cls(eqx.nn.Identity(), pieces, problem.count, placed)

    @property
    def penalty(self) -> Penalty | None:
        return self.placed and self.placed.summed_over(self.count)

    def outline(self) -> LinearProblem:
        """The shapes of a part."""
        return shapes_of(_built, self.build, first(self.pieces))

    def whole(self) -> LinearProblem:
        """The only part, with the penalty."""
        return replace(self.build(first(self.pieces)), penalty=self.placed)


def _built(build: Callable[[Any], LinearProblem], piece: Any) -> LinearProblem:
    return build(piece)
