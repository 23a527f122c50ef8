"""The symbolic part of a field, as text."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from .._kernels import AbstractKernel, AbstractTerms, Projected, Sum
from .._kernels.terms import term_values
from .._numerics.trees import replace

if TYPE_CHECKING:
    from .field import Field


class Equations(str):
    """One line per state, in the user's units and names.

    In the text and in the names of terms, backticks enclose a name that is not an identifier, or
    that is `known` or `kernel`.

    Attributes:
        terms: For each state, the coefficient of each term. The constant's name is `"1"`.
        kernel_share: For each state, the RMS of what the terms leave out over the RMS of the
            field, on the training data. `known` is not counted as left out.
    """

    terms: dict[str, dict[str, float]]
    kernel_share: dict[str, float]

    def __repr__(self) -> str:
        return str(self)


def equations(field: "Field") -> Equations:
    names, centres = field.state_names, field.expansion.centres
    variables = _symbols(names + field.input_names)
    states = variables[: len(names)]
    terms: list[dict[str, float]] = [{} for _ in names]
    explained = np.zeros(centres.x.shape)

    def add(direction: np.ndarray, name: str, coefficient: float) -> None:
        for row in np.flatnonzero(direction * coefficient):
            total = terms[row].get(name or "1", 0.0) + float(direction[row] * coefficient)
            terms[row][name or "1"] = total

    if field.baseline is not None:
        explained += np.asarray(jax.device_get(field.baseline)(np.asarray(centres.x)))
        add(np.asarray(field.baseline.offset), "1", 1.0)
        for name, column in zip(states, np.asarray(field.baseline.matrix).T, strict=True):
            add(column, name, 1.0)
    for library, mixing, weights in _libraries(field):
        coefficients = weights * np.asarray(library.deviations())
        values = np.asarray(term_values(library, centres))
        explained += (values @ coefficients[..., None])[..., 0].T @ mixing.T
        for output, row in enumerate(coefficients):
            for named, coefficient in zip(library.names(variables, output), row, strict=True):
                if named is not None:
                    add(mixing[:, output], named[1], named[0] * coefficient)

    free = replace(field, positivity=None)  # The limit near zero is no part of the kernel.
    total = np.asarray(free(centres.x, centres.u if field.input_names else None), float)
    known = (
        np.zeros_like(total) if field.known is None else np.asarray(centres.evaluate(field.known))
    )
    left = np.linalg.norm(total - known - explained, axis=0)
    shares = left / np.maximum(np.linalg.norm(total, axis=0), 1e-300)
    shares[shares < 1e-4] = 0  # Rounding, in float32.
    result = Equations("\n".join(map(_line, states, terms, shares, np.any(known != 0, axis=0))))
    result.terms = dict(zip(names, terms, strict=True))
    result.kernel_share = dict(zip(names, shares.tolist(), strict=True))
    return result


def _symbols(names: tuple[str, ...]) -> list[str]:
    """Names that cannot be taken for numbers, expressions, our own words or one another."""
    symbols = []
    for k, name in enumerate(names):
        # Escaped, so that a line break or a backtick in a name cannot end it.
        quoted = "`" + json.dumps(name, ensure_ascii=False)[1:-1].replace("`", "\\`") + "`"
        if name in names[:k]:
            symbols.append(f"{quoted}[{names[: k + 1].count(name)}]")
        else:
            is_plain = name.isidentifier() and name not in ("known", "kernel")
            symbols.append(name if is_plain else quoted)
    return symbols


def _line(state: str, terms: dict[str, float], share: float, has_known: bool) -> str:
    pieces = ["known"] if has_known else []
    for name, coefficient in terms.items():
        number = f"{coefficient:.6g}"
        if name == "1" or name.startswith("1/"):
            pieces.append(number + name[1:])
        else:
            pieces.append({"1": "", "-1": "-"}.get(number, number + "*") + name)
    if share:
        pieces.append(f"kernel ({share:.2%} of the field)")
    text = pieces[0] if pieces else "0"
    for piece in pieces[1:]:
        text += f" - {piece[1:]}" if piece.startswith("-") else f" + {piece}"
    return f"d{state}/dt = {text}"


def _libraries(field: "Field") -> Iterator[tuple[AbstractTerms, np.ndarray, np.ndarray]]:
    """Each library that is a summand of the kernel, its directions, and its features' weights."""
    expansion, kernel = field.expansion, field.kernel
    centres, coefficients = expansion.centres, np.asarray(expansion.coefficients, float)
    mixing = np.eye(len(field.state_names))
    if not expansion.of_features and kernel.kind(centres) == "matrix":
        coefficients = coefficients.reshape(1, len(centres), -1)
    by_output = coefficients.swapaxes(1, 2).reshape(-1, coefficients.shape[1])
    if isinstance(kernel, Projected):
        kernel, mixing = kernel.kernel, np.asarray(kernel.matrix, float)
        if not expansion.of_features:
            by_output = mixing.T @ by_output
    parts = list(_summands(kernel))
    if any(part.kind(centres) == "matrix" for part in parts):
        return
    start = 0
    for part in parts:
        size = part.feature_shapes(centres).values.shape[-1]
        if isinstance(part, AbstractTerms) and expansion.of_features:
            yield part, mixing, by_output[:, start : start + size]
        elif isinstance(part, AbstractTerms):
            yield part, mixing, (by_output[:, None] @ np.asarray(part.weighted(centres)))[:, 0]
        start += size


def _summands(kernel: AbstractKernel) -> Iterator[AbstractKernel]:
    if isinstance(kernel, Sum):
        for part in kernel.parts:
            yield from _summands(part)
    else:
        yield kernel
