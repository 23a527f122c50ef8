"""The kinds of entry that a file may hold, and how those of older files become today's."""

import re
import tomllib
from collections.abc import Callable, Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from ..._numerics.trees import Function

Migration = Callable[[str, dict[str, Any]], tuple[str, dict[str, Any]]]


class Kind(NamedTuple):
    """Attributes:
    fields: For each key in the file, the field of the class that holds its value.
    """

    class_name: str
    fields: dict[str, str]


KINDS = {
    kind: Kind(row["class"], {k.split(":")[0]: k.split(":")[-1] for k in row["keys"].split()})
    for kind, row in tomllib.loads((files(str(__package__)) / "kinds.toml").read_text()).items()
}


def _to_version_2(name: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", name.lstrip("_")).lower()  # It named the classes.
    if name == "landweber":
        return name, {"log_iterations": np.asarray(np.log(fields["iterations"]))}
    if name == "spectral_cutoff":
        return name, fields | {"softness": 0.0}
    if name == "report":  # The winner's error when it was compared is all that is known.
        errors = np.take_along_axis(fields["rollout_errors"], fields["chosen"][..., None], -1)
        by_candidate = {
            key: np.pad(fields[key], [(0, 0)] * (errors.ndim - 1) + [(0, 3)])
            for key in ("rollout_errors", "neg_log_evidences", "tried")
        }
        terms = np.zeros((*errors.shape[:-1], 0), np.uint8)
        added = {"model_error": errors[..., 0], "assessment": None, "terms": terms}
        return name, fields | by_candidate | added
    if name == "field":
        return name, fields | {"law": None, "estimate": None}
    return name, fields


# Entry k takes an entry's kind and values from version k + 1 to the next. Append one whenever a
# kind changes its keys or their meaning.
MIGRATIONS: list[Migration] = [_to_version_2]


def current_version() -> int:
    return len(MIGRATIONS) + 1


def migrated(name: str, fields: dict[str, Any], version: int) -> tuple[str, dict[str, Any]]:
    for migration in MIGRATIONS[version - 1 :]:
        name, fields = migration(name, fields)
    return name, fields


def kind_of(module: Any) -> str:
    for name, kind in KINDS.items():
        if kind.class_name == type(module).__name__:
            return name
    raise TypeError(
        f"A {type(module).__name__} cannot be saved. Save the models, kernels or arrays in it."
    )


def library_classes() -> dict[str, type]:
    return {cls.__name__: cls for cls in filter(is_library_class, subclasses(eqx.Module))}


def is_library_class(cls: type) -> bool:
    return issubclass(cls, eqx.Module) and cls.__module__.startswith("sfl_jax._")


def is_stored(value: Any) -> bool:
    """Whether a file holds it whole."""
    return is_library_class(type(value)) and not isinstance(value, Function)


def subclasses(cls: type) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from subclasses(child)
