"""How modules store their parameters, and which of them may be trained."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

T = TypeVar("T")
P = ParamSpec("P")


# What users may pass for an array: lists too.
ArrayLike = jaxtyping.ArrayLike | Sequence[Any]


# An array that the host keeps in NumPy, and that a compiled program sees as JAX's.
if TYPE_CHECKING:
    Stored = Any
else:
    Stored = Array


def aligned(*arrays: Any) -> list[Any]:
    """With leading axes added up to a common rank, so that they broadcast under strict settings."""
    rank = max(map(np.ndim, arrays))
    return [x[(None,) * (rank - x.ndim)] if np.ndim(x) else x for x in arrays]


def times(first: Any, second: Any) -> Array:
    """The product of arrays whose ranks depend on the user's hyperparameters."""
    return jnp.multiply(*aligned(first, second))


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def is_staging() -> bool:
    """Whether operations are being compiled, as under `jit`, and not run."""
    return is_traced(jax.lax.iota(np.int32, 1))


def precise(fn: Callable[P, T]) -> Callable[P, T]:
    """Run `fn` with full-precision matrix products: GPUs and TPUs default to far fewer bits."""

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return wrapped


def shapes_of(fn: Callable[..., T], *args: Any) -> T:
    """`eqx.filter_eval_shape`, but traced only once for each `fn` and shapes."""
    leaves, structure = jax.tree.flatten(args)
    arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
    others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    return _rebuilt_call.eval_shape(fn, structure, others, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rebuilt_call(fn: Any, structure: Any, others: tuple[Any, ...], arrays: list[Any]) -> Any:
    pairs = zip(arrays, others, strict=True)
    return fn(*structure.unflatten([other if array is None else array for array, other in pairs]))


if TYPE_CHECKING:  # Or a type checker would take it for a default value.
    fixed = eqx.field
else:

    def fixed(**kwargs: Any) -> Any:
        """Declare a module field of data or structure, which `trainable` leaves alone."""
        return eqx.field(metadata={"fixed": True}, **kwargs)


def trainable(tree: Any) -> Any:
    """The filter spec of the parameters in `tree`, for `eqx.partition` and `eqx.filter`.

    Hyperparameters, a field's coefficients and the floating arrays of your own modules are
    `True`. Centres, periods, structure matrices and diagnostics are `False`.
    """
    frozen = set()
    if isinstance(tree, eqx.Module):
        frozen = {field.name for field in dataclasses.fields(tree) if field.metadata.get("fixed")}

    def child_spec(path: Any, child: Any) -> Any:
        if not path:
            return eqx.is_inexact_array(child)
        if getattr(path[0], "name", None) in frozen:
            return jax.tree.map(lambda _: False, child)
        return trainable(child)

    return jax.tree.map_with_path(child_spec, tree, is_leaf=lambda node: node is not tree)


def floating(value: Any) -> Array:
    """A strongly typed floating array, so that gradients reach it and updates keep its type."""
    if is_traced(value):
        array = jnp.asarray(value)
        return array.astype(array.dtype if eqx.is_inexact_array(array) else float)
    array = np.asarray(value)
    return jax.device_put(array if array.dtype.kind == "f" else array.astype(float))


def log_positive(value: Any, name: str) -> Array:
    """The logarithm in which a positive hyperparameter is stored."""
    if is_traced(value):
        return jnp.log(floating(value))
    array = np.asarray(value)
    if not np.all(np.isfinite(array) & (array > 0)):
        raise ValueError(f"`{name}` must be positive and finite, got {value}.")
    return floating(np.log(array))


def require_count(value: Any, name: str, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, got {value!r}.")


def as_dtype(tree: T, dtype: Any) -> T:
    """Cast every floating leaf."""
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def constant(tree: T) -> T:
    """`stop_gradient`, for a tree that may hold a user's functions."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def replace(module: T, **changes: Any) -> T:
    """A copy of a module with some fields changed, without running its constructor."""
    copy = object.__new__(type(module))
    for field in dataclasses.fields(cast(Any, module)):
        object.__setattr__(copy, field.name, changes.pop(field.name, getattr(module, field.name)))
    if changes:
        raise TypeError(f"{type(module).__name__} has no field {next(iter(changes))!r}.")
    return copy


class Function(eqx.Module):
    """A plain function as a module without leaves, so that its owner can cross `jax.jit`."""

    fn: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)


def as_module(fn: Any) -> Any:
    is_leaf = jax.tree_util.all_leaves([fn])
    return Function(fn) if is_leaf and callable(fn) else fn


def accepts(fn: Callable[..., Any], arguments: int) -> bool:
    """Whether `fn` can be called with this many arguments."""
    try:
        inspect.signature(fn.fn if isinstance(fn, Function) else fn).bind(*range(arguments))
    except TypeError:
        return False
    return True


def needs_two(fn: Callable[..., Any]) -> bool:
    """Whether `fn` cannot be called with one argument."""
    return not accepts(fn, 1)
