"""The classes that a file may name, and how those of older files become today's."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import equinox as eqx
import numpy as np

from ..._numerics.trees import Function

Migration = Callable[[str, dict[str, Any]], tuple[str, dict[str, Any]]]


def _to_version_2(name: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if name == "Landweber":
        return name, {"log_iterations": np.asarray(np.log(fields["iterations"]))}
    if name == "SpectralCutoff":
        return name, fields | {"softness": 0.0}
    if name == "Report":  # The winner's error when it was compared is all that is known.
        errors = np.take_along_axis(fields["rollout_errors"], fields["chosen"][..., None], -1)
        by_candidate = {
            key: np.pad(fields[key], [(0, 0)] * (errors.ndim - 1) + [(0, 3)])
            for key in ("rollout_errors", "neg_log_evidences", "tried")
        }
        return name, fields | by_candidate | {"model_error": errors[..., 0], "assessment": None}
    if name == "Field":
        return name, fields | {"law": None, "estimate": None}
    return name, fields


# Entry k takes a class's name and fields from version k + 1 to the next. Append one whenever a
# stored class changes its name, its fields or their meaning.
MIGRATIONS: list[Migration] = [_to_version_2]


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


def is_stored(value: Any) -> bool:
    """Whether a file holds it whole."""
    return is_library_class(type(value)) and not isinstance(value, Function)


def subclasses(cls: type) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from subclasses(child)


def field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]
