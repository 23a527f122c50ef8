"""One regression on the windows, and the objectives that score it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._filters import AbstractFilter, Tikhonov
from .._kernels import AbstractKernel, Points, check_laws
from .._models import Field, Recipe
from .._numerics.compiling import compiled
from .._numerics.isolation import isolated
from .._numerics.status import failure_unless, first_failure, raise_on_failure
from .._numerics.trees import as_dtype, as_module, is_staging, precise, replace
from .._solvers import (
    SEGMENT_ROWS,
    AbstractSolver,
    AbstractSystem,
    Exact,
    LinearProblem,
    LowRank,
    Noise,
    Penalty,
    Segments,
    Solution,
    default_solver,
)
from .._windows import Windows
from .._windows.host import host_segments

T = TypeVar("T")
Known = Callable[..., Any] | None


class _ProblemOf(eqx.Module):
    known: Known
    noise: Noise | None

    def __call__(self, windows: Windows) -> LinearProblem:
        noise, labels = self.noise, windows.labels
        if self.known is not None:
            labels = labels - windows.forcing(windows.nodes.evaluate(self.known))
        if noise is None:
            return LinearProblem.from_windows(windows, labels)
        noise.check_states(labels.shape[1])
        deviation = jnp.sqrt(noise.sample_variance(windows.nodes.x))[windows.index]
        sources = [windows.a[..., None] * deviation]
        if noise.log_stiffness is not None:
            sources.append(windows.b[..., None] * deviation * noise.stiffness)
        variance = noise.rate_variance(windows.steps)
        *sources, variance = jnp.broadcast_arrays(*sources, variance[:, None])
        sensitivity = jnp.stack(sources, axis=-1)[:, :, :, None]
        return LinearProblem.from_windows(windows, labels, sensitivity, variance[:, 0, :, None])


class Regression(NamedTuple):
    """Everything but the filter."""

    windows: Windows
    kernel: AbstractKernel
    known: Known
    noise: Noise | None
    solver: AbstractSolver | None
    penalty: Penalty | None = None

    @classmethod
    def checked(
        cls, windows: Any, kernel: Any, known: Known, noise: Any, solver: Any, penalty: Any = None
    ) -> "Regression":
        expect(windows, Windows, "windows", "`sfl.make_windows(data)`")
        expect(kernel, AbstractKernel, "kernel", "a kernel such as `sfl.RBF()`")
        expect(noise, Noise | None, "noise", "`sfl.Noise(measurement=...)`")
        expect(solver, AbstractSolver | None, "solver", "a solver such as `sfl.LowRank(512)`")
        check_laws(kernel, windows.nodes)
        check_penalty(penalty, windows.nodes)
        return cls(windows, kernel, as_module(known), noise, solver, penalty)

    def prepared(self) -> "Regression":
        """In the data's dtype, and with a solver and any penalty's points."""
        windows = self.windows
        kernel, noise = as_dtype((self.kernel, self.noise), jnp.result_type(windows.labels))
        kernel.check_outputs(windows.nodes)
        solver = self.solver or default_solver(windows, kernel, coupled=self.penalty is not None)
        penalty = self.penalty and self.penalty.placed(windows.nodes, windows.used)
        return self._replace(kernel=kernel, noise=noise, solver=solver, penalty=penalty)

    def problem(self) -> LinearProblem:
        return replace(_ProblemOf(self.known, self.noise)(self.windows), penalty=self.penalty)

    @property
    def count(self) -> Float[Array, ""]:
        return jnp.asarray(self.windows.count, jnp.result_type(self.windows.labels))

    @property
    def is_streamed(self) -> bool:
        large = self.windows.on_host and len(self.windows.labels) > SEGMENT_ROWS
        return large and isinstance(self.solver, LowRank | None) and not is_staging()

    def segments(self) -> Segments:
        if not self.is_streamed:
            return Segments.of(self.problem())
        pieces = host_segments(self.windows, SEGMENT_ROWS)
        return Segments(_ProblemOf(self.known, self.noise), pieces, self.count, self.penalty)

    def system(self) -> AbstractSystem:
        windows, solver = self.windows, self.solver
        assert solver is not None
        if not (self.is_streamed and isinstance(solver, LowRank)):
            return solver.assemble(self.problem(), self.kernel)
        solver = solver.with_centres(windows.nodes, windows.used)
        return solver.assemble_segments(self.segments(), self.kernel)

    def resolved(self, filter: AbstractFilter | None) -> AbstractFilter:
        """No filter means the posterior mean."""
        expect(filter, AbstractFilter | None, "filter", "a filter such as `sfl.Tikhonov(1e-6)`")
        if filter is None and self.noise is None:
            raise ValueError(
                "`filter=None` asks for the posterior mean, which needs `noise=`. Pass a noise "
                "level, or a filter such as `sfl.Tikhonov(1e-6)`."
            )
        filter = filter or Tikhonov(1 / self.count)
        if any(jnp.ndim(leaf) for leaf in jax.tree.leaves(filter)):
            raise ValueError("The filter holds several values of `lam`: use `sfl.solve_path`.")
        return as_dtype(filter, self.count.dtype)

    def status(self, result: Array) -> Array:
        assert self.solver is not None
        solved = failure_unless(jnp.isfinite(result).all(), self.solver.failure)
        return first_failure(self.windows.status, solved)

    def field(self, solution: Solution, filter: AbstractFilter | None) -> Field:
        windows = self.windows
        assert self.solver is not None
        size = jnp.sqrt((windows.nodes.x**2).mean(axis=0, where=windows.used[:, None]))
        return Field(
            expansion=solution.expansion,
            known=self.known,
            status=self.status(solution.expansion.coefficients),
            scale=jax.lax.stop_gradient(jnp.where(size > 0, size, 1)),
            recipe=Recipe(windows.stencil, filter, self.noise, self.solver, self.penalty),
            posterior=solution.posterior,
            input_mode=windows.input_mode,
            state_names=windows.state_names,
            input_names=windows.input_names,
        )

    def score(self, value: Array) -> tuple[Array, Array]:
        """An objective, infinite on failure so that no search selects it, and its status."""
        status = self.status(value)
        return jnp.where(status == 0, value, jnp.inf), status


def compiled_unless_streamed(fn: Callable[..., T]) -> Callable[..., T]:
    """One program would take all the windows to the device, so streaming runs step by step."""
    whole, stepwise = compiled(isolated(fn)), precise(fn)
    return lambda regression, *rest: (stepwise if regression.is_streamed else whole)(
        regression, *rest
    )


def expect(value: Any, kind: Any, name: str, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` must be {example}, got {type(value).__name__}.")


def check_penalty(penalty: Any, nodes: Points) -> None:
    expect(penalty, Penalty | None, "penalty", "`sfl.Penalty(operator, weight)`")
    if penalty is not None:
        penalty.check_linear(nodes)


def solve(
    windows: Windows,
    kernel: AbstractKernel,
    filter: AbstractFilter | None = None,
    *,
    known: Known = None,
    noise: Noise | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
) -> Field:
    """Learn a field by one spectral regression.

    A failure raises. Under `jit` or `vmap` it cannot, and the field has `ok` false instead.

    Args:
        windows: From `make_windows`.
        kernel: The prior. With inputs, use `ControlAffine` for `f(x) + g(x) u`.
        filter: Applied to the whitened Gram matrix over the number of windows. `None` gives the
            posterior mean, which is `Tikhonov(1 / windows.count)`, and needs `noise`.
        known: A part of the field that is given: `known(x, u)`, or `known(x)` without inputs.
        noise: Whiten by this noise. `None` weights all labels equally.
        penalty: A soft constraint on the learned part.
        solver: By default `Exact()` up to 4,096 equations, and `LowRank(512)` beyond.
    """
    field = _solve(Regression.checked(windows, kernel, known, noise, solver, penalty), filter)
    raise_on_failure(field.status)
    return field


@compiled_unless_streamed
def _solve(regression: Regression, filter: AbstractFilter | None) -> Field:
    regression = regression.prepared()
    return regression.field(regression.system().solve(regression.resolved(filter)), filter)


def gram(windows: Windows, kernel: AbstractKernel) -> Float[Array, "..."]:
    """The unwhitened Gram matrix `B K Bᵀ`, zero in the rows and columns that are not valid.

    Its shape is `(rows, rows)`, `(n, rows, rows)` or `(rows, n, rows, n)`, as for `kernel.gram`.
    """
    return _gram(Regression.checked(windows, kernel, None, None, Exact()))


@compiled
def _gram(regression: Regression) -> Array:
    regression = regression.prepared()
    (rows, states), kind = (
        regression.windows.labels.shape,
        regression.kernel.kind(regression.windows.nodes),
    )
    stack = Exact().assemble(regression.problem(), regression.kernel).gram
    if kind == "matrix":
        return stack[0, : rows * states, : rows * states].reshape(rows, states, rows, states)
    return stack[0, :rows, :rows] if kind == "scalar" else stack[:, :rows, :rows]


def gcv(
    windows: Windows,
    kernel: AbstractKernel,
    filter: AbstractFilter | None = None,
    *,
    known: Known = None,
    noise: Noise | None = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
) -> Float[Array, ""]:
    """The generalised cross-validation score of `solve` with the same arguments.

    It is the mean squared whitened residual over `(1 - degrees of freedom / equations)²`. It
    compares kernels and filters; to compare noise levels, use `neg_log_evidence`. A failure
    raises, or gives infinity under `jit` or `vmap`.
    """
    value, status = _gcv(Regression.checked(windows, kernel, known, noise, solver, penalty), filter)
    raise_on_failure(status)
    return value


@compiled_unless_streamed
def _gcv(regression: Regression, filter: AbstractFilter | None) -> tuple[Array, Array]:
    regression = regression.prepared()
    score = regression.system().solve(regression.resolved(filter), with_gcv=True).gcv
    assert score is not None
    return regression.score(score)


def neg_log_evidence(
    windows: Windows,
    kernel: AbstractKernel,
    noise: Noise,
    *,
    known: Known = None,
    penalty: Penalty | None = None,
    solver: AbstractSolver | None = None,
) -> Float[Array, ""]:
    """The negative log marginal likelihood of the labels, in nats.

    The arguments are those of `solve`. A failure raises, or gives infinity under `jit` or `vmap`.
    """
    expect(noise, Noise, "noise", "`sfl.Noise(measurement=...)`")
    value, status = _neg_log_evidence(
        Regression.checked(windows, kernel, known, noise, solver, penalty)
    )
    raise_on_failure(status)
    return value


@compiled_unless_streamed
def _neg_log_evidence(regression: Regression) -> tuple[Array, Array]:
    regression = regression.prepared()
    return regression.score(regression.system().neg_log_evidence())
