"""One side of an equation, read by Python's parser and then checked against the allowed forms."""

import ast
import difflib
import json
import re
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from .expression import FUNCTIONS, ZERO, Expression, evaluate, name, number

MOST_DEPTH, MOST_OPERATIONS, MOST_LETTERS, MOST_TERMS = 50, 20_000, 500, 500

# Without superscripts and fractions, or `x²` would pass for the name of a parameter.
_LETTER = r"[^\W\d²³¹⁰⁴-⁹¼-¾]"
NAME = rf"`(?:[^`\\]|\\.)*`|{_LETTER}(?:{_LETTER}|[\d\u0300-\u036f])*"
_TOKEN = re.compile(
    rf"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>{NAME})"
    r"|(?P<space>\s+)|(?P<sign>\.\.\.|\*\*|[<>]=|[-+*/^(),<>=−·×])|(?P<other>.)"
)
_OPERATORS = {ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_SPELLINGS = {"^": "**", "−": "-", "·": "*", "×": "*"}
_WORDS = {"True": True, "False": False, "None": None, "inf": np.inf}


def refuse(place: tuple[int, int] | None, cause: str) -> NoReturn:
    raise ValueError(cause if place is None else f"Line {place[0]}, column {place[1]}: {cause}")


def suggestion(word: str, options: Iterable[str]) -> str:
    by_folded = {option.casefold(): option for option in options}
    close = difflib.get_close_matches(word.casefold(), by_folded, 1, 0.5)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""


def unquoted(token: str, place: tuple[int, int]) -> str:
    if len(token) > MOST_LETTERS:
        refuse(place, f"a name or number may have {MOST_LETTERS} characters.")
    if token == "known":
        refuse(
            place, "`known` stands for Python code. Write its terms out, or put it in backticks."
        )
    if token[0] != "`":
        return token
    escapes = {"\\`": "`", '"': '\\"'}
    inner = re.sub(r'\\.|"', lambda found: escapes.get(found[0], found[0]), token[1:-1])
    try:
        return json.loads(f'"{inner}"', strict=False)
    except ValueError:
        refuse(place, "this name has a stray backslash. Write `\\\\` for one.")


class Side:
    """Python sees `_` for each name and `0` for each number, so no name can be one of its words."""

    def __init__(self, text: str, line: int, column: int):
        self.line, self.tokens, code = line, {}, ""
        self.signals: dict[str, tuple[int, int]] = {}  # The names that stand as `u(t)`.
        self.end, depth, previous = (line, column + len(text.rstrip())), 0, ""
        for found in _TOKEN.finditer(text):
            kind, token, place = found.lastgroup, found[0], (line, column + found.start())
            if kind == "other":
                remedy = "Write powers with `**`, and put an odd name between backticks."
                refuse(place, f"{token!r} is not allowed here. {remedy}")
            if kind == "space":
                continue
            if (kind != "sign" and previous in ("_", "0", ")")) or previous + token in ("0(", ")("):
                refuse(place, f"an operator is missing before {token!r}. Write `*` for a product.")
            depth += (token == "(") - (token == ")")
            if depth > MOST_DEPTH:
                refuse(place, f"brackets may be nested {MOST_DEPTH} deep.")
            previous = {"number": "0", "name": "_"}.get(str(kind), _SPELLINGS.get(token, token))
            self.tokens[len(code)] = token, place
            code += previous + " "
        try:
            self.tree = ast.parse(code, mode="eval").body
        except SyntaxError as error:
            at = self.tokens.get((error.offset or 0) - 1)
            if depth:
                refuse(at[1] if at else self.end, "the brackets do not match.")
            refuse(
                *((at[1], f"{at[0]!r} is out of place.") if at else (self.end, "it ends early."))
            )
        except (RecursionError, MemoryError):
            refuse((line, column), "this is too long to read. Split it with abbreviations.")

    def place(self, node: Any) -> tuple[int, int]:
        return self.tokens[node.col_offset][1]

    def word(self, node: Any) -> str:
        return unquoted(*self.tokens[node.col_offset])

    def expression(self, node: ast.expr, depth: int = 0) -> Expression:
        place = self.place(node)
        if depth > MOST_DEPTH:
            refuse(place, f"operations may be nested {MOST_DEPTH} deep. Use abbreviations.")

        def inner(*nodes: ast.expr) -> tuple[Expression, ...]:
            return tuple(self.expression(each, depth + 1) for each in nodes)

        match node:
            case ast.Constant(value=int()):
                result = number(float(self.word(node)))
            case ast.Name():
                return Expression("name", value=self.word(node), place=place)
            case ast.UnaryOp(op=ast.UAdd() | ast.USub() as sign):
                (result,) = inner(node.operand)
                result = result if isinstance(sign, ast.UAdd) else -result
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                terms = []  # In a loop, because a long sum is a deep tree.
                while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                    (term,) = inner(node.right)
                    terms.append(term if isinstance(node.op, ast.Add) else -term)
                    node = node.left
                if len(terms) >= MOST_TERMS:
                    refuse(place, f"a sum may have {MOST_TERMS} terms. Use abbreviations.")
                result = Expression("+", (*inner(node), *reversed(terms)))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                result = Expression(_OPERATORS[type(node.op)], inner(node.left, node.right))
                if result.op == "/" and result.args[1] == ZERO:
                    refuse(self.place(node.right), "this divides by zero.")
            case ast.Compare(ops=[sign]) if type(sign) in _COMPARISONS:
                result = Expression(_COMPARISONS[type(sign)], inner(node.left, *node.comparators))
            case ast.Call(func=ast.Name(), keywords=[]):
                is_quoted = self.tokens[node.func.col_offset][0][0] == "`"
                result = _call(self.word(node.func), is_quoted, inner(*node.args), place)
                if result.op == "name":
                    self.signals.setdefault(result.value, place)
            case ast.Constant():
                refuse(place, "`...` may only end a rate, as in `dx/dt = -k*x + ...`.")
            case _:
                refuse(place, "only numbers, names, arithmetic and functions are allowed.")
        if not result.names() and not any(part.op == "delayed" for part in result.walk()):
            with np.errstate(all="ignore"):
                if not np.isfinite(evaluate(result, {}, np, float)):
                    refuse(place, "this is not a finite number.")
        return result

    def literal(self, node: ast.expr) -> Any:
        """A number, a pair of numbers, or one of the words that the `repr` of a `Parameter` has."""
        if isinstance(node, ast.Tuple):
            return tuple(map(self.literal, node.elts))
        match node:
            case ast.Name() if self.word(node) in _WORDS:
                return _WORDS[self.word(node)]
            case ast.UnaryOp(ast.USub(), ast.Name() as size) if self.word(size) == "inf":
                return -np.inf
        return self.number(node)

    def number(self, node: ast.expr) -> float:
        expression = self.expression(node)
        if any(part.op in ("name", "delayed") for part in expression.walk()):
            refuse(self.place(node), "a number is needed here.")
        return float(evaluate(expression, {}, np, float))


def _call(
    function: str, is_quoted: bool, arguments: tuple[Expression, ...], place: tuple[int, int]
) -> Expression:
    if function in FUNCTIONS and not is_quoted:
        if len(arguments) != (count := FUNCTIONS[function][2]):
            refuse(place, f"{function} takes {count} argument{'s' * (count > 1)}.")
        return Expression(function, arguments)
    terms = arguments[0].args if len(arguments) == 1 and arguments[0].op == "+" else arguments
    if len(arguments) != 1 or terms[0] != name("t"):
        refuse(
            place,
            f"there is no function {function!r}.{suggestion(function, FUNCTIONS)} Write `*` for a "
            f"product, or `{function}(t - delay)` for a delayed input.",
        )
    if len(terms) == 1:
        return Expression("name", value=function, place=place)
    delay = -terms[1] if len(terms) == 2 else Expression("+", tuple(-term for term in terms[1:]))
    return Expression("delayed", (delay,), function, place)
