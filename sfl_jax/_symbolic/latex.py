"""LaTeX from SymPy's printer, which would take a name for LaTeX of its own."""

import re
from typing import Any

from sympy.printing.latex import LatexPrinter

from .spelling import GREEK

_ESCAPES = {
    **{sign: rf"\{sign}" for sign in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
}


def latex_name(name: str) -> str:
    """A letter with a subscript is mathematics. Any other name is text."""
    found = re.fullmatch(r"([^\W\d_]+)(?:([0-9]+)|_([A-Za-z0-9]+))?", name)
    stem = GREEK.get(found[1], found[1]) if found else ""
    if found and (stem in GREEK.values() or re.fullmatch("[A-Za-z]", stem)):
        below = found[2] or found[3] or ""
        below = rf"\mathrm{{{below}}}" if len(below) > 1 and not below.isdigit() else below
        return "\\" * (len(stem) > 1) + stem + f"_{{{below}}}" * bool(below)
    text = "".join(_ESCAPES.get(sign, sign if sign.isprintable() else " ") for sign in name)
    return rf"\text{{{text}}}"


class _Printer(LatexPrinter):
    def _print_Symbol(self, expr: Any, style: str = "plain") -> str:
        return latex_name(expr.name)

    def _print_AppliedUndef(self, expr: Any, exp: str | None = None) -> str:
        text = rf"{latex_name(expr.name)}\left({self._print(expr.args[0])}\right)"
        return text if exp is None else f"{text}^{{{exp}}}"

    def _print_Float(self, expr: Any) -> str:
        digits, _, power = f"{float(expr):.4g}".partition("e")
        return digits + (rf" \cdot 10^{{{int(power)}}}" if power else "")


def as_latex(expression: Any) -> str:
    """Of a SymPy expression, with four digits."""
    return _Printer().doprint(expression)
