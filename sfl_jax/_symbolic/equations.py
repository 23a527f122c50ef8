"""A model's equations, as text and in forms that other programs take."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from .expression import ZERO, Expression, name, number, total
from .ode import ODE, Parameter
from .parsing import refuse
from .printing import as_sympy, as_text, quoted

# Each term and its coefficient. The constant's term is the number one.
Row = Mapping[Expression, float]


class Equations(str):
    """One line per state, in the user's units and names, and in the grammar of `ODE`.

    Backticks enclose a name that is not an identifier. What the terms leave out stands as `...`.

    Attributes:
        terms: For each state, the coefficient of each term. The constant's name is `"1"`.
        errors: Likewise their standard errors, given that these are the right terms.
        probabilities: Likewise the probability that each term belongs, and that of each close
            runner-up. Empty where `fit` did not select the terms from its own library.
        kernel_share: For each state, the RMS of what the terms leave out over the RMS of the
            field, on the training data. `known` is not counted as left out.
    """

    terms: dict[str, dict[str, float]]
    errors: dict[str, dict[str, float]]
    probabilities: dict[str, dict[str, float]]
    kernel_share: dict[str, float]
    _rows: dict[str, Row]
    _definitions: dict[str, Expression]
    _source: Callable[[], str]
    _ode: ODE | None

    @classmethod
    def of(
        cls,
        rows: dict[str, Row],
        errors: dict[str, Row],
        kernel_share: dict[str, float],
        source: Callable[[], str],
        definitions: dict[str, Expression] | None = None,
        text: str | None = None,
        ode: ODE | None = None,
        probabilities: dict[str, Row] | None = None,
    ) -> "Equations":
        """`source` writes the NumPy function. `text` stands in for the lines that `rows` give.

        Equations that come from an `ODE` pass it as `ode`, with its parameters at their estimates.
        """
        definitions = definitions or {}
        rests = {
            k: f"...  # {x:.2%} of this rate has no equation" for k, x in kernel_share.items() if x
        }
        lines = [_line(key, _sum(_rounded(row)), rests.get(key, "")) for key, row in rows.items()]
        lines += [f"{quoted(key)} = {as_text(value)}" for key, value in definitions.items()]
        result = cls("\n".join(lines) if text is None else text)
        result.terms, result.errors, result.probabilities = (
            {key: {as_text(term): x for term, x in row.items()} for key, row in each.items()}
            for each in (rows, errors, probabilities or {key: {} for key in rows})
        )
        result.kernel_share, result._source = kernel_share, source
        result._rows, result._definitions, result._ode = rows, definitions, ode
        return result

    def __repr__(self) -> str:
        return str(self)

    def __getstate__(self) -> dict[str, Any]:
        """With the source written out, because the model behind it may not survive pickling."""
        try:
            source = functools.partial(str, self.python())
        except ValueError as error:
            source = functools.partial(refuse, None, str(error))
        return vars(self) | {"_source": source}

    @property
    def rates(self) -> dict[str, Expression]:
        """What the terms of a state `x` leave out is the opaque term `r_x`."""
        taken, rates = {p.value for row in self._rows.values() for t in row for p in t.walk()}, {}
        taken |= {*self._rows, *self._definitions}
        for key, row in self._rows.items():
            rest = [_unused(f"r_{key}", taken)] if self.kernel_share[key] else []
            rates[key] = total([_sum(row), *(Expression("opaque", value=r) for r in rest)])
        return rates

    def sympy(self) -> dict[str, Any]:
        """Each state's rate as a SymPy expression. `r_x` stands for what its terms leave out."""
        known: dict[str, Expression] = {}
        if self._ode is not None and "pi" not in (*known, *self._rows):
            known["pi"] = number(math.pi)
        for key, value in self._definitions.items():
            known[key] = value.substituted(known)
        return {key: as_sympy(rate.substituted(known)) for key, rate in self.rates.items()}

    def latex(self) -> str:
        """An `aligned` environment of amsmath, with coefficients to four digits."""
        from .latex import as_latex, latex_name

        sides = [(rf"\frac{{d {latex_name(key)}}}{{dt}}", x) for key, x in self.rates.items()]
        sides += [(latex_name(key), value) for key, value in self._definitions.items()]
        lines = [f"{left} &= {as_latex(as_sympy(right))}" for left, right in sides]
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    def python(self) -> str:
        """Source text that defines `rates(t, x, u=None)` with NumPy alone, for the whole model."""
        self._source = functools.partial(str, text := self._source())
        return text

    def ode(self) -> ODE:
        """These equations for `sfl.fit`, with parameters `c1`, `c2`, ... started at their values.

        Numbers inside a term become parameters too. Whole numbers, such as powers, stay as they
        are, and what the terms leave out is learned again.
        """
        if self._ode is not None:
            return self._ode
        parts = [part for row in self._rows.values() for term in row for part in term.walk()]
        for part in parts:
            if part.op == "opaque":
                raise ValueError(
                    f"The term {part.value!r} is your own code, which an `ODE` cannot hold. Copy "
                    "the printed equations, and write that term out."
                )
        taken, values, shared = {*self._rows, *(part.value for part in parts)}, {}, {}

        def parameter(value: float) -> Expression:
            values[key := _unused(f"c{len(values) + 1}", taken)] = Parameter(value)
            return name(key)

        def freed(part: Expression) -> Expression:
            if part.op == "name" and part.value not in self._rows:
                return Expression("delayed", (ZERO,), part.value)  # `u(t)` marks an input.
            if part.op != "number" or part.value.is_integer():
                return Expression(part.op, tuple(map(freed, part.args)), part.value)
            size = abs(part.value)  # A number that several terms share stays shared.
            shared[size] = shared.get(size) or parameter(size)
            return shared[size] if part.value > 0 else -shared[size]

        lines = []
        for key, row in self._rows.items():
            factors = [
                (number(x) if abs(x) == 1 else parameter(x), freed(t)) for t, x in row.items()
            ]
            rate = total(factor * term for factor, term in factors)
            lines.append(_line(key, rate, "..." if self.kernel_share[key] else ""))
        return ODE("\n".join(lines), **values)


def _unused(word: str, taken: set[Any]) -> str:
    while word in taken:
        word += "_"
    return word


def _sum(row: Row) -> Expression:
    return total(coefficient * term for term, coefficient in row.items())


def _rounded(row: Row) -> Row:
    """To the digits that are printed, so that a coefficient that would print as 1 is left out."""
    return {term: float(f"{coefficient:.6g}") for term, coefficient in row.items()}


def _line(state: str, rate: Expression, rest: str) -> str:
    pieces = [as_text(rate)] if rate != ZERO or not rest else []
    return f"d{quoted(state)}/dt = {' + '.join(filter(None, [*pieces, rest]))}"
