"""The search for equations in derived variables: each output alone, and then all together."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .guesses import guesses, saturations
from .moves import close_equations, improved, reselected, summed
from .projection import Equation, Fit, fitted
from .reduction import Budget, Nuisance, Reduced, reduced, smooth_functions
from .rivals import Rival
from .screening import Screen
from .variables import (
    Table,
    Term,
    Terms,
    Variable,
    form_of,
    is_allowed,
    likeness,
    row_of,
    substituted,
    variables_of,
    without_factor,
)
from .whitened import LinearMap

# The smooth kernel's evidence is a maximum over its hyperparameters, so it pays for them.
REMAINDER_COST = 20.0
_GATES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
_INSTRUMENTS, _JOINT_INSTRUMENTS = 128, 256
_WORK = 12_000  # For each output, in the units of `Budget`.
_ROUNDS, _SCREENED, _PRUNED, _POLISHED = 4, 9, 5, 3
_HOPELESS = 15.0
_KEPT_RIVALS = 8
_CLEAR_GAIN = 12.0
_ALIKE = 0.9


class _Row(NamedTuple):
    fit: Fit
    gate: float

    @property
    def score(self) -> float:
        return self.fit.score + REMAINDER_COST * (self.gate > 0)


class _Options(NamedTuple):
    """For one output: the best equation, the best with any remainder, and the remainder alone."""

    whole: _Row
    best: _Row
    smooth: float


@dataclass(frozen=True)
class EquationSearch:
    """Attributes:
    kernel: For each output, the smooth kernel's basis at the nodes, as rows.
    effort: How many outputs' work each output gets.
    """

    whole: LinearMap
    table: Table
    kernel: np.ndarray
    allows_remainders: bool = True
    effort: float = 1.0
    saturations_only: bool = False

    def equation(
        self, starts: Sequence[Terms], explored: Sequence[int], believed: Equation | None = None
    ) -> Equation:
        """The best that the search finds.

        Args:
            starts: Equations to improve on.
            explored: The outputs for which new variables are screened.
            believed: What each output is taken to be until its turn; by default, smooth.
        """
        options = self._each_alone(starts, explored, believed)
        rows = [each.best for each in options]
        # Terms with a remainder are slower to fit than either alone, so they must clearly win.
        simpler = sum(each.whole.score for each in options), sum(each.smooth for each in options)
        is_clear = sum(row.score for row in rows) <= min(simpler) - _CLEAR_GAIN
        if not (is_clear and self.allows_remainders):
            rows = [each.whole for each in options]
        gates, fit = np.array([row.gate for row in rows]), rows[0].fit
        if len(rows) > 1:
            # Each output gets variables of its own, so that sharing has to earn its place.
            fit = self._together([term for row in rows for term in _copied(row.fit.terms)], gates)
            fit = improved(_shared(fit), {}) if fit.variables else fit
        rivals = [close_equations(row.fit, row_of(fit.terms, o)) for o, row in enumerate(rows)]
        return Equation(fit.terms, fit.coefficients, gates, rivals)

    def _each_alone(
        self, starts: Sequence[Terms], explored: Sequence[int], believed: Equation | None
    ) -> list[_Options]:
        """A second sweep lets each output see what the others found, if that is new."""
        outputs, table = range(len(self.kernel)), self.table
        if believed is None:
            beliefs = [self._belief(output, None, 1.0) for output in outputs]
        else:
            joint = self._together(believed.terms, believed.gates)
            beliefs = [self._belief(output, joint, believed.gates[output]) for output in outputs]
        found: dict[int, _Options] = {}
        is_stale = np.ones(len(outputs), bool)
        for sweep, output in itertools.product(range(2), outputs):
            has_remainder = sweep and found[output].best.gate > 0
            is_open = output in explored and not sweep
            is_open |= has_remainder and (is_stale[output] or output not in explored)
            if not (is_stale[output] or is_open):
                continue
            own = [row_of(start, output) for start in starts]
            own = list(dict.fromkeys([found[output].whole.fit.terms, *own] if sweep else own))
            known = [term.values(table) for term in dict.fromkeys(itertools.chain(*own))]
            instruments = {output: np.vstack([self._instruments, *known])}
            others = beliefs[:output] + beliefs[output + 1 :]
            budget = Budget(self.effort * _WORK / (1 + 2 * sweep))
            problem = reduced(self.whole, instruments, others, budget)
            offered = [t for o, each in found.items() if o != output for t in each.best.fit.terms]
            problem.paid = frozenset(each.form for each in (*offered, *variables_of(offered)))
            best = _best_equation(problem, table, own, self._guesses if is_open else [], offered)
            if sweep:  # Other approximations were found only by exploring, and remain rivals.
                rivals = sorted(found[output].whole.fit.problem.tried.values(), key=_score)
                refits = [best.with_terms(each.terms, 4) for each in rivals[:_KEPT_RIVALS]]
                best = _polished(best, [each for each in refits if each.score < best.score], {})
            found[output] = _with_remainders(best, self.kernel[output])
            fit, gate = found[output].best
            beliefs[output] = self._belief(output, fit, gate)
            is_stale |= believed is None or form_of(fit.terms) != form_of(own[0]) or gate > 0
            is_stale[output] = False
        return list(found.values())

    @cached_property
    def _instruments(self) -> np.ndarray:
        return smooth_functions(self.table.w, _INSTRUMENTS)

    @cached_property
    def _guesses(self) -> list[Variable]:
        return (saturations if self.saturations_only else guesses)(self.table)

    def _belief(self, output: int, fit: Fit | None, gate: float) -> Nuisance:
        remainder = gate * self.kernel[output, : None if gate else 0]
        terms = [np.zeros(remainder.shape[1])] if fit is None else fit.row(output)
        images = self.whole.image(output, np.vstack([*terms, remainder]))
        return Nuisance(images[0], images[1:])

    def _together(self, terms: Sequence[Term], gates: np.ndarray) -> Fit:
        smooth, outputs = self._instruments[: _JOINT_INSTRUMENTS // len(gates)], range(len(gates))
        instruments = {
            o: np.vstack([*(term.values(self.table) for term in row_of(terms, o)), smooth])
            for o in outputs
        }
        remainders = [self._belief(o, None, gates[o]) for o in outputs]
        problem = reduced(self.whole, instruments, remainders, Budget(_WORK * len(gates) / 3))
        return fitted(problem, self.table, terms, 8)


def _copied(terms: Terms) -> Terms:
    return substituted(terms, {each: replace(each) for each in variables_of(terms)})


def _best_equation(
    problem: Reduced,
    table: Table,
    starts: Sequence[Terms],
    guessed: Sequence[Variable],
    offered: Sequence[Term],
) -> Fit:
    seen: dict[frozenset, float] = {}
    best = min((improved(fitted(problem, table, each, 8), seen) for each in starts), key=_score)
    for variable in variables_of(offered):
        if variable.form not in [each.form for each in best.variables]:
            terms = reselected(best, best.terms, [*best.variables, variable])
            if variable in variables_of(terms) and is_allowed(terms):
                best = min(best, improved(best.with_terms(terms, 8), seen), key=_score)
    for rate in {term.form: term for term in offered if len(term.derived) > 1}.values():
        plain = [term for term in best.terms if not term.derived]
        terms = reselected(best, [*plain, rate._replace(output=min(problem.maps))], rate.derived)
        if is_allowed(terms):
            best = min(best, improved(best.with_terms(terms, 8), seen), key=_score)
    if not guessed:
        return best
    best = _polished(best, [best.with_terms(summed(best, guessed), 0)], seen)
    best = _explored(best, Screen(problem, table, guessed), seen)
    # A few exponentials or sigmoids can mimic a fraction, and no one move leads from them to it.
    mimicked = {k for each in best.variables if not each.numerators for k in each.coordinates}
    mimicked = {k for k in mimicked if table.positive[k]}
    if fractions := [v for v in guessed if v.numerators and set(v.coordinates) <= mimicked]:
        screen, bar = Screen(problem, table, fractions), best.score + 2 * _HOPELESS
        best = min(best, _explored(best.with_terms((), 0), screen, seen, bar), key=_score)
    return best


def _with_remainders(best: Fit, kernel: np.ndarray) -> _Options:
    problem, (output,) = best.problem, best.problem.maps
    images = problem.image(output, kernel)
    rests = [(problem.without(gate * images), gate) for gate in _GATES]
    smooth = _Row(fitted(rests[0][0], best.table, (), 0), 1.0)
    mixed = [_Row(Fit(rest, best.table, best.terms), gate) for rest, gate in rests]
    # If the kernel alone wins, most terms are makeshifts, whose cost hides what the rest can do.
    mixed = mixed[1:4] if smooth.score < best.score else [min(mixed, key=_score)]
    for k, row in enumerate(mixed):
        if min(row.score, smooth.score) < best.score + REMAINDER_COST / 2:  # Fewer terms may do.
            problem.budget.left = max(problem.budget.left, _WORK / 10)
            mixed[k] = row._replace(fit=improved(row.fit.with_terms(best.terms, 8), {}))
    whole = _Row(best, 0.0)
    return _Options(whole, min(whole, smooth, *mixed, key=_score), smooth.score)


def _score(each: Fit | _Row | Rival) -> float:
    return each.score


def _explored(best: Fit, screen: Screen, seen: dict[frozenset, float], bar: float = np.inf) -> Fit:
    """Add one variable at a time: to the best equation, and to what is left if parts are undone.

    It gives up if a round leaves the score above `bar`.
    """
    linear = [Term(screen.output, each) for each in best.table.simplest]
    tried = set()
    for count in range(_ROUNDS):
        before, trials = best.score, []
        derived = [term for term in best.terms if term.derived]
        bases = [linear, best.terms, linear + derived]
        for variable in best.variables if len(best.variables) > 1 else []:
            bases.append(linear + [term for term in derived if variable not in term.derived])
        if len(derived) > 2:  # The others may stand in for one more factor of the main one.
            sizes = dict(zip(best.terms, np.abs(best.weights), strict=True))
            bases.append([*linear, max(derived, key=sizes.__getitem__)])
        for terms in bases:
            if form_of(terms) not in tried and best.problem.budget.left > 0:
                tried.add(form_of(terms))
                extended = screen.extensions(best.with_terms(terms, 4), _SCREENED)
                fits = (best.with_terms(each, 8) for each in extended)
                trials += map(_pruned, sorted(fits, key=_score)[:_PRUNED])
        best = _polished(best, trials, seen)
        for variable in best.variables if best.score < before - 1 or not count else []:
            if variable in best.variables:
                others = screen.lookalikes(variable, _PRUNED)
                bare = without_factor(best.terms, variable)
                swapped = (substituted(best.terms + bare, {variable: each}) for each in others)
                best = _polished(best, [_pruned(best.with_terms(t, 8)) for t in swapped], seen)
        if best.score > min(before - 1, bar):
            break
    return best


def _polished(best: Fit, trials: Sequence[Fit], seen: dict[frozenset, float]) -> Fit:
    """The best of `best` and of the local minima near the best few trials."""
    distinct = {form_of(each.terms): each for each in sorted(trials, key=_score, reverse=True)}
    leaders = sorted((each for each in distinct.values() if is_allowed(each.terms)), key=_score)
    for trial in leaders[:_POLISHED]:
        if trial.score < best.score + _HOPELESS + best.misfit / 10:
            best = min(best, improved(trial, seen), key=_score)
    return best


def _pruned(fit: Fit) -> Fit:
    terms = reselected(fit, fit.terms, fit.variables, fit.slopes)
    return min(fit, fit.with_terms(terms, 6), key=_score)


def _shared(fit: Fit) -> Fit:
    """With variables that look alike merged into one, wherever that scores better."""
    refused = set()
    while len(fit.variables) > 1 and fit.problem.budget.left > 0:
        alike = likeness(fit.variables)
        pairs = itertools.permutations(range(len(alike)), 2)
        for a, b in sorted(pairs, key=lambda pair: -alike[pair]):
            kept, dropped = fit.variables[a], fit.variables[b]
            key = kept.form, form_of(term for term in fit.terms if dropped in term.derived)
            if alike[a, b] < _ALIKE or key in refused:
                continue
            trial = fit.with_terms(substituted(fit.terms, {dropped: kept}), 8)
            trial = trial if trial.score < fit.score else _pruned(trial)
            if trial.score < fit.score and is_allowed(trial.terms):
                fit = trial
                break
            refused.add(key)
        else:
            break
    return fit
