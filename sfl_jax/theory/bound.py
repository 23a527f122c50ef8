"""What every bound returns."""

import math

import equinox as eqx

from .dense import require_between

LINEAR_ONLY = (
    "The kernel and filter were fixed before the data was seen, and the estimate is one exact "
    "linear solve: `fit` and `refine` are not covered."
)
SMOOTH = "Across each window the state has p + 1 derivatives, within the bound that gave `defect`."


class Bound(eqx.Module):
    """`error ≤ value`, with probability at least `confidence` if the assumptions hold.

    All terms are root mean squares, in the units of `dx/dt`. It prints as a short report.

    Attributes:
        subject: Which error is bounded.
        regularisation: What the filter smooths away.
        noise: What the noise in the labels adds.
        bias: What the step size adds. More samples do not remove it.
        constants: Every number that went in.
        estimated: The names of those that came from the data. They void the guarantee if wrong.
    """

    subject: str
    regularisation: float
    noise: float
    bias: float
    confidence: float
    constants: dict[str, float]
    estimated: tuple[str, ...]
    assumptions: tuple[str, ...]

    @property
    def statistical(self) -> float:
        """The part that falls with more samples."""
        return self.regularisation + self.noise

    @property
    def value(self) -> float:
        return self.statistical + self.bias

    def __str__(self) -> str:
        constants = (
            f"  {name} = {value:.4g}" + (" (estimated)" if name in self.estimated else "")
            for name, value in self.constants.items()
        )
        return "\n".join(
            [
                f"With probability at least {self.confidence:g}, {self.subject} is at most",
                f"  {self.value:.4g} = statistical {self.statistical:.4g} + bias {self.bias:.4g}",
                "Constants:",
                *constants,
                "Assumptions:",
                *(f"  - {assumption}" for assumption in self.assumptions),
            ]
        )


def log_odds(confidence: float) -> float:
    """`log(1 / eta)`, where `eta` is the chance of failure."""
    return -math.log1p(-require_between(confidence, "confidence", 0, 1))


def require_size(value: float | None, name: str) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise ValueError(f"`{name}` must be finite and at least 0, got {value}.")


def omitted(**constants: object) -> tuple[str, ...]:
    """The names of the constants that the caller left to be estimated."""
    return tuple(name for name, value in constants.items() if value is None)
