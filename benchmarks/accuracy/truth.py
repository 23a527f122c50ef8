"""Reference solutions from SciPy, which shares no code with the library under test."""

import numpy as np
from scipy.integrate import solve_ivp

FUNCTIONS = {
    "sin": np.sin,
    "cos": np.cos,
    "cot": lambda x: 1 / np.tan(x),
    "cosh": np.cosh,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "abs": np.abs,
}


def parse_field(rhs):
    """The field of expressions in x_0, x_1, ..., for one state or a table of states."""
    names = ", ".join(f"x_{index}" for index in range(len(rhs)))
    components = eval(f"lambda {names}: [{', '.join(rhs)}]", {"__builtins__": {}, **FUNCTIONS})
    return lambda x: np.array(components(*x.T)).T


def integrate(field, x0, ts):
    solution = solve_ivp(
        lambda _, x: field(x), (ts[0], ts[-1]), x0, "DOP853", t_eval=ts, rtol=1e-12, atol=1e-13
    )
    if not solution.success:
        raise RuntimeError(f"The reference solution failed: {solution.message}")
    return solution.y.T
