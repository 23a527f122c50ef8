"""The classes that a file may name, and how those of older files become today's."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import equinox as eqx

Migration = Callable[[str, dict[str, Any]], tuple[str, dict[str, Any]]]

# Entry k takes a class's name and fields from version k + 1 to the next. Append one whenever a
# stored class changes its name, its fields or their meaning.
MIGRATIONS: list[Migration] = []


def current_version() -> int:
    return len(MIGRATIONS) + 1


def migrated(name: str, fields: dict[str, Any], version: int) -> tuple[str, dict[str, Any]]:
    for migration in MIGRATIONS[version - 1 :]:
        name, fields = migration(name, fields)
    return name, fields


def signature(name: str, fields: Iterable[str]) -> str:
    """How a file identifies a class. With no module path in it, classes can move between files."""
    return f"{name}({', '.join(sorted(fields))})"


def library_classes() -> dict[str, type]:
    classes = filter(is_library_class, subclasses(eqx.Module))
    return {signature(cls.__name__, field_names(cls)): cls for cls in classes}


def is_library_class(cls: type) -> bool:
    return issubclass(cls, eqx.Module) and cls.__module__.startswith("sfl_jax._")


def subclasses(cls: type) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from subclasses(child)


def field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]
