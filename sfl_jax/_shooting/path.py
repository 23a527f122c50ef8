"""One run's path, and its slope in the parameters and the start.

Only the path itself is sequential and nonlinear. The Jacobians of all its steps are taken side by
side, with one reverse pass for each state, and a linear recurrence chains them.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._numerics.one_step import rosenbrock_step, runge_kutta_step
from .._numerics.trees import Stored, replace
from .course import Course, delayed_inputs
from .law import AbstractLaw, Space, Vector, values_of, with_values


class Integrator(eqx.Module):
    """Attributes:
    substeps: For each step of the path. The Jacobians take one, since they need fewer digits.
    """

    substeps: Any
    stiff: bool = eqx.field(static=True)


class Path(NamedTuple):
    """At each node, before its measurement has any effect."""

    states: Float[Stored, "*runs nodes n"]
    outputs: Float[Stored, "*runs nodes k"]


class Run(NamedTuple):
    """Attributes:
    gain: The share of each miss by which the measured state is moved back to the data.
    """

    law: AbstractLaw
    space: Space
    integrator: Integrator
    course: Course
    gain: Float[Array, ""]
    varied: tuple[int, ...] | None

    def path(self, v: Vector, free: Vector) -> Path:
        law = self.law_at(v)

        def advance(x: Array, node: Course) -> tuple[Array, Path]:
            ys = law.outputs(node.ts, x, node.us[0])
            moved = x + self._nudge(node, len(x), (node.ys - ys)[:, None])[:, 0]
            return self._step(law, moved, node, self.integrator.substeps), Path(x, ys)

        nodes = self._nodes(law)
        return lax.scan(advance, self.start(v, free), nodes)[1]

    def slopes(self, v: Vector, free: Vector, path: Path) -> Path:
        """Of the path, with a last axis for `v` and then `free`."""
        law, states = self.law_at(v), path.states.shape[1]
        nodes, delays = self._nodes(law), self._delays(v)
        # A tap is linear in its own delay and in its value before the run.
        by_delay = jax.jacfwd(self._taps)(jnp.zeros(2, v.dtype), delays) if law.taps else None

        def local(x: Array, ys: Array, node: Course, by_delay: Any) -> tuple[Any, ...]:
            def moved(v: Array) -> tuple[AbstractLaw, Course]:
                if by_delay is None:
                    return self.law_at(v), node
                change = jnp.einsum("smc,cm->sm", by_delay, self._delays(v) - delays)
                return self.law_at(v), replace(node, us=node.us + _on_taps(change, node.us))

            def outputs(both: Array) -> Array:
                law, node = moved(both[states:])
                return law.outputs(node.ts, both[:states], node.us[0])

            def step(both: Array) -> Array:
                law, node = moved(both[states:])
                return self._step(law, both[:states], node, 1)

            by_output = jax.jacrev(outputs)(jnp.append(x, v))
            x = x + self._nudge(node, states, (node.ys - ys)[:, None])[:, 0]
            by_step = jax.jacrev(step)(jnp.append(x, v))
            by_step -= _product(by_step[:, :states], self._nudge(node, states, by_output))
            return tuple(
                (each[:, :states], jnp.pad(each[:, states:], ((0, 0), (0, len(free)))))
                for each in (by_step, by_output)
            )

        steps, (through, direct) = jax.vmap(local)(*path, nodes, by_delay)
        first = jax.jacrev(lambda both: self.start(both[: len(v)], both[len(v) :]))
        chained = lax.scan(
            lambda slope, step: (_product(step[0], slope) + step[1], slope),
            first(jnp.append(v, free)),
            steps,
        )[1]
        return Path(chained, jax.vmap(_product)(through, chained) + direct)

    def law_at(self, v: Vector) -> AbstractLaw:
        if not len(v):
            return self.law
        values = self.space.natural(v)
        if self.varied is not None:
            values = jnp.asarray(values_of(self.law)).at[np.asarray(self.varied)].set(values)
        return with_values(self.law, values)

    def _nodes(self, law: AbstractLaw) -> Course:
        us = self.course.us
        if law.taps:
            taps = delayed_inputs(self.course, law.taps, *law.delays(us[0, 0]))
            us = jnp.concatenate([us, taps], axis=-1)
        return replace(self.course, us=us, position=None)

    def start(self, v: Vector, free: Vector) -> Vector:
        law, inputs = self.law_at(v), self.course.us[0, 0]
        inputs = jnp.append(inputs, law.delays(inputs)[1])
        return law.start(self.space.start_size * free, self.course.ts[0], inputs)

    def _delays(self, v: Vector) -> Float[Array, "2 taps"]:
        return jnp.stack(self.law_at(v).delays(self.course.us[0, 0]))

    def _taps(self, shift: Array, delays: Array) -> Float[Array, "nodes 3 taps"]:
        return delayed_inputs(self.course, self.law.taps, *(delays + shift[:, None]))

    def _nudge(self, node: Course, states: int, misses: Array) -> Float[Array, "n columns"]:
        picks = np.asarray(self.law.measured_states)[None] == np.arange(states)[:, None]
        misses = jnp.where(jnp.isnan(node.ys)[:, None], 0, self.gain * misses)
        return jnp.sum(jnp.where(picks[:, :, None], misses[None], 0), axis=1)

    def _step(self, law: AbstractLaw, x: Array, node: Course, substeps: Any) -> Array:
        x, (first, middle, last) = law.jumped(node.jumps, node.ts, x, node.us[0]), node.us
        span, inside = (
            jnp.where(node.steps > 0, node.steps, 1),
            float(jnp.finfo(x.dtype).eps) ** 0.6,
        )

        def rate(offset: Array, x: Array) -> Array:
            s = offset / span
            u = (1 - s) * ((1 - 2 * s) * first + 4 * s * middle) + s * (2 * s - 1) * last
            # Just inside the step, so that a rate may switch at a node.
            t = node.ts + inside * node.steps + (1 - 2 * inside) * offset
            return law.rates(t, x, first if node.held else u)

        method = rosenbrock_step if self.integrator.stiff else runge_kutta_step
        h = node.steps / jnp.asarray(substeps, x.dtype)
        if isinstance(substeps, int) and substeps == 1:
            return method(rate, 0 * h, x, h)
        return lax.fori_loop(0, substeps, lambda j, x: method(rate, h * _as(j, h), x, h), x)


def _as(count: Any, like: Array) -> Array:
    return jnp.asarray(count).astype(like.dtype)


def _on_taps(change: Array, us: Array) -> Array:
    return jnp.pad(change, ((0, 0), (us.shape[1] - change.shape[1], 0)))


def _product(small: Array, wide: Array) -> Array:
    """`small @ wide` in a form that XLA fuses, where a batched product would be a call for each."""
    return jnp.sum(small[:, :, None] * wide[None], axis=1)
