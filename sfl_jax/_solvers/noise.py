from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.hyperparameters import AbstractTunable
from .._numerics.trees import ArrayLike, Stored, floating, is_traced

Level = Float[Array, "*n"]


def _log_level(value: Any, name: str) -> Level | None:
    """A source that is off has no leaf, so that no optimiser can turn it on or meet log(0)."""
    if is_traced(value):
        value = floating(value)
        return jnp.log(jnp.maximum(value, jnp.finfo(value.dtype).tiny ** 0.5))
    level = np.asarray(value)
    if level.ndim > 1 or not np.all(np.isfinite(level) & (level >= 0)):
        raise ValueError(
            f"`{name}` must be a finite number of at least 0, or one per state; got {value}."
        )
    return floating(np.log(np.maximum(level, 1e-30))) if level.any() else None


def _level(log_level: Level | None) -> Level | float:
    return 0.0 if log_level is None else jnp.exp(log_level)


def _row(level: Level | float) -> Array | float:
    return level if isinstance(level, float) else jnp.reshape(level, (1, -1))


class Noise(AbstractTunable):
    """Standard deviations of the noise, each one number or one per state.

    Args:
        measurement: Of each sample, in the state's units.
        process: Of a random force, per root of time. It also absorbs model error.
        relative: Of each sample, as a share of its value.
        stiffness: A typical size of `∂F/∂x`, per time. `solve` uses it to count the noise that
            enters through the field's arguments; `refine` uses the Jacobian itself.
    """

    log_measurement: Level | None
    log_process: Level | None
    log_relative: Level | None
    log_stiffness: Level | None

    def __init__(
        self,
        measurement: ArrayLike = 0.0,
        process: ArrayLike = 0.0,
        relative: ArrayLike = 0.0,
        stiffness: ArrayLike = 0.0,
    ):
        self.log_measurement = _log_level(measurement, "measurement")
        self.log_process = _log_level(process, "process")
        self.log_relative = _log_level(relative, "relative")
        self.log_stiffness = _log_level(stiffness, "stiffness")

    def _logarithm(self, value: Any, name: str) -> Level | None:
        return _log_level(value, name)

    def replace(self, **values: Any) -> Self:
        changed = super().replace(**values)
        changed.__check_init__()
        return changed

    def __check_init__(self) -> None:
        if self.log_measurement is None and self.log_process is None and self.log_relative is None:
            raise ValueError(
                "`measurement`, `process` or `relative` must be positive. For an unweighted "
                "regression, pass `noise=None`."
            )

    @property
    def measurement(self) -> Level | float:
        return _level(self.log_measurement)

    @property
    def process(self) -> Level | float:
        return _level(self.log_process)

    @property
    def relative(self) -> Level | float:
        return _level(self.log_relative)

    @property
    def stiffness(self) -> Level | float:
        return _level(self.log_stiffness)

    def check_states(self, states: int, measured: int | None = None) -> None:
        """`measured` counts the data's columns, where those are not states."""
        by_column = (self.log_measurement, self.log_relative), measured or states, "columns"
        by_state = (self.log_process, self.log_stiffness), states, "states"
        for levels, count, name in (by_column, by_state):
            for level in levels:
                if level is not None and level.size not in (1, count):
                    raise ValueError(
                        f"`noise` has {level.size} levels but the data has {count} "
                        f"{name if measured else 'states'}. Give one level for all, or one each."
                    )

    def sample_variance(self, xs: Float[Stored, "samples n"]) -> Float[Array, "samples #n"]:
        """With one column if all states share it."""
        variance = (
            jnp.full_like(xs[:, :1], jnp.finfo(xs.dtype).tiny ** 0.5) + _row(self.measurement) ** 2
        )
        return variance if self.log_relative is None else variance + (_row(self.relative) * xs) ** 2

    def standardised(
        self, measured: Float[Array, "samples n"], expected: Float[Array, "samples n"]
    ) -> Float[Array, "samples n"]:
        """The integral of one over the deviation, from the expected value to the measured one.

        Where relative noise dominates, that is the log of their ratio over its level.
        """
        absolute = jnp.sqrt(self.sample_variance(jnp.zeros_like(expected)))
        if self.log_relative is None:
            return (measured - expected) / absolute
        ratio = _row(self.relative) / absolute
        return (jnp.arcsinh(ratio * measured) - jnp.arcsinh(ratio * expected)) / _row(self.relative)

    def rate_variance(self, steps: Float[Array, " rows"]) -> Float[Array, "rows #n"]:
        """What process noise adds to a label."""
        return _row(self.process) ** 2 / steps[:, None]
