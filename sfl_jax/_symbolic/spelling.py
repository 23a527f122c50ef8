"""Names that are defined nowhere, and are more likely slips than parameters."""

import re
from collections.abc import Sequence

from .expression import name
from .parsing import refuse
from .system import System

GREEK = {
    "α": "alpha",
    "β": "beta",
    "γ": "gamma",
    "δ": "delta",
    "ε": "epsilon",
    "ζ": "zeta",
    "η": "eta",
    "θ": "theta",
    "ι": "iota",
    "κ": "kappa",
    "λ": "lambda",
    "μ": "mu",
    "ν": "nu",
    "ξ": "xi",
    "π": "pi",
    "ρ": "rho",
    "σ": "sigma",
    "τ": "tau",
    "υ": "upsilon",
    "φ": "phi",
    "χ": "chi",
    "ψ": "psi",
    "ω": "omega",
}
# What other languages call time and the constants.
_FOREIGN = {"time": "t", "Time": "t", "PI": "pi", "Pi": "pi", "π": "pi", "inf": "1e300"}


def check_spelling(
    system: System,
    undeclared: dict[str, tuple[int, int] | None],
    declared: Sequence[str],
    columns: Sequence[str] | None,
) -> None:
    """`columns` is `None` until the data is known."""
    variables = [*system.rates, *system.definitions, *(columns or ())]
    parts = (part for each in system.expressions() for part in each.walk())
    has_power_of_e = any(part.op == "**" and part.args[0] == name("e") for part in parts)
    foreign = _FOREIGN | ({"e": "exp(...)"} if has_power_of_e else {})
    # Of two undeclared twins, the slip is the later one, unless that is a Greek letter.
    twins = sorted(undeclared, key=lambda key: key not in GREEK.values())
    for number, key in enumerate(twins):
        near = [other for other in variables if is_misspelt(key, other)]
        near += [other for other in (*declared, *twins[:number]) if _is_twin(key, other)]
        if columns is not None:  # Until then, these may be inputs.
            near += [foreign[key]] if key in foreign else _numbered_alike(key, system)
        if near:
            refuse(
                undeclared[key],
                f"{key!r} is defined nowhere. Did you mean {near[0]!r}? If it is a parameter of "
                f"its own, declare it: `{key} = Parameter()`. If it is an input, write `{key}(t)`.",
            )


def is_misspelt(word: str, meant: str) -> bool:
    """In case alone, or by one letter that is added, dropped, changed or swapped."""
    if abs(len(word) - len(meant)) > 1 or {word, meant} <= {*GREEK.values()}:
        return False
    first, second = sorted((word.casefold(), meant.casefold()), key=len)
    if first == second:
        return len(first) > 1 and word != meant
    if len(second) < 3 or _stem(first) == _stem(second):
        return False
    pairs = enumerate(zip(first, second, strict=False))
    at = next((k for k, (a, b) in pairs if a != b), len(first))
    # `ka` beside `kab` is no slip, and a letter in front often names a rate of that state.
    if len(first) < len(second):
        is_prefixed = at == 0 and len(word) > len(meant)
        return first[at:] == second[at + 1 :] and len(second) > 3 and not is_prefixed
    is_swapped = first[at : at + 2] == second[at : at + 2][::-1]
    if is_swapped and first[at + 2 :] == second[at + 2 :]:
        return True
    return len(first) > 3 + (at == 0) and first[at + 1 :] == second[at + 1 :]


def _is_twin(word: str, other: str) -> bool:
    """Parameters differ by one letter on purpose: `k_in` and `k_on`, `kcatA` and `kcatB`."""
    if not (is_misspelt(word, other) and is_misspelt(other, word)):
        return False
    if word.casefold().replace("_", "") == other.casefold().replace("_", ""):
        return True
    pieces = [set(re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]|\d+", each)) for each in (word, other)]
    differing = sorted(pieces[0] ^ pieces[1], key=len)
    if not differing or len(differing[-1]) < 4:
        return False
    if differing[0] in GREEK.values() or differing[-1] in GREEK.values():
        return len(differing[0]) > 2
    # A first or last letter is an index, as in `kcatf` and `kcatr`, and short words are all alike.
    a, b = differing[0], differing[-1]
    is_index = a[:-1] == b[:-1] or a[1:] == b[1:] or a == b[:-1]
    return sorted(a) == sorted(b) or (len(b) > 4 and not is_index)


def _numbered_alike(word: str, system: System) -> list[str]:
    """`x3` beside the states `x1` and `x2`. `x0` and `x10` are usual names for starts."""
    family = [key for key in system.rates if key != _stem(key) == _stem(word) != word]
    is_start = word.endswith("0")
    return family[-1:] if len(family) > 1 and not is_start else []


def _stem(word: str) -> str:
    return word.rstrip("0123456789_")
