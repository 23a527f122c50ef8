"""Fields that store, exchange and dissipate an energy."""

import abc
from collections.abc import Callable
from typing import Any, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.band import pad_axis
from .._numerics.compiling import compiled
from .._numerics.trees import ArrayLike, as_module, fixed, floating, is_traced, precise, replace
from .arrays import Features, Points, Scales
from .base import AbstractKernel, Sum
from .constrained import AbstractConstrained, kernel_or_default
from .gradients import Coupling, Gradients
from .lawful import LawfulTerms
from .parts import Silent, map_parts, walk
from .polynomial import Polynomial
from .stationary import RBF
from .structure import ControlAffine

Matrix = Float[Array, "n n"]
MatrixField = Callable[[Float[Array, " n"]], Any]

# Relative to the entries; float32 data must pass.
_TOLERANCE = 1e-5
# `fit` starts a learned R at this share of J: light damping.
_FIRST_DAMPING = 0.03
# A linear oscillator moves the same however its damping is split between position and momentum.
# Friction acts on momenta, so positions start with this much less.
_POSITION_SHARE = 1e-3


def are_positions(exchange: Any) -> Any:
    """For values of `J` at some points: the states whose rows of it are positive."""
    return (exchange >= 0).all(axis=(0, 2)) & (exchange > 0).any(axis=(0, 2))


class _Constant(eqx.Module):
    matrix: Matrix = fixed()

    def __call__(self, x: Array) -> Matrix:
        return self.matrix


class _AbstractDamping(eqx.Module):
    """A constant `R` that is positive semidefinite for any leaves."""

    log_diagonal: Float[Array, "*n"]
    shear: Float[Array, " pairs"]
    units: Float[Array, "*n"] = fixed()  # Of the root of each diagonal entry.

    @property
    @abc.abstractmethod
    def matrix(self) -> Array:
        """A number in place of a matrix while the number of states is not known."""

    def _upper(self) -> Matrix:
        states = len(self.log_diagonal)
        identity = jnp.eye(states, dtype=self.shear.dtype)
        if not len(self.shear):
            return identity
        return identity.at[np.triu_indices(states, 1)].set(self.shear)

    def __call__(self, x: Array) -> Matrix:
        matrix = self.matrix
        return matrix if matrix.ndim else matrix * jnp.eye(len(x), dtype=x.dtype)


class _LearnedDamping(_AbstractDamping):
    """`R = S U Uᵀ S`, with `S` diagonal and `U` unit upper triangular, or `I` without `shear`."""

    @classmethod
    def suited_to(cls, exchange: Float[Array, "points n n"], spread: Any) -> "_LearnedDamping":
        """For these values of `J`, on states of this spread."""
        rates = jnp.sqrt(jnp.mean(exchange**2, axis=0) @ spread**-2) / spread
        typical = jnp.where(rates.max() > 0, rates.max(), jnp.mean(spread**-2))
        units = jnp.sqrt(jnp.where(rates > 0, rates, typical)) * spread
        shares = _FIRST_DAMPING * jnp.where(are_positions(exchange), _POSITION_SHARE, 1)
        pairs = len(spread) * (len(spread) - 1) // 2
        return cls(jnp.log(shares).astype(units.dtype), jnp.zeros(pairs, units.dtype), units)

    @property
    @precise
    def matrix(self) -> Array:
        deviations = self.units * jnp.exp(self.log_diagonal / 2)
        if not deviations.ndim:
            return deviations**2
        # Scaling the rows keeps a row that is nearly undamped nearly zero.
        root = deviations[:, None] * self._upper()
        return root @ root.T

    def from_zero(self) -> "_DampingFromZero":
        units = self.units * jnp.exp(self.log_diagonal / 2)
        return _DampingFromZero(jnp.zeros_like(units), self.shear, units)


class _DampingFromZero(_AbstractDamping):
    """`R = S U D Uᵀ S` with `D = |exp(log_diagonal) - 1|`: zero at the start, but not flat."""

    @property
    @precise
    def matrix(self) -> Array:
        growth = jnp.expm1(self.log_diagonal)
        diagonal = jnp.where(growth >= 0, growth, -growth)
        if not diagonal.ndim:
            return self.units**2 * diagonal
        root = self.units[:, None] * self._upper()
        return (root * diagonal[None]) @ root.T


_suited_damping = compiled(_LearnedDamping.suited_to)


@compiled
def _on_points(matrix: MatrixField, name: str, xs: Float[Array, "points n"]) -> Array:
    values = jax.vmap(lambda x: jnp.asarray(matrix(x), xs.dtype))(xs)
    states = xs.shape[1]
    if values.shape[1:] != (states, states):
        raise ValueError(
            f"`{name}` must have shape ({states}, {states}) for data with {states} states, but "
            f"it has shape {values.shape[1:]}."
        )
    return values


class _Structure(eqx.Module):
    """`J - R`."""

    J: MatrixField
    R: MatrixField

    def __call__(self, points: Points) -> Coupling:
        is_constant = all(isinstance(m, _Constant | _AbstractDamping) for m in (self.J, self.R))
        xs = points.x[:1] if is_constant else points.x
        matrices = _on_points(self.J, "J", xs) - _on_points(self.R, "R", xs)
        return jnp.moveaxis(matrices, 2, 0)[:, None]


def _require_skew(matrices: Any) -> None:
    matrices = np.asarray(matrices, float)
    sizes = np.abs(matrices).reshape(-1, *matrices.shape[-2:]).max(axis=0)
    if not np.all(np.abs(matrices + matrices.mT) <= _TOLERANCE * sizes + 1e-12 * sizes.max()):
        raise ValueError(
            "`J` must be finite and skew-symmetric, J = -Jᵀ, such as [[0, 1], [-1, 0]]. Put "
            "damping in `R`."
        )


def _require_semidefinite(matrices: Any) -> None:
    matrices = np.asarray(matrices, float)
    roots = np.sqrt(np.abs(np.diagonal(matrices, axis1=-2, axis2=-1)))
    # With a unit diagonal, the test does not depend on the states' units.
    roots = np.maximum(roots, 1e-5 * roots.max() + 1e-100)
    scaled = matrices / roots[..., None] / roots[..., None, :]
    is_symmetric = np.all(np.abs(scaled - scaled.mT) <= _TOLERANCE)
    if not is_symmetric or np.linalg.eigvalsh(scaled).min() < -_TOLERANCE:
        raise ValueError(
            "`R` must be finite, symmetric and positive semidefinite, or it would create energy. "
            "The field is (J - R) ∇H, so damping has a positive sign. Omit `R` to learn it."
        )


def _as_matrix_field(value: Any, name: str, check: Callable[[Any], None]) -> MatrixField:
    if callable(value):
        return as_module(value)
    matrix = floating(value)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"`{name}` must be a square matrix or a function `{name}(x)` that gives one; got "
            f"shape {matrix.shape}."
        )
    if not is_traced(matrix):
        check(matrix)
    return _Constant(matrix)


class PortHamiltonian(AbstractConstrained):
    """`F = (J - R) ∇H + g(x) u`, so that `dH/dt = -∇Hᵀ R ∇H + ∇Hᵀ g u`. `model.energy` is `H`.

    Args:
        J: A skew-symmetric matrix, or a function `J(x)` that gives one.
        R: A positive semidefinite matrix, or a function `R(x)`; zeros conserve the energy. If
            omitted, it is a constant matrix that is learned as a length scale is: by `fit`, or
            by your own descent on `neg_log_evidence`. It starts at zero, where `solve` leaves it.
        kernel: The prior of `H`. By default `RBF()`. `fit` then looks for a short expression too,
            and adds a quadratic to the kernel, and both again in each state alone.
        gain: With inputs, the kernel of each column of `g`; `RBF()` by default.
    """

    def __init__(
        self,
        J: ArrayLike | MatrixField,
        R: ArrayLike | MatrixField | None = None,
        kernel: AbstractKernel | None = None,
        *,
        gain: AbstractKernel | None = None,
    ):
        exchange = _as_matrix_field(J, "J", _require_skew)
        if R is not None:
            damping = _as_matrix_field(R, "R", _require_semidefinite)
        elif isinstance(exchange, _Constant):
            matrix = exchange.matrix
            damping = _suited_damping(matrix[None], np.ones(len(matrix), matrix.dtype)).from_zero()
        else:
            damping = _DampingFromZero(*map(floating, (0.0, np.zeros(0), _FIRST_DAMPING**0.5)))
        drift = Gradients(kernel_or_default(kernel, "kernel"), _Structure(exchange, damping))
        super().__init__(drift, kernel_or_default(gain, "gain"), kernel is not None)

    @property
    def _gradients(self) -> Gradients:
        return cast(Gradients, getattr(self.drift, "law", self.drift))

    @property
    def _structure(self) -> _Structure:
        return cast(_Structure, self._gradients.coupling)

    @property
    def J(self) -> Any:
        """The matrix, or the function that was given."""
        return _readable(self._structure.J)

    @property
    def R(self) -> Any:
        """The matrix, whether given or learned, or the function that was given."""
        return _readable(self._structure.R)

    def __pdoc__(self, **options: Any) -> Any:
        energy = self._gradients.kernel
        return self._printed(
            {"J": self.J, "R": self.R, "kernel": energy, "gain": self.gain}, options
        )

    def check_law(self, points: Points) -> None:
        for name, check in (("J", _require_skew), ("R", _require_semidefinite)):
            if callable(matrix := getattr(self, name)):
                values = _on_points(matrix, name, points.x[:: len(points) // 256 + 1])
                if not is_traced(values):
                    check(values)

    def scaled_to(self, scales: Scales) -> Self:
        drift, structure = self.drift, self._structure
        if isinstance(drift, LawfulTerms):  # Its terms have their own units.
            return self
        if not self.is_sized:
            drift = replace(drift, kernel=energy_prior(scales.states))
        if isinstance(structure.R, _AbstractDamping):
            exchange = _on_points(structure.J, "J", scales.sample.x)
            damping = _suited_damping(exchange, scales.spread[: scales.states])
            drift = replace(drift, coupling=_Structure(structure.J, damping))
        return super(PortHamiltonian, replace(self, drift=drift)).scaled_to(scales)


def learns_damping(kernel: AbstractKernel) -> bool:
    return isinstance(kernel, PortHamiltonian) and isinstance(kernel._structure.R, _AbstractDamping)


def exchange_at(kernel: PortHamiltonian, points: Points) -> np.ndarray:
    return np.asarray(_on_points(kernel._structure.J, "J", points.x))


def with_diagonal_damping(kernel: PortHamiltonian, diagonal: Any) -> PortHamiltonian:
    """Its zeros stay zero when it is tuned."""
    damping = _LearnedDamping(0 * diagonal, diagonal[:0], diagonal**0.5)
    coupling = _Structure(kernel._structure.J, damping)
    return replace(kernel, drift=replace(kernel._gradients, coupling=coupling))


def energy_prior(states: int) -> AbstractKernel:
    """Tuning switches off the parts that the data does not need."""
    choices = (None, *range(states))
    return Sum(tuple(part(coords=c) for c in choices for part in (RBF, Polynomial)))


def _readable(matrix: MatrixField) -> Any:
    return matrix.matrix if isinstance(matrix, _Constant | _AbstractDamping) else matrix


class _Energy(AbstractKernel):
    """Stands in for `drift`, and gives the same weights' potential as the first output."""

    drift: Gradients | LawfulTerms

    def gram(self, a: Points, b: Points) -> Array:
        return pad_axis(self.drift.potential_gram(a, b).swapaxes(0, 1), a.x.shape[1] - 1, axis=1)

    def features(self, points: Points, centres: Points) -> Features:
        values, inner, _ = self.drift.potential_features(points, centres)
        return Features(pad_axis(values, points.x.shape[1] - 1, axis=2), inner)


def energy_kernel(kernel: AbstractKernel) -> AbstractKernel:
    """Put in place of `kernel` in an expansion, this makes the first output the energy."""
    if isinstance(kernel, Sum):
        return map_parts(energy_kernel, kernel)
    if isinstance(kernel, ControlAffine):
        return replace(kernel, drift=energy_kernel(kernel.drift), gain=Silent(kernel.gain))
    if isinstance(kernel, PortHamiltonian):
        drift = _Energy(cast(Gradients | LawfulTerms, kernel.drift))
        return replace(map_parts(Silent, kernel), drift=drift)
    return Silent(kernel)


def has_energy(kernel: AbstractKernel) -> bool:
    return any(isinstance(part, _Energy) for part in walk(energy_kernel(kernel)))
