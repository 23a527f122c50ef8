"""How well a model simulates measured runs, beside the baselines."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._data import Trajectories
from .._judging.baselines import NAMES, Baselines
from .._judging.replay import Replay
from .._numerics.trees import require_count
from .._shooting.tracking import masked, part, predict
from .following import following

if TYPE_CHECKING:
    from .field import Field

_MOST_DEFAULT_LEAD = 50


class Score(NamedTuple):
    """RMS errors of the samples after the lead, with one entry for each measured column.

    Attributes:
        rmse: Infinite if a simulation diverged, and NaN for a column with nothing to score.
        baseline_rmse: Of the best baseline for that column.
        baselines: Of the training data's mean, the last given value, and a linear autoregression.
        run_rmse: One row for each run.
        data: The runs as they were scored, and `predicted` the simulations, shaped like `data.xs`.
        lead: How many samples of each run were given.
    """

    rmse: np.ndarray
    baseline_rmse: np.ndarray
    baselines: dict[str, np.ndarray]
    run_rmse: np.ndarray
    data: Trajectories
    predicted: np.ndarray
    lead: np.ndarray

    def __repr__(self) -> str:
        names = self.data.state_names
        width = max(8, *(len(name) + 1 for name in names))
        lines = [f"{'RMSE':<{width}}" + "".join(f"{name:>12}" for name in ("model", *NAMES))]
        for name, *errors in zip(names, self.rmse, *self.baselines.values(), strict=True):
            lines.append(f"{name:<{width}}" + "".join(f"{error:>12.4g}" for error in errors))
        return "\n".join(lines)


def score(field: "Field", data: Trajectories, lead: int | None) -> Score:
    with following(field, data, "score") as (field, law, habits, data):
        counts, runs = np.sum(data.present, axis=1), np.arange(len(data))
        if lead is None:
            least = -(-habits.own_mean.shape[1] // data.xs.shape[-1])
            leads = np.minimum(np.clip(counts // 10, least, _MOST_DEFAULT_LEAD), counts)
        else:
            require_count(
                lead,
                "lead",
                int(len(law.open_starts(habits.own_mean.shape[1] - len(habits.per_run))) > 0),
            )
            leads = np.minimum(lead, counts)
        data = part(data, runs, 0 * runs, np.maximum(counts, 1))
        replay = Replay(data, np.asarray(data.xs), leads)
        if not replay.is_scored.any():
            raise ValueError(
                f"No run has a measurement after its first {leads.max()}. Lower `lead`."
            )
        predicted = predict(law, habits, data, leads)
    assessment = field.report and field.report.assessment
    is_given = np.arange(data.xs.shape[1]) < leads[:, None]
    is_same = assessment is not None and len(assessment.error) == data.xs.shape[-1]
    baselines = (
        assessment.baselines if assessment and is_same else Baselines.of(masked(data, is_given))
    )

    def rmse(predicted: np.ndarray, axis: tuple[int, ...] = (0, 1)) -> np.ndarray:
        with np.errstate(all="ignore"):
            squares = np.nan_to_num((predicted - data.xs) ** 2, nan=np.inf, posinf=np.inf)
            return np.sqrt(
                np.sum(squares, axis, where=replay.is_scored) / replay.is_scored.sum(axis)
            )

    rivals = {str(k): rmse(z) for k, z in zip(NAMES, baselines.predict(data, leads), strict=True)}
    best = np.min(list(rivals.values()), axis=0)
    predicted = np.where(np.asarray(data.present)[..., None], predicted, np.nan)
    return Score(rmse(predicted), best, rivals, rmse(predicted, (1,)), data, predicted, leads)
