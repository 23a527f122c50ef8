"""The kernel and the fixed part of the field that the arguments of `fit` ask for."""

import math
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from scipy.linalg import qr

from .._kernels import (
    RBF,
    AbstractKernel,
    ControlAffine,
    DerivedTerms,
    Points,
    Polynomial,
    Projected,
    Scales,
    Sum,
    Terms,
)
from .._kernels.structure import output_amplitudes
from .._models import Baseline
from .._numerics.trees import replace
from .recording import Recording
from .terms.laws import Law, takes_terms
from .terms.library import DefaultLibrary, ListedLibrary

# Refinement solves for all outputs at once, so this bounds centres times outputs.
_MOST_WEIGHTS = 400
_MOST_MONOMIALS = 21


class Prior(NamedTuple):
    """The field is `baseline + known + directions @ learned`.

    Attributes:
        amplitude: The typical size of each learned output.
        library: Where the sparse search looks; `None` if the kernel has no terms to select.
        no_terms: An empty selection from the default library; `None` with the user's kernel.
        units: Of the outputs, if the states are too many to couple. There is then one output for
            each state, and they share the smooth kernel.
    """

    kernel: AbstractKernel
    baseline: Baseline
    directions: np.ndarray
    amplitude: np.ndarray
    library: DefaultLibrary | ListedLibrary | None
    no_terms: DerivedTerms | None
    is_projected: bool
    rank: int
    units: np.ndarray | None
    must_be_equation: bool = False

    def inner(self, kernel: Any) -> Any:
        """A candidate's kernel before its projection on `directions`."""
        return kernel.kernel if self.is_projected else kernel

    def with_inner(self, inner: AbstractKernel) -> AbstractKernel:
        return replace(self.kernel, kernel=inner) if self.is_projected else inner

    def kept_positive(self, measured: int) -> "Prior":
        """With a search that avoids equations which would take a measured state below zero."""
        if self.no_terms is None or not isinstance(self.library, DefaultLibrary):
            return self
        rows = enumerate(self.directions[:measured])
        own = ((int(x.argmax()), k) for k, x in rows if np.count_nonzero(x) == 1 and x.max() == 1)
        return self._replace(library=self.library._replace(positive=tuple(own)))

    def weight_count(self, points: Points) -> int:
        """That each equation involves."""
        centres = points[np.zeros(self.rank, int)]
        _, _, coupled, size = self.kernel.feature_shapes(centres).values.shape
        size += 0 if self.no_terms is None else self.no_terms.weights.shape[1]
        return size * (len(self.amplitude) if coupled == 1 and self.units is None else 1)


def make_prior(
    recording: Recording,
    kernel: AbstractKernel | None,
    order: int,
    learn: Any,
    invariants: np.ndarray,
    coupled: bool,
) -> Prior:
    states, measured = len(recording.spread), recording.measured
    derived = (order - 1) * measured  # These rows' rates are the next states.
    shift = np.eye(states, k=measured) * (np.arange(states) < derived)[:, None]
    rows = np.arange(derived, states) if learn is None else _rows(learn, derived, states)
    directions = _directions(rows, invariants, recording.scales.amplitude)
    scales, units = recording.scales, None if coupled else recording.scales.amplitude
    if units is not None:  # Every row is learned, and then projected on what is allowed.
        unitless = directions / units[:, None]
        projector = unitless @ np.linalg.pinv(unitless)
        directions = units[:, None] * np.where(np.abs(projector) < 1e-12, 0, projector)
    outputs = directions.shape[1]
    is_projected = outputs < states or not coupled

    inner = kernel
    if inner is None:
        inner = _smooth_kernel(scales)
    elif is_projected and inner.kind(scales.sample) == "matrix":
        # Such a kernel fixes every row of the field, so its result is projected instead.
        directions = directions @ np.linalg.pinv(directions)
    whole = Projected(inner, directions) if is_projected else inner
    if coupled:
        amplitude, whole = output_amplitudes(directions, scales.amplitude), whole.scaled_to(scales)
    else:
        amplitude = np.ones(outputs)
        unit = scales.with_amplitude(amplitude if isinstance(inner, Terms) else 1.0)
        whole = replace(whole, kernel=inner.scaled_to(unit))
    whole = jax.device_get(whole)
    whole.check_outputs(scales.sample)
    inner = whole.kernel if is_projected else whole  # pyright: ignore[reportAttributeAccessIssue]

    library = DefaultLibrary(scales, outputs) if kernel is None else None
    if isinstance(inner, Terms):
        library = ListedLibrary(inner)
    if takes_terms(kernel) and not is_projected:
        law = Law.of(cast(Any, inner), scales)
        library = DefaultLibrary(scales._replace(affine=True), len(law.amplitude), law)
    variables = states if scales.affine else len(scales.spread)
    columns = (outputs if coupled else 4) * (1 + len(scales.spread) - variables)
    return Prior(
        kernel=whole,
        baseline=Baseline(shift, np.zeros(states)),
        directions=directions,
        amplitude=amplitude,
        library=library,
        no_terms=library.empty()
        if isinstance(library, DefaultLibrary) and kernel is None
        else None,
        is_projected=is_projected,
        rank=max(min(32 * variables, 160, _MOST_WEIGHTS // columns), 32),
        units=units,
    )


def _smooth_kernel(scales: Scales) -> AbstractKernel:
    has_gain = scales.affine and len(scales.spread) > scales.states
    variables = scales.states if has_gain else len(scales.spread)
    higher = [d for d in (2, 3) if math.comb(variables + d, d) <= _MOST_MONOMIALS]
    drift = Sum((RBF(), *map(Polynomial, [1, *higher])))
    return ControlAffine(drift, RBF() + Polynomial(1)) if has_gain else drift


def _rows(learn: Any, first: int, states: int) -> np.ndarray:
    rows = np.unique(np.asarray(learn))
    if rows.size == 0 or rows.dtype.kind not in "iu" or rows[0] < first or rows[-1] >= states:
        raise ValueError(
            f"`learn` must list rows of the field from {first} to {states - 1}, got {learn!r}."
        )
    return rows


def _directions(rows: np.ndarray, invariants: np.ndarray, amplitude: np.ndarray) -> np.ndarray:
    """Columns that span the allowed fields. Each leads with one row, which keeps terms sparse."""
    basis = np.eye(len(amplitude))[:, rows]
    if not len(invariants):
        return basis
    scaled = (invariants * amplitude)[:, rows]
    triangle, order = cast(Any, qr(scaled, mode="r", pivoting=True))
    rank = int(np.sum(np.abs(np.diag(triangle)) > 1e-10 * np.abs(invariants * amplitude).max()))
    if rank == len(rows):
        raise ValueError("`conserve` leaves nothing to learn: it fixes every learned row.")
    tied, free = order[:rank], np.sort(order[rank:])
    restricted = invariants[:, rows]
    balance = np.linalg.lstsq(restricted[:, tied], restricted[:, free])[0]
    return basis[:, free] - basis[:, tied] @ np.where(np.abs(balance) < 1e-14, 0, balance)
