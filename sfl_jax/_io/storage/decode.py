"""From JSON and bytes back to a model. Nothing that a file names is imported or called."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._models import Field
from ..._numerics.trees import as_module
from .schema import KINDS, is_stored, library_classes, migrated

_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class WrongPart(ValueError):
    """The fault is in what the user handed back, not in the file."""


class Decoder:
    """Reads arrays in the order they were written, so it never holds more than the file does.

    Attributes:
        wanted: The keywords of the user's parts.
        missing: How to hand back each one that is not among `parts`. `None` stands in for it.
    """

    def __init__(self, version: int, arrays: bytes, parts: Mapping[str, Any]):
        self.version, self.arrays, self.parts = version, arrays, parts
        self.offset = 0
        self.classes = library_classes()
        self.wanted: set[str] = set()
        self.missing: list[str] = []

    def decode(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"array": str(dtype), "shape": list(shape)} if dtype in _DTYPES:
                return self._array(jnp.dtype(dtype), shape)
            case {"key": data, "impl": str(impl)}:
                return jax.random.wrap_key_data(self.decode(data), impl=impl)
            case {"tuple": list(items)}:
                return tuple(map(self.decode, items))
            case {"list": list(items)}:
                return list(map(self.decode, items))
            case {"dict": dict(items)}:
                return self._values(items)
            case {"kind": str(name), "values": dict(fields)} | {
                "class": str(name),
                "fields": dict(fields),
            }:
                return self._module(*migrated(name, self._values(fields), self.version))
            case {"user": str(keyword), "leaves": dict(leaves)}:
                return self._users_part(keyword, node, self._values(leaves))
        raise ValueError("an entry is of no known kind")

    def _values(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(node) for name, node in nodes.items()}

    def _array(self, dtype: np.dtype, shape: list[Any]) -> np.ndarray:
        if len(shape) > 32 or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("an array has an impossible shape")
        array = np.frombuffer(self.arrays, dtype, math.prod(shape), self.offset).reshape(shape)
        self.offset += array.nbytes
        return array.copy()

    def _module(self, name: str, fields: dict[str, Any]) -> Any:
        if name not in KINDS or fields.keys() != KINDS[name].fields.keys():
            raise ValueError(f"this release has no entry {f'{name} with {sorted(fields)}':.300}")
        # Constructors take other arguments than the fields, such as values for their logarithms.
        module = object.__new__(self.classes[KINDS[name].class_name])
        for key, field in KINDS[name].fields.items():
            object.__setattr__(module, field, fields[key])
        x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
        if isinstance(module, Field) and module.expansion.coefficients.dtype == np.float64:
            return module if x64 else module.narrowed()
        return module

    def _users_part(self, keyword: str, node: dict[str, Any], saved: dict[str, Any]) -> Any:
        self.wanted.add(keyword)
        part, item, was = self.parts.get(keyword), node["item"], node["was"]
        if item is not None:
            part = part.get(item) if isinstance(part, Mapping) else None
        if part is None:
            value = "..." if item is None else f"{{{item!r}: ...}}"
            request = f"`{keyword}={value}` (it was {was})"
            self.missing += [request] * (request not in self.missing)
            return None

        def is_replaced(node: Any) -> bool:
            return keyword == "like" and (node is None or is_stored(node))

        given = {
            jax.tree_util.keystr(path): leaf
            for path, leaf in jax.tree.leaves_with_path(part, is_leaf=is_replaced)
        }
        for path, value in saved.items():
            if eqx.is_array(value):
                fits = eqx.is_array_like(given.get(path)) and np.shape(given[path]) == value.shape
                wanted = f"has shape {value.shape}"
            else:
                fits, wanted = path in given, f"is a {type(value).__name__}"
            if not fits:
                raise WrongPart(
                    f"`{keyword}` must be built like the saved {was}, whose leaf `{path}` "
                    f"{wanted}. Its values do not matter: the saved ones replace them."
                )
        part = jax.tree.map_with_path(
            lambda path, leaf: saved.get(jax.tree_util.keystr(path), leaf),
            part,
            is_leaf=is_replaced,
        )
        return as_module(part) if node["wrapped"] or saved else part
