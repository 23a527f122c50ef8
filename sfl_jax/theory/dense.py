"""A regression's matrices on the host, where the bounds can take them apart."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._filters import AbstractFilter
from .._kernels import Points, as_matrix
from .._models import Field
from .._numerics.compiling import compiled
from .._numerics.status import Status, raise_on_failure
from .._numerics.trees import ArrayLike, is_traced
from .._regression.linear import Regression
from .._solvers import Exact, Noise
from .._solvers.exact import ExactSystem
from .._windows import Windows

_MOST_ROWS = 8192

Matrices = Float[np.ndarray, "groups rows columns"]


def require_between(value: Any, name: str, low: float = 0, high: float = math.inf) -> float:
    """`value` as a float, if it lies strictly between the limits."""
    if np.ndim(value) or not low < value < high:
        limits = f"between {low} and {high}" if high < math.inf else f"finite and above {low}"
        raise ValueError(f"`{name}` must be one number, {limits}; got {value}.")
    return float(value)


def refuse_model(given: Any) -> None:
    if isinstance(given, Field):
        raise TypeError(
            "The theory takes the arguments of `sfl.solve` or `sfl.solve_flow`, not a model. It "
            "does not cover `sfl.fit` or `sfl.refine`, which choose their nodes and "
            "hyperparameters from the data."
        )


def linear_regression(
    windows: Windows, kernel: Any, known: Any = None, noise: Noise | None = None
) -> Regression:
    """The arguments of `solve`, checked for use on the host."""
    refuse_model(windows)
    regression = Regression.checked(windows, kernel, known, noise, Exact())
    if is_traced(regression):
        raise TypeError("The bounds and diagnostics run on the host: call them outside `jit`.")
    raise_on_failure(windows.status)
    if len(windows.labels) > _MOST_ROWS:
        raise ValueError(
            f"This needs the whole Gram matrix, so it takes at most {_MOST_ROWS} samples; the data "
            f"has {len(windows.labels)}. Use a subset of the trajectories."
        )
    return regression


class DenseProblem(NamedTuple):
    """The valid rows, whitened, in the eigenvectors of their Gram matrix over `count`.

    Independent outputs with different Gram matrices are groups. Outputs that share one are the
    columns of `labels`. Coupled outputs are one group, with the output as the fastest index.

    Attributes:
        spectrum: Largest first.
        rotation: From raw labels to these coordinates.
        cross: The kernel between the rows and the queries.
        prior: The kernel between the queries.
        covariance: Of the raw labels, if there is a noise model.
        kappa2: The largest trace of one window's block of a Gram matrix, before whitening.
        rounding: The size below which an eigenvalue is rounding error.
    """

    count: int
    spectrum: Float[np.ndarray, "groups rows"]
    labels: Matrices
    rotation: Matrices
    cross: Matrices
    prior: Matrices
    covariance: Matrices | None
    kappa2: float
    rounding: float

    @classmethod
    def of(
        cls, regression: Regression, queries: Points | None = None, whiten: bool = True
    ) -> "DenseProblem":
        queries = regression.windows.nodes[:1] if queries is None else queries
        valid, gram, labels, cross, prior, whitener, covariance = jax.tree.map(
            lambda z: np.asarray(z, float), _matrices(regression, queries)
        )
        if not all(np.isfinite(z).all() for z in (gram, labels, cross, prior, whitener)):
            raise_on_failure(Status.FACTORISATION_FAILED)
        count = int(valid.sum())
        rows = np.flatnonzero(np.repeat(valid, gram.shape[1] // len(valid)))
        square = np.s_[:, rows[:, None], rows]
        gram, whitener = gram[square], whitener[square] if whiten else np.eye(len(rows))
        kappa2 = np.einsum("gii->gi", gram).reshape(len(gram), count, -1).sum(axis=2).max()
        values, vectors = np.linalg.eigh(whitener @ gram @ whitener.mT / count)
        if not values.max() > 0:
            raise ValueError("The kernel is zero on every window, so nothing can be learned.")
        rotation = vectors[..., ::-1].mT @ whitener
        groups = len(labels)  # Noise levels may split outputs that the kernel does not.
        spectrum = np.broadcast_to(np.maximum(values[:, ::-1], 0), (groups, len(rows)))
        rotation = np.broadcast_to(rotation, (groups, len(rows), len(rows)))
        return cls(
            count,
            spectrum,
            rotation @ labels[:, rows],
            rotation,
            rotation @ cross[:, rows],
            prior,
            None if covariance is None else covariance[square],
            float(kappa2),
            float(np.finfo(regression.windows.labels.dtype).eps * spectrum.sum(axis=1).max()),
        )

    @property
    def shared(self) -> int:
        """How many outputs each group stands for."""
        return self.labels.shape[2]

    @property
    def coupled(self) -> int:
        """How many rows each window has in a group."""
        return self.spectrum.shape[1] // self.count

    @property
    def top(self) -> float:
        return float(self.spectrum.max())

    def gains(self, filter: AbstractFilter) -> Float[np.ndarray, "groups rows"]:
        self.require_resolved(float(filter.strength(self.top)))
        return filter_values(filter, self.spectrum, self.top)

    def require_resolved(self, lam: float) -> None:
        if lam < self.rounding:
            raise ValueError(
                f"lam = {lam:.2g} is lost in the rounding of the Gram matrix, {self.rounding:.2g}, "
                "so the result would mean nothing. Raise `lam` or the noise, or enable float64."
            )

    def norm(self, filter: AbstractFilter) -> float:
        """The kernel norm of the filtered solution."""
        weights = (self.spectrum * self.gains(filter) ** 2)[..., None]
        return math.sqrt(np.sum(weights * self.labels**2) / self.count)

    def unexplained(self, weights: Float[np.ndarray, "groups values"]) -> Matrices:
        """The prior at the queries, less each eigenvector's part times its weight."""
        return self.prior - self.cross.mT @ (weights[..., None] * self.cross) / self.count


def filter_values(filter: AbstractFilter, spectrum: np.ndarray, top: float) -> np.ndarray:
    return np.asarray(_filter_values(filter, np.array(spectrum), np.array(top)), float)


@compiled
def _filter_values(filter: AbstractFilter, spectrum: ArrayLike, top: ArrayLike) -> Array:
    return filter(spectrum, jnp.asarray(top))


def largest_eigenvalue(matrices: Matrices) -> float:
    return max(float(np.linalg.eigvalsh(matrices).max()), 0.0)


@compiled
def _matrices(regression: Regression, queries: Points) -> tuple[Any, ...]:
    system = regression.prepared().system()
    assert isinstance(system, ExactSystem)
    problem, coupled, size = system.problem, system.coupled, system.gram.shape[1]

    def laid_out(points: Points, operator: Any) -> Array:
        gram = system.kernel.gram(points, queries)
        if coupled:
            forced = operator(as_matrix(gram, queries.x.shape[1]))
            return forced.reshape(1, -1, queries.x.size)
        return operator(gram.swapaxes(0, 1) if gram.ndim == 3 else gram[:, None]).swapaxes(0, 1)

    noise, identity = problem.noise(coupled), jnp.eye(size, dtype=system.gram.dtype)[None]
    return (
        problem.valid,
        system.gram,
        system.labels,
        laid_out(problem.nodes, problem.forcing.__matmul__),
        laid_out(queries, lambda gram: gram),
        problem.whitener(coupled)(identity),
        None if noise is None else noise.added_to(0 * identity),
    )
