"""Write api.md from the docstrings."""

import inspect
from pathlib import Path

import sfl_jax as sfl

PAGE = Path(__file__).with_name("api.md")


def signature(item):
    """Without annotations, which print differently from one release of JAX to the next."""
    found = inspect.signature(item.__init__ if inspect.isclass(item) else item)
    parameters = [
        p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def entry(name, item, level):
    is_made_by_users = not inspect.isclass(item) or not inspect.isabstract(item)
    arguments = signature(item) if callable(item) and is_made_by_users else ""
    summary, _, rest = inspect.cleandoc(item.__doc__).partition("\n\n")
    details = f"\n\n```text\n{rest}\n```" if "    " in rest else f"\n\n{rest}" * bool(rest)
    return (
        f"{'#' * level} `{name}`\n\n"
        + f"`{name}{arguments}`\n\n" * bool(arguments)
        + summary
        + details
    )


def is_documented(item):
    return (inspect.isfunction(item) or isinstance(item, property)) and item.__doc__


def entries(module, prefix):
    public = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    for name in sorted(public, key=str.lower):
        item = getattr(module, name)
        is_ours = getattr(item, "__module__", "").startswith("sfl_jax")
        imported = (
            not hasattr(module, "__all__") and getattr(item, "__module__", "") != module.__name__
        )
        if not (inspect.isclass(item) or inspect.isfunction(item)) or not is_ours or imported:
            continue
        yield entry(f"{prefix}.{name}", item, 3)
        for member in vars(item) if inspect.isclass(item) else ():
            value = inspect.getattr_static(item, member)
            if member in INTERNAL or (member[0] == "_" and member != "__call__"):
                continue
            if is_documented(value):
                yield entry(f"{name}.{member}", value, 4)


INTERNAL = {"free_rates", "given_rates", "is_narrow", "map_points", "rates", "require_usable"}


def page():
    sections = ["# API reference\n\nWritten from the docstrings by `python docs/make_api.py`."]
    for module in (sfl, sfl.theory, sfl.plot, sfl.reference):
        prefix = module.__name__.replace("sfl_jax", "sfl")
        sections += [f"## `{prefix}`", *entries(module, prefix)]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
