import functools
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._data import InputMode, Trajectories
from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, Points, energy_kernel, has_energy, normals_from
from .._numerics.compiling import compiled
from .._numerics.device import has_float64
from .._numerics.isolation import constant_unless
from .._numerics.names import display_names
from .._numerics.status import describe, raise_on_failure
from .._numerics.trees import (
    ArrayLike,
    Stored,
    aligned,
    as_dtype,
    fixed,
    floating,
    is_traced,
    precise,
    replace,
)
from .._numerics.wide_trees import first_largest, with_remainder
from .._numerics.widen import plus_remainder, remainder_of, widened
from .._shooting.law import AbstractLaw
from .._solvers import AbstractSolver, Expansion, Noise, Penalty
from .._stencils import AbstractStencil
from .._symbolic import Equations
from .constraints import Baseline, Positivity
from .equations import equations
from .export import field_source
from .forecast import Forecast, forecast
from .law_calls import law_variance, outputs_of, sampled_law, start_of, with_run
from .law_rollout import law_rates, needs_clock, rates_at, simulate_with_clock
from .parameters import Estimate, Parameters, parameters_of
from .report import Report
from .rollout import Rollout, simulate
from .score import Score, score

# Points evaluated at a time, which bounds the memory of a large batch.
_CHUNK = 2048


class Recipe(eqx.Module):
    """How a field was solved for, apart from its kernel."""

    stencil: AbstractStencil
    filter: AbstractFilter | None
    noise: Noise | None
    solver: AbstractSolver
    penalty: Penalty | None = None


class Field(eqx.Module):
    """A learned `dx/dt = F(x, u)`, as `solve` and `fit` return it.

    Attributes:
        expansion: The learned part.
        known: The part that was given, if any.
        scale: The typical size of each state.
        law: Stated equations or dense units, which stand in for the learned part.
        estimate: The uncertainty of the numbers in `law` and `known`.
        report: What `fit` chose and measured; `None` from `solve`.
    """

    expansion: Expansion
    known: Callable[..., Any] | None
    status: Int[Stored, ""]
    scale: Float[Stored, " n"] = fixed()
    recipe: Recipe = fixed()
    posterior: Any = fixed()
    input_mode: InputMode | None = eqx.field(static=True)
    state_names: tuple[str, ...] = display_names()
    input_names: tuple[str, ...] = display_names()
    report: Report | None = fixed(default=None)
    baseline: Baseline | None = fixed(default=None)
    positivity: Positivity | None = fixed(default=None)
    # What float32 dropped from a float64 `(expansion, posterior)`; evaluation adds it back.
    remainder: list[Stored] | None = fixed(default=None)
    law: AbstractLaw | None = None
    estimate: Estimate | None = fixed(default=None)

    def __repr__(self) -> str:
        states, inputs = ", ".join(self.state_names), ", ".join(self.input_names)
        text = f"Field of {states}" + (f" with {self.input_mode} inputs {inputs}" if inputs else "")
        if self.report is None or is_traced(self.report) or np.shape(self.report.chosen):
            return f"{text}: {type(self.kernel).__name__} kernel"
        return f"{text}: {self.report.choice} model, rollout error {self.report.rollout_error:.3g}"

    @property
    def kernel(self) -> AbstractKernel:
        return self.expansion.kernel

    @property
    def noise(self) -> Noise | None:
        return self.recipe.noise

    @property
    def ok(self) -> Bool[Array, ""]:
        """False only for a field solved under `jit` or `vmap`, where a failure cannot raise."""
        return self.status == 0

    @property
    def message(self) -> str:
        """Why `ok` is false."""
        return describe(self.status)

    @property
    def is_narrow(self) -> bool:
        """Whether it holds more digits than a program with the present x64 setting can."""
        return self.remainder is not None and jax.dtypes.canonicalize_dtype(float) == np.float32

    def require_usable(self) -> None:
        if np.ndim(self.status):
            raise ValueError(
                f"This is a batch of fields of shape {np.shape(self.status)}, as `vmap` returns. "
                "Use it under `vmap` too, as in `jax.vmap(lambda field: field(x))(fields)`, or "
                "take one with `jax.tree.map(lambda leaf: leaf[0], fields)`."
            )
        raise_on_failure(self.status)

    def given_rates(self, points: Points) -> Float[Array, "points n"]:
        """The part of the field that is not learned."""
        rates = jnp.zeros_like(points.x) if self.baseline is None else self.baseline(points.x)
        rates = rates if self.law is None else rates + law_rates(self.law, points)
        return rates if self.known is None else rates + points.evaluate(self.known)

    def free_rates(self, points: Points) -> Float[Array, "points n"]:
        """The field before the limit that keeps states positive."""
        return self.expansion(points) + self.given_rates(points)

    def rates(self, points: Points) -> Float[Array, "points n"]:
        """The field at points of its own dtype, without checks."""
        rates = self.free_rates(points)
        return rates if self.positivity is None else self.positivity(points.x, rates)

    def narrowed(self) -> "Field":
        """A float64 field as one that keeps its accuracy in a program with x64 off."""
        remainder = remainder_of((self.expansion, self.posterior)) if has_float64() else None
        return as_dtype(replace(self, remainder=remainder), np.float32)

    def widened(self) -> "Field":
        """The inverse of `narrowed`, as far as the x64 setting allows."""
        if self.remainder is None:
            return self
        field = as_dtype(self, jax.dtypes.canonicalize_dtype(float))
        expansion, posterior = plus_remainder((field.expansion, field.posterior), field.remainder)
        return replace(field, expansion=expansion, posterior=posterior, remainder=None)

    def equations(self) -> Equations:
        """The symbolic part of the field, and the share that is left to the kernel."""
        self.require_usable()
        with jax.enable_x64(has_float64()):
            return equations(self.widened(), functools.partial(field_source, self))

    def __call__(
        self, x: ArrayLike, u: ArrayLike | None = None, *args: Any, t: Any = None
    ) -> Float[Array, "*batch n"]:
        """`dx/dt`. `x` and `u` may have leading batch axes, which broadcast.

        A stated model that depends on time needs `t`, one number.
        """
        if args:
            raise TypeError(
                "A model is called as `model(x)` or `model(x, u)`. For Diffrax's `(t, y, args)`, "
                "use `diffrax.ODETerm(model.vector_field)`."
            )
        if self.law is None or not self.law.uses_time:
            return self.map_points(Field.rates, x, u)
        if t is None:
            raise ValueError("This model depends on time: call it as `model(x, t=...)`.")
        return replace(self, law=rates_at(self.law, t)).map_points(Field.rates, x, u)

    @property
    def parameters(self) -> Parameters:
        """The stated parameters, or a discovered equation's coefficients, with their intervals."""
        self.require_usable()
        return parameters_of(self)

    def for_run(self, run: int) -> "Field":
        """The model with the parameters of one training run, where they differ by run."""
        return with_run(self, run)

    def start(self, u: ArrayLike | None = None) -> Float[Array, " n"]:
        """The start that the equations state, for a run whose first inputs are `u`."""
        return start_of(self, u)

    def outputs(
        self, x: ArrayLike, u: ArrayLike | None = None, t: ArrayLike = 0.0
    ) -> Float[Array, "*batch k"]:
        """The measured quantities at these states, in the order of the training data's columns."""
        return outputs_of(
            self, with_channels(floating(x), len(self.state_names), "x", "states"), u, t
        )

    def score(self, data: Trajectories, lead: int | None = None) -> Score:
        """Simulate each run from its first samples, and compare the rest with the baselines.

        Args:
            data: Runs with the model's columns, best ones that it was not fitted on.
            lead: How many samples of each run give its start, its unmeasured states and any
                values of its own. By default, a tenth of the run and at most 50.
        """
        return score(self, data, lead)

    def forecast(
        self, history: Trajectories, ts: ArrayLike, us: Any = None, *, level: float = 0.9
    ) -> Forecast:
        """New measurements at later times, with a band.

        The band holds the noise, the uncertainty of the present state and of the field, and the
        misfit that `fit` saw. It widens if the model follows `history` unusually badly.

        Args:
            history: The measurements so far.
            ts: Increasing times on the same clock, from the last of them on.
            us: One row per time, or a constant.
            level: The share of new measurements that the band is to hold.
        """
        return forecast(self, history, ts, us, level)

    def map_points(self, fn: Callable[..., Array], x: ArrayLike, u: ArrayLike | None) -> Array:
        """`fn(field, points)` over the caller's batch, in bounded memory and the caller's dtype."""
        self.require_usable()
        states, inputs = len(self.state_names), len(self.input_names)
        if (u is None) != (inputs == 0):
            raise ValueError(
                f"This model has {inputs} inputs: call it as "
                + ("`model(x, u)`, or use `model.drift(x)`." if inputs else "`model(x)`.")
            )
        x = with_channels(floating(x), states, "x", "states")
        u = None if u is None else with_channels(floating(u), inputs, "u", "inputs")
        return _map_points(fn, self, x, u)

    def vector_field(self, t: Any, x: Array, args: Any = None) -> Array:
        """The signature of `diffrax.ODETerm`, with `args` as the input."""
        return self(x, args if self.input_names else None, t=t)

    def drift(self, x: ArrayLike) -> Float[Array, "*batch n"]:
        """`f(x)`: the field at zero input."""
        return self(x, np.zeros(len(self.input_names)) if self.input_names else None)

    def input_matrix(self, x: ArrayLike) -> Float[Array, "*batch n m"]:
        """`g(x)` of a control-affine model."""
        inputs = len(self.input_names)
        if inputs == 0:
            raise ValueError("This model has no inputs, so it has no input matrix.")
        if self.kernel.input_degree(len(self.state_names), inputs) > 1:
            raise ValueError(
                "This model is not affine in its inputs, so it has no g(x). Use a "
                "`ControlAffine` kernel, or linearise with `jax.jacfwd(model, 1)(x, u)`."
            )
        x = floating(x)
        return jax.jacfwd(lambda u: self(x, u))(jnp.zeros(inputs, x.dtype))

    def energy(self, x: ArrayLike) -> Float[Array, "*batch"]:
        """`H(x)` of a `PortHamiltonian` kernel.

        Data cannot fix its constant, so it is zero at a state in the middle of the data.
        """
        if not has_energy(self.kernel):
            raise ValueError(
                "This model has no energy. Fit it with `kernel=sfl.PortHamiltonian(J)`, and "
                "without `learn=` or `conserve=`, which change that structure."
            )
        inputs = len(self.input_names)
        return self.map_points(_energy, x, np.zeros(inputs) if inputs else None)

    def std(self, x: ArrayLike, u: ArrayLike | None = None) -> Float[Array, "*batch n"]:
        """The posterior standard deviation of `model(x, u)`, given the hyperparameters."""
        self._require_posterior()
        return self.map_points(_std, x, u)

    def sample(self, key: PRNGKeyArray) -> "Field":
        """A field drawn from the posterior. It obeys whatever law the kernel imposes.

        For bands on the energy or on rollouts, `vmap` a function of the sample over keys.
        """
        self._require_posterior()
        return _sample(self, key)

    def _require_posterior(self) -> None:
        self.require_usable()
        if self.posterior is not None or self.estimate is not None:
            return
        filter = self.recipe.filter
        cause = (
            "it is a sample, a projection, a lifted flow or a member of a filter path"
            if isinstance(filter, Tikhonov | None)
            else f"the filter {type(filter).__name__} does not give one"
        )
        raise ValueError(
            f"This field has no posterior: {cause}. Use a model from `sfl.fit`, or from "
            "`sfl.solve` with `Tikhonov` or with `filter=None` and `noise=`."
        )

    def simulate(
        self,
        x0: ArrayLike,
        ts: ArrayLike,
        us: Any = None,
        *,
        dt: float | None = None,
        rtol: float | None = None,
        atol: ArrayLike | None = None,
        max_steps: int | None = None,
        adjoint: diffrax.AbstractAdjoint | None = None,
    ) -> Rollout:
        """Integrate from `x0` at `ts[0]`, giving one row per time.

        A stiff model gets implicit steps. A rollout that blows up does not raise: check
        `rollout.ok` and `rollout.message`.

        Args:
            x0: One start, or a batch of them.
            ts: Increasing or decreasing times: shared, or one row for each start.
            us: An array with one row per time, read as the model's `input_mode` says; a
                constant; or a callable `us(t, x)` of absolute time.
            dt: Take fixed Runge-Kutta steps no longer than this. Both derivative modes work.
            rtol: Relative tolerance of the adaptive steps: 1e-8, or 1e-5 in float32.
            atol: Absolute tolerance: `rtol` times each state's scale, over 100.
            max_steps: Give up after this many steps.
            adjoint: Diffrax's `RecursiveCheckpointAdjoint`, which is the default and reverse-only,
                or its `ForwardMode` or `DirectAdjoint`.
        """
        self.require_usable()
        x0 = with_channels(floating(x0), len(self.state_names), "x0", "states")
        options = {"dt": dt, "rtol": rtol, "max_steps": max_steps, "adjoint": adjoint}

        def integrate(field: Any, x0: Array, ts: Any, us: Any, inputs: int) -> Rollout:
            scale, tolerance = (_for_states(each, x0) for each in (self.scale, atol))
            given = {"inputs": inputs, "input_mode": self.input_mode, "scale": scale}
            return simulate(field, x0, ts, us, atol=tolerance, **given, **options)

        if needs_clock(self.law):
            rollout = simulate_with_clock(self, x0, ts, us, integrate)
        else:
            rollout = integrate(self, x0, ts, us, len(self.input_names))
        if self.positivity is None:
            return rollout
        # The integrator's own error can cross zero.
        least = jnp.where(self.positivity.applies, jnp.finfo(rollout.xs.dtype).tiny, -jnp.inf)
        return replace(
            rollout, xs=jnp.maximum(*aligned(rollout.xs, least.astype(rollout.xs.dtype)))
        )


def _for_states(values: Any, x0: Array) -> Any:
    """With one more entry if time has been added to the states."""
    if np.shape(values) != (x0.shape[-1] - 1,) or x0.shape[-1] == 1:
        return values
    return jnp.pad(floating(values), (0, 1), mode="edge")


def with_channels(values: Array, count: int, name: str, what: str) -> Array:
    """A single channel may come without its axis."""
    if values.shape[-1:] == (count,):
        return values
    if count == 1:
        return values[..., None]
    raise ValueError(
        f"`{name}` has shape {values.shape}, but the model has {count} {what} on the last axis."
    )


def _energy(field: Field, points: Points) -> Float[Array, " points"]:
    centres = field.expansion.centres
    gaps = (centres.x - centres.x.mean(axis=0, keepdims=True)) / field.scale[None]
    middle = centres[first_largest(-jnp.sum(gaps**2, axis=1))[None]]
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts), middle, points)
    energy = field.expansion.map_kernels(energy_kernel)(both)[:, 0]
    return energy[1:] - energy[0]


def _std(field: Field, points: Points) -> Float[Array, "points n"]:
    if field.posterior is None:
        variance = law_variance(field, points)
    else:
        variance = field.posterior.variance(field.expansion, points)
    # The root has no slope at zero, where a row is known exactly.
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


@compiled
def _sample(field: Field, key: PRNGKeyArray) -> Field:
    def draw(field: Field, key: PRNGKeyArray) -> Expansion:
        field = field.widened()
        return field.posterior.sample(field.expansion, normals_from(key, field.scale.dtype))

    if field.posterior is None:
        return sampled_law(field, key)
    if not field.is_narrow:
        return replace(field.widened(), expansion=draw(field, key), posterior=None)
    expansion, remainder = with_remainder(precise(draw), field, key)
    return replace(field, expansion=expansion, posterior=None, remainder=remainder)


def _in_float64(fn: Callable[..., Array], field: Field, points: Points) -> Array:
    arrays, rest = eqx.partition(field, eqx.is_array)

    def joined(arrays: Field, z: Array) -> Array:
        x, u = jnp.split(z, [points.x.shape[1]], axis=1)
        return fn(eqx.combine(arrays, rest).widened(), Points(x, u))

    return widened(precise(joined))(arrays, points.joined)


@compiled
def _map_points(fn: Callable[..., Array], field: Field, x: Array, u: Array | None) -> Array:
    field, x, u = constant_unless(field.ok, (field, x, x[..., :0] if u is None else u))
    batch = jnp.broadcast_shapes(x.shape[:-1], u.shape[:-1])
    size = int(np.prod(batch))
    flat = (jnp.broadcast_to(z, batch + z.shape[-1:]).reshape(size, z.shape[-1]) for z in (x, u))
    if field.is_narrow:
        fn = functools.partial(_in_float64, fn)
    else:
        field = field.widened()
    field, points = as_dtype((field, Points(*flat)), np.promote_types(x.dtype, field.scale.dtype))
    if size <= _CHUNK:
        values = fn(field, points)
    else:
        chunks = points[
            jnp.minimum(jnp.arange(size + -size % _CHUNK), size - 1).reshape(-1, _CHUNK)
        ]
        values = lax.map(jax.checkpoint(lambda chunk: fn(field, chunk)), chunks)
        values = values.reshape(-1, *values.shape[2:])[:size]
    # A failed solve must not pass for a field, even where it cannot raise.
    values = jnp.where(field.ok, values, jnp.nan)
    return values.reshape(batch + values.shape[1:]).astype(x.dtype)
