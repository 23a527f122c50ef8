"""`LowRank(512)` beside scikit-learn's Nystroem and Ridge, each in a process of its own.

Both fit two outputs with the same RBF kernel and ridge. Our time includes making the windows;
scikit-learn is handed their labels. Memory is the peak of the whole process.
"""

import jax

import sfl_jax as sfl

from .common import field_error, header, in_fresh_process, in_turn, row, swings, verdict

WINDOWS, RANK, LAM = 1_000_000, 512, 1e-6


def ours(size):
    data, fields = swings(size), []

    def solve():
        windows = sfl.make_windows(data)
        fields[:] = [sfl.solve(windows, sfl.RBF(), sfl.Tikhonov(LAM), solver=sfl.LowRank(RANK))]
        return fields[0]

    (first,), (warm,) = in_turn([solve])
    return first, warm, field_error(fields[0])


def peer(size):
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    windows = jax.device_get(sfl.make_windows(swings(size)))
    states = ((windows.nodes.x[:-1] + windows.nodes.x[1:]) / 2)[windows.valid[:-1]]
    labels = windows.labels[windows.valid]
    model = make_pipeline(
        Nystroem(gamma=0.5, n_components=RANK, random_state=0),
        Ridge(LAM * len(labels), fit_intercept=False, copy_X=False),
    )
    (first,), (warm,) = in_turn([lambda: model.fit(states, labels)])
    return first, warm, field_error(model.predict)


def run(shrink):
    header("Method", "Windows", "First call, s", "Warm, s", "Field error", "Peak, GiB")
    results = {}
    for name, fn in {"sfl_jax": ours, "scikit-learn": peer}.items():
        figures, peak = results[name] = in_fresh_process(fn, WINDOWS // shrink)
        row(name, WINDOWS // shrink, *figures, peak)
    ((_, warm, _), peak), ((_, theirs, _), _) = results.values()
    verdict(f"2 times ({theirs / warm:.2f}) in under 2 GiB", theirs >= 2 * warm and peak < 2)
