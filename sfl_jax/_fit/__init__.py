"""`fit`: the host-side search that drives the compiled estimators."""

from .fit import fit

__all__ = ["fit"]
