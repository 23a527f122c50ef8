"""The functions of one coordinate that `SelectedTerms` holds.

Each is written for `w = x / unit`, where `unit` is the coordinate's spread in the data, so the
family does not depend on the user's units. A first parameter `p` is the logarithm of a rate or a
width; `c` is the data's centre in the same units.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._numerics.trees import aligned
from .._symbolic import Expression, call
from .links import smooth_abs


class Shape(NamedTuple):
    value: Callable[..., Any]  # (xp, w, c, p, q), with xp either NumPy or jax.numpy.
    expression: Callable[..., tuple[float, Expression]]  # (x, unit, c, exp(p), q) -> factor, term.


SHAPES = [
    Shape(
        lambda xp, w, c, p, q: xp.sin(xp.exp(p) * w),
        lambda x, s, c, a, q: (1, call("sin", a / s * x)),
    ),
    Shape(
        lambda xp, w, c, p, q: xp.cos(xp.exp(p) * w),
        lambda x, s, c, a, q: (1, call("cos", a / s * x)),
    ),
    Shape(
        lambda xp, w, c, p, q: xp.sin(xp.exp(p) * (w - c) + q),
        lambda x, s, c, a, q: (1, call("sin", a / s * x + (q - a * c))),
    ),
    Shape(
        lambda xp, w, c, p, q: xp.exp(xp.minimum(-xp.exp(p) * (w - c), 30)),
        lambda x, s, c, a, q: (1, call("exp", -a / s * x + a * c)),
    ),
    Shape(
        lambda xp, w, c, p, q: xp.exp(xp.minimum(xp.exp(p) * (w - c), 30)),
        lambda x, s, c, a, q: (1, call("exp", a / s * x - a * c)),
    ),
    Shape(
        lambda xp, w, c, p, q: w / (xp.exp(p) + smooth_abs(xp, w)),
        lambda x, s, c, a, q: (1, x / (a * s + call("abs", x))),
    ),
    Shape(
        lambda xp, w, c, p, q: 1 / (xp.exp(p) + smooth_abs(xp, w)),
        lambda x, s, c, a, q: (s, 1 / (a * s + call("abs", x))),
    ),
    Shape(
        lambda xp, w, c, p, q: 1 / (xp.exp(2 * p) + w**2),
        lambda x, s, c, a, q: (s**2, 1 / ((a * s) ** 2 + x**2)),
    ),
    Shape(
        lambda xp, w, c, p, q: w**2 / (xp.exp(2 * p) + w**2),
        lambda x, s, c, a, q: (1, x**2 / ((a * s) ** 2 + x**2)),
    ),
    Shape(
        lambda xp, w, c, p, q: (1 - xp.tanh(xp.exp(q) * (xp.log(smooth_abs(xp, w)) - p) / 2)) / 2,
        lambda x, s, c, a, q: (1, 1 / (1 + call("abs", x / (a * s)) ** np.exp(q))),
    ),
    Shape(
        lambda xp, w, c, p, q: xp.tanh(xp.exp(p) * w),
        lambda x, s, c, a, q: (1, call("tanh", a / s * x)),
    ),
    Shape(
        lambda xp, w, c, p, q: xp.tanh(xp.exp(p) * (w - c - q)),
        lambda x, s, c, a, q: (1, call("tanh", a / s * x - a * (c + q))),
    ),
    Shape(
        lambda xp, w, c, p, q: smooth_abs(xp, w) ** xp.exp(p),
        lambda x, s, c, a, q: (s**-a, call("abs", x) ** a),
    ),
    Shape(
        lambda xp, w, c, p, q: xp.log(smooth_abs(xp, w)) - p,
        lambda x, s, c, a, q: (1, call("log", call("abs", x) / (a * s))),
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
