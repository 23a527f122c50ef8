"""What a term adds to each rate, when it is part of a potential or is averaged over a group."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._kernels import CurlFree, LawfulTerms, Points, PortHamiltonian, lawful_part
from .._kernels.gradients import Gradients
from .._symbolic import Expression, total
from .._symbolic.algebra import Expanded, added, derivative, expanded, scaled, terms_of

# From an output and one of its terms, to terms of the rates with their factor in each.
Spelling = Callable[[int, Expression], dict[Expression, np.ndarray]]


def potential_names(kernel: Any, taken: Sequence[str]) -> list[str]:
    if (part := lawful_part(kernel)) is None or not isinstance(part.law, Gradients):
        return []
    stem = {PortHamiltonian: "H", CurlFree: "phi"}.get(type(kernel), "psi")
    while any(each.rstrip("0123456789") == stem for each in taken):
        stem += "_"
    return [stem] if part.bound == 1 else [f"{stem}{k}" for k in range(part.bound)]


def spelling(
    part: LawfulTerms | None,
    mixing: np.ndarray,
    states: Sequence[Expression],
    inputs: Sequence[Expression],
    centres: Points,
) -> Spelling:
    if part is None:
        return lambda output, term: {term: mixing[:, output]}
    law = part.law
    matrices = np.asarray(
        law.coupling(centres) if isinstance(law, Gradients) else law.inverses, float
    )

    def in_rates(output: int, term: Expression) -> dict[Expression, np.ndarray]:
        if output >= part.bound:
            return {term: mixing[:, output - part.bound]}
        if not isinstance(law, Gradients):
            moves = zip(np.asarray(law.on_states), np.asarray(law.on_inputs), strict=True)
            images = [term.substituted(_moved(states, q) | _moved(inputs, s)) for q, s in moves]
            return _gathered(list(map(expanded, images)), matrices[:, :, output] / len(images))
        if np.ptp(matrices, axis=2).any():  # `J` or `R` is the user's code, which has no text.
            return {}
        return _gathered([derivative(expanded(term), x) for x in states], matrices[:, output, 0])

    return in_rates


def _cleaned(matrix: np.ndarray) -> np.ndarray:
    """Without what rounding leaves of a zero, such as the cosine of a right angle."""
    return np.where(np.abs(matrix) < 1e-15 * np.abs(matrix).max(initial=0), 0, matrix)


def _moved(variables: Sequence[Expression], matrix: np.ndarray) -> dict[str, Expression]:
    rows = _cleaned(matrix).tolist()
    return {
        each.value: total(c * other for c, other in zip(row, variables, strict=True))
        for each, row in zip(variables, rows, strict=True)
    }


def _gathered(parts: list[Expanded], factors: np.ndarray) -> dict[Expression, np.ndarray]:
    """Rate `i` is the sum over `k` of `factors[k, i] * parts[k]`."""
    found: dict[Expression, np.ndarray] = {}
    for row, own in enumerate(_cleaned(factors).T.tolist()):
        for term, value in terms_of(added(map(scaled, parts, own))).items():
            found.setdefault(term, np.zeros(factors.shape[1]))[row] = value
    return found
