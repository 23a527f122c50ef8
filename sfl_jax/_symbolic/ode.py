"""A user's equations and parameters, and how their names meet the columns of the data."""

import inspect
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .expression import name
from .parsing import refuse, suggestion
from .spelling import check_spelling, is_misspelt
from .system import System, parse_system

BUILT_IN = ("t", "pi")
MOST_PARAMETERS = 200


@dataclass(frozen=True)
class Parameter:
    """A number in an `ODE` that is to be estimated.

    Args:
        value: Where the search begins. It need not be close.
        low: A bound. With `low` of 0 or more, the search is on a log scale.
        high: Likewise.
        per_run: Give each run its own value, drawn from a normal or log-normal distribution
            whose centre and spread are estimated too.
        prior: The mean and the standard deviation of a normal prior.
        fixed: Keep `value` as it is.
    """

    value: Any = 1.0
    low: Any = -math.inf
    high: Any = math.inf
    per_run: bool = False
    prior: Any = None
    fixed: bool = False

    def __post_init__(self) -> None:
        for key, default in (("value", math.nan), ("low", -math.inf), ("high", math.inf)):
            given = getattr(self, key)
            object.__setattr__(self, key, default if given is None else float(given))
        if not (math.isfinite(self.value) and self.low <= self.value <= self.high):
            raise ValueError(
                f"A parameter's `value` must be finite and from `low` to `high`; got {self.value} "
                f"with bounds {self.low} and {self.high}."
            )
        if self.is_logarithmic and self.value == 0 and not self.fixed:
            raise ValueError("A positive parameter is searched on a log scale: start it above 0.")
        if self.per_run not in (True, False) or self.fixed not in (True, False):
            raise ValueError("A parameter's `per_run` and `fixed` must be `True` or `False`.")
        if self.prior is not None:
            prior = tuple(map(float, self.prior)) if isinstance(self.prior, Sequence) else ()
            if len(prior) != 2 or not (all(map(math.isfinite, prior)) and prior[1] > 0):
                raise ValueError(f"`prior` must be a mean and a positive deviation: {self.prior}.")
            object.__setattr__(self, "prior", prior)

    @property
    def is_logarithmic(self) -> bool:
        return self.low >= 0

    @property
    def is_free(self) -> bool:
        return not self.fixed and self.low < self.high


class Binding(NamedTuple):
    """The role of each name, once the data's columns are known."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    parameters: dict[str, Parameter]


class ODE:
    """Your own equations, as text, for `sfl.fit(data, ode)`. The text is never run as Python.

    Names match the data's columns. A state or a defined name that is a column is measured. Any
    other column is an input, `t` is time, and a name that is defined nowhere is a parameter.

    Args:
        text: One statement a line: `dx/dt = ...`, `name = ...`, a start `x(0) = ...`, a jump
            `x(6, 12) += ...`, or a known noise level `std(y) = ...`. A rate that ends in `+ ...`
            has its remainder learned, and `u(t - delay)` is a delayed input.
        parameters: A `Parameter` for a name, or a number to fix it. In the text, write
            `name = Parameter(...)`.
    """

    def __init__(self, text: str, /, **parameters: Any):
        if not isinstance(text, str):
            raise TypeError(f"`ODE` takes the equations as text, got a {type(text).__name__}.")
        self.text, self.parameters = str(text), {}
        system = self.system
        for key, (place, arguments, options) in system.declared.items():
            try:
                self.parameters[key] = Parameter(*arguments, **options)
            except (TypeError, ValueError) as error:
                refuse(place, str(error).replace("Parameter.__init__()", "`Parameter`"))
        for key, given in parameters.items():
            if not isinstance(given, Parameter | numbers.Real) and getattr(given, "shape", 1) != ():
                raise TypeError(f"`{key}` must be a number or an `sfl.Parameter`, got {given!r}.")
            is_number = not isinstance(given, Parameter)
            self.parameters[key] = Parameter(given, fixed=True) if is_number else given
        undefined = system.undefined()
        for key in self.parameters:
            if key in system.rates or key in system.definitions:
                raise ValueError(f"{key!r} is defined in the text, so it cannot be a parameter.")
        _check_names(system, self.parameters, None)
        for key in sorted(self.parameters.keys() - undefined.keys()):
            hint = suggestion(key, sorted(undefined.keys() - self.parameters.keys()))
            place = system.declared.get(key, [None])[0]
            refuse(place, f"{'the' if place else 'The'} equations do not use {key!r}.{hint}")

    @property
    def system(self) -> System:
        return parse_system(self.text)

    def __repr__(self) -> str:
        given = [key for key in self.parameters if key not in self.system.declared]
        lines = [f"{key} = {self.parameters[key]}" for key in given]
        return "\n".join([inspect.cleandoc(self.text), *lines])

    def bind(self, columns: Sequence[str]) -> Binding:
        system, undefined = self.system, self.system.undefined()
        defined = [*system.rates, *system.definitions]
        for key in self.parameters.keys() & set(columns):
            raise ValueError(f"{key!r} is both a parameter and a column of the data. Rename one.")
        _check_names(system, self.parameters, columns)
        for column in columns:
            near = [key for key in defined if key not in columns and is_misspelt(column, key)]
            if near and column not in defined and column not in undefined:
                raise ValueError(
                    f"The equations do not use the column {column!r}, but define {near[0]!r}. "
                    "Spell them alike, or leave the column out."
                )
        outputs = tuple(column for column in columns if column in defined)
        if not outputs:
            raise ValueError(
                f"Nothing is measured: the data's columns are {list(columns)}, and the equations "
                f"define {defined}. Name a column after a state, with `state_names=`, or add a "
                "line that defines it."
            )
        inputs = tuple(column for column in columns if column in undefined)
        free = [key for key in undefined if key not in (*inputs, *BUILT_IN)]
        parameters = {key: Parameter() for key in free} | self.parameters
        _check_roles(system, Binding(outputs, inputs, parameters))
        return Binding(outputs, inputs, parameters)


def _check_names(system: System, declared: Any, columns: Sequence[str] | None) -> None:
    """`columns` is `None` until the data is known."""
    delayed = {tap.value: tap.place for tap in system.taps()}
    for key, place in (system.signals | delayed).items():
        is_defined = key in system.rates or key in system.definitions
        if key in declared or not (is_defined or columns is None or key in columns):
            refuse(
                place,
                f"{key!r} is written as a function of time, but is not a column of the data."
                f"{suggestion(key, columns or ())} For a product, write `{key}*t`.",
            )
    known = {*declared, *(columns or ()), *system.signals, *delayed, *BUILT_IN}
    undeclared = {key: place for key, place in system.undefined().items() if key not in known}
    if len(undeclared) > 2 * MOST_PARAMETERS:
        refuse([*undeclared.values()][-1], f"a model may have {MOST_PARAMETERS} parameters.")
    check_spelling(system, undeclared, list(declared), columns)


def _check_roles(system: System, binding: Binding) -> None:
    outputs, inputs, parameters = binding
    estimated = {key for key, parameter in parameters.items() if parameter.is_free}
    if len(estimated) > MOST_PARAMETERS:
        raise ValueError(f"A model may have {MOST_PARAMETERS} parameters, got {len(estimated)}.")
    for part in system.needs(*(tap.args[0] for tap in system.taps())):
        if part.value in (*inputs, "t"):
            refuse(part.place, f"a delay must be constant, but {part.value!r} varies.")
    for key in system.deviations.keys() - set(outputs):
        raise ValueError(f"`std({key})` is given, but {key!r} is not a measured column.")
    for part in system.needs(*system.deviations.values()):
        if part.value in estimated:
            refuse(
                part.place,
                f"`std` states a known noise level, but {part.value!r} is neither a column nor "
                "fixed. Leave the line out to have the noise estimated.",
            )
    jumps = (jump.value for jump in system.jumps)
    roots = (*system.rates.values(), *system.starts.values(), *jumps, *map(name, outputs))
    for key in sorted(estimated - {part.value for part in system.needs(*roots)}):
        idle = [d for d, value in system.definitions.items() if name(key) in value.names()]
        raise ValueError(
            f"The parameter {key!r} affects only {idle}, which the data does not measure. Name "
            "that after its column, or remove it."
        )
