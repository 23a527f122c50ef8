"""A JAX function as lines of NumPy. Whatever does not depend on its arguments is computed now."""

import functools
import math
import re
import string
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import jax
import numpy as np
from jax.extend.core import Literal

MOST_LINES = 20_000

_SAME = "abs ceil floor sign exp exp2 expm1 log log1p log2 sqrt cbrt square"
_WAVES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_SIGNS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SIGNS |= {"and": "&", "or": "|", "xor": "^"}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "and": "all", "or": "any"}
# Templates, filled with the arguments and with the primitive's parameters.
_FORMS = {
    **{name: f"np.{name}({{0}})" for name in (*_SAME.split(), *_WAVES)},
    **{f"a{f}": f"np.arc{f}({{0}})" for f in _WAVES},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    **{f"reduce_{name}": f"np.{f}({{0}}, axis={{axes}})" for name, f in _REDUCTIONS.items()},
    "neg": "-{0}",
    "not": "~{0}",
    "max": "np.maximum({0}, {1})",
    "min": "np.minimum({0}, {1})",
    "rem": "np.fmod({0}, {1})",
    "atan2": "np.arctan2({0}, {1})",
    "clamp": "np.clip({1}, {0}, {2})",
    "fmuladd": "{0} * {1} + {2}",
    "one_minus_square": "1 - {0} ** 2",
    "rsqrt": "1 / np.sqrt({0})",
    "logistic": "1 / (1 + np.exp(-{0}))",
    "is_finite": "np.isfinite({0})",
    "integer_pow": "{0} ** {y}",
    "convert_element_type": "{0}.astype(np.{new_dtype})",
    "transpose": "np.transpose({0}, {permutation})",
}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_IDENTITIES = {"copy", "stop_gradient", "optimization_barrier", "device_put", "name"}
# Primitives that only move entries, and which of their arguments hold the entries.
_MOVES = {
    **dict.fromkeys(("slice", "dynamic_slice", "gather", "rev", "split", "tile"), slice(1)),
    **dict.fromkeys(("reshape", "squeeze", "unstack", "broadcast_in_dim"), slice(1)),
    **dict.fromkeys(("concatenate", "stack", "pad"), slice(None)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
}


class Variable(NamedTuple):
    """A value that depends on the arguments. Any other value is a NumPy array."""

    name: str
    shape: tuple[int, ...]


class Program(NamedTuple):
    constants: list[str]
    lines: list[str]
    result: str


def translated(fn: Callable[..., Any], shapes: dict[str, tuple[int, ...]]) -> Program:
    """`fn` takes float64 arrays with these names and shapes, and returns one array."""
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        jaxpr = jax.make_jaxpr(fn)(*map(np.zeros, shapes.values()))
        writer = _Writer()
        (result,) = writer.call(jaxpr, [Variable(*each) for each in shapes.items()])
    return writer.program(writer.text(result))


class _Writer:
    def __init__(self) -> None:
        self.lines: dict[str, str] = {}  # The name of each expression, so that none is repeated.
        self.constants: dict[Any, tuple[str, np.ndarray]] = {}

    def program(self, result: str) -> Program:
        """Only what the result needs."""
        needed, lines = {result}, []
        for code, name in reversed(self.lines.items()):
            if name in needed:
                needed.update(re.findall(r"\b[vc]\d+\b", code))
                lines.append(f"{name} = {code}")
        constants = [f"{c} = {_literal(x)}" for c, x in self.constants.values() if c in needed]
        return Program(constants, lines[::-1], result)

    def text(self, value: Any) -> str:
        if isinstance(value, Variable):
            return value.name
        key = value.dtype, value.shape, value.tobytes()
        return self.constants.setdefault(key, (f"c{len(self.constants)}", value))[0]

    def line(self, code: str, shape: tuple[int, ...]) -> Variable:
        if len(self.lines) >= MOST_LINES:
            _refuse(f"it takes over {MOST_LINES:,} operations")
        return Variable(self.lines.setdefault(code, f"v{len(self.lines)}"), shape)

    def call(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= zip(jaxpr.constvars, map(np.asarray, getattr(closed, "consts", ())), strict=True)

        def read(atoms: Any) -> list[Any]:
            return [
                np.asarray(a.val, cast(Any, a.aval).dtype) if isinstance(a, Literal) else values[a]
                for a in atoms
            ]

        for eqn in jaxpr.eqns:
            values |= zip(eqn.outvars, self.equation(eqn, read(eqn.invars)), strict=True)
        return read(jaxpr.outvars)

    def equation(self, eqn: Any, arguments: list[Any]) -> list[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            return self.call(params.get("jaxpr") or params["call_jaxpr"], arguments)
        if name in _IDENTITIES:
            return arguments
        if not any(isinstance(each, Variable) for each in arguments):
            return _evaluated(eqn, arguments)
        shapes = [tuple(out.aval.shape) for out in eqn.outvars]
        if name == "cond":
            which, *rest = arguments
            if not isinstance(which, Variable):
                return self.call(params["branches"][int(which)], rest)
            cases = zip(*(self.call(branch, rest) for branch in params["branches"]), strict=True)
            return [self.chosen(which, *each) for each in zip(cases, shapes, strict=True)]
        if name == "scan":
            return self.unrolled(params, arguments, shapes)
        if name == "select_n":
            return [self.chosen(arguments[0], arguments[1:], shapes[0])]
        if name in _MOVES:
            return self.moved(eqn, arguments, shapes)
        return [self.line(self.code(eqn, arguments), shapes[0])]

    def code(self, eqn: Any, arguments: list[Any]) -> str:
        name, params, texts = eqn.primitive.name, eqn.params, list(map(self.text, arguments))
        if name == "dot_general":
            ranks = [len(each.shape) for each in arguments]
            return f'np.einsum("{_subscripts(params, *ranks)}", {texts[0]}, {texts[1]})'
        if name == "polynomial":
            return functools.reduce(lambda rest, c: f"({rest}) * {texts[0]} + {c}", texts[:0:-1])
        if name == "scatter-add" and not isinstance(arguments[1], Variable):
            size, shape = math.prod(arguments[0].shape), arguments[0].shape
            bins = self.text(_destinations(eqn, *arguments))
            sums = f"np.bincount({bins}, np.ravel({texts[2]}), {size + 1})[1:]"
            return f"{texts[0]} + {sums}.reshape({shape})"
        if name not in _FORMS or (name == "div" and eqn.outvars[0].aval.dtype.kind != "f"):
            _refuse(f"it uses JAX's `{name}`")
        plain = {k: tuple(map(int, v)) for k, v in params.items() if k in ("axes", "permutation")}
        return _FORMS[name].format(*texts, **params | plain)

    def chosen(self, which: Any, cases: Sequence[Any], shape: tuple[int, ...]) -> Any:
        if not isinstance(which, Variable) and len(distinct := np.unique(which)) == 1:
            return cases[int(distinct[0])]
        which, texts = self.text(which), list(map(self.text, cases))
        if len(cases) == 2:
            return self.line(f"np.where({which}, {texts[1]}, {texts[0]})", shape)
        return self.line(f"np.choose({which}, [{', '.join(texts)}])", shape)

    def moved(self, eqn: Any, arguments: list[Any], shapes: list[tuple[int, ...]]) -> list[Any]:
        """The primitive is run on the entries' positions, which shows where each one goes."""
        name, which = eqn.primitive.name, _MOVES[eqn.primitive.name]
        data = arguments[which]
        if name == "broadcast_in_dim" and math.prod(shapes[0]) != math.prod(data[0].shape):
            sizes = dict(zip(eqn.params["broadcast_dimensions"], data[0].shape, strict=True))
            kept = tuple(sizes.get(axis, 1) for axis in range(len(shapes[0])))
            code = f"np.broadcast_to(np.reshape({data[0].name}, {kept}), {shapes[0]})"
            return [self.line(code, shapes[0])]
        ends = np.cumsum([0, *(math.prod(each.shape) for each in data)])
        numbered = list(arguments)
        numbered[which] = [
            np.arange(ends[k], ends[k + 1], dtype=float).reshape(each.shape)
            for k, each in enumerate(data)
        ]
        if any(isinstance(each, Variable) for each in numbered):
            _refuse("it chooses entries by an index that depends on the state")
        texts = list(map(self.text, data))
        pool = texts[0] if len(data) == 1 else f"np.concatenate([{', '.join(texts)}], axis=None)"
        results = []
        options = {"fill_value": np.nan} if name == "gather" else {}
        for places, shape in zip(_evaluated(eqn, numbered, **options), shapes, strict=True):
            if np.isnan(places).any():
                _refuse("it reads beyond the end of an array")
            if np.array_equal(places.ravel(), np.arange(ends[-1])):
                results.append(self.line(f"np.reshape({pool}, {shape})", shape))
            else:
                results.append(
                    self.line(f"np.take({pool}, {self.text(places.astype(int))})", shape)
                )
        return results

    def unrolled(self, params: Any, arguments: list[Any], shapes: list[Any]) -> list[Any]:
        body, length = params["jaxpr"], params["length"]
        # What is scanned over has one axis more outside the body than inside.
        whole = sum(len(x.shape) == a.ndim for x, a in zip(arguments, body.in_avals, strict=True))
        carried = sum(len(s) == a.ndim for s, a in zip(shapes, body.out_avals, strict=True))
        fixed, carry = arguments[: whole - carried], arguments[whole - carried : whole]
        rows: list[Any] = [None] * length
        for k in range(length)[:: -1 if params["reverse"] else 1]:
            pieces = [
                self.line(f"{x.name}[{k}]", x.shape[1:]) if isinstance(x, Variable) else x[k, ...]
                for x in arguments[whole:]
            ]
            results = self.call(body, [*fixed, *carry, *pieces])
            carry, rows[k] = results[:carried], results[carried:]
        columns = (
            ", ".join(self.text(row[k]) for row in rows) for k in range(len(shapes[carried:]))
        )
        pairs = zip(columns, shapes[carried:], strict=True)
        return [*carry, *(self.line(f"np.reshape([{text}], {s})", s) for text, s in pairs)]


def _evaluated(eqn: Any, arguments: list[Any], **changes: Any) -> list[Any]:
    results = eqn.primitive.bind(*arguments, **eqn.params | changes)
    return list(map(np.asarray, results if eqn.primitive.multiple_results else [results]))


def _destinations(eqn: Any, operand: Any, indices: np.ndarray, updates: Any) -> np.ndarray:
    """The flat position, from 1, to which a `scatter-add` adds each update; 0 if to none."""
    positions = 1.0 + np.arange(math.prod(operand.shape)).reshape(operand.shape)
    _, back = jax.vjp(
        lambda each: eqn.primitive.bind(positions, indices, each, **eqn.params),
        np.zeros(updates.shape),
    )
    return np.ravel(back(positions)[0]).astype(int)


def _subscripts(params: Any, left_rank: int, right_rank: int) -> str:
    letters = string.ascii_letters
    left, right = letters[:left_rank], list(letters[left_rank : left_rank + right_rank])
    summed, batched = params["dimension_numbers"]
    for pair in (summed, batched):
        for i, j in zip(*pair, strict=True):
            right[j] = left[i]
    result = [left[i] for i in batched[0]]
    result += [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    return f"{left},{''.join(right)}->{''.join(result)}"


def _literal(array: np.ndarray) -> str:
    """With every digit. An axis along which nothing changes is written once."""
    core = array
    for axis in range(array.ndim if array.size > 16 else 0):
        first = core.take([0], axis)
        core = first if (core == first).all() else core
    numbers = re.sub("inf|nan", r"np.\g<0>", ", ".join(map(repr, core.ravel().tolist())))
    if array.ndim == 0:
        return f"np.{array.dtype}({numbers})"
    lines = "\n".join(re.findall(r"\S.{0,90}(?:,|$)", numbers))
    text = (
        f"np.array([\n{textwrap.indent(lines, '    ')}\n], np.{array.dtype}).reshape({core.shape})"
    )
    return text if core.shape == array.shape else f"np.broadcast_to({text}, {array.shape})"


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"This model cannot be written in NumPy, because {cause}. Call the model itself, or use "
        "`jax.export`."
    )
