"""Which terms explain a candidate's linearised problem best."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._kernels import AbstractKernel, Gated, Points, Sum, terms_of, with_terms
from ..._kernels.hamiltonian import learns_damping
from ..._numerics.compiling import cold_program
from ..._numerics.tridiagonal import Sequential
from ..._solvers.basis import Basis
from ..candidate import Candidate
from ..padding import gates_of
from ..tuning import noise_from_shares, noise_shares
from .damping import Damping
from .faces import crossing, crossing_cost
from .fixed_terms import Chosen, chosen_one_by_one, chosen_together
from .library import Columns, DefaultLibrary, ListedLibrary
from .projection import Equation
from .reduction import smooth_functions
from .rivals import CERTAIN, Rival
from .search import REMAINDER_COST, EquationSearch
from .subsets import orders
from .variables import TERM_SLOTS, Table, Term, Terms, cost_of, form_of, variables_of
from .whitened import LinearMap, sparse_forcing

_MOST_DESIGN_ENTRIES = 6 * 10**7
_FIRST_DEGREE = 3
_MANY_TERMS = 6
_PLAIN_FUNCTIONS = 48


class Selected(NamedTuple):
    """Attributes:
    cost: Twice the negative log of the terms' prior odds.
    """

    kernel: AbstractKernel
    cost: float


class _Linearised(NamedTuple):
    """Attributes:
    maps: One for all outputs if they are coupled, or else one for each.
    """

    maps: list[LinearMap]
    nodes: Points
    used: np.ndarray
    coupled: bool

    def choose(self, columns: Columns, room: int, before: list[list[Any]]) -> Chosen:
        number = {key: k for k, key in enumerate(columns.keys)}
        old = [[number[key] for key in row if key in number] for row in before]
        if self.coupled:
            return chosen_together(self.maps[0], columns, room, old)
        return chosen_one_by_one(self.maps, columns, room, old)


def select(
    about: Candidate,
    smooth: Candidate,
    previous: Any,
    level: float,
    explains: bool = False,
    saturations_only: bool = False,
) -> tuple[Selected | None, Any]:
    """The best terms if the noise is at least `level`, or `None` if `previous` are as good.

    Without `previous`, only plain terms of low degree are tried. If it `explains` the data down to
    the noise, new variables are tried only where they might shorten a series. The second result is
    `previous` with a record of its rivals.
    """
    prior, linear = about.prior, _linearised(about, level, is_first=previous is None)
    library = prior.library
    if isinstance(library, ListedLibrary):
        return _from_list(library, linear, previous, prior.amplitude), previous
    assert isinstance(library, DefaultLibrary)
    law, nodes, stated = library.law, linear.nodes[linear.used], about.hyper.kernel
    amplitude, points = prior.amplitude if law is None else law.amplitude, nodes
    if law is not None:
        points, whole = law.probed(stated, nodes, linear.maps[0])
        linear = linear._replace(maps=[whole])
    table, outputs = library.table(points), range(library.outputs)
    held = () if previous is None else library.terms(terms_of(previous), table)
    gates = np.zeros(len(outputs)) if previous is None else gates_of(previous)
    degree = _FIRST_DEGREE + library.order if previous is None else library.degree
    equation, gain = _of_monomials(library, linear, table, degree, held)
    damping = None
    if law is not None and learns_damping(stated):
        damping = Damping(stated, law, table, linear.maps[0], nodes)
        linear = linear._replace(maps=[damping.left_open(equation)])
        equation, gain = _of_monomials(library, linear, table, degree, held)

    is_new = previous is None or gain >= 1
    falling = {term.output for term in crossing(equation.terms, equation.coefficients, table)}
    is_sure = np.zeros(len(outputs), bool) if about is smooth else sure_rows(previous)
    explored = [
        o
        for o in outputs
        if o in falling or not (is_sure[o] or (explains and not _may_be_series(equation.terms, o)))
    ]
    is_open = explored or variables_of(held) or gates.any()
    if previous is not None and library.has_derived and is_open:
        believed = None if about is smooth else Equation(held, np.zeros(len(held)), gates)
        search = replace(_search(smooth, linear, table), saturations_only=saturations_only)
        equation = search.equation([held, equation.terms], explored, believed)
        is_new = form_of(equation.terms) != form_of(held)
        is_new |= any((equation.gates > 0) != (gates > 0))
    kernel: Any = library.kernel(equation, table, amplitude)
    cost = cost_of(equation.terms, table) + REMAINDER_COST * np.count_nonzero(equation.gates)
    cost += crossing_cost(equation.terms, equation.coefficients, table)
    is_real = previous is not None and about.noise_share > level / 3
    if is_real:  # Otherwise its rivals are close only by pretence.
        kernel = library.with_rivals(kernel, table, equation.rivals, amplitude)
    if equation.gates.any():
        kernel = Sum((Gated(prior.inner(smooth.hyper.kernel), equation.gates), kernel))
    if damping is not None:
        stated, extra = damping.selected(equation)
        is_new |= previous is None or bool(np.any((stated.R != 0) != (previous.R != 0)))
        cost += extra
    if law is not None:
        kernel = law.holding(stated, kernel, nodes.u.shape[1])
    if is_real:
        doubted = library.with_rivals(terms_of(previous), table, equation.rivals, amplitude)
        previous = with_terms(previous, doubted)
    return Selected(kernel, cost) if is_new else None, previous


def sure_rows(kernel: Any) -> np.ndarray:
    """Which outputs' terms had no close rival. An approximation seldom stands out so."""
    terms = terms_of(kernel)
    is_used = np.asarray(terms.weights)[:, :TERM_SLOTS] > 0
    is_sure = np.all(~is_used | (np.asarray(terms.probabilities) >= CERTAIN), axis=1)
    return is_sure & is_used.any(axis=1) & (gates_of(kernel) == 0)


def _search(smooth: Candidate, linear: _Linearised, table: Table) -> EquationSearch:
    prior, whole = smooth.prior, linear.maps[0]
    if whole.by_output is not None:
        # The smooth model has no functions at the probes, so a plain prior stands in for it.
        rows = smooth_functions(table.w, _PLAIN_FUNCTIONS)
        rows *= 3 * np.sqrt(rows.shape[1]) / np.arange(1, len(rows) + 1)[:, None]
        kernel = np.broadcast_to(rows, (len(whole.by_output), *rows.shape))
        return EquationSearch(whole, table, kernel, False, max(len(whole.mixing) / len(kernel), 1))
    functions = _smooth_functions(prior.inner(smooth.hyper.kernel), smooth.centres, linear.nodes)
    kernel = np.asarray(functions, float)[:, :, linear.used] / prior.amplitude[:, None, None]
    return EquationSearch(whole, table, kernel, not prior.must_be_equation)


def _from_list(
    library: ListedLibrary, linear: _Linearised, previous: Any, amplitude: np.ndarray
) -> Selected | None:
    columns = library.columns(linear.nodes, linear.used)
    on = np.zeros((len(amplitude), 0)) if previous is None else np.asarray(previous.weights)
    rows, gain = linear.choose(columns, library.room, [np.flatnonzero(row).tolist() for row in on])
    if previous is not None and gain < 1:
        return None
    chosen = [own[0].columns for own in rows]
    cost = sum(columns.cost[row].sum() - orders([0] * len(row)) for row in chosen)
    return Selected(library.kernel(columns, chosen, amplitude), float(cost))


def _of_monomials(
    library: DefaultLibrary, linear: _Linearised, table: Table, degree: int, held: Terms
) -> tuple[Equation, float]:
    """The best equation, and its gain in score over the monomials of `held`."""
    outputs = range(library.outputs)
    entries = linear.maps[0].raw_labels.size * (len(outputs) if linear.coupled else 1)
    columns = library.columns(table, degree, _MOST_DESIGN_ENTRIES // entries)
    before = [[t.monomial for t in held if t.output == o and not t.derived] for o in outputs]
    rows, gain = linear.choose(columns, library.room, before)
    rivals = [
        [Rival(score, tuple(Term(o, columns.keys[k]) for k in own), x) for score, own, x in rows[o]]
        for o in outputs
    ]
    terms = tuple(term for own in rivals for term in own[0].terms)
    coefficients = np.concatenate([own[0].coefficients for own in rivals])
    return Equation(terms, coefficients, np.zeros(len(outputs)), rivals), gain


def _may_be_series(terms: Sequence[Term], output: int) -> bool:
    """Whether an output's monomials could be the first few of some function's expansion."""
    own = [term.monomial for term in terms if term.output == output]
    return len(own) >= _MANY_TERMS or any(len(set(each)) < len(each) for each in own)


def _linearised(about: Candidate, level: float, is_first: bool) -> _Linearised:
    prior, recording, point = about.prior, about.layout.recording, about.point
    if about.space.noise_offset is not None:
        shares = noise_shares(about.hyper.noise, recording)
        shares[0] = np.where(np.hypot(shares[0], shares[2]) < level, level, shares[0])
        if prior.units is not None and is_first:
            # Without it, a few slow modes carry all the weight, and many terms can mimic those.
            shares[1] = np.maximum(shares[1], level)
        about = about.with_hyper(noise=noise_from_shares(shares, recording))
    if prior.no_terms is not None:  # Only the whitened problem is needed, so any kernel will do.
        about = about.with_hyper(kernel=prior.with_inner(prior.no_terms))
    scored = about.scored(point)
    problem, whitener = jax.device_get(scored.regression), scored.whitener
    factor, used = whitener.factor, np.asarray(scored.regression.used)
    if not isinstance(factor, Sequential):
        factor = _sequential(whitener.diagonal, whitener.left)
    own, carried = (np.asarray(blocks, float).swapaxes(0, 1) for blocks in factor)
    coupled = prior.units is None
    rows = own.shape[1] * own.shape[2] // (len(prior.directions) if coupled else 1)
    forcing = sparse_forcing(problem.forcing, rows, used)
    labels = np.pad(np.asarray(problem.labels, float), ((0, rows - len(problem.labels)), (0, 0)))
    if coupled:
        maps = [LinearMap(forcing, own[0], carried[0], prior.directions * prior.amplitude, labels)]
    else:
        maps = [
            LinearMap(forcing, own[k % len(own)], carried[k % len(own)], on, labels[:, k])
            for k, on in enumerate(1.0 * np.any(prior.directions, axis=0).reshape(-1, 1, 1))
        ]
    return _Linearised(maps, problem.nodes, used, coupled)


_sequential = cold_program(Sequential.of)


@cold_program
def _smooth_functions(kernel: AbstractKernel, centres: Points, nodes: Points) -> Any:
    return Basis.of(kernel, centres, True).functions(nodes).values[:, :, 0].mT
