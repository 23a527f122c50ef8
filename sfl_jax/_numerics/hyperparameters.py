"""Modules that store positive numbers as logarithms, and show and take them as they are."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import wadler_lindig as wl

from .trees import floating, is_traced, log_positive, replace

_LOG = "log_"
_MOST_SHOWN = 24


class AbstractTunable(eqx.Module):
    """A field named `log_lam` prints as `lam`, and `replace(lam=...)` sets it."""

    def replace(self, **values: Any) -> Self:
        """A copy with other values, as in `kernel.replace(lengthscale=2.0)`. It can be traced."""
        fields = {
            field.name.removeprefix(_LOG): field.name
            for field in dataclasses.fields(self)
            if not field.metadata.get("static")
        }
        changes = {}
        for name, value in values.items():
            if name not in fields:
                raise TypeError(
                    f"`replace` cannot set `{name}` of a {type(self).__name__}. It sets: "
                    f"{', '.join(fields)}. For anything else, construct a new one."
                )
            if fields[name] != name:
                value = self._logarithm(value, name)
            elif eqx.is_inexact_array(getattr(self, name)):
                value = floating(value)
            changes[fields[name]] = value
        return replace(self, **changes)

    def _logarithm(self, value: Any, name: str) -> Any:
        return log_positive(value, name)

    def __pdoc__(self, **options: Any) -> Any:
        """How Equinox prints it, alone or inside another module."""
        values = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_logarithm = field.name.startswith(_LOG) and eqx.is_array(value)
            values[field.name.removeprefix(_LOG)] = _exp(value) if is_logarithm else value
        return self._printed(values, options)

    def _printed(self, values: dict[str, Any], options: dict[str, Any]) -> Any:
        shown = [(name, _readable(value)) for name, value in values.items() if value is not None]
        return wl.bracketed(
            begin=wl.TextDoc(f"{type(self).__name__}("),
            docs=wl.named_objs(shown, **options),
            sep=wl.comma,
            end=wl.TextDoc(")"),
            indent=options["indent"],
        )


def _exp(value: Any) -> Any:
    return (jnp if is_traced(value) else np).exp(value)


def _readable(value: Any) -> Any:
    is_short = eqx.is_inexact_array(value) and value.size <= _MOST_SHOWN
    return _Numbers(value) if is_short and not is_traced(value) else value


class _Numbers:
    def __init__(self, values: Any):
        self.values = np.asarray(values, float)

    def __repr__(self) -> str:
        if self.values.ndim:
            return f"[{', '.join(repr(_Numbers(row)) for row in self.values)}]"
        return f"{self.values:.6g}"
