"""Models in files."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..._models import Field
from ..._numerics.trees import as_dtype, is_traced
from ..._numerics.widen import has_float64
from ..atomic import PathLike
from . import container
from .decode import Decoder, WrongPart
from .encode import Encoder
from .schema import current_version, is_library_class

# The user's parts are recognised by the model's rates at this many of its centres.
_PROBES = 8


def save(path: PathLike, model: Any) -> None:
    """Write a model to one file. An existing file is replaced only once the new one is complete.

    Functions and modules that you wrote are not stored, only the arrays in them: hand them back
    to `load`.
    """
    if _field_of(model) is None:
        raise TypeError(
            f"Call `save(path, model)` with a model from `sfl.fit`, `sfl.solve` or "
            f"`sfl.solve_flow`, got {type(model).__name__}."
        )
    if is_traced(model):
        raise TypeError("A model cannot be saved under `jit`, `vmap` or `grad`: return it first.")
    encoder = Encoder()
    header = {"model": encoder.encode(model)}
    header["rates"] = _probe_rates(model).tolist() if encoder.users_parts else None
    container.write(path, current_version(), header, encoder.arrays)


def load(path: PathLike, *, known: Any = None, **parts: Any) -> Any:
    """Read a model that `save` wrote, in this or any earlier release. A file holds no code.

    Args:
        path: The file.
        known: The `known` that the model was fitted with. A module gets its saved arrays back,
            so any instance of the same shape will do.
        parts: Likewise for anything else that you wrote, such as `kernel=MyKernel()`, `J=`,
            `operator=` or `custom={"name": term}`. If one is missing, the error names it.
    """
    model, missing = read_model(path, parts if known is None else parts | {"known": known})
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
        if _field_of(model) is None or decoder.offset != len(arrays):
            raise ValueError("it holds something other than a model")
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


def _field_of(model: Any) -> Field | None:
    """A field itself, or the one inside a flow."""
    field = getattr(model, "rate", model) if is_library_class(type(model)) else None
    return field if isinstance(field, Field) else None


def _probe_rates(model: Any) -> np.ndarray:
    field = _field_of(model)
    assert field is not None
    if np.ndim(field.status) or not field.ok:  # A batch of models, or a failed one.
        return np.zeros(0)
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
