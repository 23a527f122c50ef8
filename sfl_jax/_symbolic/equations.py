"""A model's equations, as text and in forms that other programs take."""

from collections.abc import Callable, Mapping
from typing import Any

from .expression import Expression, total
from .printing import as_sympy, as_text, quoted

# Each term and its coefficient. The constant's term is the number one.
Row = Mapping[Expression, float]


class Equations(str):
    """One line per state, in the user's units and names, and in the grammar of `ODE`.

    Backticks enclose a name that is not an identifier. What the terms leave out stands as `...`.

    Attributes:
        terms: For each state, the coefficient of each term. The constant's name is `"1"`.
        errors: Likewise their standard errors, given that these are the right terms.
        kernel_share: For each state, the RMS of what the terms leave out over the RMS of the
            field, on the training data. `known` is not counted as left out.
    """

    terms: dict[str, dict[str, float]]
    errors: dict[str, dict[str, float]]
    kernel_share: dict[str, float]
    _rows: dict[str, Row]
    _definitions: dict[str, Expression]
    _source: Callable[[], str]

    @classmethod
    def of(
        cls,
        rows: dict[str, Row],
        errors: dict[str, Row],
        kernel_share: dict[str, float],
        source: Callable[[], str],
        definitions: dict[str, Expression] | None = None,
        text: str | None = None,
    ) -> "Equations":
        """`source` writes the NumPy function. `text` stands in for the lines that `rows` give."""
        definitions = definitions or {}
        lines = [f"{quoted(key)} = {as_text(value)}" for key, value in definitions.items()]
        lines = [*(_line(key, row, kernel_share[key]) for key, row in rows.items()), *lines]
        result = cls("\n".join(lines) if text is None else text)
        result.terms, result.errors = (
            {key: {as_text(term): x for term, x in row.items()} for key, row in each.items()}
            for each in (rows, errors)
        )
        result.kernel_share, result._source = kernel_share, source
        result._rows, result._definitions = rows, definitions
        return result

    def __repr__(self) -> str:
        return str(self)

    def sympy(self) -> dict[str, Any]:
        """Each state's rate as a SymPy expression. `r_x` stands for what its terms leave out."""
        known: dict[Any, Any] = {}
        for key, value in self._definitions.items():
            known[as_sympy(Expression("name", value=key))] = as_sympy(value).xreplace(known)
        return {key: as_sympy(self._rate(key)).xreplace(known) for key in self._rows}

    def latex(self) -> str:
        """An `aligned` environment, with coefficients to four digits."""
        import sympy

        lines = [
            rf"\frac{{d {sympy.latex(sympy.Symbol(key))}}}{{dt}} &= {sympy.latex(rate.evalf(4))}"
            for key, rate in self.sympy().items()
        ]
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    def python(self) -> str:
        """Source text that defines `rates(t, x, u=None)` with NumPy alone, for the whole model."""
        return self._source()

    def _rate(self, state: str) -> Expression:
        rest = [Expression("opaque", value=f"r_{state}")] if self.kernel_share[state] else []
        return total([_sum(self._rows[state]), *rest])


def _sum(row: Row) -> Expression:
    return total(coefficient * term for term, coefficient in row.items())


def _line(state: str, row: Row, share: float) -> str:
    pieces = [as_text(_sum(row))] if row or not share else []
    pieces += [f"...  # {share:.2%} of this rate has no equation"] if share else []
    return f"d{quoted(state)}/dt = {' + '.join(pieces)}"
