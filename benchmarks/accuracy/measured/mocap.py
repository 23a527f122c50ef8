"""CMU motion capture, as prepared for GPODE (Hegde et al., UAI 2022)."""

from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA

import sfl_jax as sfl

from ..case import SFL, Case, timed
from ..rollout import covered, mse, simulate, trust

TRAINING_SAMPLES = {"09": 50, "35": 50, "39": 100}
SILENCED_CHANNELS = [24, 25, 31, 32]
COMPONENTS = 5
STEP = 0.01


def fit_mocap(ts, xs):
    return sfl.fit(sfl.Trajectories(ts, xs))


class Subject(NamedTuple):
    train_components: np.ndarray
    test_components: np.ndarray
    test_channels: np.ndarray
    to_channels: np.ndarray

    def scores(self, components):
        # The published protocol leaves the mean out when it maps back.
        return {"mse": mse(components @ self.to_channels, self.test_channels)}


def load_subject(folder, name):
    with np.load(folder / "mocap" / f"mocap{name}.npz") as arrays:
        train, test = arrays["train"].astype(float), arrays["test"].astype(float)
    train[..., SILENCED_CHANNELS] = test[..., SILENCED_CHANNELS] = 1e-6
    pca = PCA(COMPONENTS).fit(np.concatenate(train))
    scale = pca.transform(np.concatenate(train)).std(axis=0)

    def components(sequences):
        return np.stack([pca.transform(sequence) for sequence in sequences]) / scale

    train = train[:, : TRAINING_SAMPLES[name]]
    return Subject(components(train), components(test), test, scale[:, None] * pca.components_)


def times_of(sequences):
    return np.tile(STEP * np.arange(sequences.shape[1]), (len(sequences), 1))


def score_sfl(folder, name):
    subject = load_subject(folder, name)
    train, test = subject.train_components, subject.test_components
    model, seconds = timed(fit_mocap, times_of(train), train)
    paths = [simulate(model, xs[0], ts) for ts, xs in zip(times_of(test), test, strict=True)]
    runs = zip(times_of(test), test, strict=True)
    hits = [covered(model, sfl.Trajectories(ts[:1], xs[:1]), ts[1:], xs[1:]) for ts, xs in runs]
    return subject.scores(np.stack(paths)) | {"seconds": seconds} | trust(model, *hits)


def score_zero(folder, name):
    subject = load_subject(folder, name)
    return subject.scores(np.zeros_like(subject.test_components))


def score_exact_components(folder, name):
    subject = load_subject(folder, name)
    return subject.scores(subject.test_components)


def cases(folder, seed):
    scorers = {SFL: score_sfl, "zero": score_zero, "exact_components": score_exact_components}
    return [
        Case(f"mocap{name}", seed, {m: partial(f, folder, name) for m, f in scorers.items()})
        for name in TRAINING_SAMPLES
    ]
