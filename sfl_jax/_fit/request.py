"""What a call of `fit` asks for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._data import Trajectories
from .._filters import AbstractFilter
from .._kernels import AbstractKernel
from .._solvers import AbstractSolver, Noise
from .._stencils import AbstractStencil

STRUCTURE = (
    "known",
    "learn",
    "conserve",
    "kernel",
    "penalty",
    "stencil",
    "filter",
    "noise",
    "solver",
)


class Request(NamedTuple):
    """The arguments of `fit`, and its surroundings.

    Attributes:
        narrow: Whether the caller has x64 off.
        announce: Takes the name of each stage, and `tick` is called for each compiled step.
    """

    data: Trajectories
    order: int
    hidden: int
    known: Callable[..., Any] | None
    learn: Sequence[int] | None
    conserve: Any
    positive: bool
    affine: bool
    equation: bool
    kernel: AbstractKernel | None
    penalty: Any
    stencil: AbstractStencil | None
    filter: AbstractFilter | None
    noise: Noise | None
    solver: AbstractSolver | None
    mesh: Any
    narrow: bool
    announce: Callable[[str], Any]
    tick: Callable[[], Any]

    @property
    def states(self) -> int:
        return self.order * self.data.xs.shape[-1] + self.hidden

    @property
    def is_open(self) -> bool:
        """Whether nothing is stated that only a kernel model could honour."""
        return all(getattr(self, name) is None for name in STRUCTURE)
