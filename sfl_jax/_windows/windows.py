from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._data import InputMode
from .._kernels import Points
from .._numerics.compiling import compiled
from .._numerics.isolation import isolated
from .._numerics.names import display_names
from .._numerics.status import Status, failure_unless, first_failure
from .._numerics.trees import as_module, replace
from .._stencils import AbstractStencil
from .chain import Chain, run_bounds

# A window may amplify errors this many times more than one on a uniform grid.
_LARGEST_GAIN = 10.0


class Windows(eqx.Module):
    """One equation per interval, in rate form: `labels[i] ≈ Σ_j b[i, j] F(nodes[index[i, j]])`.

    Shapes are static, so some rows hold no equation. Those have `valid` false and are all zero.

    Attributes:
        nodes: Where the field is evaluated. A held input gives each sample two nodes: one with
            the input that arrives, and one with the input that leaves.
        index: The nodes of each row, oldest first.
        a: The label map: `labels[i] = Σ_j a[i, j] x[index[i, j]]`.
        b: The forcing operator. Each valid row sums to one.
        steps: The length of each row's anchor interval.
        lowered: Rows that use the trapezoid in place of the stencil.
        guarded: Rows that the guard against extreme step ratios lowered or dropped.
    """

    nodes: Points
    index: Int[Array, "rows width"]
    a: Float[Array, "rows width"]
    b: Float[Array, "rows width"]
    labels: Float[Array, "rows n"]
    steps: Float[Array, " rows"]
    valid: Bool[Array, " rows"]
    lowered: Bool[Array, " rows"]
    guarded: Bool[Array, " rows"]
    status: Int[Array, ""]
    stencil: AbstractStencil
    input_mode: InputMode | None = eqx.field(static=True)
    state_names: tuple[str, ...] = display_names(default=())
    input_names: tuple[str, ...] = display_names(default=())

    @property
    def count(self) -> Int[Array, ""]:
        return self.valid.sum()

    @property
    def ok(self) -> Bool[Array, ""]:
        return self.status == 0

    @property
    def on_host(self) -> bool:
        """Whether the arrays are NumPy's. `LowRank` then moves only a part at a time."""
        return isinstance(self.labels, np.ndarray)

    @property
    def nodes_per_sample(self) -> int:
        return 2 if self.input_mode == "held" else 1

    @property
    def samples(self) -> Int[Array, "rows width"]:
        """The sample behind each entry of `index`."""
        return self.index // self.nodes_per_sample

    @property
    def extent(self) -> tuple[int, int]:
        """How many samples row `i` can reach before and after sample `i`."""
        width, anchor = self.stencil.nodes, self.stencil.anchor
        return (width - 2, width - 1) if self.stencil.shifts else (anchor, width - 1 - anchor)

    @property
    def used(self) -> Bool[Array, " nodes"]:
        """Which nodes belong to a valid row."""
        if self.on_host:
            used = np.zeros(len(self.nodes), bool)
            for column in self.index.T:
                used[column[self.valid]] = True
            return cast(Array, used)
        return jnp.zeros(len(self.nodes), bool).at[self.index].max(self.valid[:, None])

    def label_map(self, xs: Float[Array, "samples ..."]) -> Float[Array, "rows ..."]:
        """`A x`, for any values at the samples."""
        gathered = xs[self.samples]
        return _weighted_rows(self.a, gathered - gathered[:, :1])  # Rows of `a` sum to zero.

    def forcing(self, values: Float[Array, "nodes ..."]) -> Float[Array, "rows ..."]:
        """`B F`, for any values at the nodes."""
        return _weighted_rows(self.b, values[self.index])


def _weighted_rows(weights: Array, gathered: Array) -> Array:
    return jnp.sum(weights.reshape(weights.shape + (1,) * (gathered.ndim - 2)) * gathered, axis=1)


def windows_on(
    chain: Chain,
    stencil: AbstractStencil,
    input_mode: InputMode | None,
    fallback: bool = True,
    largest_gain: float = _LARGEST_GAIN,
) -> Windows:
    """The windows of a chain whose states are all known and whose linked steps are positive."""
    width, held = stencil.nodes, input_mode == "held"
    row = jnp.arange(len(chain.xs))
    steps = jnp.where(chain.linked, chain.steps, 1)
    joined = chain.linked & jnp.roll(chain.linked, -1)
    if held:
        joined &= (chain.us == jnp.roll(chain.us, -1, axis=0)).all(axis=1)
    first, last = run_bounds(joined)  # Intervals; the last state is one further.
    latest = last + 2 - width
    start = row - stencil.anchor
    if stencil.shifts:
        start = jnp.clip(start, first, latest)
    fits = chain.linked & (first <= start) & (start <= latest)

    anchor = jnp.where(fits, row - start, stencil.anchor)
    spanned = jnp.clip(start[:, None] + np.arange(width - 1)[None], 0, len(row) - 1)
    ratios = jnp.where(fits[:, None], steps[spanned] / steps[:, None], 1)
    a, b = jax.vmap(lambda *args: _rate_form(stencil, *args))(ratios, anchor)
    uniform = jax.vmap(lambda k: _rate_form(stencil, jnp.ones_like(ratios[0]), k))(
        jnp.arange(width - 1)
    )
    tame = jnp.ones_like(fits)
    for actual, reference in zip((a, b), uniform, strict=True):
        tame &= jnp.abs(actual).sum(1) <= largest_gain * jnp.abs(reference).sum(1)[anchor]

    full = fits & tame
    lowered = chain.linked & ((latest < first) | (fits & ~tame)) & fallback
    trapezoid = jnp.pad(jnp.array([[-1, 1], [0.5, 0.5]], a.dtype), ((0, 0), (0, width - 2)))
    a, b = (
        jnp.where(full[:, None], weights, jnp.where(lowered[:, None], simple[None], 0))
        for weights, simple in zip((a, b), trapezoid, strict=True)
    )
    samples = jnp.where(
        full[:, None],
        start[:, None] + np.arange(width)[None],
        row[:, None] + (lowered[:, None] & (np.arange(width) > 0)[None]).astype(int),
    )
    nodes, index = Points(chain.xs, chain.us), samples
    if held:
        arriving = jnp.roll(chain.us, 1, axis=0)
        inputs = jnp.stack([arriving, chain.us], axis=1).reshape(2 * len(row), -1)
        nodes = Points(jnp.repeat(chain.xs, 2, axis=0), inputs)
        index = 2 * samples + (samples <= row[:, None]).astype(int)
    valid = full | lowered
    windows = Windows(
        nodes=nodes,
        index=index,
        a=a / steps[:, None],
        b=b,
        labels=chain.xs,
        steps=steps,
        valid=valid,
        lowered=lowered,
        guarded=fits & ~tame,
        status=failure_unless(valid.any(), Status.NO_WINDOWS),
        stencil=stencil,
        input_mode=input_mode,
    )
    return replace(windows, labels=windows.label_map(chain.xs))


def _rate_form(stencil: AbstractStencil, ratios: Array, anchor: Array) -> tuple[Array, Array]:
    """Coefficients for steps given in units of the anchor interval."""
    # Summed outwards from the anchor, so that a long step cannot swallow a short one.
    gap, node = np.arange(len(ratios))[None], np.arange(len(ratios) + 1)[:, None]
    signs = (gap < node).astype(ratios.dtype) - (gap < anchor).astype(ratios.dtype)
    alpha, beta = stencil.on_positions((signs * ratios[None]).sum(axis=1), anchor)
    return alpha / beta.sum(), beta / beta.sum()


def residual(windows: Windows, field: Callable[..., Any]) -> Float[Array, "rows n"]:
    """`labels - B field` in rate form, zero on rows that are not valid.

    `field` is any callable of one state, `field(x)`, or `field(x, u)` if there are inputs. The
    mean square of the result is a loss for a neural field. Bad data under `jit` gives infinity.
    """
    return _residual(windows, as_module(field))[0]


@compiled
@isolated
def _residual(windows: Windows, field: Callable[..., Any]) -> tuple[Array, Array]:
    difference = windows.labels - windows.forcing(windows.nodes.evaluate(field))
    finite = failure_unless(jnp.isfinite(difference).all(), Status.STATES_INFINITE)
    return jnp.where(windows.ok, difference, jnp.inf), first_failure(windows.status, finite)
