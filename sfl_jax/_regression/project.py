"""Imposing a law on a field that was learned without it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractConstrained, AbstractKernel, Points, Scales, check_laws
from .._kernels.stationary import squared_distances
from .._models import Field
from .._numerics.band import Band, pad_axis
from .._numerics.compiling import compiled
from .._numerics.isolation import isolated
from .._numerics.status import Status, failure_unless, first_failure, raise_on_failure
from .._numerics.trees import ArrayLike, as_dtype, replace
from .._numerics.wide_trees import with_remainder
from .._solvers import AbstractSolver, AbstractSystem, Covariance, Expansion, LinearProblem, LowRank
from .._solvers.penalty import check_channels, given_points
from .linear import expect

_POINTS = 1024
_MOST_NEIGHBOURS = 8
_RANK = 128


def project(
    field: Field,
    kernel: AbstractKernel,
    filter: AbstractFilter | None = None,
    *,
    points: ArrayLike | None = None,
    inputs: ArrayLike | None = None,
    solver: AbstractSolver | None = None,
) -> Field:
    """The field of `kernel` that is nearest to `field`, with each output relative to its size.

    The result obeys the kernel's law exactly, `known` part included, and has no posterior. It is
    sure to be no worse only if the truth obeys the law too, and only at the points. A failure
    raises, or sets `ok` under `jit`.

    Args:
        field: From `solve` or `fit`.
        kernel: Used as it is, except that a physics kernel which was given no `kernel=` is sized
            to the field.
        filter: By default, the strongest `Tikhonov` within twice the best `gcv` score.
        points: The states at which the fields are to agree. By default, the field's centres and
            points between neighbouring ones.
        inputs: The inputs at those states.
        solver: `LowRank(128)` by default.
    """
    expect(field, Field, "field", "a model from `sfl.solve` or `sfl.fit`")
    expect(kernel, AbstractKernel, "kernel", "a kernel such as `sfl.DivergenceFree()`")
    expect(filter, AbstractFilter | None, "filter", "a filter such as `sfl.Tikhonov(1e-6)`")
    expect(solver, AbstractSolver | None, "solver", "a solver such as `sfl.LowRank(512)`")
    if points is None and inputs is not None:
        raise ValueError("`inputs` are the inputs at `points`: pass those too.")
    places = None if points is None else given_points(points, inputs)
    if places is not None:
        check_channels(places, len(field.state_names), len(field.input_names))
    check_laws(kernel, field.expansion.centres if places is None else places)
    projected = _project(field, kernel, filter, places, solver or LowRank(_RANK))
    raise_on_failure(projected.status)
    return projected


@compiled
@isolated
def _project(
    field: Field,
    kernel: AbstractKernel,
    filter: AbstractFilter | None,
    points: Points | None,
    solver: AbstractSolver,
) -> Field:
    arguments = field, kernel, filter, points, solver
    if field.is_narrow:
        expansion, remainder = with_remainder(_nearest, *arguments)
    else:
        field = field.widened()
        expansion, remainder = _nearest(*arguments), None
    finite = jnp.isfinite(expansion.coefficients).all()
    return replace(
        field,
        expansion=expansion,
        remainder=remainder,
        status=first_failure(field.status, failure_unless(finite, Status.FACTORISATION_FAILED)),
        recipe=replace(field.recipe, solver=solver),
        **dict.fromkeys(
            ("known", "baseline", "positivity", "posterior", "report", "law", "estimate")
        ),
    )


@compiled
def _nearest(
    field: Field,
    kernel: AbstractKernel,
    filter: AbstractFilter | None,
    points: Points | None,
    solver: AbstractSolver,
) -> Expansion:
    field = field.widened()
    if points is None:
        points = _with_varied_inputs(field, _spread_over(field.expansion.centres))
    points = as_dtype(points, field.scale.dtype)
    rates = field.rates(points)
    sizes = _or_one(jnp.mean(rates**2, axis=0)) ** 0.5
    if isinstance(kernel, AbstractConstrained) and not kernel.is_sized:
        z = points.joined
        scales = Scales(z.mean(axis=0), _or_one(z.var(axis=0)) ** 0.5, sizes, points)  # pyright: ignore[reportArgumentType]
        kernel = kernel.scaled_to(scales)
    kernel, filter = as_dtype((kernel, filter), rates.dtype)
    kernel.check_outputs(points)
    system = solver.assemble(_pointwise_problem(points, rates, sizes), kernel)
    return system.solve(filter or _cross_validated(lax.stop_gradient(system))).expansion


def _or_one(values: Array) -> Array:
    return jnp.where(values > 0, values, 1)


def _spread_over(centres: Points) -> Points:
    """Enough points where the data were, that a fit cannot swing between them."""
    centres = centres[:: -(-len(centres) // _POINTS)]
    neighbours = min(_POINTS // len(centres), len(centres), _MOST_NEIGHBOURS)
    z = lax.stop_gradient(centres.joined)
    z = z / _or_one(z.var(axis=0, keepdims=True)) ** 0.5
    _, nearest = lax.top_k(-squared_distances(z, z), neighbours)  # The first is the point itself.

    def towards_neighbours(values: Array) -> Array:
        between = values[:, None] + (values[nearest] - values[:, None]) / 3
        return between.reshape(nearest.size, values.shape[1])

    return jax.tree.map(towards_neighbours, centres)


def _with_varied_inputs(field: Field, points: Points) -> Points:
    """Centres need not vary the inputs, and then they cannot tell `f` from `g`."""
    if not points.u.shape[1]:
        return points
    rates, slopes = jax.linearize(
        lambda u: field.rates(Points(points.x, points.u + u[None])), 0 * points.u[0]
    )
    gains = jax.vmap(slopes)(jnp.eye(points.u.shape[1], dtype=rates.dtype))
    # Each input moves so far that it doubles the output that is most sensitive to it.
    effects = jnp.max(
        jnp.mean(gains**2, axis=1) / _or_one(jnp.mean(rates**2, axis=0))[None], axis=1
    )
    offsets = np.random.default_rng(0).uniform(-1, 1, points.u.shape).astype(rates.dtype)
    moves = lax.stop_gradient(offsets / _or_one(effects)[None] ** 0.5)
    return Points(points.x, points.u + jnp.where(jnp.ptp(points.u, axis=0) == 0, moves, 0))


def _pointwise_problem(points: Points, values: Array, sizes: Array) -> LinearProblem:
    """`values = F(points) + noise` of these sizes."""
    rows = len(values)
    identity = Band(jnp.ones_like(values[:, :1]), jnp.zeros((rows, 1), int), stride=1, reach=0)
    unshared = replace(identity, values=jnp.zeros((rows, 1, len(sizes), 1, 1), values.dtype))
    valid = jnp.ones(rows, bool)
    return LinearProblem(
        nodes=jax.tree.map(lambda z: pad_axis(z, identity.block, mode="edge"), points),
        used=pad_axis(valid, identity.block),
        forcing=identity,
        labels=values,
        valid=valid,
        covariance=Covariance(unshared, jnp.broadcast_to(sizes**2, values.shape)[..., None]),
    ).padded(identity.block)


def _cross_validated(system: AbstractSystem) -> Tikhonov:
    eigensystem = system.eigensystem()
    largest = eigensystem.values.max()
    lams = largest * jnp.geomspace(
        100 * jnp.finfo(largest.dtype).eps, 0.01, 24, dtype=largest.dtype
    )

    def score(lam: Array) -> Array:
        gcv = system.solve(Tikhonov(lam), eigensystem, with_gcv=True).gcv
        assert gcv is not None
        return gcv

    scores = jax.vmap(score)(lams)  # Together, they share one pass over the points.
    # What breaks the law is error, so following the rest more closely than that gains nothing.
    return Tikhonov(jnp.max(jnp.where(scores <= 2 * jnp.nanmin(scores), lams, lams[0])))
