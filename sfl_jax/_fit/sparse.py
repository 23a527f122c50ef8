"""The candidate made of a few symbolic terms."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._kernels import Features
from .._numerics.band import Band
from .candidate import Candidate
from .compiling import cold_program
from .library import SLOPE_WEIGHT, TERM_DEVIATION, Curve, Entry
from .prior import Prior
from .search import Groups, Search, Selection
from .shapes import with_final_shapes, with_moved_shapes
from .tuning import Space, noise_from_shares, noise_shares

# The search pretends that the noise is at least this share of the spread, round by round. On
# cleaner data, any shape with slightly wrong parameters would lose to a crowd of monomials.
_SEARCH_NOISE = (1e-2, 1e-3, 1e-4, 1e-4)
# Terms that leave less noise than this are the whole equation.
_EXACT = 1e-6
_COLUMNS_AT_ONCE = 128
_MOST_DESIGN_ENTRIES = 6 * 10**7
_SHAPES_TRIED = 6
# Past this much work per step, a second program without the idle smooth kernel pays for itself.
_WORTH_COMPILING = 5e7


def sparse_candidate(smooth: Candidate, prior: Prior) -> Candidate:
    """Alternately select terms, and refine the states and noise under them."""
    whole = start = smooth
    if prior.is_default:
        whole = start = smooth.with_hyper(kernel=prior.with_smooth_off(smooth.hyper.kernel))
        if smooth.layout.size * (prior.rank * len(prior.amplitude)) ** 2 > _WORTH_COMPILING:
            start = whole.with_hyper(kernel=prior.terms_alone(whole.hyper.kernel))
            tune_noise = smooth.space.noise_offset is not None
            space = Space.around(start.hyper, smooth.layout.recording, tune_noise)
            start = start._replace(space=space)

    # Plain terms first: they are robust to a poor start, and often all that is needed.
    terms, cost, _ = _select(start, prior, None, _SEARCH_NOISE[0], shapes=False)
    best = plain = _refined(start, prior, terms, cost)
    for level in _SEARCH_NOISE:
        about = best if best.score < smooth.score else start
        previous = prior.terms_of(best.hyper.kernel)
        done = best is plain and best.noise_share < _EXACT
        terms, cost, is_new = _select(about, prior, previous, level, shapes=not done)
        trial = _refined(about, prior, terms, cost) if is_new else best
        if trial.score < best.score:
            best = trial
        elif about.noise_share > level / 3 or best.noise_share < _EXACT:
            # A lower level would find nothing new.
            break
    if start is whole or not np.isfinite(best.score):
        return best
    kernel = prior.with_terms(whole.hyper.kernel, prior.terms_of(best.hyper.kernel))
    return with_final_shapes(
        best.with_hyper(kernel=kernel)._replace(space=whole.space).settled(1), prior
    )


def _refined(about: Candidate, prior: Prior, terms: Any, cost: float) -> Candidate:
    trial = about.with_hyper(kernel=prior.with_terms(about.hyper.kernel, terms))
    if about.space.noise_offset is not None and about.noise_share < _SEARCH_NOISE[-1]:
        # Start where wrong terms would leave the noise: it falls quickly if they are right.
        shares = noise_shares(about.hyper.noise, about.layout.recording)
        shares[:2] = np.maximum(shares[:2], _SEARCH_NOISE[-1] / 10)
        trial = trial.with_hyper(noise=noise_from_shares(shares, about.layout.recording))
    move_shapes = functools.partial(with_moved_shapes, prior=prior)
    for _ in range(2):
        before = trial.settled(6, move_shapes)
        trial = before.tuned(10, kernel=False)
        if (
            abs(before.scored.neg_log_evidence - trial.scored.neg_log_evidence)
            < 15 * trial.negligible
        ):
            break
    trial = trial.settled(4, move_shapes)
    return with_final_shapes(trial._replace(cost=trial.cost + cost / 2), prior)


def _select(
    about: Candidate, prior: Prior, previous: Any, level: float, shapes: bool = True
) -> tuple[Any, float, bool]:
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
    entries = [entry for entry in entries if shapes or 0 <= entry.rank <= 3]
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
