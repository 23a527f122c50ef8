"""The lines of a model's text, sorted by what they state."""

import ast
import functools
import graphlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .expression import ZERO, Expression
from .parsing import MOST_OPERATIONS, NAME, Side, refuse, suggestion, unquoted

MOST_CHARACTERS, MOST_STATES, MOST_JUMPS = 50_000, 100, 1000

_CODE = re.compile(r"(?:`(?:[^`\\]|\\.)*`?|[^#])*")
_LEFT = re.compile(
    rf"\s*(?:d(?P<rate>{NAME})\s*/\s*dt|std\(\s*(?P<noise>{NAME})\s*\)"
    rf"|(?P<name>{NAME})(?:\((?P<times>[^()=]*)\))?)\s*(?P<sign>[-+]?=)"
)


class Jump(NamedTuple):
    """At `time`, `state` becomes `value`."""

    time: float
    state: str
    value: Expression


class System(NamedTuple):
    """Attributes:
    open_rows: The states whose rates end in `+ ...`.
    definitions: Each comes after those that it uses.
    starts: Of states at `start_time`; and of delayed inputs, the value before then.
    declared: The place and the arguments of each `name = Parameter(...)`.
    signals: The names that stand as `u(t)`, and so cannot be parameters.
    """

    rates: dict[str, Expression]
    open_rows: list[str]
    definitions: dict[str, Expression]
    starts: dict[str, Expression]
    start_time: float | None
    jumps: list[Jump]
    deviations: dict[str, Expression]
    declared: dict[str, tuple[tuple[int, int], tuple[Any, ...], dict[str, Any]]]
    signals: dict[str, tuple[int, int]]

    def expressions(self) -> Iterator[Expression]:
        for part in (self.rates, self.definitions, self.starts, self.deviations):
            yield from part.values()
        yield from (jump.value for jump in self.jumps)

    def undefined(self) -> dict[str, tuple[int, int] | None]:
        """The names that are inputs, parameters or time, with where each first stands."""
        used = [p for e in self.expressions() for p in e.walk() if p.op in ("name", "delayed")]
        places: dict[str, tuple[int, int] | None] = {}
        for part in sorted(used, key=lambda part: part.place or (0, 0)):
            if part.value not in self.rates and part.value not in self.definitions:
                places.setdefault(part.value, part.place)
        return places

    def taps(self) -> list[Expression]:
        """The distinct delayed inputs."""
        parts = (part for each in self.expressions() for part in each.walk())
        return list(dict.fromkeys(part for part in parts if part.op == "delayed"))

    def needs(self, *expressions: Expression) -> list[Expression]:
        """The names and delayed inputs in these expressions, and in the definitions they use."""
        found: dict[Expression, None] = {}
        waiting = list(expressions)
        while waiting:
            for part in waiting.pop().walk():
                if part.op in ("name", "delayed") and part not in found:
                    found[part] = None
                    if part.value in self.definitions:
                        waiting.append(self.definitions[part.value])
        return list(found)


@functools.lru_cache(64)
def parse_system(text: str) -> System:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"The text may have {MOST_CHARACTERS:,} characters, and this has more.")
    system = System({}, [], {}, {}, None, [], {}, {}, {})
    places: dict[str, tuple[int, int]] = {}
    events: list[tuple[Jump, bool, tuple[int, int]]] = []
    operations = 0
    for line, whole in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        code = next(_CODE.finditer(whole))[0]
        if not code.strip():
            continue
        place = line, len(code) - len(code.lstrip()) + 1
        left = _LEFT.match(code)
        if left is None or (left["sign"] != "=" and left["times"] is None):
            refuse(
                place,
                "a line must start with `dx/dt =`, `x(0) =`, `x(time) +=`, `std(y) =` or `name =`.",
            )
        name = unquoted(left["rate"] or left["noise"] or left["name"], place)
        right = Side(code[left.end() :], line, left.end() + 1)
        jumps = [] if left["times"] is None else _jumps(name, left, right)
        events += [(jump, left["sign"] == "=", place) for jump in jumps]
        if len(events) > MOST_JUMPS:
            refuse(place, f"a model may have {MOST_JUMPS:,} starts and jumps.")
        if (operations := operations + len(right.tokens) * (len(jumps) or 1)) > MOST_OPERATIONS:
            refuse(place, f"a model may have {MOST_OPERATIONS:,} names, numbers and signs.")
        if not jumps:
            if (key := f"std({name})" if left["noise"] else name) in places:
                refuse(place, f"{key!r} is already defined in line {places[key][0]}.")
            places[key] = place
            _define(system, name, left, right, place)
        system.signals.update(right.signals)
    if not 0 < len(system.rates) <= MOST_STATES:
        raise ValueError(
            f"A model needs from 1 to {MOST_STATES} rates, such as `dx/dt = -k*x`; this text has "
            f"{len(system.rates)}."
        )
    system = _with_events(system._replace(definitions=_in_order(system, places)), events)
    _check_dependencies(system)
    return system


def _define(system: System, name: str, left: Any, right: Side, place: tuple[int, int]) -> None:
    match right.tree:
        case ast.Constant(value=ellipsis) if ellipsis is ... and left["rate"]:
            system.open_rows.append(name)
            system.rates[name] = ZERO
        case ast.BinOp(stated, ast.Add(), ast.Constant(value=last)) if last is ... and left["rate"]:
            system.open_rows.append(name)
            system.rates[name] = right.expression(stated)
        case ast.Call(ast.Name() as function, arguments, keywords) if (
            left["name"] and right.word(function) == "Parameter"
        ):
            options = {right.word(each): right.literal(each.value) for each in keywords}
            if len(options) < len(keywords):
                refuse(right.place(function), "an argument of `Parameter` is given twice.")
            system.declared[name] = place, tuple(map(right.literal, arguments)), options
        case tree:
            kinds = {"rate": system.rates, "noise": system.deviations, "name": system.definitions}
            kinds[next(filter(left.group, kinds))][name] = right.expression(tree)


def _jumps(state: str, left: Any, right: Side) -> list[Jump]:
    side = Side(left["times"], right.line, left.start("times") + 1)
    times = side.tree.elts if isinstance(side.tree, ast.Tuple) else [side.tree]
    value, before = right.expression(right.tree), Expression("name", value=state)
    value = {"=": value, "+=": before + value, "-=": before - value}[left["sign"]]
    return [Jump(side.number(time), state, value) for time in times]


def _in_order(system: System, places: dict[str, tuple[int, int]]) -> dict[str, Expression]:
    defined = system.definitions
    uses = {key: [p.value for p in e.names() if p.value in defined] for key, e in defined.items()}
    try:
        return {key: defined[key] for key in graphlib.TopologicalSorter(uses).static_order()}
    except graphlib.CycleError as error:
        cycle = error.args[1]
        refuse(
            places[cycle[0]], f"{cycle[0]!r} is defined by itself: {' → '.join(cycle[::-1][:20])}."
        )


def _with_events(system: System, events: list[tuple[Jump, bool, tuple[int, int]]]) -> System:
    """The earliest event is the start, if it sets a value. Every other one is a jump."""
    delayed = {tap.value for tap in system.taps()}
    first = min((jump.time for jump, _, _ in events), default=None)
    for jump, is_set, place in sorted(events, key=lambda event: event[0].time):
        is_start = is_set and jump.time == first
        if jump.state not in system.rates and not (is_start and jump.state in delayed):
            refuse(place, f"{jump.state!r} has no rate.{suggestion(jump.state, system.rates)}")
        if is_start and jump.state in system.starts:
            refuse(place, f"{jump.state!r} already has a start.")
        if is_start:
            system.starts[jump.state] = jump.value
        else:
            system.jumps.append(jump)
    return system._replace(start_time=first if system.starts.keys() & system.rates else None)


def _check_dependencies(system: System) -> None:
    for tap in system.taps():
        if tap.value in system.rates or tap.value in system.definitions:
            refuse(tap.place, f"only an input can be delayed, and {tap.value!r} is not one.")
    constant = {
        "a start": system.starts.values(),
        "a delay": [tap.args[0] for tap in system.taps()],
        "`std`": system.deviations.values(),
    }
    for role, expressions in constant.items():
        for part in system.needs(*expressions):
            if part.op == "delayed" or part.value in system.rates:
                refuse(part.place, f"{role} cannot depend on {part.value!r}, which evolves.")
