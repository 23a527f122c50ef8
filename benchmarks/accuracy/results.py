"""One small JSON file per result, so that an interrupted run loses nothing."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "results"


def path_of(suite, case, seed, method):
    return FOLDER / suite / f"{case}.seed{seed}.{method}.json"


def store(result):
    path = path_of(result["suite"], result["case"], result["seed"], result["method"])
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")  # Another process may be reading the folder.
    unfinished.write_text(json.dumps(result, indent=1))
    unfinished.replace(path)


def load(suite, cases):
    """Whatever is stored for these cases, by any method."""
    paths = (
        path_of(suite, case.name, case.seed, method) for case in cases for method in case.methods
    )
    return [json.loads(path.read_text()) for path in paths if path.exists()]
