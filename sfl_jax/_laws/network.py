"""A linear state-space model, with room for monomials, dense units, an output map and delays."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._kernels.polynomial import monomial_factors, monomials
from .._numerics.trees import Stored, fixed, replace
from .._shooting.law import AbstractLaw, Scalar, Vector
from .._symbolic import Expression, number

# In spreads: a limit that is never met, and the width over which a sensor levels off.
_NO_LIMIT, _KNEE = 1e6, 0.01


class Network(AbstractLaw):
    """`dx/dt = shift x + rate_unit * weights @ features`, on centred and scaled states and inputs.

    The features are one, the states, the inputs, monomials of higher degree, and `tanh` units. A
    part whose weights are zero is off, so one compiled program fits every variant.

    Attributes:
        inner: The weights inside each unit.
        output_map: For each measured state `z`, `y = z + offset + Σ a tanh(b z + c)`; the last
            axis holds `a`, `b` and `c`.
        limits: Of each sensor, below and above, in spreads from the centre. `y` levels off there.
        delay: Of each input, if it has entries, in the unit `delay_unit`.
        before: Each delayed input before a run, as a share of its first value.
        has_readout: Whether an offset or the output map is in use. The user then sees `y` in
            the place of `z`, which becomes one more hidden state.
    """

    weights: Float[Stored, "n features"]
    inner: Float[Stored, "units _"]
    output_map: Float[Stored, "k _ 3"]
    offset: Float[Stored, " k"]
    delay: Float[Stored, " taps"]
    before: Float[Stored, " taps"]
    limits: Float[Stored, "2 k"] = fixed()
    shift: Float[Stored, "n n"] = fixed()
    centre: Float[Stored, " variables"] = fixed()
    spread: Float[Stored, " variables"] = fixed()
    rate_unit: Float[Stored, " n"] = fixed()
    delay_unit: Float[Stored, ""] = fixed()
    degree: int = eqx.field(static=True)
    affine: bool = eqx.field(static=True)
    has_readout: bool = eqx.field(static=True, default=False)

    @classmethod
    def zero(
        cls,
        centre: np.ndarray,
        spread: np.ndarray,
        rate_unit: np.ndarray,
        *,
        units: int,
        degree: int,
        affine: bool,
        measured: int = 0,
        map_units: int = 0,
        shift: np.ndarray | None = None,
        delay_unit: float | None = None,
    ) -> "Network":
        states, variables = len(rate_unit), len(centre)
        nonlinear = states if affine else variables
        features = 1 + variables + len(_higher_factors(nonlinear, degree)) + units
        taps = 0 if delay_unit is None else variables - states
        parts: dict[str, Any] = {
            "weights": np.zeros((states, features)),
            "inner": np.zeros((units, 1 + nonlinear)),
            "output_map": np.zeros((measured, map_units, 3)),
            "offset": np.zeros(measured),
            "delay": np.zeros(taps),
            "before": np.ones(taps),
            "limits": np.outer([-_NO_LIMIT, _NO_LIMIT], np.ones(measured)),
            "shift": np.zeros((states, states)) if shift is None else shift,
            "centre": centre,
            "spread": spread,
            "rate_unit": rate_unit,
            "delay_unit": np.asarray(delay_unit or 1.0),
        }
        return cls(**parts, degree=degree, affine=affine)

    @property
    def linear_count(self) -> int:
        return 1 + len(self.centre)

    @property
    def term_count(self) -> int:
        """The features that are not units."""
        return self.weights.shape[1] - len(self.inner)

    @property
    def is_bent(self) -> bool:
        """Whether any unit is on, so that no equation describes it."""
        return bool(self.weights[:, self.term_count :].any()) or self.has_output_map

    @property
    def has_output_map(self) -> bool:
        return bool(self.output_map[..., 0].any() or np.any(np.abs(self.limits) < _NO_LIMIT))

    def with_random_units(self, points: np.ndarray, rng: np.random.Generator) -> "Network":
        """Each bends gently across these rows of states and inputs."""
        scaled = ((points - self.centre) / self.spread)[:, : self.inner.shape[1] - 1]
        inner = 0.4 * rng.standard_normal(self.inner.shape)
        inner[:, 1:] /= np.maximum(scaled.std(axis=0), 0.1)
        inner[:, 0] -= inner[:, 1:] @ scaled.mean(axis=0)
        return replace(self, inner=inner)

    def features(self, x: Vector, u: Vector) -> Vector:
        inputs = len(self.centre) - len(x)
        w = (jnp.concatenate([x, u[len(u) - inputs :]]) - self.centre) / self.spread
        bent = w[: self.inner.shape[1] - 1]
        units = jnp.tanh(self.inner[:, 0] + jnp.sum(self.inner[:, 1:] * bent[None], axis=1))
        higher = monomials(bent, _higher_factors(len(bent), self.degree))
        return jnp.concatenate([jnp.ones_like(w[:1]), w, higher, units])

    def rates(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        learned = jnp.sum(self.weights * self.features(x, u)[None], axis=1)
        return jnp.sum(self.shift * x[None], axis=1) + self.rate_unit * learned

    def outputs(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        count = len(self.offset)
        z, (a, b, c) = (x - self.centre[: len(x)])[:count], jnp.unstack(self.output_map, axis=2)
        bends = jnp.sum(a * jnp.tanh(b * (z / self.spread[:count])[:, None] + c), axis=1)
        shift = self.offset + bends
        beyond = (z / self.spread[:count] + shift)[None] - self.limits
        lift, cut = _KNEE * jax.nn.softplus(jnp.stack([-beyond[0], beyond[1]]) / _KNEE)
        return x[:count] + self.spread[:count] * (shift + lift - cut)

    @property
    def measured_states(self) -> tuple[int, ...]:
        return tuple(range(len(self.offset)))

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(range(len(self.delay)))

    def delays(self, first_inputs: Vector) -> tuple[Vector, Vector]:
        return self.delay * self.delay_unit, self.before * first_inputs[: len(self.delay)]

    def shown(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        count = len(self.offset)
        return (
            jnp.concatenate([self.outputs(t, x, u), x[count:], x[:count]])
            if self.has_readout
            else x
        )

    def shown_rates(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        if not self.has_readout:
            return self.rates(t, x, u)
        # A run's offset is whatever `y` starts at above the map of `z`, so it needs no parameter.
        count = len(self.offset)
        own = jnp.concatenate([x[-count:], x[count:-count]])
        return jax.jvp(lambda x: self.shown(t, x, u), (own,), (self.rates(t, own, u),))[1]

    def terms(self, variables: list[Expression]) -> list[dict[Expression, float]]:
        """The rates without the units, multiplied out in the user's own units."""
        centre, spread = np.asarray(self.centre, float), np.asarray(self.spread, float)
        nonlinear = self.inner.shape[1] - 1
        factors = [(), *((k,) for k in range(len(centre)))]
        factors += [tuple(row[row > 0] - 1) for row in _higher_factors(nonlinear, self.degree)]
        rows = []
        for shift, unit, weights in zip(
            *map(np.asarray, (self.shift, self.rate_unit, self.weights)), strict=True
        ):
            sums: dict[tuple[int, ...], float] = {(k,): float(x) for k, x in enumerate(shift)}
            for monomial, weight in zip(factors, weights, strict=False):
                parts = [((), float(unit * weight))]
                for k in monomial:
                    higher = [((*key, k), c / spread[k]) for key, c in parts]
                    parts = higher + [(key, -c * centre[k] / spread[k]) for key, c in parts]
                for key, coefficient in parts:
                    sums[key] = sums.get(key, 0.0) + float(coefficient)
            ordered = sorted(sums.items(), key=lambda item: (len(item[0]), item[0]))
            rows.append({_monomial(key, variables): float(c) for key, c in ordered if c})
        return rows


def _higher_factors(variables: int, degree: int) -> np.ndarray:
    factors = monomial_factors(variables, degree)
    return factors[np.count_nonzero(factors, axis=1) > 1]


def _monomial(factors: tuple[int, ...], variables: list[Expression]) -> Expression:
    product = number(1)
    for k in sorted(set(factors)):
        product = product * variables[k] ** factors.count(k)
    return product
