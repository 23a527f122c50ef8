"""Just enough algebra to write out a derivative, or a change of variables, term by term."""

import functools
import itertools
import math
from collections.abc import Iterable

from .expression import ONE, Expression, call, number, total
from .printing import as_text

# Each base with its exponent. A base is a name, a call, or a sum that cannot be multiplied out.
Factors = frozenset[tuple[Expression, float]]
Expanded = dict[Factors, float]

_NO_FACTORS: Factors = frozenset()
_PARITY = {"sin": -1, "tanh": -1, "sign": -1, "cos": 1, "cosh": 1, "abs": 1}
_CANCELLED = 1e-6  # Of the summands; matrices in float32 must pass.


def expanded(expression: Expression) -> Expanded:
    """Multiplied out, with like terms gathered."""
    op, arguments = expression.op, [expanded(each) for each in expression.args]
    match op:
        case "number":
            return added([{_NO_FACTORS: expression.value}])
        case "name":
            return _alone(expression)
        case "+":
            return added(arguments)
        case "-":
            return scaled(arguments[0], -1)
        case "*":
            return _times(*arguments)
        case "/":
            return _times(arguments[0], _reciprocal(expression.args[1]))
        case "**":
            return _power(arguments[0], arguments[1][_NO_FACTORS])
        case "sqrt":
            return _power(arguments[0], 0.5)
    return _call(op, arguments[0])


def added(summands: Iterable[Expanded]) -> Expanded:
    parts: dict[Factors, list[float]] = {}
    for factors, value in itertools.chain(*(each.items() for each in summands)):
        parts.setdefault(factors, []).append(value)
    return {k: sum(x) for k, x in parts.items() if abs(sum(x)) > _CANCELLED * sum(map(abs, x))}


def scaled(summands: Expanded, factor: float) -> Expanded:
    return {factors: factor * value for factors, value in summands.items() if factor}


def derivative(summands: Expanded, variable: Expression) -> Expanded:
    return added(
        _times(_times({factors: value * exponent}, _alone(base, -1)), _slope(base, variable))
        for factors, value in summands.items()
        for base, exponent in factors
    )


def terms_of(summands: Expanded) -> dict[Expression, float]:
    """Each term with its coefficient, the simplest first."""
    terms = {_written(factors): value for factors, value in summands.items()}
    return {term: terms[term] for term in sorted(terms, key=_reading_order)}


def _reading_order(term: Expression) -> tuple[int, str]:
    return len(list(term.walk())), as_text(term)


def _alone(base: Expression, exponent: float = 1.0) -> Expanded:
    return {frozenset({(base, exponent)}): 1.0}


def _times(first: Expanded, second: Expanded) -> Expanded:
    def joined(a: Factors, b: Factors) -> Factors:
        exponents = dict(a)
        for base, exponent in b:
            exponents[base] = exponents.get(base, 0) + exponent
        return frozenset((base, exponent) for base, exponent in exponents.items() if exponent)

    return added({joined(a, b): x * y} for a, x in first.items() for b, y in second.items())


def _power(base: Expanded, exponent: float) -> Expanded:
    if len(base) == 1:
        ((factors, value),) = base.items()
        # A root of a square, or of a product, is not the product of the roots.
        if exponent % 1 == 0 or (value > 0 and [own for _, own in factors] in ([], [1])):
            return {frozenset((b, own * exponent) for b, own in factors): value**exponent}
    if exponent % 1 == 0 and exponent > 0:
        return functools.reduce(_times, [base] * int(exponent))
    return _alone(_as_sum(base), exponent)


def _reciprocal(divisor: Expression) -> Expanded:
    """Factor by factor, so that a product or a power of sums stays as it is written."""
    if divisor.op == "*":
        return _times(*map(_reciprocal, divisor.args))
    if divisor.op == "**":
        base, exponent = map(expanded, divisor.args)
        return _power(base, -exponent[_NO_FACTORS])
    return _power(expanded(divisor), -1)


def _call(function: str, argument: Expanded) -> Expanded:
    """The argument of an odd or even function takes one sign, so that like terms meet."""
    if function in _PARITY and list(terms_of(argument).values())[-1] < 0:
        return scaled(_alone(call(function, _as_sum(scaled(argument, -1)))), _PARITY[function])
    return _alone(call(function, _as_sum(argument)))


def _slope(base: Expression, variable: Expression) -> Expanded:
    if base.op == "name":
        return {_NO_FACTORS: 1.0} if base == variable else {}
    if base.op in ("+", "-", "*", "/", "**"):
        return derivative(expanded(base), variable)
    (q,) = base.args
    outer = {
        "sin": call("cos", q),
        "cos": -call("sin", q),
        "tanh": ONE - base**2,
        "cosh": base * call("tanh", q),  # So that the slope of `log(cosh(q))` is `tanh(q)`.
        "exp": base,
        "log": 1 / q,
        "abs": call("sign", q),
    }[base.op]
    return _times(expanded(outer), derivative(expanded(q), variable))


def _as_sum(summands: Expanded) -> Expression:
    """Rounded, so that two ways to one sum give equal expressions."""
    terms = sorted(terms_of(summands).items(), key=lambda each: each[1] < 0)
    return total(float(f"{value:.13g}") * term for term, value in terms)


def _written(factors: Factors) -> Expression:
    def product(sign: int) -> Expression:
        own = sorted((f for f in factors if sign * f[1] > 0), key=lambda f: _reading_order(f[0]))
        powers = (call("sqrt", base) if abs(x) == 0.5 else base ** abs(x) for base, x in own)
        return math.prod(powers, start=number(1))

    return product(1) / product(-1)
