"""Which entries of a learned `R` go with an energy that is made of terms."""

from typing import NamedTuple

import numpy as np

from ..._kernels import Points, PortHamiltonian
from ..._kernels.hamiltonian import are_positions, exchange_at, with_diagonal_damping
from .laws import Law
from .projection import Equation
from .subsets import Search, ignored, ignoring
from .variables import TERM_DEVIATION, Table
from .whitened import LinearMap

# Of an entry. Friction on a momentum is expected, and anything else is not.
_FRICTION_COST, _ODD_COST = 1.0, 8.0


class Damping(NamedTuple):
    """Attributes:
    whole: The map from the probes, for `R` as `kernel` has it.
    """

    kernel: PortHamiltonian
    law: Law
    table: Table
    whole: LinearMap
    nodes: Points

    def left_open(self, rough: Equation) -> LinearMap:
        """With the error in `R` integrated out, or false terms of the energy would make up for it.

        An entry where `J` has one is left out: with the gradient held, it could replace a force.
        """
        rows, (i, j) = self._columns(rough)[0], np.tril_indices(len(self.law.spread))
        is_open = ~exchange_at(self.kernel, self.nodes)[:, i, j].any(axis=0)
        return self.whole._replace(ignored=ignoring(rows[is_open]))

    def selected(self, equation: Equation) -> tuple[PortHamiltonian, float]:
        """With the entries that the data needs, or all if it needs one off the diagonal."""
        (rows, sizes), (i, j) = self._columns(equation), np.tril_indices(len(self.law.spread))
        labels = self.whole.labels + (np.asarray(self.kernel.R, float)[i, j] / sizes) @ rows
        changes = [rows[:0]]
        for term, coefficient in zip(equation.terms, equation.coefficients, strict=True):
            values = term.values(self.table)
            own = [each.slopes * term.values(self.table, k) for k, each in enumerate(term.derived)]
            images = self.whole.image(term.output, np.vstack([values, *own]))
            labels -= coefficient * images[0]
            changes.append(images * TERM_DEVIATION / np.sqrt(np.mean(values**2)))
        axes = ignoring(np.vstack(changes))
        is_friction = (i == j) & ~are_positions(exchange_at(self.kernel, self.nodes))[i]
        costs = np.where(is_friction, _FRICTION_COST, _ODD_COST)
        search = Search(ignored(rows, axes), ignored(labels, axes), costs, 0 * i, len(i))
        best = search.best_of([frozenset(np.flatnonzero(is_friction).tolist()), frozenset()])
        chosen, diagonal = sorted(best), np.zeros(len(self.law.spread))
        if np.any(i[chosen] != j[chosen]):
            return self.kernel, float(costs.sum())
        diagonal[i[chosen]] = np.maximum(search.weights(best) * sizes[chosen], 0)
        return with_diagonal_damping(self.kernel, diagonal), float(costs[chosen].sum())

    def _columns(self, equation: Equation) -> tuple[np.ndarray, np.ndarray]:
        """The image of each entry of the lower triangle, times its prior deviation; and those."""
        pairs = zip(equation.coefficients, equation.terms, strict=True)
        terms = (c * term.values(self.table) for c, term in pairs if term.output == 0)
        slopes = self.law.gradient(np.sum([0 * self.table.w[0], *terms], axis=0), len(self.nodes))
        plain = self.whole._replace(by_output=None, mixing=np.eye(len(slopes)))
        images = np.array([-plain.image(row, slopes) for row in range(len(slopes))])
        # An entry of its prior size would move its states as fast as the data does.
        roots = np.sqrt(self.whole.mixing.diagonal() * self.law.spread / self.law.amplitude[0])
        i, j = np.tril_indices(len(slopes))
        sizes = roots[i] * roots[j]
        return (images[i, j] + (i != j)[:, None] * images[j, i]) * sizes[:, None], sizes
