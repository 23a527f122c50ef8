"""The equations of a model that shooting fitted."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._laws import Network, Symbolic
from .._numerics.trees import as_dtype, replace
from .._shooting.law import values_of, with_values
from .._symbolic import ODE, Equations, Expression, Parameter, as_text, name, number, quoted
from .law_rollout import law_rates

if TYPE_CHECKING:
    from .field import Field

Rows = list[dict[Expression, float]]
_NUDGE = 1e-6


def law_equations(field: "Field", names: list[str], source: Callable[[], str]) -> Equations:
    """`names` are those of the states and then the inputs."""
    field = jax.device_get(field)
    law, states = field.law, names[: len(field.state_names)]
    assert isinstance(law, Network | Symbolic) and field.estimate is not None
    rows, shares = _rows(law, names), _unnamed_shares(field)
    # The slope of each coefficient along each direction of the covariance gives its error.
    space, squares = field.estimate.habits.space, [dict.fromkeys(row, 0.0) for row in rows]
    point = space.coordinates(values_of(law))
    for direction in filter(np.any, np.asarray(field.estimate.root, float).T):
        moved = _rows(with_values(law, space.natural(point + _NUDGE * direction)), names)
        for square, row, other in zip(squares, rows, moved, strict=True):
            for term, value in zip(row, other.values(), strict=False):
                square[term] += ((value - row[term]) / _NUDGE) ** 2
    errors = [{term: square**0.5 for term, square in row.items()} for row in squares]
    by_state: Any = [dict(zip(states, each, strict=True)) for each in (rows, errors, shares)]
    written = functools.partial(Equations.of, by_state[0], by_state[1], by_state[2], source)
    if isinstance(law, Network):
        delayed = [variable for variable in _variables(law, names) if variable.op == "delayed"]
        starts = [tap.value for tap, b in zip(delayed, law.before, strict=True) if abs(b) < 0.1]
        plain = written()
        text = "\n".join([plain, *(f"{quoted(key)}(0) = 0" for key in starts)])
        return written(text=text)
    if not law.is_stated:
        return written()
    numbers = numbers_of(law)
    definitions = {key: e.substituted(numbers) for key, e in law.system.definitions.items()}
    text = _stated_text(law, names, shares)
    return written(definitions, text, _restated(law, field))


def _restated(law: Symbolic, field: Any) -> ODE:
    """The user's own text and bounds, with each parameter started at its estimate."""
    habits, given = field.estimate.habits, dict(zip(law.constant_names, law.constants, strict=True))
    space = as_dtype(habits.space, float)
    for k, key in enumerate(law.parameter_names):
        low, high = (
            np.exp(x) if space.is_log[k] else x * space.size[k]
            for x in (space.low[k], space.high[k])
        )
        prior = (space.prior_mean[k], 1 / space.prior_weight[k]) if space.prior_weight[k] else None
        value = np.clip(float(law.values[k]), low, high)
        given[key] = Parameter(value, low, high, k in habits.per_run, prior)
    return ODE(law.text, **given)


def numbers_of(law: Symbolic) -> dict[str, Expression]:
    keys, values = law.parameter_names + law.constant_names, [*law.values, *law.constants]
    return dict(zip(keys, map(number, values), strict=True))


def _variables(network: Network, names: list[str]) -> list[Expression]:
    """In the network's own order, where the readout's states come first."""
    variables, count = list(map(name, names)), len(network.offset) * network.has_readout
    states = len(network.rate_unit) + count
    inputs = variables[states:]
    for k, delay in enumerate(np.asarray(network.delay * network.delay_unit)):
        inputs[k] = Expression("delayed", (number(delay),), inputs[k].value)
    return [*variables[states - count : states], *variables[count : states - count], *inputs]


def _rows(law: Network | Symbolic, names: list[str]) -> Rows:
    if isinstance(law, Network):
        if law.is_bent:
            # Its linear part means nothing without its units.
            shift = replace(law, weights=0 * law.weights)
            rows = [
                {} if w.any() else row
                for w, row in zip(law.weights, shift.terms(_variables(law, names)), strict=True)
            ]
        else:
            rows = law.terms(_variables(law, names))
        count = len(law.offset) * law.has_readout
        outputs = [{} if law.output_map[..., 0].any() else row for row in rows[:count]]
        return [*outputs, *rows[count:], *rows[:count]]
    own = (*law.system.rates, *law.input_names)
    values = numbers_of(law) | dict(zip(own, map(name, names), strict=True))
    rows = [_terms(rate.substituted(values)) for rate in law.system.rates.values()]
    if law.correction is not None:
        for row, learned in zip(rows, law.correction.terms(list(map(name, names))), strict=True):
            row.update({term: row.get(term, 0.0) + value for term, value in learned.items()})
    return rows


def _terms(rate: Expression) -> dict[Expression, float]:
    def split(term: Expression) -> tuple[float, Expression]:
        if term.op == "number":
            return term.value, number(1)
        if term.op not in ("-", "*", "/"):
            return 1.0, term
        (a, first), (b, second) = split(term.args[0]), split(term.args[-1])
        if term.op == "-":
            return -a, first
        return (a * b, first * second) if term.op == "*" else (a / (b or np.nan), first / second)

    row: dict[Expression, float] = {}
    for coefficient, term in map(split, rate.args if rate.op == "+" else (rate,)):
        row[term] = row.get(term, 0.0) + coefficient
    return {term: coefficient for term, coefficient in row.items() if coefficient}


def _unnamed_shares(field: Any) -> list[float]:
    """Of each rate, what its row of terms leaves out."""
    law, centres = field.law, field.expansion.centres
    if isinstance(law, Network):
        is_named = [bool(row) for row in _rows(law, [""] * (centres.joined.shape[1]))]
        return [float(law.is_bent and not named) for named in is_named]
    if law.correction is None:
        return [0.0] * centres.x.shape[1]
    is_unit = np.arange(law.correction.weights.shape[1]) >= law.correction.term_count
    units = replace(law.correction, weights=law.correction.weights * is_unit[None])
    left, whole = (np.linalg.norm(law_rates(each, centres), axis=0) for each in (units, law))
    return (left / np.maximum(whole, 1e-300)).tolist()


def _stated_text(law: Symbolic, names: list[str], shares: list[float]) -> str:
    """The user's own lines, with what was learned, and then the value of each parameter."""
    system, variables = law.system, list(map(name, names))
    learned = [{}] * len(shares) if law.correction is None else law.correction.terms(variables)
    lines = []
    for (state, rate), row, share in zip(system.rates.items(), learned, shares, strict=True):
        rate = sum((coefficient * term for term, coefficient in row.items()), rate)
        rest = f" + ...  # {share:.2%} of this rate has no equation" * (share > 0)
        lines.append(f"d{quoted(state)}/dt = {as_text(rate)}{rest}")
    definitions = system.definitions | numbers_of(law)
    starts = [(key, system.start_time or 0, value) for key, value in system.starts.items()]
    events = [*starts, *((jump.state, jump.time, jump.value) for jump in system.jumps)]
    lines += [f"{quoted(key)}({time:.12g}) = {as_text(value)}" for key, time, value in events]
    lines += [f"std({quoted(key)}) = {as_text(value)}" for key, value in system.deviations.items()]
    return "\n".join(lines + [f"{quoted(key)} = {as_text(e)}" for key, e in definitions.items()])
