"""Time intervals with an age origin, and integrals over them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from polars_cyclic._arrays import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeIntervals:
    """Intervals (start, stop] in ticks."""

    start: Array
    stop: Array
    origin: Array
    """The tick at which age is 0."""
    time_key: Array
    """The index of each interval's key in the time covariates; 0 if there are none."""

    @classmethod
    def from_ticks(
        cls, start: Array, stop: Array, origin: Array | None = None, time_key: Array | None = None
    ) -> Self:
        return cls(
            start=start,
            stop=stop,
            origin=np.zeros_like(start) if origin is None else origin,
            time_key=np.zeros(len(start), np.int8) if time_key is None else time_key,
        )

    def select_rows(self, rows: Array) -> Self:
        return type(self)(**{name: array.take(rows) for name, array in vars(self).items()})

    @property
    def age(self) -> Array:
        """The age at `start`."""
        return np.asarray(self.start - self.origin, float)

    @property
    def length(self) -> Array:
        return np.asarray(self.stop - self.start, float)


@dataclass(frozen=True, eq=False, kw_only=True)
class IntervalIntegrals:
    """Integrals of exp(c'f) over n intervals, for B vectors c of k coefficients.

    f holds the time-varying columns: the scaled age u if the baseline has a slope, and then the
    columns of the time terms.
    """

    integral: Array
    """(B, n), in ticks."""
    compute_mean: Callable[[], Array]
    sum_second_moments: Callable[[Array], Array]
    """Maps interval multipliers (B, n) to the total integral of ff' exp(c'f), (B, k, k)."""
    sum_first_moments: Callable[[Array], Array] | None = None
    """Maps them to the total integral of f exp(c'f), (B, k), without computing `mean`."""

    @cached_property
    def mean(self) -> Array:
        """(B, k, n): the mean of f under each interval's integrand."""
        return self.compute_mean()
