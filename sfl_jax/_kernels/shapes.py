"""Functions of one coordinate with free parameters: waves, saturations, powers and the like.

Each is written for `w = x / unit`, where `unit` is the coordinate's spread in the data, so the
family does not depend on the user's units. A first parameter `p` is the logarithm of a rate or a
width; `c` is the data's centre in the same units.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._numerics.trees import aligned
from .._symbolic import Expression, call


class Shape(NamedTuple):
    value: Callable[..., Any]  # (xp, w, c, p, q), with xp either NumPy or jax.numpy.
    expression: Callable[..., tuple[float, Expression]]  # (x, unit, c, exp(p), q) -> factor, term.
    starts: list[tuple[float, float]]
    parameters: int = 1
    positive: bool = False  # Defined for positive coordinates only.
    # Whether the search also tries it times another coordinate, and times its own.
    times_others: bool = True
    times_itself: bool = False


def _size(xp: Any, w: Any) -> Any:
    """`|w|`, rounded off so that powers and logarithms have a slope at zero."""
    return xp.sqrt(w**2 + 1e-16)


def _starts(firsts: list[float], seconds: tuple[float, ...] = (0.0,)) -> list[tuple[float, float]]:
    return [(float(np.log(first)), second) for first in firsts for second in seconds]


_RATES = _starts([0.4, 0.65, 1.0, 1.4, 2.0, 2.8])
_WIDTHS = _starts([0.3, 0.7, 1.6, 3.6])

WAVES = (0, 1, 2)  # The sine, the cosine, and the sine with a phase.
SHAPES = [
    Shape(
        lambda xp, w, c, p, q: xp.sin(xp.exp(p) * w),
        lambda x, s, c, a, q: (1, call("sin", a / s * x)),
        _RATES,
    ),
    Shape(
        lambda xp, w, c, p, q: xp.cos(xp.exp(p) * w),
        lambda x, s, c, a, q: (1, call("cos", a / s * x)),
        _RATES,
    ),
    Shape(
        lambda xp, w, c, p, q: xp.sin(xp.exp(p) * (w - c) + q),
        lambda x, s, c, a, q: (1, call("sin", a / s * x + (q - a * c))),
        _starts([0.6, 1.1, *np.arange(1.8, 10, 0.7)], (0.0, 1.05, 2.1)),
        parameters=2,
        times_others=False,
    ),
    Shape(
        lambda xp, w, c, p, q: xp.exp(xp.minimum(-xp.exp(p) * (w - c), 30)),
        lambda x, s, c, a, q: (1, call("exp", -a / s * x + a * c)),
        _starts([0.4, 0.9, 2.0]),
        times_itself=True,
    ),
    Shape(
        lambda xp, w, c, p, q: xp.exp(xp.minimum(xp.exp(p) * (w - c), 30)),
        lambda x, s, c, a, q: (1, call("exp", a / s * x - a * c)),
        _starts([0.4, 0.9, 2.0]),
    ),
    Shape(
        lambda xp, w, c, p, q: w / (xp.exp(p) + _size(xp, w)),
        lambda x, s, c, a, q: (1, x / (a * s + call("abs", x))),
        _WIDTHS,
        positive=True,
    ),
    Shape(
        lambda xp, w, c, p, q: 1 / (xp.exp(p) + _size(xp, w)),
        lambda x, s, c, a, q: (s, 1 / (a * s + call("abs", x))),
        _WIDTHS,
        positive=True,
    ),
    Shape(
        lambda xp, w, c, p, q: 1 / (xp.exp(2 * p) + w**2),
        lambda x, s, c, a, q: (s**2, 1 / ((a * s) ** 2 + x**2)),
        _WIDTHS,
        times_itself=True,
    ),
    Shape(
        lambda xp, w, c, p, q: w**2 / (xp.exp(2 * p) + w**2),
        lambda x, s, c, a, q: (1, x**2 / ((a * s) ** 2 + x**2)),
        _WIDTHS,
    ),
    Shape(
        lambda xp, w, c, p, q: (1 - xp.tanh(xp.exp(q) * (xp.log(_size(xp, w)) - p) / 2)) / 2,
        lambda x, s, c, a, q: (1, 1 / (1 + call("abs", x / (a * s)) ** np.exp(q))),
        _starts([0.5, 1.0, 2.0, 3.6], (1.1, 1.7)),
        parameters=2,
        positive=True,
        times_others=False,
    ),
    Shape(
        lambda xp, w, c, p, q: xp.tanh(xp.exp(p) * w),
        lambda x, s, c, a, q: (1, call("tanh", a / s * x)),
        _starts([0.6, 1.5, 4.0, 12.0, 40.0]),
        times_others=False,
    ),
    Shape(
        lambda xp, w, c, p, q: xp.tanh(xp.exp(p) * (w - c - q)),
        lambda x, s, c, a, q: (1, call("tanh", a / s * x - a * (c + q))),
        _starts([0.6, 1.5], (-1.5, -0.75, 0.0, 0.75, 1.5)),
        parameters=2,
        times_others=False,
    ),
    Shape(
        lambda xp, w, c, p, q: _size(xp, w) ** xp.exp(p),
        lambda x, s, c, a, q: (s**-a, call("abs", x) ** a),
        _starts([0.5, 1.0, 1.5]),
        times_itself=True,
    ),
    Shape(
        lambda xp, w, c, p, q: xp.log(_size(xp, w)) - p,
        lambda x, s, c, a, q: (1, call("log", call("abs", x) / (a * s))),
        _starts([0.1, 0.3, 1.0, 3.0]),
        positive=True,
        times_itself=True,
    ),
]


def with_slopes(xp: Any, value: Callable[..., Any], w: Any, c: Any, parameters: Any) -> Any:
    """A shape and its slopes in both parameters, on a new axis before that of the points.

    The slopes are differences, so that the same code serves NumPy and JAX.
    """
    step = 2.0 ** round(np.log2(xp.finfo(w.dtype).eps) / 4)
    shifts = xp.asarray([[0, step, 0, -step, 0], [0, 0, step, 0, -step]], dtype=w.dtype)
    p, q = (xp.add(*aligned(parameters[..., k, None], shifts[k, :, None])) for k in range(2))
    values = value(xp, w[..., None, :], c[..., None], p, q)
    # A product, because slices would each compile the shapes anew.
    return xp.concatenate([xp.eye(1, 5, dtype=w.dtype), shifts / (2 * step**2)]) @ values
