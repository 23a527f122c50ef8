"""The equations of an `ODE`, bound to the columns of some data."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.trees import Stored, fixed
from .._shooting.law import AbstractLaw, Scalar, Vector
from .._symbolic import Expression, System, evaluate, name, number, parse_system
from .network import Network


class Symbolic(AbstractLaw):
    """Attributes:
    correction: What is learned in the rows that end in `+ ...`.
    is_stated: If it was discovered instead, its names are stand-ins and columns go by position.
    """

    values: Float[Stored, " p"]
    correction: Network | None
    constants: Float[Stored, " constants"] = fixed()
    text: str = eqx.field(static=True)
    parameter_names: tuple[str, ...] = eqx.field(static=True)
    constant_names: tuple[str, ...] = eqx.field(static=True)
    input_names: tuple[str, ...] = eqx.field(static=True)
    output_names: tuple[str, ...] = eqx.field(static=True)
    is_stated: bool = eqx.field(static=True, default=True)

    @property
    def system(self) -> System:
        return parse_system(self.text)

    def _evaluate(self, expressions: Iterable[Expression], t: Array, x: Any, u: Array) -> Vector:
        system, expressions = self.system, list(expressions)
        values: dict[Any, Any] = {"t": t, "pi": jnp.asarray(np.pi, t.dtype)}
        named = (self.parameter_names, self.constant_names, (*self.input_names, *system.taps()))
        for keys, numbers in zip(
            (*named, system.rates), (self.values, self.constants, u, x), strict=True
        ):
            values.update(zip(keys, jnp.unstack(jnp.asarray(numbers, t.dtype)), strict=False))
        needed = {part.value for part in system.needs(*expressions)}
        for key, definition in system.definitions.items():
            if key in needed:
                values[key] = evaluate(definition, values, jnp, t.dtype)
        results = [evaluate(each, values, jnp, t.dtype) for each in expressions]
        return jnp.stack(results) if results else u[:0]

    def stated_rates(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        return self._evaluate(self.system.rates.values(), t, x, u)

    def rates(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        stated, inputs = self.stated_rates(t, x, u), u[: len(self.input_names)]
        return stated if self.correction is None else stated + self.correction.rates(t, x, inputs)

    def outputs(self, t: Scalar, x: Vector, u: Vector) -> Vector:
        return self._evaluate(map(name, self.output_names), t, x, u)

    @property
    def measured_states(self) -> tuple[int, ...]:
        system, states = self.system, list(map(name, self.system.rates))
        outputs = [system.definitions.get(key, name(key)) for key in self.output_names]
        return tuple(states.index(output) if output in states else -1 for output in outputs)

    def open_starts(self, states: int) -> np.ndarray:
        return np.flatnonzero([key not in self.system.starts for key in self.system.rates])

    def start(self, free: Vector, t: Scalar, u: Vector) -> Vector:
        system = self.system
        stated = (system.starts.get(key, number(0)) for key in system.rates)
        return self._evaluate(stated, t, [], u).at[self.open_starts(len(system.rates))].set(free)

    def deviations(self, t: Scalar, u: Vector) -> Vector | None:
        stated = self.system.deviations
        each = (stated.get(key, number(1)) for key in self.output_names)
        return self._evaluate(each, t, [], u) if stated else None

    @property
    def start_time(self) -> float | None:
        return self.system.start_time

    @property
    def uses_time(self) -> bool:
        return "t" in self.system.undefined() and "t" not in self.input_names

    @property
    def jump_times(self) -> tuple[float, ...]:
        return tuple(jump.time for jump in self.system.jumps)

    def jumped(self, number: Array, t: Scalar, x: Vector, u: Vector) -> Vector:
        jumps, states, after = self.system.jumps, list(self.system.rates), x
        # A dose that is repeated is compiled once.
        for state, value in dict.fromkeys(jump[1:] for jump in jumps):
            applies = jnp.asarray([False, *(jump[1:] == (state, value) for jump in jumps)])[number]
            here = applies & (np.arange(len(x)) == states.index(state))
            after = jnp.where(here, self._evaluate([value], t, x, u), after)
        return after

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(self.input_names.index(tap.value) for tap in self.system.taps())

    def delays(self, first_inputs: Vector) -> tuple[Vector, Vector]:
        system, t = self.system, jnp.zeros((), first_inputs.dtype)
        before = (system.starts.get(tap.value, name(tap.value)) for tap in system.taps())
        delays = self._evaluate((tap.args[0] for tap in system.taps()), t, [], first_inputs)
        return delays, self._evaluate(before, t, [], first_inputs)
