"""A model as the source text of a NumPy function."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._kernels import Points
from .._laws import Coded, Symbolic
from .._numerics.translate import translated
from .._numerics.trees import as_dtype
from .._symbolic import Expression, evaluate
from .._symbolic.source import module_source, readable_source
from .law_equations import numbers_of
from .law_rollout import law_rates

if TYPE_CHECKING:
    from .field import Field


def numpy_source(rates: Callable[..., Any], states: Sequence[str], inputs: Sequence[str]) -> str:
    """For any `rates(t, x, u)` in JAX, at one point. It is traced in float64, with x64 on."""
    constants, lines, result = translated(
        rates, {"t": (), "x": (len(states),), "u": (len(inputs),)}
    )
    return module_source(states, inputs, [*lines, f"return np.array({result}, float)"], constants)


def field_source(field: "Field") -> str:
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        field = as_dtype(jax.device_get(field).widened(), np.float64)
        rates = field.equations().rates
        if field.law is not None and not isinstance(field.law, Coded):
            return _law_source(field, rates)
        if _are_whole(rates, field):
            return readable_source(rates, field.input_names)
        return numpy_source(
            lambda t, x, u: field.rates(Points(x[None], u[None]))[0],
            field.state_names,
            field.input_names,
        )


def _law_source(field: "Field", rates: dict[str, Expression]) -> str:
    law, names = field.law, field.state_names + field.input_names
    assert law is not None
    parts = [part for rate in rates.values() for part in rate.walk()]
    is_plain = all(
        p.op not in ("opaque", "delayed") and (p.op != "name" or p.value in names) for p in parts
    )
    notes = ["# Each `u` is the input as it was one delay earlier."] * bool(law.taps)
    notes += ["# The model's jumps are not part of its rates."] * bool(law.jump_times)
    if isinstance(law, Symbolic) and law.is_stated and law.correction is None and not law.taps:
        definitions = numbers_of(law) | law.system.definitions
        return "\n".join([*notes, readable_source(law.system.rates, law.input_names, definitions)])
    if is_plain and _are_whole(rates, field):
        return "\n".join([*notes, readable_source(rates, field.input_names)])

    def whole(t: Any, x: Any, u: Any) -> Any:
        rates = law_rates(law, Points(x[None], u[None]), t)
        return (rates if field.positivity is None else field.positivity(x[None], rates))[0]

    return "\n".join([*notes, numpy_source(whole, field.state_names, field.input_names)])


def _are_whole(rates: dict[str, Expression], field: "Field") -> bool:
    """A share that is too small to print may still be there."""
    names, centres = field.state_names + field.input_names, field.expansion.centres
    is_open = any(part.op == "opaque" for rate in rates.values() for part in rate.walk())
    if is_open or field.positivity is not None or len(set(names)) < len(names):
        return False
    values = dict(zip(names, np.asarray(centres.joined).T, strict=True))
    whole = np.asarray(field(centres.x, centres.u if field.input_names else None))
    return all(
        np.abs(evaluate(rate, values, np, float) - row).max() <= 1e-9 * np.abs(row).max()
        for rate, row in zip(rates.values(), whole.T, strict=True)
    )
