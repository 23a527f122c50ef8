"""The candidate made of a few symbolic terms."""

import numpy as np

from .._kernels import AbstractKernel
from .._kernels.hamiltonian import learns_damping
from .._numerics.trees import replace
from .candidate import Candidate
from .shape_fitting import with_final_parameters, with_fitted_parameters
from .terms.selection import Selected, select
from .tuning import Space, noise_from_shares, noise_shares

# The search pretends that the noise is at least this share of the spread, round by round. On
# cleaner data, any variable with slightly wrong parameters would lose to a crowd of monomials.
_SEARCH_NOISE = (1e-2, 1e-3, 1e-4, 1e-4)
# Terms that leave less noise than this are the whole equation.
_EXACT = 1e-6
_NEGLIGIBLE_PROCESS = 0.05


def sparse_candidate(smooth: Candidate, earlier: Candidate | None = None) -> Candidate:
    """Alternately select terms, and refine the states and noise under them.

    `earlier` is a sparse model from a rougher start, which this one must beat.
    """
    prior = smooth.prior
    # Plain terms first: they are robust to a poor start, and often all that is needed.
    selected, _ = select(smooth, smooth, None, _SEARCH_NOISE[0])
    assert selected is not None
    plain = _tried(smooth, smooth, selected)
    best = _searched(plain, smooth, smooth.score if prior.units is None else np.inf)
    if earlier is None or not np.isfinite(earlier.score):
        return best
    found = [best, refined(replace(earlier, layout=smooth.layout, states=smooth.states))]
    if best.terms_cost != plain.terms_cost and _runs_out(smooth):
        found.append(_searched(_saturating(smooth, plain), smooth, np.inf))
    return min(found, key=lambda candidate: candidate.score)


def _searched(best: Candidate, smooth: Candidate, bar: float) -> Candidate:
    """Each round is about the best terms if they score below `bar`, or else about `smooth`."""
    prior = smooth.prior
    for level in _SEARCH_NOISE:
        about = best if best.score < bar else smooth
        explains = about is best and _leaves_only_noise(best)
        selected, doubted = select(about, smooth, prior.inner(best.hyper.kernel), level, explains)
        if about.noise_share > level / 3:  # Otherwise its rivals are close only by pretence.
            best = _with_equal_kernel(best, prior.with_inner(doubted))
        trial = best if selected is None else _tried(about, smooth, selected)
        if trial.score < best.score:
            best = trial
        elif about.noise_share > level / 3 or best.noise_share < _EXACT:
            break  # A lower level would find nothing new.
    return best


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
    recording = smooth.layout.recording
    shares = noise_shares(smooth.hyper.noise, recording)
    shares[1] = np.maximum(shares[1], smooth.noise_share)
    loose = smooth.with_hyper(noise=noise_from_shares(shares, recording))
    previous = smooth.prior.inner(plain.hyper.kernel)
    selected, _ = select(loose, loose, previous, _SEARCH_NOISE[0], saturations_only=True)
    return plain if selected is None else _tried(smooth, smooth, selected)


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


def _tried(about: Candidate, smooth: Candidate, selected: Selected) -> Candidate:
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
    return refined(trial.restarted(about.point))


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
