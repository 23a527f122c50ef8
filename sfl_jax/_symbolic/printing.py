"""Expressions as text, as NumPy source and as SymPy objects."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from .expression import ARITHMETIC, COMPARISONS, FUNCTIONS, Expression

_BINDING = {"+": 1, "-": 2, "*": 3, "/": 3, "**": 4}


def quoted(name: str) -> str:
    """A name that cannot be taken for a number, an expression or the `known` part of a field."""
    if name.isidentifier() and name != "known":
        return name
    # Escaped, so that a line break or a backtick in a name cannot end it.
    return "`" + json.dumps(name, ensure_ascii=False)[1:-1].replace("`", "\\`") + "`"


def as_text(expression: Expression) -> str:
    """In the grammar of `ODE`, to six digits."""

    def leaf(part: Expression) -> str:
        if part.op == "number":
            return f"{part.value:.6g}"
        if part.op == "delayed":
            return f"{quoted(part.value)}({as_text(Expression('name', value='t') - part.args[0])})"
        return part.value if part.op == "opaque" else quoted(part.value)

    return _printed(expression, leaf, str)


def as_numpy(expression: Expression, sources: Mapping[str, str]) -> str:
    """With every digit. Names come from `sources` alone, so no user's text reaches the code."""

    def leaf(part: Expression) -> str:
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

    def visit(part: Expression) -> Any:
        op = part.op
        if op == "number":
            return sympy.Float(part.value) if part.value else sympy.S.Zero
        if op in ("name", "opaque"):
            return sympy.Symbol(part.value)
        arguments = [visit(argument) for argument in part.args]
        if op == "delayed":
            return sympy.Function(part.value)(sympy.Symbol("t") - arguments[0])  # pyright: ignore[reportCallIssue]
        if op in COMPARISONS:
            return sympy.Piecewise((1, COMPARISONS[op](*arguments)), (0, True))
        if op == "**" and part.args[1].op == "number" and part.args[1].value.is_integer():
            arguments[1] = sympy.Integer(int(part.args[1].value))
        if op in ARITHMETIC:
            return ARITHMETIC[op](*arguments)
        return (log10 if op == "log10" else getattr(sympy, FUNCTIONS[op][1]))(*arguments)

    return visit(expression)
