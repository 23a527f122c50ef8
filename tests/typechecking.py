"""The checker that jaxtyping's import hook puts on every function of the library."""

import functools
from typing import Self

import numpy as np
from beartype import BeartypeConf, FrozenDict, beartype
from beartype.roar import BeartypeCallHintParamViolation

_NUMPY_SCALARS = FrozenDict({int: int | np.integer, bool: bool | np.bool_})
_check = beartype(conf=BeartypeConf(is_pep484_tower=True, hint_overrides=_NUMPY_SCALARS))


def checked(function):
    if function.__annotations__.get("return") is Self:  # Beartype needs the class for that.
        del function.__annotations__["return"]
    strict = _check(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        try:
            return strict(*args, **kwargs)
        except BeartypeCallHintParamViolation:
            function(*args, **kwargs)  # Tests of bad arguments must see the library's own message.
            raise

    return call
