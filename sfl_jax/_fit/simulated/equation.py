"""The sparse equation again, with its numbers fitted on simulation error."""

import numpy as np

from ..._laws import Symbolic
from ..._models import Field
from ..._numerics.trees import replace
from ..._shooting.law import Space
from ..._symbolic import Expression, as_text, parse_system
from ..contest import Entry
from ..polishing import relevant
from .trials import GAINS, Trials


def polished_entries(trials: Trials, model: Field) -> list[Entry]:
    """An equation with its numbers fitted on simulation error, whole or without its idle terms."""
    if (opened := _as_law(model)) is None:
        return []
    law, is_coefficient = opened
    values = np.asarray(law.values)
    task = trials.task(law, Space.linear(values, np.abs(values), trials.contest.recording.spread))
    whole = trials.member(task, task.space.guess)._replace(precision=1e-2 * is_coefficient)
    groups = np.where(is_coefficient, np.arange(len(values)), -1)
    members, entries = [whole, whole], []
    for gain in GAINS:
        fits = []
        for _ in range(4):
            fits = trials.descended(task, [m._replace(gain=gain) for m in members])
            members = [
                relevant(fit, groups, prune=True) if k else fit.member for k, fit in enumerate(fits)
            ]
        if gain in trials.gains:
            entries += trials.entries("sparse", fits)
    return entries


def _as_law(model: Field) -> tuple[Symbolic, np.ndarray] | None:
    """A discovered equation with a parameter for each number, and which of those multiply terms."""
    states = tuple(f"x{k}" for k in range(len(model.state_names)))
    inputs = tuple(f"u{k}" for k in range(len(model.input_names)))
    system = parse_system(replace(model, state_names=states, input_names=inputs).equations())
    values: list[tuple[float, bool]] = []

    def opened(part: Expression, is_outer: bool) -> Expression:
        if part.op == "number" and part.value:
            values.append((part.value, is_outer))
            return Expression("name", value=f"c{len(values)}")
        if part.op == "**" and part.args[1].op == "number" and part.args[1].value.is_integer():
            return Expression("**", (opened(part.args[0], False), part.args[1]))
        outer = (
            is_outer and (part.op in "+-" or (part.op in "*/" and k == 0))
            for k in range(len(part.args))
        )
        return Expression(part.op, tuple(map(opened, part.args, outer)), part.value)

    lines = [f"d{key}/dt = {as_text(opened(rate, True))}" for key, rate in system.rates.items()]
    lines += [f"{key} = {as_text(opened(e, False))}" for key, e in system.definitions.items()]
    if system.open_rows or not values or model.report is None:
        return None
    numbers, is_outer = map(np.array, zip(*values, strict=True))
    names, outputs = (
        tuple(f"c{k + 1}" for k in range(len(values))),
        states[: len(model.report.measurement_noise)],
    )
    return Symbolic(
        numbers, None, np.zeros(0), "\n".join(lines), names, (), inputs, outputs, False
    ), is_outer
