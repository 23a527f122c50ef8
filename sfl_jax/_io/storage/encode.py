"""From a model to JSON and the bytes of its arrays."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._filters import AbstractFilter
from ..._kernels import AbstractKernel, Terms
from ..._models import Field
from ..._numerics.trees import Function
from ..._solvers import AbstractSolver
from ..._stencils import AbstractStencil
from .schema import KINDS, is_stored, kind_of

_ROLES = {
    AbstractKernel: "kernel",
    AbstractFilter: "filter",
    AbstractStencil: "stencil",
    AbstractSolver: "solver",
}


class Encoder:
    """Collects the arrays, and a keyword of `load` for each part that the user wrote."""

    def __init__(self) -> None:
        self.arrays = bytearray()
        self.users_parts: dict[str, list[Any]] = {}

    def encode_whole(self, tree: Any) -> Any:
        """A tree with a container or module of the user's in it needs that user's `like`."""
        if _is_plain(tree):
            return self.encode(tree)
        return self._users_part(tree, "like")

    def encode(self, value: Any, place: str = "") -> Any:
        """`place` is the key that holds `value`."""
        if isinstance(value, np.integer | np.bool_) and place:  # Such as a static count from NumPy.
            value = value.item()
        if eqx.is_array(value):  # First, because NumPy's float64 is also a `float`.
            return self._array(value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) is tuple or type(value) is list:
            return {type(value).__name__: [self.encode(item, place) for item in value]}
        if isinstance(value, dict) and _is_table(value):
            return {"dict": {key: self.encode(item, place) for key, item in value.items()}}
        if is_stored(value):
            return self._module(value)
        return self._users_part(value, self._keyword(value, place))

    def _array(self, value: Any) -> Any:
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            impl = str(jax.random.key_impl(value))
            return {"key": self._array(jax.random.key_data(value)), "impl": impl}
        array = np.asarray(value)
        self.arrays += array.tobytes()
        return {"array": array.dtype.name, "shape": array.shape}

    def _module(self, module: Any) -> Any:
        if isinstance(module, Field) and module.remainder is not None:
            # One form on disk, whatever the x64 setting of the program that saves.
            with jax.enable_x64(True):
                module = _on_host(module).widened()
        kind, values = kind_of(module), {}
        for key, name in KINDS[kind].fields.items():
            if isinstance(module, Terms) and name == "custom":
                terms = zip(module.custom, module.custom_names, strict=True)
                values[key] = {"tuple": [self._users_part(f, key, item) for f, item in terms]}
            else:
                values[key] = self.encode(getattr(module, name), key)
        return {"kind": kind, "values": values}

    def _keyword(self, part: Any, place: str) -> str:
        """Copies of one function or module share a keyword. Others in the same role get numbers."""
        role = next((name for cls, name in _ROLES.items() if isinstance(part, cls)), place)
        seen = self.users_parts.setdefault(role, [])
        leaves, structure = jax.tree.flatten(eqx.filter(part, eqx.is_array, inverse=True))
        shapes = [leaf.shape for leaf in jax.tree.leaves(eqx.filter(part, eqx.is_array))]
        identity = (structure, leaves, shapes)
        if identity not in seen:
            seen.append(identity)
        number = seen.index(identity) + 1
        return role if number == 1 else f"{role}_{number}"

    def _users_part(self, part: Any, keyword: str, item: str | None = None) -> Any:
        self.users_parts.setdefault(keyword, [])
        original = part.fn if isinstance(part, Function) else part
        # In a part of a model the library's modules are built by the user's code too.
        is_whole = is_stored if keyword == "like" else eqx.is_array
        nodes = jax.tree.leaves_with_path(part, is_leaf=is_whole)
        leaves = [(path, node) for path, node in nodes if eqx.is_array(node) or is_whole(node)]
        return {
            "user": keyword,
            "item": item,
            "was": getattr(original, "__name__", type(original).__name__),
            "wrapped": isinstance(part, Function),
            "leaves": {jax.tree_util.keystr(path): self.encode(leaf) for path, leaf in leaves},
        }


def _is_table(value: Any) -> bool:
    return type(value) is dict and all(type(key) is str for key in value)


def _is_plain(tree: Any) -> bool:
    if type(tree) in (tuple, list) or _is_table(tree):
        return all(map(_is_plain, tree.values() if _is_table(tree) else tree))
    is_scalar = tree is None or isinstance(tree, bool | int | float | str)
    return is_scalar or eqx.is_array(tree) or is_stored(tree)


def _on_host(field: Field) -> Field:
    """NumPy has float64 whatever the device."""
    return jax.tree.map(lambda x: np.asarray(x) if eqx.is_inexact_array(x) else x, field)
