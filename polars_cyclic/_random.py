"""Seeded random numbers."""

from numbers import Integral

import numpy as np

from polars_cyclic._errors import ArgumentError


def create_generator(seed: int | None) -> np.random.Generator:
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise ArgumentError(f"`seed` must be a whole number, 0 or more, or None, not {seed!r}")
    return np.random.default_rng(seed)
