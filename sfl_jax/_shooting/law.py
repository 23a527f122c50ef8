"""What shooting needs of a model, and the coordinates in which its numbers are searched."""

import abc
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._numerics.trees import Stored, is_traced, trainable

T = TypeVar("T")
Scalar = Float[Stored, ""]
Vector = Float[Stored, " _"]


class AbstractLaw(eqx.Module):
    """A model at one point. Its trainable arrays are its parameters.

    `u` holds the inputs, and then the delayed inputs that `taps` lists.
    """

    @abc.abstractmethod
    def rates(self, t: Scalar, x: Vector, u: Vector) -> Vector: ...

    @abc.abstractmethod
    def outputs(self, t: Scalar, x: Vector, u: Vector) -> Vector: ...

    @property
    @abc.abstractmethod
    def measured_states(self) -> tuple[int, ...]:
        """For each output, the state that it equals or follows, or -1."""

    def open_starts(self, states: int) -> np.ndarray:
        """The states whose start the law does not state."""
        return np.arange(states)

    def start(self, free: Vector, t: Scalar, u: Vector) -> Vector:
        """The first state, from those of its entries that the law leaves open."""
        return free

    def deviations(self, t: Scalar, u: Vector) -> Vector | None:
        """Each output's stated noise, or 1 where there is none."""
        return None

    @property
    def start_time(self) -> float | None:
        """If it is `None`, each run starts at its first sample."""
        return None

    @property
    def uses_time(self) -> bool:
        return False

    @property
    def jump_times(self) -> tuple[float, ...]:
        return ()

    def jumped(self, number: Array, t: Scalar, x: Vector, u: Vector) -> Vector:
        """After the jump with this number. They count from 1, and 0 is none."""
        return x

    @property
    def taps(self) -> tuple[int, ...]:
        """The input that each delayed input repeats."""
        return ()

    def delays(self, first_inputs: Vector) -> tuple[Vector, Vector]:
        """For each tap, its delay and the value of its input before the run."""
        return first_inputs[:0], first_inputs[:0]

    def shown(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        """The state as the user sees it, which may have more entries."""
        return x

    def shown_rates(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        return self.rates(t, x, u)


def values_of(law: Any) -> Vector:
    leaves = jax.tree.leaves(eqx.filter(law, trainable(law)))
    xp: Any = jnp if is_traced(leaves) else np
    return xp.concatenate([xp.ravel(leaf) for leaf in leaves]) if leaves else np.zeros(0)


def with_values(law: T, values: Vector) -> T:
    tuned, rest = eqx.partition(law, trainable(law))
    leaves, structure = jax.tree.flatten(tuned)
    ends = np.cumsum([leaf.size for leaf in leaves], dtype=int)
    parts = [values[e - x.size : e].reshape(x.shape) for e, x in zip(ends, leaves, strict=True)]
    return eqx.combine(structure.unflatten(parts), rest)


class Space(eqx.Module):
    """Coordinates `v` in which a change of one is large: `size * v`, or `exp(v)`.

    Attributes:
        guess: In these coordinates, as `low` and `high` are.
        prior_mean: In the parameters' own units, as `prior_weight`, one over its deviation, is.
        start_size: The unit of each free entry of a run's start.
    """

    size: Float[Stored, " p"]
    is_log: Bool[Stored, " p"]
    guess: Float[Stored, " p"]
    low: Float[Stored, " p"]
    high: Float[Stored, " p"]
    prior_mean: Float[Stored, " p"]
    prior_weight: Float[Stored, " p"]
    start_size: Float[Stored, " starts"]

    @classmethod
    def linear(cls, values: np.ndarray, size: Any, start_size: np.ndarray) -> "Space":
        zeros = np.zeros(len(values))
        size, endless = zeros + size, zeros + np.inf
        return cls(size, zeros > 0, values / size, -endless, endless, zeros, zeros, start_size)

    def natural(self, v: Any) -> Any:
        xp: Any = jnp if is_traced((self, v)) else np
        v = xp.where(v < self.low, self.low, xp.where(v > self.high, self.high, v))
        return xp.where(self.is_log, xp.exp(xp.where(self.is_log, v, 0)), self.size * v)

    def coordinates(self, values: Any) -> Any:
        xp: Any = jnp if is_traced((self, values)) else np
        return xp.where(self.is_log, xp.log(xp.where(self.is_log, values, 1)), values / self.size)
