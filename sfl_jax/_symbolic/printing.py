"""Expressions as text, as NumPy source and as SymPy objects."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from .expression import ARITHMETIC, COMPARISONS, FUNCTIONS, ZERO, Expression, is_small
from .parsing import MOST_DEPTH, MOST_OPERATIONS, NAME, refuse

_BINDING = {"+": 1, "-": 2, "*": 3, "/": 3, "**": 4}


def quoted(name: str) -> str:
    """A name that cannot be taken for a number, an expression or the `known` part of a field."""
    if name.isidentifier() and re.fullmatch(NAME, name) and name != "known":
        return name
    # Escaped, so that a line break or a backtick in a name cannot end it.
    return "`" + json.dumps(name, ensure_ascii=False)[1:-1].replace("`", "\\`") + "`"


def as_text(expression: Expression) -> str:
    """In the grammar of `ODE`, to six digits."""

    def leaf(part: Expression) -> str:
        if part.op == "number":
            return f"{part.value:.6g}"
        if part.op == "delayed":
            signal = f"`{part.value}`" if part.value in FUNCTIONS else quoted(part.value)
            return f"{signal}({as_text(Expression('name', value='t') - part.args[0])})"
        return part.value if part.op == "opaque" else quoted(part.value)

    return _printed(expression, leaf, str)


def as_numpy(expression: Expression, sources: Mapping[str, str]) -> str:
    """With every digit. Names come from `sources` alone, so no user's text reaches the code."""

    def leaf(part: Expression) -> str:
        if part.op in ("delayed", "opaque"):
            refuse(None, f"`rates(t, x, u)` cannot express {as_text(part)}. Call the model itself.")
        return repr(part.value) if part.op == "number" else sources[part.value]

    return _printed(expression, leaf, lambda function: f"np.{FUNCTIONS[function][0]}")


def _printed(
    expression: Expression, leaf: Callable[[Expression], str], function: Callable[[str], str]
) -> str:
    def visit(part: Expression, least: int = 0) -> str:
        """In brackets, if it binds less tightly than `least`."""
        op, arguments, binding = part.op, part.args, _BINDING.get(part.op, 5)
        if op in FUNCTIONS:
            text = f"{function(op)}({', '.join(map(visit, arguments))})"
        elif op in COMPARISONS:  # The factor makes a number of what NumPy keeps as a truth value.
            text = f"({visit(arguments[0])} {op} {visit(arguments[1])})"
            text = text if function is str else f"(1.0*{text})"
        elif op == "+":
            first, *rest = (visit(term, 2) for term in arguments)
            text = first + "".join(f" - {t[1:]}" if t[0] == "-" else f" + {t}" for t in rest)
        elif op == "-":
            text = "-" + visit(arguments[0], 3)
        elif op == "**":
            text = f"{visit(arguments[0], 5)}**{visit(arguments[1], 5)}"
        elif op in _BINDING:
            text = f"{visit(arguments[0], 2)}{op}{visit(arguments[1], 4)}"
        else:
            text = leaf(part)
        binding = min(binding, 2) if text[:1] == "-" else binding
        return f"({text})" if binding < least else text

    return visit(expression)


def as_sympy(expression: Expression) -> Any:
    """Built node by node: `sympify` would run its text as code."""
    import sympy
    from sympy.codegen.cfunctions import log10

    _check_size(expression)

    def built(part: Expression) -> Any:
        op = part.op
        if op == "number":  # Whole numbers are exact, so that `1/x` and `x**2` have no `1.0`.
            return (
                sympy.Integer(int(part.value)) if is_small(part.value) else sympy.Float(part.value)
            )
        if op in ("name", "opaque") or (op == "delayed" and part.args == (ZERO,)):
            return sympy.Symbol(part.value)
        arguments = [visit(argument) for argument in part.args]
        if op == "delayed":
            return sympy.Function(part.value)(sympy.Symbol("t") - arguments[0])  # pyright: ignore[reportCallIssue]
        # Functions are left as written: simplifying nested ones takes exponential time.
        if op in COMPARISONS:
            gap = (arguments[0] - arguments[1]) * (1 if ">" in op else -1)
            return sympy.Heaviside(gap, int("=" in op), evaluate=False)  # pyright: ignore[reportArgumentType]
        if op == "sqrt" or (op == "**" and not is_small_integer(arguments[1])):
            return sympy.Pow(*[*arguments, sympy.S.Half][:2], evaluate=False)
        if op == "+":
            return sympy.Add(*arguments)
        if op in ARITHMETIC:
            return ARITHMETIC[op](*arguments)
        function = log10 if op == "log10" else getattr(sympy, FUNCTIONS[op][1])
        return function(*arguments, evaluate=False)

    def is_small_integer(value: Any) -> bool:
        return value.is_Integer and is_small(float(value))

    def visit(part: Expression) -> Any:
        result = built(part)
        factor = result.as_coeff_Mul()[0]  # SymPy's numbers have no limit, and nor has its time.
        digits = max(abs(factor.p), factor.q) if factor.is_Rational else abs(float(factor))
        if not digits < 1e308 or result.has(sympy.zoo):
            refuse(None, f"A number in {as_text(part)[:80]} is too large for SymPy, or infinite.")
        return result

    return visit(expression)


def _check_size(expression: Expression) -> None:
    """Abbreviations that use each other can double an expression with each line."""
    level, size = [expression], 1
    for _ in range(MOST_DEPTH + 2):
        level = [argument for part in level for argument in part.args]
        if (size := size + len(level)) > MOST_OPERATIONS:
            break
    if level:
        raise ValueError(
            f"With its abbreviations written out, this rate has over {MOST_OPERATIONS:,} "
            f"operations or nests them over {MOST_DEPTH} deep. `latex()` and `python()` keep them."
        )
