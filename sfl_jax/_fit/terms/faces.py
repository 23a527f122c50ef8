"""What `positive=True` says of an equation: a state that has reached zero does not fall."""

from dataclasses import replace

import numpy as np

from .variables import Table, Terms, substituted, variables_of

# As odds it is one in 20,000. Data that clearly needs such terms, as for a fixed harvest, has them.
_CROSSING_COST = 20.0
_NODES = 32
_SLIGHT = 0.02  # Of the rate's amplitude.


def faces_of(table: Table, states: dict[int, int]) -> dict[int, Table]:
    """For each output that is the rate of a positive state, a few nodes with that state at zero."""
    some, faces = np.linspace(0, table.w.shape[1] - 1, _NODES).astype(int), {}
    for output, state in states.items():
        w = table.w[:, some].copy()
        w[list(states.values())] = np.maximum(w[list(states.values())], 0)
        w[state] = 0
        faces[output] = Table(w, table.unit, table.positive, table.nonlinear, table.degree)
    return faces


def crossing(terms: Terms, coefficients: np.ndarray, table: Table) -> Terms:
    """In the rows that would take their state below zero, the terms that pull it there."""
    found = []
    for output, face in table.faces.items():
        if not (own := [k for k, term in enumerate(terms) if term.output == output]):
            continue
        row = [terms[k] for k in own]
        moved = {each: replace(each, table=face) for each in variables_of(row)}
        values = np.array([term.values(face) for term in substituted(row, moved)])
        values *= coefficients[own, None]
        if np.minimum(values.sum(axis=0), 0).mean() < -_SLIGHT:
            found += [term for term, x in zip(row, values, strict=True) if x.sum() < 0]
    return tuple(found)


def crossing_cost(terms: Terms, coefficients: np.ndarray, table: Table) -> float:
    return _CROSSING_COST * len({term.output for term in crossing(terms, coefficients, table)})
