"""Rollout errors on measured data."""

from ..case import SFL
from .markdown import cell, grouped, table

# An upper limit, a required answer, or None for a figure that is only reported.
TARGETS = {
    "single_pendulum": {"angle_rmse_rad": 0.005},
    "double_pendulum": {"angle_rmse_rad": 0.015},
    "silverbox": {"multisine_rmse_mV": 0.26, "arrow_rmse_mV": 0.30, "early_arrow_rmse_mV": None},
    "cascaded_tanks": {"rmse_V": 0.25},
    "emps": {"rmse_mm": 4.6},
    "emps_stated": {"rmse_mm": 4.6},
    "coupled_drives": {"low_rmse": 0.10, "high_rmse": 0.09},
    "bouc_wen": {"rmse_m": 4e-6},
    "mocap09": {"mse": 9.1},
    "mocap35": {"mse": 10.1},
    "mocap39": {"mse": 26.7},
    "lynx_hare": {"rmse": None, "bounded": True},
    "alpha_pinene": {"rmse": None, "bounded": True},
    "lab_pendulum": {"rmse_rad": 0.030},
    "lab_heater": {
        "sin_2_50_run_2_rmse_C": 3.5,
        "sin_50_50_run_2_rmse_C": 3.7,
        "step_50_run_3_rmse_C": 1.7,
    },
    "lab_theophylline": {"rmse_mg_per_L": 1.68},
    "lab_theophylline_stated": {"rmse_mg_per_L": 1.68},
    "lab_paramecia": {"Pc_rmse": 20.9, "Pa_rmse": 17.6},
    "lab_chemostat": {"algae_rmse": 0.35, "rotifers_rmse": 29.0},
}


def is_met(value, target):
    if value is None or target is None:
        return None
    return value == target if isinstance(target, bool) else value <= target


def rows(case, results):
    others = {result["method"]: result for result in results}
    ours = others.pop(SFL, {})
    for score, target in TARGETS[case].items():
        value = float("inf") if "failure" in ours else ours.get(score)
        references = ", ".join(f"{name} {cell(r.get(score))}" for name, r in others.items())
        met = is_met(value, target)
        yield [
            case,
            score,
            value,
            target,
            met,
            references or None,
            *map(ours.get, ("coverage", "verdict", "seconds")),
        ]


def tables(results):
    by_case = grouped(results, lambda result: result["case"])
    header = [
        "Data",
        "Score",
        SFL,
        "Target",
        "Met",
        "For reference",
        "In band",
        "Verdict",
        "Fit, s",
    ]
    return [table(header, [row for item in by_case.items() for row in rows(*item)])]
