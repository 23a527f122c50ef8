"""The text of a standalone NumPy function. A user's names appear only as escaped literals."""

import textwrap
from collections.abc import Mapping, Sequence

from .expression import Expression
from .printing import as_numpy

_TEMPLATE = '''\
"""A model from sfl_jax. To integrate it, pass `rates` to `scipy.integrate.solve_ivp`."""

import numpy as np

STATES = {states!a}
INPUTS = {inputs!a}
{constants}

@np.errstate(all="ignore")
def rates(t, x, u=None):
    """dx/dt at one state `x`, in the order of STATES, and one input `u`, in that of INPUTS."""
    t = np.float64(t)
    x = np.array(x, float, ndmin=1)
    u = np.array(() if u is None else u, float, ndmin=1)
    if x.shape != (len(STATES),) or u.shape != (len(INPUTS),):
        raise ValueError(f"`x` needs one value for each of {{STATES}}, and `u` for {{INPUTS}}.")
{body}
'''


def module_source(
    states: Sequence[str], inputs: Sequence[str], body: list[str], constants: Sequence[str] = ()
) -> str:
    return _TEMPLATE.format(
        states=tuple(map(str, states)),
        inputs=tuple(map(str, inputs)),
        constants="".join(f"\n{line}" for line in constants) + "\n" * bool(constants),
        body=textwrap.indent("\n".join(body), "    "),
    )


def readable_source(
    rates: Mapping[str, Expression],
    inputs: Sequence[str],
    definitions: Mapping[str, Expression] | None = None,
) -> str:
    """One line for each rate, and before them one for each definition, in the order given."""
    sources = {"t": "t", "pi": "np.pi"}
    sources |= {key: f"x[{k}]" for k, key in enumerate(rates)}
    sources |= {key: f"u[{k}]" for k, key in enumerate(inputs)}
    body = []
    for k, (key, value) in enumerate((definitions or {}).items()):
        body.append(f"a{k} = np.float64({as_numpy(value, sources)})  # {key!a}")
        sources[key] = f"a{k}"
    rows = [f"    {as_numpy(rate, sources)},  # {key!a}" for key, rate in rates.items()]
    return module_source(list(rates), inputs, [*body, "return np.array([", *rows, "])"])
