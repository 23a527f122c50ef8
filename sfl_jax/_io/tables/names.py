"""How the names of columns are matched, and what they say about their columns."""

import re
import unicodedata
from collections.abc import Sequence

_UNIT = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]$")
_PERIOD = r"(?:(?:milli|micro)?second|minute|hour|day|week|month|year)s?"
_TIME_UNIT = rf"{_PERIOD}|[mμun]?s|(?:m?sec|min|hr|yr)s?|[hd]"
_TIME = r"t|time|timestamp|date|datetime|year|days?"
_NUMBERED = r"(?: ?(?:id|no|nr|num|number|name|label))?"


def folded(name: str) -> str:
    # A leading apostrophe only tells a spreadsheet that the cell is text.
    return " ".join(unicodedata.normalize("NFKC", name).casefold().removeprefix("'").split())


def bare(name: str) -> str:
    """A name without its case and its unit."""
    return _UNIT.sub("", folded(name))


def unit_of(name: str) -> str:
    match = _UNIT.search(name)
    return match[1] if match else ""


def matches(name: str, header: Sequence[str]) -> list[int]:
    """The columns that match under the strictest comparison that finds any."""
    # Case outranks the unit, so that "t" finds "t (s)" beside "T".
    forms = (str, lambda column: _UNIT.sub("", column), folded, bare)
    for form, wanted in zip(forms, (name, name, folded(name), folded(name)), strict=True):
        if found := [k for k, column in enumerate(header) if form(column) == wanted]:
            return found
    return []


def among(names: Sequence[str], header: Sequence[str]) -> list[str]:
    """The names that have a column. Case matters in one letter, as `K` and `k` differ."""
    written = {*header, *(_UNIT.sub("", column) for column in header)}
    exact = [name for name in names if name in written]
    taken = {k for name in exact for k in matches(name, header)}
    return [n for n in names if n in exact or (len(n) > 1 and {*matches(n, header)} - taken)]


def position(name: str, header: list[str]) -> int:
    found = matches(name, header)
    if not found:
        raise ValueError(f"There is no column {name!r}. {listing(header)}")
    if len(found) > 1:
        raise ValueError(
            f"Several columns match {name!r}: {[header[k] for k in found]}. Give the full name, "
            "or rename those that share it."
        )
    return found[0]


def listing(header: list[str]) -> str:
    text = f"The columns are: {', '.join(map(repr, header[:40]))}{', ...' * (len(header) > 40)}."
    if not any(name[0].isalpha() for name in header if not is_unnamed(name)):
        return f"{text} If these are data, add a row of names above them."
    return f"{text} If those are split wrongly, pass `separator=`." if len(header) < 2 else text


def is_unnamed(name: str) -> bool:
    """As pandas, Arrow and R call a column that came without a name."""
    return bool(re.fullmatch(r"(Unnamed: [\d.]+|\.\.\.\d+|level_\d|__index_level_\d__)?", name))


def is_time(name: str) -> bool:
    return _reads(_TIME, name)


def suggests_time(name: str) -> bool:
    """Also `time_s`, `elapsed time`, `hours` and the like."""
    stem = rf"{_TIME}|date time|time stamp|elapsed(?: time)?"
    return _reads(rf"(?:{stem})(?: (?:in )?(?:{_TIME_UNIT}|utc))?|{_PERIOD}", name)


def is_time_unit(unit: str) -> bool:
    return bool(re.fullmatch(_TIME_UNIT, folded(unit).strip("()[]")))


def is_temperature_unit(unit: str) -> bool:
    pattern = r"(?:°|deg(?:rees?)?)? ?(?:[ckf]|celsius|kelvin|fahrenheit)"
    return bool(re.fullmatch(pattern, folded(unit).strip("()[]")))


def suggests_index(name: str) -> bool:
    stems = "index|idx|row|rownames|line|record|obs|observation|sample|frame|no|nr"
    return name == "#" or _reads(f"(?:{stems}){_NUMBERED}", name)


def suggests_label(name: str) -> bool:
    stems = (
        "run|trajectory|traj|trial|experiment|subject|replicate|rep|repeat|batch|patient|"
        "participant|individual|well|plate|flask|reactor|group|series|episode|condition"
    )
    return _reads(rf"(?:{stems}){_NUMBERED}|(?:.+ )?id", name)


def suggests_notes(name: str) -> bool:
    return _reads("(?:note|comment|remark|description)s?|split", name)


def _reads(pattern: str, name: str) -> bool:
    """Whether the words of a name fit a pattern, whatever stands between them."""
    return bool(re.fullmatch(pattern, " ".join(re.findall(r"[^\W_]+", bare(name)))))
