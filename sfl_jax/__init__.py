"""Learn dx/dt = f(x) + g(x)u from noisy, irregularly sampled trajectories."""

from . import reference
from ._data import Trajectories
from ._estimators import FilterPath, gcv, neg_log_evidence, refine, smooth, solve, solve_path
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
from ._kernels import (
    RBF,
    AbstractKernel,
    ControlAffine,
    Matern,
    Periodic,
    Points,
    Polynomial,
    Projected,
    Terms,
)
from ._models import Field, Report, Rollout
from ._numerics.trees import trainable
from ._solvers import AbstractSolver, Exact, LowRank, Noise
from ._stencils import (
    BDF,
    AbstractStencil,
    AdamsBashforth,
    AdamsMoulton,
    CentredAdams,
    SavitzkyGolay,
)
from ._windows import Windows, make_windows, residual

__all__ = [
    "BDF",
    "RBF",
    "AbstractFilter",
    "AbstractKernel",
    "AbstractSolver",
    "AbstractStencil",
    "AdamsBashforth",
    "AdamsMoulton",
    "CentredAdams",
    "ControlAffine",
    "Exact",
    "Field",
    "FilterPath",
    "GradientFlow",
    "IteratedTikhonov",
    "Landweber",
    "LowRank",
    "Matern",
    "Noise",
    "NuMethod",
    "Periodic",
    "Points",
    "Polynomial",
    "Projected",
    "Report",
    "Rollout",
    "SavitzkyGolay",
    "SpectralCutoff",
    "Terms",
    "Tikhonov",
    "Trajectories",
    "Windows",
    "fit",
    "gcv",
    "make_windows",
    "neg_log_evidence",
    "reference",
    "refine",
    "residual",
    "smooth",
    "solve",
    "solve_path",
    "trainable",
]
