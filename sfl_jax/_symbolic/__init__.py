"""Equations as data. Their text is parsed and interpreted here, and is never run as Python."""

from .equations import Equations
from .expression import Expression, call, evaluate, name, number, total
from .ode import ODE, Parameter
from .printing import as_numpy, as_sympy, as_text, quoted
from .system import System, parse_system

__all__ = [
    "ODE",
    "Equations",
    "Expression",
    "Parameter",
    "System",
    "as_numpy",
    "as_sympy",
    "as_text",
    "call",
    "evaluate",
    "name",
    "number",
    "parse_system",
    "quoted",
    "total",
]
