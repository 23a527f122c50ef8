"""Fixed steps of `dx/dt = rate(t, x)`. Stages run in a loop, so that `rate` is compiled once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .linalg import unpivoted_inverse

Rate = Callable[[Array, Array], Array]

# RODAS, from Hairer and Wanner, Solving Ordinary Differential Equations II, section VI.4.
_GAMMA = 0.25
_LAST = [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895]
_ARGUMENTS = [
    [],
    [1.544],
    [0.9466785280815826, 0.2557011698983284],
    [3.314825187068521, 2.896124015972201, 0.9986419139977817],
    _LAST,
    [*_LAST, 1],
]
_COUPLINGS = [
    [],
    [-5.6688],
    [-2.430093356833875, -0.2063599157091915],
    [-0.1073529058151375, -9.594562251023355, -20.47028614809616],
    [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616],
    [8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136,
     -6.058818238834054],
]  # fmt: skip
_SHARES, _DRIFTS = [0, 0.386, 0.21, 0.63, 1, 1], [0.25, -0.1043, 0.1035, -0.0362, 0, 0]


def runge_kutta_step(rate: Rate, t: Array, x: Array, h: Array) -> Array:
    """The classical fourth-order step."""

    def stage(slope: Array, share: Array) -> tuple[Array, Array]:
        slope = rate(t + share * h, x + share * h * slope)
        return slope, slope

    _, (k1, k2, k3, k4) = lax.scan(stage, jnp.zeros_like(x), jnp.array([0, 0.5, 0.5, 1], x.dtype))
    return x + h * (k1 + 2 * (k2 + k3) + k4) / 6


def rosenbrock_step(rate: Rate, t: Array, x: Array, h: Array) -> Array:
    """A linearly implicit step of order four, which damps stiff modes however long it is."""
    slopes = jax.jacfwd(lambda both: rate(both[0], both[1:]))(jnp.append(t, x))
    inverse = unpivoted_inverse(jnp.eye(len(x), dtype=x.dtype) / _GAMMA - h * slopes[:, 1:])

    def stage(moves: Array, row: Any) -> tuple[Array, None]:
        arguments, couplings, share, drift, is_this = row
        slope = rate(t + share * h, x + combination(arguments, moves)) + drift * h * slopes[:, 0]
        move = combination(h * slope + combination(couplings, moves), inverse.T)
        return moves + is_this[:, None] * move[None], None

    tables = [[np.pad(row, (0, 6 - len(row))) for row in t] for t in (_ARGUMENTS, _COUPLINGS)]
    rows = [np.asarray(part, x.dtype) for part in (*tables, _SHARES, _DRIFTS, np.eye(6))]
    moves, _ = lax.scan(stage, jnp.zeros((6, len(x)), x.dtype), rows)
    return x + combination([*_LAST, 1, 1], moves)


def combination(weights: Any, rows: Array) -> Array:
    """`weights @ rows` for a few rows, in a form that XLA fuses with its neighbours."""
    terms = jnp.unstack(jnp.asarray(weights, rows.dtype)[:, None] * rows)
    return sum(terms[1:], terms[0])
