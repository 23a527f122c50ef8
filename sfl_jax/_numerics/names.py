"""Names of states and inputs, kept out of compiled programs so that renaming compiles nothing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
from jax.tree_util import PyTreeDef, default_registry

from .trees import replace

# Each name's stand-in is one private-use character, which `str.translate` finds in derived names.
_FIRST_STAND_IN = 0xF0000

if TYPE_CHECKING:  # Or a type checker would take it for a default value.
    display_names = eqx.field
else:

    def display_names(**kwargs: Any) -> Any:
        """Declare a static tuple of names that no computation depends on."""
        return eqx.field(metadata={"display": True}, **kwargs | {"static": True})


@functools.lru_cache(256)
def without_names(structure: Any) -> tuple[Any, tuple[str, ...]]:
    """The structure with stand-ins, which are equal where the names are; and the names."""
    seen: dict[str, str] = {}
    plain = _renamed(
        structure, lambda name: seen.setdefault(name, chr(_FIRST_STAND_IN + len(seen)))
    )
    return plain, tuple(seen)


@functools.lru_cache(256)
def with_names(structure: Any, names: tuple[str, ...]) -> Any:
    return _renamed(structure, lambda name: restored(name, names))


def restored(text: str, names: tuple[str, ...]) -> str:
    return text.translate(dict(enumerate(names, _FIRST_STAND_IN)))


def _renamed(structure: Any, rename: Callable[[str], str]) -> Any:
    node = structure.node_data()
    if node is None:
        return structure
    children = [_renamed(child, rename) for child in structure.children()]
    fields = dataclasses.fields(node[0]) if issubclass(node[0], eqx.Module) else ()
    if keys := [field.name for field in fields if field.metadata.get("display")]:
        shell = _joined(node, [jax.tree.structure(0)] * len(children)).unflatten(
            [0] * len(children)
        )
        changes = {key: tuple(map(rename, getattr(shell, key))) for key in keys}
        node = jax.tree.structure(replace(shell, **changes)).node_data()
    return _joined(node, children)


def _joined(node: Any, children: list[Any]) -> Any:
    return PyTreeDef.from_node_data_and_children(default_registry, node, children)
