"""Dense factorisations of stacks of matrices.

JAX 0.10 deadlocks on a small CPU when one program holds independent *batched* LAPACK calls.
Every factorisation here therefore loops over a batch on the CPU, also under the user's `vmap`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from .trees import aligned, precise, times

Stack = Float[Array, "groups size size"]

# Below this size one LAPACK call beats splitting the work into matrix products.
_LEAF_SIZE = 256


def map_stack(fn: Callable[..., Any], *stacks: Array) -> Any:
    """`vmap`, but as a loop on the CPU."""
    if len(stacks[0]) == 1:
        return jax.tree.map(lambda out: out[None], fn(*(stack[0] for stack in stacks)))
    return lax.platform_dependent(
        *stacks, cpu=lambda *xs: lax.map(lambda row: fn(*row), xs), default=jax.vmap(fn)
    )


def _looped_on_cpu(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Lift a function of single matrices to stacks; `vmap` only makes the stack taller."""
    stacked = custom_vmap(lambda *stacks: map_stack(fn, *stacks))

    @stacked.def_vmap
    def rule(size: int, batched: list[bool], *stacks: Array) -> tuple[Any, Any]:
        if not batched[0]:  # One matrix and many right-hand sides, as in `jacfwd`.
            columns = jnp.moveaxis(stacks[1], 0, -1)
            out = stacked(stacks[0], columns.reshape(*columns.shape[:2], -1))
            return jnp.moveaxis(out.reshape(columns.shape), -1, 0), True
        full = [
            x if b else jnp.broadcast_to(x, (size, *x.shape))
            for x, b in zip(stacks, batched, strict=True)
        ]
        out = stacked(*(x.reshape(-1, *x.shape[2:]) for x in full))
        out = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), out)
        return out, jax.tree.map(lambda _: True, out)

    return stacked


# The transpose is the same matrix, and already in LAPACK's column order.
_cholesky = _looped_on_cpu(lambda a: lax.linalg.cholesky(a.T, symmetrize_input=False))
_forward = _looped_on_cpu(lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True))
_backward = _looped_on_cpu(
    lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True, trans=1)
)
# Not differentiable: see `apply_filter` for the derivative of a function of the spectrum.
eigh = _looped_on_cpu(lambda a: tuple(jnp.linalg.eigh(a)))


@precise
def solve_lower(factor: Stack, rhs: Array, transpose: bool = False) -> Array:
    """`factor⁻¹ rhs`, or `factor⁻ᵀ rhs`, for lower-triangular factors."""
    solve, adjoint = (_backward, _forward) if transpose else (_forward, _backward)
    return lax.custom_linear_solve(
        precise(lambda x: (factor.mT if transpose else factor) @ x),
        rhs,
        lambda _, b: solve(factor, b),
        lambda _, b: adjoint(factor, b),
    )


def _cho_solve(factor: Stack, rhs: Array) -> Array:
    return _backward(factor, _forward(factor, rhs))


@jax.custom_jvp
def cholesky(matrix: Stack) -> Stack:
    """Lower Cholesky factors; NaN where a matrix is not positive definite."""
    return _cholesky(matrix)


@cholesky.defjvp
@precise
def _cholesky_jvp(primals: tuple[Stack], tangents: tuple[Stack]) -> tuple[Stack, Stack]:
    factor = cholesky(*primals)
    inner = solve_lower(factor, solve_lower(factor, tangents[0]).mT)
    return factor, factor @ _half_lower(inner)


def _half_lower(matrix: Stack) -> Stack:
    ones = jnp.ones((1, *matrix.shape[-2:]), matrix.dtype)
    return matrix * (jnp.tril(ones) + jnp.tril(ones, -1)) / 2


def identity_like(matrix: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)


def inverse_cholesky(matrix: Stack) -> Stack:
    """`L⁻¹` for `matrix = L Lᵀ`. Its derivative takes matrix products only."""
    return _inverse_cholesky.bind(matrix)


def _inverse_factors(stack: Stack) -> Stack:
    def one(matrix: Array) -> Array:
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return jax.scipy.linalg.solve_triangular(factor, identity_like(matrix), lower=True)

    return map_stack(one, stack)


def _lower_inverse_cholesky(context: Any, stack: Any) -> Any:
    # A float64 part of a float32 program is lowered after it has left its context.
    with jax.enable_x64(context.avals_in[0].dtype == jnp.float64):
        return mlir.lower_fun(_inverse_factors, multiple_results=False)(context, stack)


@precise
def _inverse_cholesky_jvp(primals: Any, tangents: Any) -> tuple[Stack, Stack]:
    inverse = inverse_cholesky(*primals)
    return inverse, -_half_lower(inverse @ tangents[0] @ inverse.mT) @ inverse


def _inverse_cholesky_batch(stacks: Any, axes: Any) -> tuple[Array, int]:
    stacks = jnp.moveaxis(stacks[0], axes[0], 0)
    return inverse_cholesky(stacks.reshape(-1, *stacks.shape[2:])).reshape(stacks.shape), 0


# A primitive, because JAX 0.10 drops a `custom_jvp` in a loop after the first derivative.
_inverse_cholesky = Primitive("inverse_cholesky")
_inverse_cholesky.def_impl(jax.jit(_inverse_factors))
_inverse_cholesky.def_abstract_eval(lambda stack: stack)
mlir.register_lowering(_inverse_cholesky, _lower_inverse_cholesky)
ad.primitive_jvps[_inverse_cholesky] = _inverse_cholesky_jvp
batching.primitive_batchers[_inverse_cholesky] = _inverse_cholesky_batch


@precise
def _cho_inverse(factor: Stack) -> Stack:
    """`(L Lᵀ)⁻¹`, by halves so that the zeros of the triangle cost nothing."""
    size = factor.shape[-1]
    if size <= _LEAF_SIZE:
        return _cho_solve(factor, identity_like(factor))
    half = size // 2
    first, below, second = factor[:, :half, :half], factor[:, half:, :half], factor[:, half:, half:]
    corner = _cho_inverse(second)
    link = _backward(first, below.mT)
    off = -link @ corner
    return jnp.block([[_cho_inverse(first) - off @ link.mT, off], [off.mT, corner]])


@jax.custom_jvp
@precise
def self_product(columns: Float[Array, "groups rows size"]) -> Stack:
    """`columnsᵀ columns`. A large one is computed by halves, of which one is a mirror image."""
    size = columns.shape[-1]
    if size <= _LEAF_SIZE:
        return columns.mT @ columns
    first, second = jnp.split(columns.mT, [size // 2], axis=1)
    off = second @ first.mT
    return jnp.block([[first @ first.mT, off.mT], [off, second @ second.mT]])


@self_product.defjvp
@precise
def _self_product_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Stack, Stack]:
    """One product where the product rule would take two."""
    half = primals[0].mT @ tangents[0]
    return self_product(*primals), half + half.mT


def diagonal(matrix: Float[Array, "*groups size size"]) -> Float[Array, "*groups size"]:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def add_diagonal(matrix: Array, values: Array) -> Array:
    identity = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    return jnp.add(*aligned(matrix, times(identity, values[..., None])))


def rounding_ridge(matrix: Array) -> Array:
    """The least addition to each diagonal entry that rounding errors do not swamp.

    It is proportional to that entry, so it does not depend on the units of a row.
    """
    info = jnp.finfo(matrix.dtype)
    return info.eps * matrix.shape[-1] * lax.stop_gradient(diagonal(matrix)) + info.tiny**0.5


class PositiveDefinite(NamedTuple):
    """Matrices with their Cholesky factors.

    Derivatives of every order follow closed forms in `matrix` and never pass through the
    factorisation, which makes them several times cheaper.
    """

    matrix: Stack
    factor: Stack

    @classmethod
    def factorise(cls, matrix: Stack) -> "PositiveDefinite":
        return cls(matrix, _cholesky(lax.stop_gradient(matrix)))

    @precise
    def solve(self, rhs: Array) -> Array:
        return lax.custom_linear_solve(
            precise(lambda x: self.matrix @ x),
            rhs,
            lambda _, b: _cho_solve(self.factor, b),
            symmetric=True,
        )

    def inverse(self) -> Stack:
        return _inverse(*self)

    def log_determinant(self) -> Float[Array, ""]:
        """Summed over the stack."""
        return _log_determinant(*self)

    def gaussian_terms(self, rhs: Array) -> Float[Array, ""]:
        """`bᵀ A⁻¹ b + log det A`, summed over the columns of `rhs` and the stack."""
        return _gaussian_terms(*self, rhs)


@jax.custom_jvp
def _inverse(matrix: Stack, factor: Stack) -> Stack:
    return _cho_inverse(factor)


@_inverse.defjvp
@precise
def _inverse_jvp(
    primals: tuple[Stack, Stack], tangents: tuple[Stack, Stack]
) -> tuple[Stack, Stack]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


@jax.custom_jvp
def _log_determinant(matrix: Stack, factor: Stack) -> Array:
    return 2 * jnp.log(diagonal(factor)).sum()


@_log_determinant.defjvp
def _log_determinant_jvp(primals: tuple[Stack, Stack], tangents: tuple[Stack, Stack]) -> Any:
    return _log_determinant(*primals), jnp.sum(_inverse(*primals) * tangents[0])


@jax.custom_jvp
def _gaussian_terms(matrix: Stack, factor: Stack, rhs: Array) -> Array:
    return jnp.sum(_forward(factor, rhs) ** 2) + rhs.shape[2] * _log_determinant(matrix, factor)


@_gaussian_terms.defjvp
@precise
def _gaussian_terms_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    system, rhs = PositiveDefinite(*primals[:2]), primals[2]
    solved = system.solve(rhs)
    value = jnp.vdot(rhs, solved) + rhs.shape[2] * system.log_determinant()
    slope = rhs.shape[2] * system.inverse() - solved @ solved.mT
    return value, jnp.sum(slope * tangents[0]) + 2 * jnp.vdot(solved, tangents[2])


@jax.custom_jvp
def unpivoted_inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Of a small matrix with a strong diagonal, by Gauss-Jordan elimination, which batches well."""
    index = jnp.arange(len(matrix))

    def eliminate(rows: Array, k: Array) -> tuple[Array, None]:
        is_row, is_column = (index == k)[:, None], (index == k)[None]
        pivot = jnp.where(is_column, 1, rows[k][None]) / rows[k, k]
        others = jnp.where(is_column, 0, rows) - rows[:, k][:, None] * pivot
        return jnp.where(is_row, pivot, others), None

    return lax.scan(eliminate, matrix, index)[0] if len(matrix) else matrix


@unpivoted_inverse.defjvp
@precise
def _unpivoted_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = unpivoted_inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


def log_determinants(matrices: Float[Array, "count n n"]) -> Float[Array, ""]:
    """Their sum, by elimination: for many small matrices with strong diagonals."""

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        pivots = rest[:, k, k]
        update = rest[:, :, k, None] * rest[:, None, k] / pivots[:, None, None]
        return rest - update, jnp.log(jnp.abs(pivots)).sum()

    return lax.scan(eliminate, matrices, jnp.arange(matrices.shape[-1]))[1].sum()
