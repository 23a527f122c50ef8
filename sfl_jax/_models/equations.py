"""The symbolic part of a field, with the standard errors of its coefficients."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from .._kernels import AbstractKernel, AbstractTerms, DerivedTerms, Projected, Sum, lawful_part
from .._kernels.terms import term_values
from .._laws import Network, Symbolic
from .._numerics.compiling import cold_program
from .._numerics.trees import replace
from .._solvers.low_rank import LowRankPosterior
from .._symbolic import Equations, Expression, name, number
from .law_equations import law_equations
from .lawful_equations import potential_names, spelling

if TYPE_CHECKING:
    from .field import Field

_CANCELLED = 1e-6  # What rounding may leave of a sum of coefficients, in float32.
_KNOWN = Expression("opaque", value="known")
_columns = cold_program(lambda kernel, points: kernel.features(points, points).values[0])


class _Library(NamedTuple):
    """A summand of the kernel that has named terms.

    Attributes:
        weights: Of its features, one row for each output.
        index: Where each of those lies among the weights of the posterior, if it has them.
    """

    terms: AbstractTerms
    weights: np.ndarray
    index: np.ndarray | None


def equations(field: "Field", source: Callable[[], str]) -> Equations:
    """`source` writes the whole field as a NumPy function."""
    names = _distinct(field.state_names + field.input_names)
    if isinstance(field.law, Network | Symbolic):
        return law_equations(field, names, source)
    variables, centres = [name(each) for each in names], field.expansion.centres
    states = names[: len(field.state_names)]
    mixing = np.eye(len(states))
    if isinstance(field.kernel, Projected):
        mixing = np.asarray(field.kernel.matrix, float)
    rows: list[dict[Expression, float]] = [{} for _ in states]
    # How each coefficient depends on the weights of the posterior.
    gradients: list[dict[Expression, dict[int, float]]] = [{} for _ in states]

    probabilities: list[dict[Expression, float]] = [{} for _ in states]

    def add(direction: np.ndarray, term: Expression, value: float, index: int = -1) -> None:
        for row in np.flatnonzero(direction * value):
            part = float(direction[row] * value)
            rows[row][term] = rows[row].get(term, 0.0) + part
            if abs(rows[row][term]) < _CANCELLED * abs(part):
                del rows[row][term]
            if index >= 0:
                gradients[row].setdefault(term, {})[index] = direction[row]

    explained = np.zeros(centres.x.shape)
    if field.known is not None:
        explained += np.asarray(centres.evaluate(field.known))
        add(1.0 * np.any(explained != 0, axis=0), _KNOWN, 1.0)
    if field.baseline is not None:
        # A pull towards the data is half of a model whose other half is the kernel.
        pulls = field.report is not None and field.report.choice == "contracting"
        shown = ~(pulls & np.any(mixing != 0, axis=1))
        explained += shown * np.asarray(jax.device_get(field.baseline)(np.asarray(centres.x)))
        add(shown * np.asarray(field.baseline.offset), number(1), 1.0)
        for variable, column in zip(variables, np.asarray(field.baseline.matrix).T, strict=False):
            add(shown * column, variable, 1.0)
    lawful = lawful_part(field.kernel)
    in_rates = spelling(lawful, mixing, variables[: len(states)], variables[len(states) :], centres)
    potentials = potential_names(field.kernel, names)
    definitions = {key: number(0) for key in potentials}
    for library, weights, index in _libraries(field, mixing):
        deviations = np.broadcast_to(np.asarray(library.deviations()), weights.shape)
        chances = (
            np.asarray(library.probabilities) if isinstance(library, DerivedTerms) else 0 * weights
        )
        is_named = np.zeros(weights.shape, bool)
        for output, own in enumerate(weights):
            for k, named in enumerate(library.names(variables, output)):
                if named is None or not (deviations[output, k] or chances[output, k]):
                    continue
                size, place = (
                    named[0] * deviations[output, k],
                    -1 if index is None else index[output, k],
                )
                if output < len(potentials) and size * own[k]:
                    definitions[potentials[output]] += float(size * own[k]) * named[1]
                for term, direction in in_rates(output, named[1]).items():
                    is_named[output, k] = True
                    add(size * direction, term, own[k], int(place))
                    for row in np.flatnonzero(direction * chances[output, k]):
                        chance = max(probabilities[row].get(term, 0), float(chances[output, k]))
                        probabilities[row][term] = chance
        if lawful is None:
            values = np.asarray(term_values(library, centres))
            explained += (values @ (weights * deviations)[..., None])[..., 0].T @ mixing.T
        else:
            explained += np.asarray(_columns(lawful, centres)) @ (weights * is_named).ravel()

    errors: list[dict[Expression, float]] = [{} for _ in states]
    if (covariance := _covariance(field)) is not None:
        errors = [
            {term: _deviation(gradient.get(term, {}), covariance) for term in row if term != _KNOWN}
            for row, gradient in zip(rows, gradients, strict=True)
        ]
    result = Equations.of(
        dict(zip(states, rows, strict=True)),
        dict(zip(states, errors, strict=True)),
        dict(zip(states, _kernel_shares(field, explained), strict=True)),
        source,
        definitions,
        probabilities=dict(zip(states, probabilities, strict=True)),
    )
    for row in result.terms.values() if field.known is not None else ():
        row.pop(_KNOWN.value, None)
    return result


def _distinct(names: tuple[str, ...]) -> list[str]:
    return [
        f"{each}[{names[: k + 1].count(each)}]" if each in names[:k] else each
        for k, each in enumerate(names)
    ]


def _kernel_shares(field: "Field", explained: np.ndarray) -> list[float]:
    centres = field.expansion.centres
    free = replace(field, positivity=None)  # The limit near zero is no part of the kernel.
    total = np.asarray(free(centres.x, centres.u if field.input_names else None), float)
    left = np.linalg.norm(total - explained, axis=0)
    shares = left / np.maximum(np.linalg.norm(total, axis=0), 1e-300)
    return np.where(shares < 1e-4, 0.0, shares).tolist()  # Below that is rounding, in float32.


def _covariance(field: "Field") -> np.ndarray | None:
    """Of the weights: one block for all outputs, or one that each has or that all repeat."""
    if not (isinstance(field.posterior, LowRankPosterior) and field.expansion.of_features):
        return None
    precision = np.asarray(field.posterior.precision, float)
    unit = np.sqrt(np.diagonal(precision, axis1=1, axis2=2))[:, None]
    jitter = np.finfo(field.posterior.precision.dtype).eps * np.eye(precision.shape[1])
    return np.linalg.inv(precision / unit / unit.mT + jitter) / unit / unit.mT


def _deviation(gradient: dict[int, float], covariance: np.ndarray) -> float:
    group, index = np.divmod(np.array(list(gradient), int), covariance.shape[1])
    block = covariance[group[:, None] % len(covariance), index[:, None], index]
    slopes = np.array(list(gradient.values()))
    return float(np.sqrt(max(slopes @ (block * (group[:, None] == group)) @ slopes, 0)))


def _libraries(field: "Field", mixing: np.ndarray) -> Iterator[_Library]:
    expansion, kernel = field.expansion, field.kernel
    centres, coefficients = expansion.centres, np.asarray(expansion.coefficients, float)
    if (lawful := lawful_part(kernel)) is not None:
        terms: Any = lawful.law.kernel
        index = np.arange(terms.weights.size).reshape(terms.weights.shape)
        if not expansion.of_features:
            coefficients = coefficients.ravel() @ np.concatenate(_columns(lawful, centres))
        yield _Library(
            terms, coefficients.reshape(index.shape), index if expansion.of_features else None
        )
        return
    if not expansion.of_features and kernel.kind(centres) == "matrix":
        coefficients = coefficients.reshape(1, len(centres), -1)
    by_output = coefficients.swapaxes(1, 2).reshape(-1, coefficients.shape[1])
    if isinstance(kernel, Projected):
        kernel = kernel.kernel
        if not expansion.of_features:
            by_output = mixing.T @ by_output
    parts = list(_summands(kernel))
    if any(part.kind(centres) == "matrix" for part in parts):
        return
    start, index = 0, np.arange(by_output.size).reshape(by_output.shape)
    for part in parts:
        own = slice(start, start + part.feature_shapes(centres).values.shape[-1])
        if isinstance(part, AbstractTerms) and expansion.of_features:
            yield _Library(part, by_output[:, own], index[:, own])
        elif isinstance(part, AbstractTerms):
            weights = (by_output[:, None] @ np.asarray(part.weighted(centres)))[:, 0]
            yield _Library(part, weights, None)
        start = own.stop


def _summands(kernel: AbstractKernel) -> Iterator[AbstractKernel]:
    if isinstance(kernel, Sum):
        for part in kernel.parts:
            yield from _summands(part)
    else:
        yield kernel
