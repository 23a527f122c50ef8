"""What a suite hands to the runner."""

import time
from collections.abc import Callable
from dataclasses import dataclass

SFL = "sfl_jax"


@dataclass(frozen=True)
class Case:
    """One data set, and for each method a function that fits it and returns its scores."""

    name: str
    seed: int
    methods: dict[str, Callable[[], dict]]


def timed(function, *args):
    start = time.perf_counter()
    value = function(*args)
    return value, time.perf_counter() - start
