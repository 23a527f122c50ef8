"""The candidate made of a few symbolic terms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._kernels import Features
from .._numerics.band import Band
from .._numerics.trees import replace
from .candidate import Candidate
from .compiling import cold_program
from .library import MONOMIAL_SLOTS, SLOPE_WEIGHT, TERM_DEVIATION, Curve, Entry
from .prior import Prior
from .search import LONGEST_MOVE, Groups, Search, Selection
from .tuning import Space, noise_from_shares, noise_shares

# The search pretends that the noise is at least this share of the spread, round by round. On
# cleaner data, any shape with slightly wrong parameters would lose to a crowd of monomials.
_SEARCH_NOISE = (1e-2, 1e-3, 1e-4)
_COLUMNS_AT_ONCE = 128
_MOST_DESIGN_ENTRIES = 6 * 10**7
_SHAPES_TRIED = 3
# Past this much work per step, a second program without the idle smooth kernel pays for itself.
_WORTH_COMPILING = 5e7


def sparse_candidate(smooth: Candidate, prior: Prior) -> Candidate:
    """Alternately select terms, and refine the states and noise under them."""
    best, whole = None, smooth
    if prior.is_default:
        kernel = smooth.hyper.kernel
        whole = smooth.with_hyper(kernel=prior.with_smooth(kernel, prior.smooth_of(kernel), gate=0))
    start = whole
    if (
        prior.is_default
        and smooth.layout.size * (prior.rank * len(prior.amplitude)) ** 2 > _WORTH_COMPILING
    ):
        start = whole.with_hyper(kernel=prior.terms_alone(whole.hyper.kernel))
        tune_noise = smooth.space.noise_offset is not None
        start = start._replace(space=Space.around(start.hyper, smooth.layout.recording, tune_noise))
    for level in _SEARCH_NOISE:
        about = best if best is not None and best.score < smooth.score else start
        previous = None if best is None else prior.terms_of(best.hyper.kernel)
        terms, cost, is_new = _select(about, prior, previous, level)
        if is_new:
            trial = _refined(about, prior, terms, cost)
            best = trial if best is None or trial.score < best.score else best
        elif about.noise_share > level / 3 or (
            about is best and best.noise_share < _SEARCH_NOISE[-1]
        ):
            break
    assert best is not None
    if start is whole:
        return best
    kernel = prior.with_terms(whole.hyper.kernel, prior.terms_of(best.hyper.kernel))
    return best.with_hyper(kernel=kernel)._replace(space=whole.space).settled(1)


def _refined(about: Candidate, prior: Prior, terms: Any, cost: float) -> Candidate:
    trial = about.with_hyper(kernel=prior.with_terms(about.hyper.kernel, terms))
    if about.space.noise_offset is not None and about.noise_share < _SEARCH_NOISE[-1]:
        # Start where wrong terms would leave the noise: it falls quickly if they are right.
        shares = noise_shares(about.hyper.noise, about.layout.recording)
        shares[:2] = np.maximum(shares[:2], _SEARCH_NOISE[-1] / 10)
        trial = trial.with_hyper(noise=noise_from_shares(shares, about.layout.recording))
    for _ in range(2):
        trial = trial.settled(6, lambda c: with_polished_shapes(c, prior)).tuned(10, kernel=False)
    trial = trial.settled(4, lambda c: with_polished_shapes(c, prior))
    return trial._replace(cost=trial.cost + cost / 2)


def with_polished_shapes(candidate: Candidate, prior: Prior) -> Candidate:
    """Move each shape's parameters by what the coefficients of its slopes say."""
    if not prior.is_default:
        return candidate
    terms = prior.terms_of(candidate.hyper.kernel)
    weights = terms.weights[:, MONOMIAL_SLOTS:]
    solved = np.asarray(candidate.estimate.expansion.coefficients)[:, -weights.shape[1] :, 0]
    solved = (solved * weights).reshape(len(weights), -1, 3)
    moves = solved[..., 1:] / np.where(solved[..., :1] == 0, np.inf, solved[..., :1])
    moves /= np.maximum(np.abs(moves).max(axis=-1, keepdims=True) / (LONGEST_MOVE / 2), 1)
    terms = replace(terms, parameters=terms.parameters + moves)
    return candidate.with_hyper(kernel=prior.with_terms(candidate.hyper.kernel, terms))


def _select(about: Candidate, prior: Prior, previous: Any, level: float) -> tuple[Any, float, bool]:
    """The best terms, their cost, and whether they differ from `previous`."""
    library, recording = prior.library, about.layout.recording
    assert library is not None
    if about.space.noise_offset is not None:
        shares = noise_shares(about.hyper.noise, recording)
        shares[0] = np.where(np.hypot(shares[0], shares[2]) < level, level, shares[0])
        about = about.with_hyper(noise=noise_from_shares(shares, recording))
    scored = about.evaluate()
    problem = scored.local.problem
    held = [[] for _ in prior.amplitude] if previous is None else library.terms(previous)
    entries = library.entries(
        jax.device_get(problem.nodes), np.asarray(problem.used), [t for row in held for t in row]
    )
    widths = np.cumsum([entry.values.shape[1] for entry in entries])
    entries = entries[
        : np.searchsorted(widths * len(held) * problem.labels.size, _MOST_DESIGN_ENTRIES)
    ]
    search = _search(entries, scored, prior)

    count = len(entries)
    number = {entry.term: k for k, entry in enumerate(entries)}
    before = frozenset(
        o * count + number[t] for o, row in enumerate(held) for t in row if t in number
    )
    chosen = _best_selection(search, entries, len(held), before)
    if previous is not None and search.score(chosen) > search.score(before) - 1:
        return previous, 0.0, False
    picked = [
        [entries[k % count] for k in sorted(chosen) if k // count == o] for o in range(len(held))
    ]
    terms = library.kernel(prior.terms_of(about.hyper.kernel), picked, prior.amplitude)
    return terms, float(search.groups.cost[list(chosen)].sum()), True


def _search(entries: list[Entry], scored: Any, prior: Prior) -> Search:
    """Every entry for every output, forced and whitened."""
    assert prior.library is not None
    values = np.hstack([entry.values for entry in entries])
    total, outputs = values.shape[1], len(prior.amplitude)
    values = np.pad(values, ((0, 0), (0, -total % _COLUMNS_AT_ONCE)))
    problem, mixing = scored.local.problem, prior.directions * TERM_DEVIATION * prior.amplitude
    design = np.empty((outputs, values.shape[1], problem.labels.size))
    for start in range(0, total, _COLUMNS_AT_ONCE):
        some = slice(start, start + _COLUMNS_AT_ONCE)
        design[:, some], labels = _whitened(
            problem.forcing, scored.whitener, values[:, some], mixing, problem.labels
        )
    widths = np.array([entry.values.shape[1] for entry in entries])
    columns = (np.cumsum(widths) - widths)[:, None] + np.arange(3)
    columns = columns + values.shape[1] * np.arange(outputs)[:, None, None]
    is_curve = np.array([isinstance(entry.term, Curve) for entry in entries])
    groups = Groups(
        columns=np.where(np.arange(3) < widths[:, None], columns, -1).reshape(-1, 3),
        cost=np.tile([entry.cost for entry in entries], outputs),
        slot=(2 * np.arange(outputs)[:, None] + is_curve).ravel(),
        room=np.tile(prior.library.room, outputs),
        slope_weight=SLOPE_WEIGHT,
    )
    return Search(design.reshape(-1, problem.labels.size), np.asarray(labels), groups)  # pyright: ignore[reportPossiblyUnboundVariable]


@cold_program
def _whitened(forcing: Band, whiten: Any, values: Any, mixing: Any, labels: Any) -> tuple[Any, Any]:
    forced = Features((forcing @ values)[None, :, None], jnp.eye(values.shape[1])[None], mixing)
    design = forced.coupled(len(mixing)).values.reshape(1, labels.size, -1)
    whitened = whiten(jnp.concatenate([design, labels.reshape(1, -1, 1)], axis=2))[0].T
    return whitened[:-1].reshape(mixing.shape[1], -1, labels.size), whitened[-1]


def _best_selection(
    search: Search, entries: list[Entry], outputs: int, before: Selection
) -> Selection:
    """Monomials first, from many starts. Then each output is rebuilt around promising shapes."""
    rank = np.tile([entry.rank for entry in entries], outputs)
    output = np.repeat(np.arange(outputs), len(entries))
    plain, everything = np.flatnonzero(rank >= 0), np.arange(len(rank))
    search.prefetch(plain)
    starts = [frozenset(plain[rank[plain] < limit].tolist()) for limit in range(5)]
    best = search.best_of([*starts, frozenset(k for k in before if rank[k] >= 0)], plain)
    if len(plain) == len(rank):
        return best
    best = search.best_of([best, before or best], everything)
    family = np.tile(
        [entry.term[:3] if entry.rank < 0 else (-1,) * 3 for entry in entries], (outputs, 1)
    )
    for row in range(outputs):
        curves = np.flatnonzero((rank < 0) & (output == row))
        others = frozenset(k for k in best if output[k] != row)
        starts = [best]
        for limit in (0, 2, 3):
            base = search.trimmed(
                others | set(plain[(rank[plain] < limit) & (output[plain] == row)].tolist())
            )
            changes = search.additions(base, curves)
            ranked = curves[np.argsort(changes)[: np.isfinite(changes).sum()]]
            leaders = np.sort(np.unique(family[ranked], axis=0, return_index=True)[1])
            starts += [base | {int(k)} for k in ranked[leaders[:_SHAPES_TRIED]]]
        best = search.best_of(starts, np.flatnonzero((output == row) | (rank >= 0)))
    return best
