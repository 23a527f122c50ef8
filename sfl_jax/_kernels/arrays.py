"""What kernels take and return."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.trees import Function, Stored, accepts, needs_two

Rates = Float[Array, "points n"]
Weights = Float[Array, "#groups size shared"]


class Points(eqx.Module):
    """Places where a field is evaluated. Without inputs, `u` has no columns."""

    x: Float[Stored, "*points n"]
    u: Float[Stored, "*points m"]

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Any) -> "Points":
        return Points(self.x[index], self.u[index])

    @property
    def joined(self) -> Float[Array, "points coordinates"]:
        return jnp.concatenate([self.x, self.u], axis=-1)

    def without_inputs(self) -> "Points":
        return Points(self.x, self.u[:, :0])

    def evaluate(self, field: Callable[..., Any], width: int = 0) -> Float[Array, "points out"]:
        """A user's `field(x)` or `field(x, u)` at every point. Without inputs, either will do.

        It gives one number for each state, unless `width` says how many.
        """
        arguments = (self.x, self.u) if self.u.shape[1] or needs_two(field) else (self.x,)
        _check_signature(field, len(arguments))
        values = jax.vmap(lambda *point: jnp.asarray(field(*point), self.x.dtype))(*arguments)
        if values.size != len(self) * (width or self.x.shape[1]):
            wanted = "one value per column of the data" if width else "one rate per state"
            raise ValueError(
                f"The function must return {wanted}, shape ({width or self.x.shape[1]},), but it "
                f"returned shape {values.shape[1:]}."
            )
        return values.reshape(len(self), width or self.x.shape[1])


def _check_signature(field: Callable[..., Any], arguments: int) -> None:
    names = list(inspect.signature(field.fn if isinstance(field, Function) else field).parameters)
    # With a default for `args`, or without it, a function of time would take the state for `t`.
    if names[:1] in (["t"], ["time"]) or (accepts(field, 3) and not accepts(field, arguments)):
        raise TypeError(
            f"The function takes ({', '.join(names)}), as for Diffrax or SciPy. Here a field is "
            "`f(x)`, or `f(x, u)` with inputs. Wrap it, as in `lambda x: f(0.0, x, args)`. If it "
            "depends on time, give the time as an input."
        )
    if not accepts(field, arguments):
        raise TypeError(
            f"The function takes ({', '.join(names)}), but it must take "
            + ("the state and the inputs, `f(x, u)`." if arguments == 2 else "the state, `f(x)`.")
        )


class Scales(NamedTuple):
    """The typical sizes of a data set, on the host. Coordinates are the states, then the inputs."""

    centre: np.ndarray
    spread: np.ndarray
    amplitude: np.ndarray  # Of the field: one for each output, or one for all.
    sample: Points  # Typical points.
    affine: bool = True  # Whether inputs are to enter affinely, where a kernel leaves that open.

    @property
    def states(self) -> int:
        return self.sample.x.shape[1]

    def with_amplitude(self, amplitude: Any) -> "Scales":
        return self._replace(amplitude=np.asarray(amplitude, float))

    def without_inputs(self) -> "Scales":
        centre, spread = self.centre[: self.states], self.spread[: self.states]
        return self._replace(centre=centre, spread=spread, sample=self.sample.without_inputs())


class Features(NamedTuple):
    """A finite basis of fields, at some points.

    With one `coupled` output, each of the `groups` outputs has its own functions, or all share one
    set. Otherwise there is one group, and each function is a whole vector field.

    Attributes:
        values: The functions at the points.
        inner: Their inner products in the kernel's space: the prior precision of their weights.
        mixing: If given, the field is this matrix times the outputs described above.
    """

    values: Float[Array, "groups points coupled size"]
    inner: Float[Array, "groups size size"]
    mixing: Float[Array, "n outputs"] | None = None

    @classmethod
    def of(cls, values: Float[Array, "*outputs points size"]) -> "Features":
        """Functions whose weights are independent and standard normal."""
        values = sections(values)
        identity = jnp.eye(values.shape[-1], dtype=values.dtype)
        return cls(values, jnp.broadcast_to(identity, (len(values), *identity.shape)))

    @property
    def is_coupled(self) -> bool:
        return self.mixing is not None or self.values.shape[2] > 1

    def coupled(self, outputs: int) -> "Features":
        """The same basis, written as whole vector fields with `outputs` components."""
        values, inner, mixing = self
        if values.shape[2] > 1:
            return self
        mixing = jnp.eye(outputs, dtype=values.dtype) if mixing is None else mixing
        groups, size = mixing.shape[1], values.shape[-1]
        spread = mixing[None, :, :, None] * jnp.moveaxis(values, 0, 2)
        blocks = jnp.eye(groups, dtype=inner.dtype)[:, None, :, None] * inner[:, :, None, :]
        return Features(
            spread.reshape(1, -1, len(mixing), groups * size),
            blocks.reshape(1, groups * size, groups * size),
        )


def combine(
    values: Float[Array, "#groups points coupled size"],
    weights: Weights,
    mixing: Array | None = None,
) -> Rates:
    """The field with these weights. Of the groups, coupled and shared axes, one is the output."""
    groups, points, coupled, size = values.shape
    out = values.reshape(groups, points * coupled, size) @ weights
    out = jnp.moveaxis(out.reshape(len(out), points, coupled * weights.shape[-1]), 0, 1)
    out = out.reshape(points, out.shape[1] * out.shape[2])
    return out if mixing is None else out @ mixing.T


def unless_idle(is_on: Array, rates: Callable[[], Rates]) -> Rates:
    """Skip the work on a part of a field that is known to be zero."""
    like = jax.eval_shape(rates := jax.jit(rates))
    return jax.lax.cond(is_on, rates, lambda: jnp.zeros(like.shape, like.dtype))


def sections(gram: Array) -> Float[Array, "groups points coupled size"]:
    """Any kind of Gram matrix, laid out like `Features.values`."""
    if gram.ndim == 4:
        return gram.reshape(1, *gram.shape[:2], gram.shape[2] * gram.shape[3])
    return (gram if gram.ndim == 3 else gram[None])[:, :, None, :]


def as_matrix(gram: Array, outputs: int) -> Float[Array, "a n b n"]:
    """Any kind of Gram matrix as a full one."""
    if gram.ndim == 4:
        return gram
    diagonal = jnp.moveaxis(sections(gram)[:, :, 0], 0, 1)
    return diagonal[..., None] * jnp.eye(outputs, dtype=gram.dtype)[None, :, None, :]


def concatenate(parts: list[Features]) -> Features:
    """The basis of a sum of independent fields."""
    for part in parts:
        if part.is_coupled:
            outputs = part.values.shape[2] if part.mixing is None else len(part.mixing)
            parts = [each.coupled(outputs) for each in parts]
            break
    groups = max(len(part.values) for part in parts)

    def widen(array: Array) -> Array:
        return jnp.broadcast_to(array, (groups, *array.shape[1:]))

    return Features(
        jnp.concatenate([widen(part.values) for part in parts], axis=-1),
        jax.vmap(jax.scipy.linalg.block_diag)(*(widen(part.inner) for part in parts)),
    )
