"""A physical law as a linear map, from functions at probes to the field at the nodes.

Gradients are central differences between probes beside each node, and a symmetry is an average over
each node's images. So the search needs nothing but the values of terms, as it does without a law.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array, kron

from ..._kernels import (
    RBF,
    AbstractConstrained,
    ControlAffine,
    DerivedTerms,
    LawfulTerms,
    Points,
    Scales,
    lawful_part,
)
from ..._kernels.gradients import Gradients, potential_heights
from ..._kernels.symmetry import Symmetrised
from ..._numerics.compiling import cold_program
from ..._numerics.trees import replace
from .whitened import LinearMap

# In spreads. It errs by about 1e-5, which is below the least noise that the search assumes, and
# leaves screening in single precision enough digits.
_STEP = 5e-3

_coupling_at = cold_program(lambda coupling, points: coupling(points))


def takes_terms(kernel: Any) -> bool:
    """Whether it states a law, and leaves the functions inside that law open."""
    if not isinstance(kernel, AbstractConstrained) or kernel.is_sized:
        return False
    gain: Any = kernel.gain
    if gain is None:
        assert isinstance(kernel.drift, Symmetrised)
        assert isinstance(kernel.drift.kernel, ControlAffine)
        gain = kernel.drift.kernel.gain
    gain = gain.kernel if isinstance(gain, Gradients) else gain
    return isinstance(gain, RBF) and gain.coords is None


def law_of(kernel: Any) -> Any:
    return kernel.drift if (part := lawful_part(kernel)) is None else part.law


class Law(NamedTuple):
    """The outputs are the potentials, or the rates before averaging, and then the rows of `g u`.

    Attributes:
        amplitude: The typical size of each output.
        bound: How many outputs pass through the law.
        order: Of the derivative that it takes.
    """

    amplitude: np.ndarray
    bound: int
    order: int
    spread: np.ndarray

    @classmethod
    def of(cls, kernel: AbstractConstrained, scales: Scales) -> "Law":
        law, states = law_of(kernel), scales.states
        spread, amplitude = scales.spread[:states], scales.amplitude
        if has_gradients := isinstance(law, Gradients):
            own = np.ravel(potential_heights(law.coupling, scales.sample, spread, amplitude))
        else:
            own = amplitude
        has_free_gain = len(scales.spread) > states and isinstance(kernel.gain, RBF)
        every = np.append(own, amplitude) if has_free_gain else own
        return cls(np.asarray(every, float), len(own), int(has_gradients), spread)

    @property
    def has_free_gain(self) -> bool:
        return len(self.amplitude) > self.bound

    def holding(self, kernel: Any, terms: DerivedTerms, inputs: int) -> AbstractConstrained:
        """`kernel`, with these terms in place of its functions."""
        law = replace(law_of(kernel), kernel=terms)
        if not self.order and self.has_free_gain:
            law = replace(law, on_inputs=np.tile(np.eye(inputs), (len(law.on_states), 1, 1)))
        return replace(kernel, drift=LawfulTerms(law, self.bound), gain=None)

    def probed(self, kernel: Any, nodes: Points, whole: LinearMap) -> tuple[Points, LinearMap]:
        """The probes, and `whole` as a map from each output's values there."""
        law, x, u = law_of(kernel), np.asarray(nodes.x, float), np.asarray(nodes.u, float)
        # At zero input a term with an input has no image, and in `g(x, u) - g(x, 0)` no other has.
        inner, states = 0 * u if self.has_free_gain else u, x.shape[1]
        if self.order:
            steps = _STEP * np.diag(self.spread)
            probes = [(x + step, inner) for step in (*steps, *-steps)]
            slopes = np.asarray(_coupling_at(law.coupling, nodes), float)
            slopes = slopes / (2 * _STEP * self.spread[:, None, None, None])
            weights = np.concatenate([slopes, -slopes])
        else:
            pairs = zip(np.asarray(law.on_states), np.asarray(law.on_inputs), strict=True)
            probes = [(x @ q.T, inner if self.has_free_gain else u @ s.T) for q, s in pairs]
            weights = np.asarray(law.inverses, float).mT[:, :, None] / len(probes)
        every = np.zeros((len(probes) + 2 * self.has_free_gain, len(self.amplitude), *x.shape))
        every[: len(probes), : self.bound] = weights
        if self.has_free_gain:
            probes += [(x, u), (x, inner)]
            every[-2:, self.bound :] = np.multiply.outer([1, -1], np.eye(states))[:, :, None]
        forcing = kron(whole.forcing, eye_array(states), format="csr")
        each = [forcing @ _gathering(a * every[:, o]) for o, a in enumerate(self.amplitude)]
        return Points(*map(np.vstack, zip(*probes, strict=True))), whole._replace(by_output=each)

    def gradient(self, potential: np.ndarray, nodes: int) -> np.ndarray:
        """At the nodes, from the first output's values at the probes."""
        ahead, behind = potential[: 2 * len(self.spread) * nodes].reshape(2, -1, nodes)
        return self.amplitude[0] * (ahead - behind) / (2 * _STEP * self.spread[:, None])


def _gathering(weights: np.ndarray) -> Any:
    """From the values at each copy of the nodes, to every state's rate at each node."""
    copies, nodes, states = weights.shape
    copy, node, state = np.nonzero(weights)
    places = node * states + state, copy * nodes + node
    return csr_array((weights[copy, node, state], places), (nodes * states, copies * nodes))
