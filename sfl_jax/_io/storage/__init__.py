"""Models in files."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..._models import Field
from ..._numerics.device import has_float64
from ..._numerics.trees import as_dtype, is_traced
from ..._regression import flow as flow  # A file may name its classes, which must then be loaded.
from ..atomic import PathLike
from . import container
from .decode import Decoder, WrongPart
from .encode import Encoder
from .schema import current_version

# The user's parts are recognised by the model's rates at this many of its centres.
_PROBES = 8


def save(path: PathLike, model: Any) -> None:
    """Write a model to one file. An existing file is replaced only once the new one is complete.

    Args:
        path: The file.
        model: A field, flow, kernel, filter or noise, or any pytree of those and of arrays.
            Functions and modules that you wrote are not stored, only the arrays and the models in
            them: hand them back to `load`.
    """
    if isinstance(model, str | os.PathLike) or not isinstance(path, str | os.PathLike):
        raise TypeError(f"Call `save(path, model)`, got a {type(path).__name__} as the path.")
    if is_traced(model):
        raise TypeError("A model cannot be saved under `jit`, `vmap` or `grad`: return it first.")
    encoder = Encoder()
    header = {"model": encoder.encode_whole(model)}
    header["rates"] = _probe_rates(model).tolist() if encoder.users_parts else None
    container.write(path, current_version(), header, encoder.arrays)


def load(path: PathLike, *, like: Any = None, known: Any = None, **parts: Any) -> Any:
    """Read a model that `save` wrote, in this or any earlier release. A file holds no code.

    Args:
        path: The file.
        like: If you saved a module or container of your own, one that is built like it. Its
            arrays are replaced. Where the saved one held a model, it may hold any, or `None`.
        known: The `known` that the model was fitted with. A module gets its saved arrays back,
            so any instance of the same shape will do.
        parts: Likewise for anything else that you wrote, such as `kernel=MyKernel()`, `J=`,
            `operator=` or `custom={"name": term}`. If one is missing, the error names it.
    """
    given = parts | {"like": like, "known": known}
    model, missing = read_model(path, {k: part for k, part in given.items() if part is not None})
    if missing:
        raise ValueError(
            f"The model in {path} uses your own code, which a file does not hold. Hand it back "
            f"to `sfl.load`: {', '.join(missing)}."
        )
    return model


class Contents(NamedTuple):
    model: Any  # It cannot be evaluated if any part is missing.
    missing: list[str]


def read_model(path: PathLike, parts: Mapping[str, Any]) -> Contents:
    version, text, arrays = container.read(path)
    if not 1 <= version <= current_version():
        raise ValueError(
            f"{path} has format version {version}, but this release reads up to version "
            f"{current_version()}. Upgrade sfl_jax."
        )
    decoder = Decoder(version, arrays, parts)
    try:
        header = json.loads(text)
        model = decoder.decode(header["model"])
        rates = np.array(header["rates"], float)
        if decoder.offset != len(arrays):
            raise ValueError("it holds arrays that belong to no model")
        model = jax.tree.map(lambda x: jax.device_put(x) if eqx.is_array(x) else x, model)
    except WrongPart:
        raise
    except Exception as error:  # The checksum held, so another program wrote it: expect anything.
        raise ValueError(
            f"{path} cannot be read: {error}. If a newer release wrote it, upgrade sfl_jax."
        ) from error
    if unused := parts.keys() - decoder.wanted:
        raise ValueError(
            f"The model in {path} has no use for `{min(unused)}=`. It takes: "
            f"{', '.join(sorted(decoder.wanted)) or 'nothing but the path'}."
        )
    if decoder.wanted and not decoder.missing:
        _check_same_rates(model, rates, sorted(decoder.wanted))
    return Contents(model, decoder.missing)


def _probe_rates(model: Any) -> np.ndarray:
    """The rates of every field in the tree, side by side. Batches and failures have none."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Field))
    fields = [f for f in nodes if isinstance(f, Field) and not np.ndim(f.status) and f.ok]
    return np.hstack(list(map(_rates_at_centres, fields))) if fields else np.zeros(0)


def _rates_at_centres(field: Field) -> np.ndarray:
    with jax.enable_x64(has_float64()):
        field = as_dtype(field.widened(), jax.dtypes.canonicalize_dtype(float))
        centres = jax.device_get(field.expansion.centres)
        points = centres[np.linspace(0, len(centres) - 1, _PROBES).astype(int)]
        return np.asarray(field(points.x, points.u if field.input_names else None))


def _check_same_rates(model: Any, saved: np.ndarray, keywords: list[str]) -> None:
    rates = _probe_rates(model)
    # Loose enough for the user's constants to be float32 in one program and float64 in another.
    tolerance = 1e-3 * np.abs(np.nan_to_num(saved)).max(axis=0, initial=0)
    if rates.shape != saved.shape or not np.isclose(rates, saved, 0, tolerance, True).all():
        raise ValueError(
            f"With the {' and '.join(f'`{keyword}`' for keyword in keywords)} handed back, the "
            "model does not predict what it did when it was saved. Hand back the same code, with "
            "the same constants."
        )
