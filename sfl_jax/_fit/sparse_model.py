"""The candidate made of a few symbolic terms."""

import numpy as np

from .._kernels import AbstractKernel, DerivedTerms, Gated, Sum, terms_of
from .._kernels.hamiltonian import learns_damping
from .._numerics.trees import replace
from .candidate import Candidate
from .padding import gates_of
from .shape_fitting import with_final_parameters, with_fitted_parameters
from .terms.search import REMAINDER_COST
from .terms.selection import Selected, select, sure_rows
from .tuning import Space, noise_from_shares, noise_shares

# The search pretends that the noise is at least this share of the spread, round by round. On
# cleaner data, any variable with slightly wrong parameters would lose to a crowd of monomials.
_SEARCH_NOISE = (1e-2, 1e-3, 1e-4, 1e-4)
# Terms that leave less noise than this are the whole equation.
_EXACT = 1e-6
_NEGLIGIBLE_PROCESS = 0.05
_FAR_BEHIND = 100.0  # Nats.
_FIRST_GATE = 0.1


def sparse_candidate(smooth: Candidate, earlier: Candidate | None = None) -> Candidate:
    """Alternately select terms, and refine the states and noise under them.

    `earlier` is a sparse model from a rougher start, which this one must beat.
    """
    prior = smooth.prior
    if earlier is not None and np.isfinite(earlier.score):
        earlier = refined(replace(earlier, layout=smooth.layout, states=smooth.states))
        if _stands_out(earlier, smooth):
            return earlier
    # Plain terms first: they are robust to a poor start, and often all that is needed.
    selected, _ = select(smooth, smooth, None, _SEARCH_NOISE[0])
    assert selected is not None
    plain = _started(smooth, smooth, selected)
    bar = smooth.score if prior.units is None else np.inf
    # Terms that are far behind are slow to refine, and the search will probably replace them.
    is_behind = plain.score > bar + _FAR_BEHIND
    plain = plain if is_behind else refined(plain)
    is_cut_short = earlier is not None and earlier.is_cut_short
    best = _searched(plain, smooth, bar, _SEARCH_NOISE[: 1 if is_cut_short else None])
    if is_behind and not best.score < bar + _FAR_BEHIND:
        best = min(best, refined(plain), key=lambda candidate: candidate.score)
    if earlier is None:
        return best
    found = [best, earlier]
    if is_cut_short or best.is_cut_short:
        found.append(_with_remainder(best, smooth))
    if best.terms_cost != plain.terms_cost and _runs_out(smooth):
        found.append(_searched(_saturating(smooth, plain), smooth, np.inf))
    return min(found, key=lambda candidate: candidate.score)


def _searched(
    best: Candidate, smooth: Candidate, bar: float, levels: tuple[float, ...] = _SEARCH_NOISE
) -> Candidate:
    """Each round is about the best terms if they score below `bar`, or else about `smooth`."""
    prior, has_pretended = smooth.prior, False
    for level in levels:
        about = best if best.score < bar else smooth
        explains = about is best and _leaves_only_noise(best)
        selected, doubted = select(about, smooth, prior.inner(best.hyper.kernel), level, explains)
        best = _with_equal_kernel(best, prior.with_inner(doubted))
        trial = best if selected is None else refined(_started(about, smooth, selected))
        if has_pretended and _is_patchwork(trial, best):
            return replace(best, is_cut_short=True)
        gain, best = best.score - trial.score, min(best, trial, key=lambda each: each.score)
        if about.noise_share > level / 3:  # Only a new linearisation could find anything new.
            if not (best.score < bar and gain > (0 if about is smooth else 1)):
                break
        elif not gain > 0 and best.noise_share < _EXACT:
            break
        has_pretended |= about.noise_share <= level / 3
    return best


def _is_patchwork(trial: Candidate, shorter: Candidate) -> bool:
    """Whether further terms only chip at a misfit.

    Precise measurements show small effects that no short equation holds. The evidence would pay
    for any number of terms to follow them, where the right terms would remove most of the noise.
    """
    is_longer = trial.terms_cost > shorter.terms_cost and trial.score < shorter.score
    is_as_noisy = trial.noise_share > shorter.noise_share / 2
    return is_longer and is_as_noisy and not _leaves_only_noise(trial)


def _with_remainder(sparse: Candidate, smooth: Candidate) -> Candidate:
    """With a kernel that is tuned to what the terms leave, where remainders are allowed."""
    prior = sparse.prior
    if prior.no_terms is None or prior.must_be_equation:
        return sparse
    own = prior.inner(sparse.hyper.kernel)
    gates = np.where(gates_of(own) > 0, gates_of(own), _FIRST_GATE)
    kernel = Sum((Gated(prior.inner(smooth.hyper.kernel), gates), terms_of(own)))
    cost = 2 * sparse.terms_cost + REMAINDER_COST * np.sum(gates_of(own) == 0)
    return refined(_started(sparse, smooth, Selected(kernel, float(cost))), kernel=True, rounds=3)


def _stands_out(sparse: Candidate, smooth: Candidate) -> bool:
    """Whether it beats the smooth model, and no other terms came close to its own."""
    kernel = sparse.prior.inner(sparse.hyper.kernel)
    is_default = isinstance(terms_of(kernel), DerivedTerms)
    is_ahead = sparse.score < smooth.score and not sparse.is_cut_short
    return is_default and is_ahead and bool(sure_rows(kernel).all())


def _runs_out(smooth: Candidate) -> bool:
    """Whether a positive state spends a good part of the time within its noise of zero."""
    recording = smooth.layout.recording
    least, low = np.quantile(smooth.states[smooth.layout.position], [0, 0.1], axis=0)
    reach = 3 * smooth.noise_share * recording.spread
    return bool(np.any((least > -reach) & (low < reach / 3)))


def _saturating(smooth: Candidate, plain: Candidate) -> Candidate:
    """A start in rates `x / (K + x)`, which stop when a state runs out.

    The smooth model misses their steep slope at zero. About its Jacobians they would pass the noise
    in that state on to the rates, and lose to flatter forms. Process noise hides that.
    """
    loose, previous = smooth.loosened(), smooth.prior.inner(plain.hyper.kernel)
    selected, _ = select(loose, loose, previous, _SEARCH_NOISE[0], saturations_only=True)
    return plain if selected is None else refined(_started(smooth, smooth, selected))


def with_finer_nodes(sparse: Candidate, most_nodes: int | None) -> Candidate:
    """On nodes placed for this model, if its noise is so low that truncation may count."""
    if (finer := sparse.regridded(most_nodes)) is sparse:
        return sparse
    finer = refined(finer)
    return finer if np.isfinite(finer.score) else sparse


def _with_equal_kernel(sparse: Candidate, kernel: AbstractKernel) -> Candidate:
    """For a kernel with the same columns, so that nothing has to be solved again."""
    expansion = replace(sparse.expansion, kernel=kernel)
    return replace(sparse.with_hyper(kernel=kernel), expansion=expansion)


def _leaves_only_noise(sparse: Candidate) -> bool:
    absolute, process, relative = noise_shares(sparse.hyper.noise, sparse.layout.recording)
    return bool(
        np.all(process < np.maximum(_NEGLIGIBLE_PROCESS * np.hypot(absolute, relative), _EXACT))
    )


def _started(about: Candidate, smooth: Candidate, selected: Selected) -> Candidate:
    recording, tunes_noise = about.layout.recording, about.space.noise_offset is not None
    trial = about.with_hyper(kernel=about.prior.with_inner(selected.kernel))
    trial = trial.with_dynamics(centres=smooth.centres)
    if tunes_noise and about.noise_share < _SEARCH_NOISE[-1]:
        # Start where wrong terms would leave the noise: it falls quickly if they are right.
        shares = noise_shares(about.hyper.noise, recording)
        shares[:2] = np.maximum(shares[:2], _SEARCH_NOISE[-1] / 10)
        trial = trial.with_hyper(noise=noise_from_shares(shares, recording))
    space = Space.around(trial.hyper, recording, tunes_noise)
    cost = space.penalty(space.start, kernel_on=False)[0]
    trial = replace(trial, space=space, cost=cost, terms_cost=selected.cost / 2)
    return trial.restarted(about.point)


def refined(trial: Candidate, kernel: bool = False, rounds: int = 2) -> Candidate:
    """The states, noise and inner parameters that suit its terms, and if asked the kernel."""

    def settle(one: Candidate) -> Candidate:
        return with_fitted_parameters(one.settled(10), 6)

    trial = settle(trial)
    for _ in range(rounds):
        if not np.isfinite(trial.score):
            break
        before, trial = (
            trial,
            trial.improved(settle, 10, kernel or learns_damping(trial.hyper.kernel)),
        )
        if before.score - trial.score < 15 * trial.negligible:
            break
    return with_final_parameters(trial)
