"""The objects of the error analysis, made computable.

They describe `solve` and `solve_flow`. None of them covers `fit` or `refine`. The operators, the
laws' norms and moments, and the source targets work under `jit`; the rest runs on the host.
"""

from .._windows.laws import DesignLaw, StepLaw, design_law, step_law
from .._windows.operators import aggregation, forcing, lift
from .bound import Bound
from .constants import FilterConstants, filter_constants
from .fixed_design import certificate
from .flows import LiftTerms, exact_flow, lift_terms
from .planner import Plan, plan
from .source import SourceTarget, schedule, source_target
from .spectrum import effective_dimension, estimate_source, regularised_observability
from .stability import ZeroStability, zero_stability
from .theorems import field_bound, flow_bound
from .truncation_error import Truncation, truncation

__all__ = [
    "Bound",
    "DesignLaw",
    "FilterConstants",
    "LiftTerms",
    "Plan",
    "SourceTarget",
    "StepLaw",
    "Truncation",
    "ZeroStability",
    "aggregation",
    "certificate",
    "design_law",
    "effective_dimension",
    "estimate_source",
    "exact_flow",
    "field_bound",
    "filter_constants",
    "flow_bound",
    "forcing",
    "lift",
    "lift_terms",
    "plan",
    "regularised_observability",
    "schedule",
    "source_target",
    "step_law",
    "truncation",
    "zero_stability",
]
