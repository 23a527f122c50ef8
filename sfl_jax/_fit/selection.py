"""Which terms explain a candidate's linearised problem best."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._engine.evidence import Scored
from .._kernels import Features
from .._numerics.band import Band
from .._numerics.compiling import compiled
from .candidate import Candidate
from .library import SLOPE_WEIGHT, TERM_DEVIATION, Curve, Entry
from .prior import Prior
from .search import Groups, Search, Selection
from .tuning import noise_from_shares, noise_shares

_COLUMNS_AT_ONCE = 128
_MOST_DESIGN_ENTRIES = 6 * 10**7
_SHAPES_TRIED = 6
_FEW, _BEAM_WIDTH = 5, 32


class Selected(NamedTuple):
    """Attributes:
    cost: Twice the negative log of the terms' prior odds.
    """

    terms: Any
    cost: float


def select(about: Candidate, previous: Any, level: float, shapes: bool = True) -> Selected | None:
    """The best terms if the noise is at least `level`; `None` if `previous` are as good."""
    prior, recording, point = about.prior, about.layout.recording, about.point
    library = prior.library
    assert library is not None
    if about.space.noise_offset is not None:
        shares = noise_shares(about.hyper.noise, recording)
        shares[0] = np.where(np.hypot(shares[0], shares[2]) < level, level, shares[0])
        if prior.units is not None and previous is None:
            # Without it, a few slow modes carry all the weight, and many terms can mimic those.
            shares[1] = np.maximum(shares[1], level)
        about = about.with_hyper(noise=noise_from_shares(shares, recording))
    if prior.no_terms is not None:  # Only the whitened problem is needed, so any kernel will do.
        about = about.with_hyper(kernel=prior.with_inner(prior.no_terms))
    scored = about.scored(point)
    problem, outputs = scored.regression, len(prior.amplitude)
    held = [[] for _ in range(outputs)] if previous is None else library.terms(previous)
    entries = library.entries(
        jax.device_get(problem.nodes), np.asarray(problem.used), [t for row in held for t in row]
    )
    entries = [entry for entry in entries if shapes or 0 <= entry.rank <= 3]
    widths = np.cumsum([entry.values.shape[1] for entry in entries])
    rows = outputs * problem.labels.size if prior.units is None else len(problem.labels)
    entries = entries[: np.searchsorted(widths * rows, _MOST_DESIGN_ENTRIES)]

    number = {entry.term: k for k, entry in enumerate(entries)}
    before = [[number[term] for term in row if term in number] for row in held]
    search = _together if prior.units is None else _one_by_one
    chosen, gain = search(entries, before, scored, prior)
    if previous is not None and gain < 1:
        return None
    picked = [[entries[k] for k in row] for row in chosen]
    terms = library.kernel(prior.inner(about.hyper.kernel), picked, prior.amplitude)
    return Selected(terms, sum(entry.cost for row in picked for entry in row))


def _together(
    entries: list[Entry], before: list[list[int]], scored: Scored, prior: Prior
) -> tuple[list[list[int]], float]:
    """Each output's entries, and the gain in score, from one search over all outputs."""
    count, outputs = len(entries), len(before)
    mixing = prior.directions * TERM_DEVIATION * prior.amplitude
    batches, problem = _in_batches(entries), scored.regression
    design = np.empty((outputs, len(batches), _COLUMNS_AT_ONCE, problem.labels.size))
    whitened = [
        _whitened(problem.forcing, scored.whitener, batch, mixing, problem.labels)
        for batch in batches
    ]
    for k, (columns, _) in enumerate(whitened):
        design[:, k] = columns
    groups = _groups(entries, outputs, design[0, ..., 0].size, prior)
    search = Search(design.reshape(-1, design.shape[-1]), np.asarray(whitened[0][1]), groups)
    old = frozenset(o * count + k for o, row in enumerate(before) for k in row)
    new = _best_selection(search, entries, outputs, old)
    chosen = [[k % count for k in sorted(new) if k // count == o] for o in range(outputs)]
    return chosen, search.score(old) - search.score(new)


def _one_by_one(
    entries: list[Entry], before: list[list[int]], scored: Scored, prior: Prior
) -> tuple[list[list[int]], float]:
    """Likewise for states that are not coupled. Their terms are many, so the starts are small."""
    problem, values = scored.regression, np.hstack([entry.values for entry in entries])
    forced = _forced(problem.forcing, TERM_DEVIATION * values)
    groups, pool = _groups(entries, 1, 0, prior), np.arange(len(entries))
    constant = frozenset(k for k, entry in enumerate(entries) if entry.rank == 0)
    chosen, gain = [], 0.0
    for output, old in enumerate(map(frozenset, before)):
        if not prior.directions[:, output].any():
            chosen.append([])
            continue
        design, labels = _whitened_alone(
            scored.whitener, forced, problem.labels, np.asarray(output)
        )
        search = Search(np.asarray(design), np.asarray(labels), groups)
        new = search.best_of([constant, old or constant], pool, polished=1)
        if len(new) > _FEW:  # One wrong first choice draws in many more to make up for it.
            starts = search.beam(constant, pool, _BEAM_WIDTH, _FEW)[:3]
            new = search.best_of([new, *starts], pool, polished=1)
        chosen.append(sorted(new))
        gain += search.score(old) - search.score(new)
    return chosen, gain


def _in_batches(entries: list[Entry]) -> list[np.ndarray]:
    """Of one width, so that any library shares the compiled whitening."""
    values = np.hstack([entry.values for entry in entries])
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % _COLUMNS_AT_ONCE)))
    return np.split(values, values.shape[1] // _COLUMNS_AT_ONCE, axis=1)


def _groups(entries: list[Entry], outputs: int, columns_each: int, prior: Prior) -> Groups:
    assert prior.library is not None
    widths = np.array([entry.values.shape[1] for entry in entries])
    columns = (np.cumsum(widths) - widths)[:, None] + np.arange(3)
    columns = columns + columns_each * np.arange(outputs)[:, None, None]
    is_curve = np.array([isinstance(entry.term, Curve) for entry in entries])
    return Groups(
        columns=np.where(np.arange(3) < widths[:, None], columns, -1).reshape(-1, 3),
        cost=np.tile([entry.cost for entry in entries], outputs),
        slot=(2 * np.arange(outputs)[:, None] + is_curve).ravel(),
        room=np.tile(prior.library.room, outputs),
        slope_weight=SLOPE_WEIGHT,
    )


@compiled
def _whitened(forcing: Band, whiten: Any, values: Any, mixing: Any, labels: Any) -> tuple[Any, Any]:
    forced = Features((forcing @ values)[None, :, None], jnp.eye(values.shape[1])[None], mixing)
    design = forced.coupled(len(mixing)).values.reshape(1, labels.size, -1)
    whitened = whiten(jnp.concatenate([design, labels.reshape(1, -1, 1)], axis=2))[0].T
    return whitened[:-1].reshape(mixing.shape[1], -1, labels.size), whitened[-1]


_forced = compiled(Band.__matmul__)


@compiled
def _whitened_alone(whiten: Any, forced: Any, labels: Any, output: Any) -> tuple[Any, Any]:
    own = whiten.group(output)
    return own(forced[None])[0].T, own(labels[None, :, output, None])[0, :, 0]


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
