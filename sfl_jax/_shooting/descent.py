"""The objective in the parameters and starts, and Levenberg-Marquardt steps that lower it."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._numerics import heavy_tails
from .._numerics.linalg import unpivoted_inverse
from .._numerics.trees import Stored
from .._solvers import Noise
from .course import Course
from .law import AbstractLaw, Space
from .path import Integrator, Path, Run

Scalar = Float[Array, ""]

# A pull towards the guess that is too weak to matter, unless the data leaves a direction open.
_ANCHOR = 0.01
# No step changes a parameter on a log scale by more than this.
_LONGEST_STEP = 2.5
# An output with fewer samples could be matched exactly, so it shares its noise with the others.
_FEW_SAMPLES = 8
_MOST_DAMPING = 1e8


class Task(eqx.Module):
    """Attributes:
    per_run: The parameters that each run shifts by a value of its own.
    is_learned: Whether each output's noise is estimated, as a multiple of a member's `noise`.
    varied: If given, the space holds only these of the law's parameters.
    leniency: An outlier is judged against this many times the variance of the misses.
    """

    law: AbstractLaw
    space: Space
    integrator: Integrator
    course: Course
    is_learned: Bool[Stored, " k"]
    per_run: tuple[int, ...] = eqx.field(static=True, default=())
    leniency: float = eqx.field(static=True, default=1.0)
    varied: tuple[int, ...] | None = eqx.field(static=True, default=None)

    def local(self, shared: Array, own: Array) -> tuple[Array, Array]:
        """One run's parameters and the free entries of its start."""
        count = len(self.per_run)
        return jnp.asarray(shared).at[np.asarray(self.per_run, int)].add(own[:count]), own[count:]

    def run(self, course: Course, gain: Array) -> Run:
        return Run(self.law, self.space, self.integrator, course, gain, self.varied)


class Member(NamedTuple):
    """A point of the search with its own settings, so that one batch can hold unlike fits.

    Attributes:
        own: Each run's shifts of the `per_run` parameters, and then its free start.
        free: The parameters that may move.
        precision: Of a normal prior about zero.
        own_precision: Of a normal prior about `own_mean`, for all runs or for each.
        damping: If it is zero, a first one is chosen.
        caution: For the host: the power of the misses' redundancy that strengthens the prior.
        drift: If given, each output's misses are noise plus a random walk, and this is the gain
            of the Kalman filter that follows the walk. Only what it cannot foresee counts.
    """

    shared: Float[Stored, "*batch p"]
    own: Float[Stored, "*batch runs q"]
    gain: Float[Stored, "*batch"]
    free: Bool[Stored, "*batch p"]
    precision: Float[Stored, "*batch p"]
    own_mean: Float[Stored, "*batch runs q"]
    own_precision: Float[Stored, "..."]
    noise: Noise
    damping: Float[Stored, "*batch"]
    caution: Any = 1.0
    drift: Any = None


class Linearisation(NamedTuple):
    """The normal equations have a shared block, and a small block for each run.

    Attributes:
        cost: The whole objective, and `misfit` the negative log likelihood in it.
        misses: Measured minus predicted, in deviations of the member's `noise`; zero if unmeasured.
        level: What multiplies those deviations to give the noise.
    """

    cost: Any
    misfit: Any
    path: Path
    misses: Float[Stored, "*batch runs nodes k"]
    level: Float[Stored, "*batch k"]
    normal: Float[Stored, "*batch p p"]
    cross: Float[Stored, "*batch runs q p"]
    own_normal: Float[Stored, "*batch runs q q"]
    gradient: Float[Stored, "*batch p"]
    own_gradient: Float[Stored, "*batch runs q"]


def paths(task: Task, member: Member) -> Path:
    def one(course: Course, own: Array) -> Path:
        return task.run(course, member.gain).path(*task.local(member.shared, own))

    return jax.vmap(one)(task.course, member.own)


def path_slopes(task: Task, member: Member, path: Path) -> tuple[Path, Path]:
    """In the shared parameters, and in each run's own."""

    def one(course: Course, own: Array, path: Path) -> Path:
        return task.run(course, member.gain).slopes(*task.local(member.shared, own), path)

    slopes, count = jax.vmap(one)(task.course, member.own, path), len(member.shared)
    own = np.append(task.per_run, np.arange(count, slopes.states.shape[-1])).astype(int)
    return Path(*(s[..., :count] for s in slopes)), Path(*(s[..., own] for s in slopes))


def linearise(task: Task, member: Member, to_beat: Array | None = None) -> Linearisation:
    """The slopes are most of the work, so they stay zero if the cost is not below `to_beat`."""
    path, seen = paths(task, member), ~jnp.isnan(task.course.ys)
    misses, by_output, log_deviations = _misses(task, member.noise, path.outputs)
    misses = _without_drift(misses[..., None], seen, member.drift)[..., 0]
    level, weights, misfit = _likelihood(task, misses**2, seen)
    roots = jnp.sqrt(weights)[..., None]
    (cost, slope, curvature), (own_cost, own_slope, own_curvature) = _priors(task, member)
    misfit += log_deviations
    bare = _blank(task, member)._replace(
        cost=misfit + cost + own_cost, misfit=misfit, path=path, misses=misses, level=level
    )

    def rows(slopes: Path) -> Array:
        scaled = jnp.where(seen[..., None], by_output[..., None] * slopes.outputs, 0)
        scaled = roots * _without_drift(scaled, seen, member.drift)
        return scaled.reshape(len(seen), seen[0].size, scaled.shape[-1])

    def with_slopes() -> Linearisation:
        shared, own = map(rows, path_slopes(task, member, path))
        residuals = (roots[..., 0] * misses).reshape(len(misses), -1, 1)
        flat = shared.reshape(residuals.size, shared.shape[-1])
        return bare._replace(
            normal=flat.T @ flat + jnp.diag(curvature),
            cross=own.mT @ shared,
            own_normal=own.mT @ own + jax.vmap(jnp.diag)(own_curvature),
            gradient=residuals.ravel() @ flat + slope,
            own_gradient=jnp.sum(own * residuals, axis=1) + own_slope,
        )

    return (
        with_slopes()
        if to_beat is None
        else lax.cond(bare.cost < to_beat, with_slopes, lambda: bare)
    )


def _without_drift(values: Array, seen: Array, drift: Array | None) -> Array:
    """Each of `(runs, nodes, outputs, columns)` less a running mean of those before it."""
    if drift is None:
        return values

    def advance(mean: Array, node: tuple[Array, Array]) -> tuple[Array, Array]:
        news = jnp.where(node[1][..., None], node[0] - mean, 0)
        return mean + drift[None, :, None] * news, news

    nodes = values.swapaxes(0, 1), seen.swapaxes(0, 1)
    return lax.scan(advance, jnp.zeros_like(values[:, 0]), nodes)[1].swapaxes(0, 1)


def _misses(task: Task, noise: Noise, outputs: Array) -> tuple[Array, Array, Scalar]:
    """In deviations; their slopes in the outputs; and the sum of the log deviations."""
    course, law = task.course, task.law
    seen, width = ~jnp.isnan(course.ys), outputs.shape[-1]
    ys, outputs = (jnp.where(seen, z, 0).reshape(-1, width) for z in (course.ys, outputs))
    misses, slopes = jax.jvp(lambda h: noise.standardised(ys, h), (outputs,), (1 + 0 * ys,))
    logs = jnp.broadcast_to(jnp.log(2 * jnp.pi * noise.sample_variance(ys)) / 2, ys.shape)
    misses, slopes, logs = (z.reshape(seen.shape) for z in (misses, slopes, logs))
    stated = jax.vmap(jax.vmap(law.deviations))(course.ts, course.us[:, :, 0])
    stated = jnp.where(seen, 1.0 if stated is None else stated, 1).astype(ys.dtype)
    return misses / stated, slopes / stated, jnp.sum(logs + jnp.log(stated), where=seen)


def _likelihood(task: Task, squares: Array, seen: Array) -> tuple[Array, Array, Scalar]:
    """Each output's likeliest noise level, the weight of each square, and the cost."""
    counts = seen.sum(axis=(0, 1)).astype(squares.dtype)
    learned, floor = task.is_learned, float(jnp.finfo(squares.dtype).eps) ** 0.9
    alike = learned[:, None] == learned[None]
    pools = jnp.where((learned & (counts >= _FEW_SAMPLES))[:, None], np.eye(len(counts)) > 0, alike)

    def pooled(values: Array) -> Array:
        return jnp.sum(jnp.where(pools, values[None], 0), axis=1)

    def refined(_: Any, variance: Array) -> Array:
        weighted = heavy_tails.weights(squares / (task.leniency * variance[None, None])) * squares
        variance = pooled(weighted.sum(axis=(0, 1))) / jnp.maximum(pooled(counts), 1)
        # Where stated noise is far too small, an outlier is still one that stands out.
        return jnp.where(learned, variance + floor, jnp.maximum(variance, 1))

    variance = lax.fori_loop(0, 5, refined, jnp.full_like(counts, jnp.inf))
    unit, variance = jnp.where(learned, variance, 1), task.leniency * variance
    scaled = squares / variance[None, None]
    costs = heavy_tails.cost(scaled).sum(axis=(0, 1)) * variance / unit
    weights = heavy_tails.weights(scaled) / unit[None, None]
    return jnp.sqrt(unit), weights, jnp.sum(costs + counts * jnp.log(unit) / 2)


def _priors(task: Task, member: Member) -> tuple[tuple[Array, ...], ...]:
    """The cost, its slope and its curvature: for the shared parameters, and for the runs' own."""
    space = task.space

    def shared(v: Array) -> Array:
        stated = (space.natural(v) - space.prior_mean) * space.prior_weight
        anchor = _ANCHOR * jnp.arcsinh(v - space.guess)
        return jnp.stack([stated, anchor, jnp.sqrt(member.precision) * v])

    def own(v: Array) -> Array:
        gap = v - member.own_mean
        return jnp.stack(
            [_ANCHOR * jnp.arcsinh(gap), jnp.sqrt(jnp.atleast_2d(member.own_precision)) * gap]
        )

    def terms(residuals: Any, v: Array) -> tuple[Array, ...]:
        values, slopes = jax.jvp(residuals, (v,), (jnp.ones_like(v),))
        return jnp.sum(values**2) / 2, jnp.sum(values * slopes, axis=0), jnp.sum(slopes**2, axis=0)

    return terms(shared, member.shared), terms(own, member.own)


class Covariance(NamedTuple):
    """Given the shared parameters, a run's own move by `-response` times their change.

    Attributes:
        own: Of each run's own values, given the shared ones.
    """

    shared: Float[Stored, "p p"]
    own: Float[Stored, "runs q q"]
    response: Float[Stored, "runs q p"]


def covariance(at: Linearisation, free: Stored, damping: Any = 0.0) -> Covariance:
    """The inverse of the normal matrix, with the runs eliminated first."""
    rounding = 4 * float(jnp.finfo(at.normal.dtype).eps)

    def damped(matrix: Array, like: Array) -> Array:
        return matrix + jnp.diag(damping + rounding * jnp.diagonal(like))

    own = jax.vmap(lambda block: unpivoted_inverse(damped(block, block)))(at.own_normal)
    response = own @ at.cross
    reduced = damped(at.normal - jnp.einsum("rqp,rqs->ps", at.cross, response), at.normal)
    both = free[:, None] & free[None]
    inverse = unpivoted_inverse(jnp.where(both, reduced, jnp.eye(len(free), dtype=reduced.dtype)))
    return Covariance(jnp.where(both, inverse, 0), own, response)


def stepped(task: Task, member: Member, at: Linearisation) -> tuple[Member, Scalar]:
    """After a damped Gauss-Newton step within the bounds, and the fall that it promises."""
    space, v = task.space, member.shared
    gradient = at.gradient
    pinned = ((v <= space.low) & (gradient > 0)) | ((v >= space.high) & (gradient < 0))
    inverse = covariance(at, member.free & ~pinned, member.damping)
    move = inverse.shared @ (jnp.einsum("rqp,rq->p", inverse.response, at.own_gradient) - gradient)
    longest = jnp.max(jnp.where(space.is_log, jnp.abs(move), 0), initial=_LONGEST_STEP)
    share = _LONGEST_STEP / longest
    move = jnp.clip(v + share * move, space.low, space.high) - v
    own = -share * jnp.einsum("rab,rb->ra", inverse.own, at.own_gradient) - inverse.response @ move
    bend = move @ at.normal @ move + 2 * jnp.vdot(own, at.cross @ move)
    bend += jnp.einsum("ra,rab,rb->", own, at.own_normal, own)
    promise = -(gradient @ move + jnp.vdot(at.own_gradient, own) + bend / 2)
    return member._replace(shared=v + move, own=member.own + own), promise


class Descent(NamedTuple):
    """Attributes:
    gained: How far the objective fell from where this descent began.
    """

    member: Member
    at: Linearisation
    gained: Any
    is_done: Any


def descend(task: Task, start: Member, steps: Any, tolerance: Any) -> Descent:
    """Up to `steps` steps, of which each is kept only if the objective falls."""

    def advance(carry: tuple[Descent, Array]) -> tuple[Descent, Array]:
        (member, at, gained, _), count = carry
        is_first = count == 0  # It only linearises, so that this is compiled once.
        trial, promise = stepped(task, member, at)
        trial = _either(is_first, member, trial)
        found = linearise(task, trial, at.cost)
        size = jnp.sqrt(jnp.sum(found.gradient**2) + jnp.sum(found.own_gradient**2))
        is_finite = jnp.isfinite(found.cost + size + jnp.trace(found.normal))
        gain = jnp.where(is_finite, at.cost - found.cost, -jnp.inf)
        is_kept = is_finite & (is_first | (gain > 0))
        ratio = jnp.clip(gain / promise, 0, 1)
        factor = jnp.where(is_kept, jnp.maximum(1 - (2 * ratio - 1) ** 3, 0.15), 5)
        first = jnp.where(member.damping > 0, member.damping, jnp.where(is_finite, size / 2, 0))
        damping = jnp.where(is_first, first, jnp.nan_to_num(factor, nan=5) * member.damping)
        # A small gain means little while the damping still holds the step back.
        is_settled = (jnp.abs(promise) < tolerance) & (
            (member.damping < jnp.maximum(tolerance, 1e-3)) | ~is_kept
        )
        is_stuck = ~(damping < _MOST_DAMPING * (1 + jnp.trace(at.normal)))
        member, at = _either(is_kept, (trial, found), (member, at))
        return Descent(
            member._replace(damping=damping),
            at,
            gained + jnp.where(is_kept & ~is_first, gain, 0),
            jnp.where(is_first, ~is_finite, is_settled | is_stuck),
        ), count + 1

    def is_going(carry: tuple[Descent, Array]) -> Array:
        return ~carry[0].is_done & (carry[1] <= steps)

    zero = jnp.zeros((), start.gain.dtype)
    blank = _blank(task, start)._replace(cost=zero + jnp.inf, misfit=zero + jnp.inf)
    first = Descent(start, blank, zero, jnp.zeros((), bool))
    return lax.while_loop(is_going, advance, (first, jnp.zeros((), int)))[0]


def _blank(task: Task, member: Member) -> Linearisation:
    (runs, q), p, ys = member.own.shape, len(member.shared), task.course.ys
    run = task.run(jax.tree.map(lambda x: x[0], task.course), member.gain)
    states = run.start(*task.local(member.shared, member.own[0]))
    shapes = ((), (), ys.shape, ys.shape[2:], (p, p), (runs, q, p), (runs, q, q), (p,), (runs, q))
    cost, misfit, *rest = (jnp.zeros(shape, ys.dtype) for shape in shapes)
    path = Path(jnp.zeros((*ys.shape[:2], *states.shape), ys.dtype), jnp.zeros_like(ys))
    return Linearisation(cost, misfit, path, *rest)


def _either(condition: Array, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)
