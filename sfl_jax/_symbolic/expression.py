"""Expression trees: how to build them, walk them and evaluate them."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

# Each function's name in NumPy and in SymPy, and how many arguments it takes.
FUNCTIONS: dict[str, tuple[str, str, int]] = {
    **{
        same: (same, same, 1)
        for same in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "log", "sqrt", "sign")
    },
    **{f"a{wave}": (f"arc{wave}", f"a{wave}", 1) for wave in ("sin", "cos", "tan")},
    "atan2": ("arctan2", "atan2", 2),
    "log10": ("log10", "log10", 1),
    "abs": ("abs", "Abs", 1),
    "min": ("minimum", "Min", 2),
    "max": ("maximum", "Max", 2),
}
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: functools.reduce(operator.add, terms),
    "-": operator.neg,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}


@dataclass(frozen=True)
class Expression:
    """An operation on other expressions, or a leaf.

    Attributes:
        op: A key of the tables above; `"number"` or `"name"`; `"delayed"` for an input at an
            earlier time; or `"opaque"` for a term that only the user's code can evaluate.
        value: The number or name of a leaf, or the name of a delayed input.
        place: Its line and column, if it was parsed.
    """

    op: str
    args: tuple["Expression", ...] = ()
    value: Any = None
    place: tuple[int, int] | None = field(default=None, compare=False)

    def __add__(self, other: "Expression | float") -> "Expression":
        return total([self, _lifted(other)])

    def __radd__(self, other: float) -> "Expression":
        return total([number(other), self])

    def __sub__(self, other: "Expression | float") -> "Expression":
        return self + -_lifted(other)

    def __neg__(self) -> "Expression":
        if self.op == "number":
            return number(-self.value)
        return self.args[0] if self.op == "-" else Expression("-", (self,))

    def __mul__(self, other: "Expression | float") -> "Expression":
        other = _lifted(other)
        if other.op in ("*", "/"):  # So that `2*(x/y)` and `x*(1/y)` read `2*x/y` and `x/y`.
            return Expression(other.op, (self * other.args[0], other.args[1]))
        if self.op == other.op == "number":
            return number(self.value * other.value)
        if self.op == "number" and self.value < 0:
            return -(-self * other)
        if self == ZERO or other == ONE:
            return self
        return other if self == ONE else Expression("*", (self, other))

    def __rmul__(self, other: float) -> "Expression":
        return number(other) * self

    def __truediv__(self, other: "Expression | float") -> "Expression":
        return self if _lifted(other) == ONE else Expression("/", (self, _lifted(other)))

    def __rtruediv__(self, other: float) -> "Expression":
        return number(other) / self

    def __pow__(self, other: "Expression | float") -> "Expression":
        return self if _lifted(other) == ONE else Expression("**", (self, _lifted(other)))

    def walk(self) -> Iterator["Expression"]:
        yield self
        for argument in self.args:
            yield from argument.walk()

    def names(self) -> list["Expression"]:
        return [part for part in self.walk() if part.op == "name"]

    def substituted(self, values: Mapping[str, "Expression"]) -> "Expression":
        if self.op == "name":
            return values.get(self.value, self)
        return Expression(self.op, tuple(a.substituted(values) for a in self.args), self.value)


def number(value: float) -> Expression:
    return Expression("number", value=float(value))


def name(value: str) -> Expression:
    return Expression("name", value=value)


def call(function: str, *arguments: Expression) -> Expression:
    return Expression(function, arguments)


ZERO, ONE = Expression("number", value=0.0), Expression("number", value=1.0)


def total(terms: Iterable[Expression]) -> Expression:
    flat = [part for term in terms for part in (term.args if term.op == "+" else (term,))]
    flat = [part for part in flat if part != ZERO]
    return Expression("+", tuple(flat)) if len(flat) > 1 else (flat or [ZERO])[0]


def _lifted(value: Expression | float) -> Expression:
    return value if isinstance(value, Expression) else number(value)


def evaluate(expression: Expression, values: Mapping[Any, Any], xp: Any, dtype: Any) -> Any:
    """With NumPy or JAX as `xp`. `values` holds each name, and each delayed input by itself."""

    def visit(part: Expression) -> Any:
        if part.op == "number":
            return xp.asarray(part.value, dtype)
        if part.op in ("name", "delayed"):
            return values[part.value if part.op == "name" else part]
        if part.op == "**" and part.args[1].op == "number" and is_small(part.args[1].value):
            return visit(part.args[0]) ** int(part.args[1].value)  # Defined for a negative base.
        arguments = [visit(argument) for argument in part.args]
        if part.op in COMPARISONS:
            return xp.asarray(COMPARISONS[part.op](*arguments), dtype)
        if part.op in ("sqrt", "**"):
            return _root_or_power(xp, *arguments)
        return (ARITHMETIC.get(part.op) or getattr(xp, FUNCTIONS[part.op][0]))(*arguments)

    return visit(expression)


def is_small(exponent: float) -> bool:
    return exponent.is_integer() and abs(exponent) <= 64


def _root_or_power(xp: Any, base: Any, exponent: Any = None) -> Any:
    """With a finite slope at zero, where an empty tank or an absent species starts."""
    is_zero = (base == 0) if exponent is None else (base == 0) & (exponent > 0)
    base = xp.where(is_zero, 1, base)
    return xp.where(is_zero, 0, xp.sqrt(base) if exponent is None else base**exponent)
