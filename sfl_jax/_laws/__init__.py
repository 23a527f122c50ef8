"""Models whose weights enter in any way: stated equations, a user's code, and dense units."""

from .coded import Coded
from .network import Network
from .symbolic import Symbolic

__all__ = ["Coded", "Network", "Symbolic"]
