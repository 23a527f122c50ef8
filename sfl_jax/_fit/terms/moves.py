"""Local search over equations: other terms for the same variables, and changes to one variable."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..._kernels.links import Feature, Link, feature_at, feature_index, smooth_abs
from .faces import crossing
from .projection import Fit, scaled_images
from .rivals import CLOSE, Rival
from .subsets import Search, ignored, ignoring
from .variables import (
    FEATURE_SLOTS,
    INNER_DEVIATION,
    TERM_SLOTS,
    VARIABLE_SLOTS,
    Table,
    Term,
    Terms,
    Variable,
    cost_of,
    form_of,
    is_allowed,
    is_one_power,
    row_of,
    substituted,
    variables_of,
    without_factor,
)

_STEPS = 8
_MOVES_TRIED = 4
_BEAM_WIDTH = 8
_MOST_RIVALS = 8
# A move is tried if its linearised score is at most this much worse.
_DOUBT = 3.0
_HOPELESS = 19.0  # Whatever the move saves in cost.
_MINOR_PART = 0.5
_MOST_BARRED, _BARRED_COST = 6, 1e9


def improved(fit: Fit, seen: dict[frozenset, float]) -> Fit:
    """A local minimum of the score. It stops on a form that `seen` has with as good a score."""
    while fit.problem.budget.left > 0:
        form = form_of(fit.terms)
        if seen.get(form, np.inf) < fit.score + 0.5:
            break
        seen[form] = fit.score
        trials = (fit.with_terms(terms, _STEPS) for terms in _neighbours(fit) if is_allowed(terms))
        if (better := next((t for t in trials if t.score < fit.score - 0.05), None)) is None:
            break
        fit = better
    return fit


def _neighbours(fit: Fit) -> Iterator[Terms]:
    tried = {frozenset(fit.terms)}
    for terms in itertools.chain(_reselections(fit), _changed_variables(fit), _overhauls(fit)):
        if frozenset(terms) not in tried:
            tried.add(frozenset(terms))
            yield terms


def _reselections(fit: Fit) -> Iterator[Terms]:
    yield reselected(fit, fit.terms, fit.variables, fit.slopes)
    if len(fit.slopes):  # A slope can stand in for the very term that it comes from.
        yield reselected(fit, fit.terms, fit.variables)
    barred, trial = [], fit
    while len(barred) < _MOST_BARRED and (
        more := crossing(trial.terms, trial.coefficients, fit.table)
    ):
        barred += more
        kept = [term for term in trial.terms if term not in barred]
        trial = fit.with_terms(reselected(fit, kept, fit.variables, barred=barred), 0)
        yield trial.terms


def _overhauls(fit: Fit) -> Iterator[Terms]:
    """Each variable dropped, or replaced by a relative, with the terms chosen anew."""
    for variable in fit.variables:
        rest = [each for each in fit.variables if each is not variable]
        kept = [term for term in fit.terms if variable not in term.derived]
        bare = without_factor(fit.terms, variable)
        if len(fit.variables) > 1:
            yield reselected(fit, kept, rest, _other_slopes(fit, variable), afresh=False)
        for relative in _relatives(variable):
            start = [*substituted(fit.terms, {variable: relative}), *bare]
            terms = reselected(fit, start, [*rest, relative], afresh=False)
            if len(terms) < len(fit.terms):
                yield terms


def _other_slopes(fit: Fit, variable: Variable) -> np.ndarray:
    return np.delete(fit.jacobian, fit.places(variable), axis=0)[len(fit.terms) :]


def _relatives(variable: Variable) -> list[Variable]:
    """Those that differ from it by a scale and a constant."""
    scale = np.append(np.ones(len(variable.features)), 0)

    def scaled(link: Link, factor: float) -> Variable:
        return replace(variable, link=link, parameters=variable.parameters * factor**scale)

    if variable.link == Link.TANH:
        return [scaled(Link.LOGISTIC, 2), scaled(Link.LOGISTIC, -2)]
    if variable.link != Link.LOGISTIC:
        return []
    is_plain = all(feature_at(k)[0] == Feature.PLAIN for k in variable.features[1:])
    return [scaled(Link.LOGISTIC, -1)] + [scaled(Link.TANH, 0.5)] * is_plain


def multipliers(table: Table, variable: Variable) -> list[tuple[int, ...]]:
    """Up to degree two, and three with the square of its coordinate or with its numerator."""
    is_plain = (
        variable.link == Link.POWER and len(variable.features) == 2 and not any(variable.free)
    )
    if is_plain and variable.parameters[-1] == -1:  # Its own coordinate would cancel it.
        return [each for each in table.monomials(2) if variable.coordinates[0] not in each]
    if len(variable.coordinates) > 1:
        return table.monomials(2)
    (k,) = variable.coordinates
    higher = [(k, k, *each) for each in table.monomials(1)]
    higher += [(k, *each) for each in table.monomials(2) if (k,) in variable.numerators]
    return table.monomials(2) + [tuple(sorted(each)) for each in higher]


def reselected(
    fit: Fit,
    start: Sequence[Term],
    variables: Sequence[Variable],
    nuisance: np.ndarray | None = None,
    afresh: bool = True,
    barred: Sequence[Term] = (),
) -> Terms:
    """The best terms in these variables as they are, with the rows of `nuisance` integrated out."""
    search, pool = _search(fit, start, variables, nuisance)
    starts = [frozenset(range(len(set(start))))]
    search.cost[[pool.index(term) for term in barred if term in pool]] = _BARRED_COST
    if afresh and len(fit.problem.maps) == 1:
        starts += [frozenset(), frozenset(k for k, term in enumerate(pool) if _is_simple(term))]
    fit.problem.budget.spend(1e7 * len(starts) + 30 * search.design.size)
    return tuple(pool[k] for k in sorted(search.best_of(starts, polished=2)))


def summed(fit: Fit, guessed: Sequence[Variable]) -> Terms:
    """The best sum of the simplest monomials and of variables that have no parameters.

    Where several such variables are needed, each of them alone may lose to a series.
    """
    problem, table, (output,) = fit.problem, fit.table, fit.problem.maps
    plain = [Term(output, each) for each in table.simplest]
    pool = (*plain, *(Term(output, (), (each,)) for each in guessed if not any(each.free)))
    costs = np.array([cost_of((term,), table, problem.paid) for term in pool])
    design = scaled_images(problem, table, pool)[0]
    search = Search(design, problem.labels, costs, np.zeros(len(pool), int), len(pool))
    starts = search.beam(frozenset(range(len(plain))), _BEAM_WIDTH, VARIABLE_SLOTS)
    return tuple(pool[k] for k in sorted(search.best_of(starts[:3], polished=2)))


def close_equations(alone: Fit, chosen: Terms) -> list[Rival]:
    """For one output: `chosen`, those that were tried, and those that differ from it by a term.

    Fitted with the other outputs, `chosen` won, so it scores no worse than the best fit `alone`.
    """
    fit = alone.with_terms(chosen, _STEPS)
    search, pool = _search(fit, fit.terms, fit.variables, fit.slopes)
    for subset in search.neighbours(frozenset(range(len(fit.terms))), CLOSE, _MOST_RIVALS)[-1]:
        fit.with_terms([pool[k] for k in sorted(subset)], _STEPS)
    winner = Rival(min(fit.score, alone.score), fit.terms, fit.coefficients)
    rivals = fit.problem.tried | {form_of(chosen): winner}
    return [each for each in rivals.values() if is_allowed(each.terms)]


def _search(
    fit: Fit, start: Sequence[Term], variables: Sequence[Variable], nuisance: np.ndarray | None
) -> tuple[Search, list[Term]]:
    """Over the terms of `start`, which come first, and all others in these variables."""
    problem, table, pool = fit.problem, fit.table, list(start)
    for output in problem.maps:
        own = variables_of(row_of(start, output))
        own = variables if len(problem.maps) == 1 else [each for each in variables if each in own]
        pool += [Term(output, each) for each in table.monomials(min(table.degree, 3 + table.order))]
        for variable in variables:
            factors = multipliers(table, variable) if variable in own else table.monomials(1)
            pool += [Term(output, each, (variable,)) for each in factors]
        for pair in itertools.combinations_with_replacement(own, 2):
            factors = table.monomials(2 if len(table.w) <= 4 else 1)
            pool += [] if is_one_power(pair) else [Term(output, each, pair) for each in factors]
    pool = list(dict.fromkeys(pool))
    design, labels = scaled_images(problem, table, tuple(pool))[0], problem.labels
    if nuisance is not None and len(nuisance):
        axes = ignoring(nuisance)
        design, labels = ignored(design, axes), ignored(labels, axes)
    costs, outputs = [t.cost(table, problem.paid) for t in pool], [term.output for term in pool]
    return Search(design, labels, np.array(costs), np.array(outputs), TERM_SLOTS), pool


def _is_simple(term: Term) -> bool:
    return len(term.monomial) + len(term.derived) <= 1


def _changed_variables(fit: Fit) -> Iterator[Terms]:
    """The most promising changes to the features of one variable, or to what it holds fixed."""
    ranked = []
    for variable in fit.variables:
        for change, new in (*_restricted(fit, variable), *_extended(fit, variable)):
            if change < _HOPELESS and new.is_valid:
                ranked.append((change + new.cost - variable.cost, variable, new))
    for change, variable, new in sorted(ranked, key=lambda each: each[0])[:_MOVES_TRIED]:
        if change < _DOUBT:
            yield substituted(fit.terms, {variable: new})


def _round_value(variable: Variable, k: int) -> float | None:
    """The value near a parameter that needs no fitting, if there is one."""
    value, link = variable.parameters[k], variable.link
    if k == len(variable.features):
        return round(2 * value) / 2 or None
    if k == 0:
        return round(value / (np.pi / 2)) * np.pi / 2 if link == Link.SINE else 0.0
    feature, coordinate = feature_at(variable.features[k])
    unit = variable.table.unit[coordinate]
    if link == Link.SINE:  # An angle in radians.
        return unit * round(value / unit) if 0.5 < abs(value / unit) < 2.5 else None
    if feature == Feature.LOG:  # The order of a Hill function.
        return float(round(value)) or None
    lead, first = feature_at(variable.features[1])
    if link == Link.POWER and feature == lead:  # A distance, a total or a difference.
        ratio = (unit / variable.table.unit[first]) ** (1 + (feature == Feature.SQUARE))
        return float(np.copysign(variable.parameters[1] * ratio, value))
    return None


def _restricted(fit: Fit, variable: Variable) -> Iterator[tuple[float, Variable]]:
    """With one parameter held at a round value or dropped, and the others following it."""
    root = fit.inverse[:, fit.places(variable)] @ variable.directions
    covariance, prior = root.T @ root, np.sum(variable.directions**2, axis=0)
    if variable.link == Link.POWER and variable.parts[0] < _MINOR_PART:
        # Its first feature sets the scale. The next takes that over.
        features, free = (0, *variable.features[2:]), (variable.free[0], False, *variable.free[3:])
        parameters = np.delete(variable.parameters, 1)
        yield 0.0, Variable(variable.table, Link.POWER, features, parameters, free)
    for k in np.flatnonzero(variable.free).tolist():
        may_drop = 0 < k < len(variable.features) and len(variable.features) > 2
        for target in {_round_value(variable, k), 0.0 if may_drop else None} - {None}:
            gap, variance = target - variable.parameters[k], covariance[k, k]
            parameters = variable.parameters + gap * covariance[k] / variance
            parameters[k] = target
            features, free = list(variable.features), list(variable.free)
            free[k] = False
            if may_drop and target == 0:
                del features[k], free[k]
                parameters = np.delete(parameters, k)
            new = Variable(variable.table, variable.link, tuple(features), parameters, tuple(free))
            yield gap**2 / variance + np.log(variance / prior[k]), new


def _extended(fit: Fit, variable: Variable) -> Iterator[tuple[float, Variable]]:
    """With one more feature, or with one more parameter set free."""
    table, link, count = variable.table, variable.link, len(variable.features)
    held = [k for k in range(count) if not variable.free[k]]
    held = [k for k in held if (link, k) not in ((Link.EXP, 0), (Link.POWER, 1))]
    options = [
        replace(variable, free=(*variable.free[:k], True, *variable.free[k + 1 :]))
        for k in held + [count] * (link == Link.POWER and not variable.free[-1])
    ]
    kinds = {feature_at(k)[0] for k in variable.features[1:]}
    added = [
        feature_index(feature, k)
        for k in range(table.nonlinear * (count < FEATURE_SLOTS))
        for feature in table.allowed_features(link, k)
        if feature_index(feature, k) not in variable.features
        and (link != Link.LOGISTIC or feature in kinds)
    ]
    parameters = np.insert(variable.parameters, count, 0.0)
    free = (*variable.free[:-1], True, variable.free[-1])
    wider = [Variable(table, link, (*variable.features, k), parameters, free) for k in added]
    features = [variable.features[k] for k in held] + added
    changes = variable.changes(features)
    rows = table.features[features] * variable.derivative
    rows *= INNER_DEVIATION / np.sqrt(np.mean(changes**2, axis=1, keepdims=True) + 1e-30)
    if len(options) > len(held):
        in_exponent = INNER_DEVIATION * variable.values * np.log(smooth_abs(np, variable.argument))
        rows = np.insert(rows, len(held), in_exponent, axis=0)
    yield from zip(fit.additions(fit.response(variable, rows)), options + wider, strict=True)
