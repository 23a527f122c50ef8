"""Priors over vector fields."""

from .arrays import Features, Points, Scales, as_matrix, combine, sections
from .base import AbstractKernel, Product, Sum
from .polynomial import Polynomial
from .selected import SelectedTerms
from .stationary import RBF, Matern, Periodic
from .structure import ControlAffine, Projected
from .terms import AbstractTerms, Gated, Terms

__all__ = [
    "RBF",
    "AbstractKernel",
    "AbstractTerms",
    "ControlAffine",
    "Features",
    "Gated",
    "Matern",
    "Periodic",
    "Points",
    "Polynomial",
    "Product",
    "Projected",
    "Scales",
    "SelectedTerms",
    "Sum",
    "Terms",
    "as_matrix",
    "combine",
    "sections",
]
