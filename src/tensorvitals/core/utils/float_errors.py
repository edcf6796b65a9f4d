"""Runs NumPy code without its warnings about overflow, division by zero and NaN."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
T = TypeVar("T")


def ignore_float_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function ignore floating-point errors, whatever the user has set with `np.seterr`.

    A bare `np.errstate` leaves its setting behind if an interrupt lands while it enters or exits.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        before = np.geterr()
        try:
            with np.errstate(all="ignore"):  # noqa: TID251
                return function(*args, **kwargs)
        except BaseException:
            np.seterr(**before)
            raise

    return wrapper
