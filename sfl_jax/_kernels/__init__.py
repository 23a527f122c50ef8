"""Priors over vector fields."""

from .arrays import Features, Points, Scales, as_matrix, combine, sections
from .base import AbstractKernel, Product, Sum
from .polynomial import Polynomial
from .stationary import RBF, Matern, Periodic
from .structure import ControlAffine, Projected

__all__ = [
    "RBF",
    "AbstractKernel",
    "ControlAffine",
    "Features",
    "Matern",
    "Periodic",
    "Points",
    "Polynomial",
    "Product",
    "Projected",
    "Scales",
    "Sum",
    "as_matrix",
    "combine",
    "sections",
]
