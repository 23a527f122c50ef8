"""The public names."""

from . import plot, reference, theory
from ._data import Trajectories
from ._engine.refine import refine
from ._engine.smooth import neg_log_likelihood, smooth
from ._filters import (
    AbstractFilter,
    GradientFlow,
    IteratedTikhonov,
    Landweber,
    NuMethod,
    SpectralCutoff,
    Tikhonov,
)
from ._fit import fit
from ._io.storage import load, save
from ._io.tables import read_table
from ._kernels import (
    RBF,
    AbstractKernel,
    ControlAffine,
    CurlFree,
    DivergenceFree,
    Equivariant,
    Features,
    Matern,
    Periodic,
    Points,
    Polynomial,
    PortHamiltonian,
    Projected,
    Scales,
    Terms,
)
from ._models import Field, Report, Rollout
from ._models.design import design_input
from ._models.forecast import Forecast
from ._models.parameters import Parameters
from ._models.score import Score
from ._numerics.trees import fixed, trainable
from ._regression import (
    FilterPath,
    gcv,
    gram,
    neg_log_evidence,
    solve,
    solve_path,
)
from ._regression.flow import Flow, solve_flow
from ._regression.project import project
from ._solvers import AbstractSolver, Exact, Iterative, LowRank, Noise, Penalty
from ._stencils import (
    BDF,
    AbstractStencil,
    AdamsBashforth,
    AdamsMoulton,
    CentredAdams,
    SavitzkyGolay,
)
from ._symbolic import ODE, Parameter
from ._windows import Windows, make_windows, residual
from ._windows.observability import observability

__all__ = [
    "BDF",
    "ODE",
    "RBF",
    "AbstractFilter",
    "AbstractKernel",
    "AbstractSolver",
    "AbstractStencil",
    "AdamsBashforth",
    "AdamsMoulton",
    "CentredAdams",
    "ControlAffine",
    "CurlFree",
    "DivergenceFree",
    "Equivariant",
    "Exact",
    "Features",
    "Field",
    "FilterPath",
    "Flow",
    "Forecast",
    "GradientFlow",
    "IteratedTikhonov",
    "Iterative",
    "Landweber",
    "LowRank",
    "Matern",
    "Noise",
    "NuMethod",
    "Parameter",
    "Parameters",
    "Penalty",
    "Periodic",
    "Points",
    "Polynomial",
    "PortHamiltonian",
    "Projected",
    "Report",
    "Rollout",
    "SavitzkyGolay",
    "Scales",
    "Score",
    "SpectralCutoff",
    "Terms",
    "Tikhonov",
    "Trajectories",
    "Windows",
    "design_input",
    "fit",
    "fixed",
    "gcv",
    "gram",
    "load",
    "make_windows",
    "neg_log_evidence",
    "neg_log_likelihood",
    "observability",
    "plot",
    "project",
    "read_table",
    "reference",
    "refine",
    "residual",
    "save",
    "smooth",
    "solve",
    "solve_flow",
    "solve_path",
    "theory",
    "trainable",
]
