"""Estimated parameters, with their uncertainty."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from .._numerics.trees import Stored, as_dtype
from .._shooting.law import values_of
from .._shooting.tracking import Habits
from .following import law_of

if TYPE_CHECKING:
    from .field import Field

NORMAL_95 = 1.959964


class Estimate(eqx.Module):
    """What shooting found, beside the values that the model itself holds.

    Attributes:
        root: Times its transpose, the covariance in the coordinates of `habits.space`.
        bounds: Of the named parameters' 95% intervals, in those coordinates.
        groups: Parameters with the same number above zero cannot be told apart.
        shifts: Each training run's shift of the parameters that differ by run.
        run_spread: The standard deviation of those shifts.
    """

    habits: Habits
    root: Float[Stored, "p p"]
    bounds: Float[Stored, "2 named"]
    is_profiled: Bool[Stored, " named"]
    groups: Int[Stored, " named"]
    shifts: Float[Stored, "runs per_run"]
    run_spread: Float[Stored, " per_run"]
    names: tuple[str, ...] = eqx.field(static=True)


class Estimated(NamedTuple):
    """One parameter.

    Attributes:
        std: Its standard error; infinite if the data does not determine it.
        low: With `high`, a 95% interval.
        is_profiled: Whether that is from the profile likelihood, as it is not near a parabola.
        runs: If it differs by run, its value in each training run. `value` is then their centre.
        spread: Their standard deviation; for a positive parameter, that of their logarithms.
    """

    value: float
    std: float
    low: float
    high: float
    is_profiled: bool = False
    runs: np.ndarray | None = None
    spread: float | None = None


class Parameters(Mapping[str, Estimated]):
    """The estimates by name. It prints as a table.

    Attributes:
        correlation: In the order of the names; `None` for a discovered equation's coefficients.
        unidentified: Each group of parameters that the data cannot separate.
    """

    def __init__(
        self,
        estimates: dict[str, Estimated],
        correlation: np.ndarray | None,
        unidentified: list[tuple[str, ...]],
    ):
        self._estimates, self.correlation, self.unidentified = estimates, correlation, unidentified

    @classmethod
    def of(cls, estimate: Estimate, values: np.ndarray) -> "Parameters":
        space, named = estimate.habits.space, len(estimate.names)
        root, point = np.asarray(estimate.root, float)[:named], space.coordinates(values)

        def natural(named_point: np.ndarray) -> np.ndarray:
            return np.asarray(space.natural(np.append(named_point, point[named:])), float)[:named]

        deviations, groups = np.linalg.norm(root, axis=1), np.asarray(estimate.groups)
        slopes = np.where(space.is_log, values, space.size)[:named]
        errors = np.where(groups > 0, np.inf, slopes * deviations)
        columns = values[:named], errors, *map(natural, estimate.bounds), estimate.is_profiled
        rows = [
            Estimated(*row) for row in zip(*(np.asarray(c).tolist() for c in columns), strict=True)
        ]
        per_run = zip(estimate.habits.per_run, np.asarray(estimate.shifts).T, strict=True)
        for number, (k, shifts) in enumerate(per_run if named else ()):
            runs = [natural(point[:named] + shift * (np.arange(named) == k))[k] for shift in shifts]
            spread = estimate.run_spread[number] * (1 if space.is_log[k] else space.size[k])
            rows[k] = rows[k]._replace(runs=np.array(runs), spread=float(spread))
        unit = root / np.where(deviations > 0, deviations, 1)[:, None]
        members = (np.flatnonzero(groups == group) for group in np.unique(groups[groups > 0]))
        unidentified = [tuple(estimate.names[k] for k in group) for group in members]
        return cls(dict(zip(estimate.names, rows, strict=True)), unit @ unit.T, unidentified)

    def __getitem__(self, name: str) -> Estimated:
        if name not in self._estimates:
            raise KeyError(f"{name!r} was not estimated. The parameters are {list(self)}.")
        return self._estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    def __repr__(self) -> str:
        if not self:
            return "This model has no named parameters."
        width = max(10, *(len(name) + 1 for name in self))
        lines = [f"{'parameter':<{width}}{'value':>12}{'std. error':>12}    95% interval"]
        for name, one in self.items():
            notes = ["profile"] * one.is_profiled
            if one.runs is not None:
                notes.append(f"runs from {one.runs.min():.3g} to {one.runs.max():.3g}")
            interval = f"{one.low:.5g} to {one.high:.5g}" + f" ({'; '.join(notes)})" * bool(notes)
            lines.append(f"{name:<{width}}{one.value:>12.5g}{one.std:>12.2g}    {interval}")
        for group in self.unidentified:
            what = "cannot separate" if len(group) > 1 else "does not determine"
            lines.append(f"The data {what} {', '.join(group)}. Fix one, or measure more.")
        return "\n".join(lines)


def parameters_of(field: "Field") -> Parameters:
    if field.estimate is not None and field.estimate.names:
        values = values_of(law_of(field, len(field.state_names))).astype(float)
        return Parameters.of(as_dtype(jax.device_get(field.estimate), float), values)
    equations, rows = field.equations(), {}
    for state, errors in equations.errors.items():
        for term, std in errors.items():
            value, reach = equations.terms[state][term], NORMAL_95 * std
            rows[f"{state}: {term}"] = Estimated(value, std, value - reach, value + reach)
    return Parameters(rows, None, [])
