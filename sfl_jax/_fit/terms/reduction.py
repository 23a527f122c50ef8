"""Small dense problems that hold what the data says about one output, or about a few."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .subsets import inverse_factor
from .whitened import LinearMap


class Budget:
    """Counts work, so that a search ends after the same steps on any machine."""

    def __init__(self, work: float):
        self.left = work

    def spend(self, products: float) -> None:
        """One unit for a call, and more for its multiplications."""
        self.left -= 1 + products / 2e6


@dataclass(eq=False)
class Reduced:
    """`labels = Σ function @ maps[output] + unit noise`.

    Attributes:
        offset: What to add to a score, to compare it with those of the problem that this came from.
        paid: The forms of variables and terms that other outputs already have.
        images: Of terms that were already asked for.
        tried: The best equation of each form that has been fitted.
    """

    maps: dict[int, np.ndarray]
    labels: np.ndarray
    budget: Budget
    offset: float = 0.0
    paid: frozenset = frozenset()
    images: dict = field(default_factory=dict)
    tried: dict = field(default_factory=dict)

    def image(self, output: int, functions: np.ndarray) -> np.ndarray:
        self.budget.spend(functions.size * len(self.labels))
        return functions @ self.maps[output]

    def without(self, nuisance: np.ndarray) -> "Reduced":
        """With the standard normal weights of these rows integrated out."""
        root = inverse_factor(nuisance.T @ nuisance)
        maps = {output: (root @ each.T).T for output, each in self.maps.items()}
        offset = self.offset - 2 * np.log(root.diagonal()).sum()
        return Reduced(maps, root @ self.labels, self.budget, offset, self.paid)


class Nuisance(NamedTuple):
    """A Gaussian belief about an output's share of the labels: `mean + normals @ rows`."""

    mean: np.ndarray
    rows: np.ndarray


def reduced(
    whole: LinearMap, instruments: dict[int, np.ndarray], others: list[Nuisance], budget: Budget
) -> Reduced:
    """The labels' components along the images of `instruments`, with `others` integrated out.

    The true field leaves unit noise in any components. They lose no information about a function
    that the instruments span.
    """
    labels = whole.labels - sum(each.mean for each in others)
    images = np.vstack([whole.image(output, each) for output, each in instruments.items()])
    rows = np.vstack([images[:0], *(each.rows for each in others)])
    inverse = inverse_factor(rows @ rows.T)
    tests = images - (images @ rows.T @ inverse.T @ inverse) @ rows
    along = tests @ rows.T
    covariance = tests @ tests.T + along @ along.T
    unit = 1 / np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
    spectrum, axes = np.linalg.eigh(covariance * unit * unit[:, None])
    kept = spectrum > 1e-11 * spectrum[-1]
    tests = (axes[:, kept] * unit[:, None] / np.sqrt(spectrum[kept])).T @ tests
    # Stored by columns, a map takes half the time to multiply a few functions by.
    maps = {o: np.asfortranarray(x) for o, x in whole.pulled_back(list(instruments), tests).items()}
    return Reduced(maps, tests @ labels, budget)


def smooth_functions(w: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal rows that can follow any smooth function of the rows of `w`, coarsest first."""
    centred = w - w.mean(axis=1, keepdims=True)
    squares = np.sum(centred**2, axis=0)
    nearest, rows = squares + 1e-9, []
    while len(rows) < count and nearest.max() > 1e-12:
        centre = centred[:, nearest.argmax()]
        gaps = np.sum((centred - centre[:, None]) ** 2, axis=0)
        nearest = np.minimum(nearest, gaps)
        distance = np.sqrt(gaps / len(w))
        rows.append((1 + distance) * np.exp(-distance))
    return np.linalg.qr(np.vstack([np.ones_like(squares), centred, *rows]).T)[0].T
