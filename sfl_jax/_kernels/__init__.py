"""Priors over vector fields."""

from .arrays import Features, Points, Scales, Weights, as_matrix, combine, sections
from .base import AbstractKernel, Product, Sum
from .constrained import AbstractConstrained, check_laws
from .derived import DerivedTerms
from .draws import Normals, beyond_centres, normals_from
from .gradients import CurlFree, DivergenceFree
from .hamiltonian import PortHamiltonian, energy_kernel, has_energy
from .lawful import LawfulTerms, has_remainder, lawful_part, terms_of, with_terms
from .polynomial import Polynomial
from .selected import SelectedTerms
from .stationary import RBF, Matern, Periodic
from .structure import ControlAffine, Projected
from .symmetry import Equivariant
from .terms import AbstractTerms, Gated, Terms

__all__ = [
    "RBF",
    "AbstractConstrained",
    "AbstractKernel",
    "AbstractTerms",
    "ControlAffine",
    "CurlFree",
    "DerivedTerms",
    "DivergenceFree",
    "Equivariant",
    "Features",
    "Gated",
    "LawfulTerms",
    "Matern",
    "Normals",
    "Periodic",
    "Points",
    "Polynomial",
    "PortHamiltonian",
    "Product",
    "Projected",
    "Scales",
    "SelectedTerms",
    "Sum",
    "Terms",
    "Weights",
    "as_matrix",
    "beyond_centres",
    "check_laws",
    "combine",
    "energy_kernel",
    "has_energy",
    "has_remainder",
    "lawful_part",
    "normals_from",
    "sections",
    "terms_of",
    "with_terms",
]
