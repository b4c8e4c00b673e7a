"""The covariance of a leap day with its neighbours, for `CompressedCovariance`.

An aligned year keeps its leap day in a slot after 31 December. It is then far from the days with
which it shares short windows, where the compressed covariance is too coarse.
"""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, search_sorted
from polars_cyclic._time.resolved_cycle import ResolvedCycle

_NEIGHBOUR_COUNT = 32
_CORRELATION_STEP = 0.02


@dataclass(frozen=True, eq=False, kw_only=True)
class LeapCovariance:
    leap_start: int
    """The grid index at which the leap day starts. It ends at the last one."""
    first_step: int
    covariances: Array
    """Of the leap day's increment with each grid step from `first_step`."""

    @staticmethod
    def from_factor(
        values: Array, gaps: Array, cycle: ResolvedCycle | None
    ) -> LeapCovariance | None:
        """`values` is the factor at the grid points, and `gaps` are those after the first."""
        if cycle is None or cycle.alignment is None or cycle.months != 12:
            return None
        start, _, previous_day = cycle.alignment.list_optional_gaps()[0]
        leap_start, centre = search_sorted(gaps, np.array([start, previous_day]), "right").tolist()
        if leap_start == len(gaps):
            return None
        first, last = max(centre - _NEIGHBOUR_COUNT, 0), min(centre + _NEIGHBOUR_COUNT, leap_start)
        leap, steps = values[:, -1] - values[:, leap_start], np.diff(values[:, first : last + 1])
        unit = _CORRELATION_STEP * np.linalg.norm(leap) * np.linalg.norm(steps, axis=0).mean()
        covariances = np.rint(divide_or_zero(leap @ steps, unit)) * unit
        return LeapCovariance(leap_start=leap_start, first_step=first, covariances=covariances)

    def correct_matrix(self, matrix: Array, positions: Array) -> None:
        """Set these covariances in `matrix`, the covariance of the values at `positions`."""
        first, last = self.first_step, self.first_step + len(self.covariances)
        decoded = np.diff((matrix[-1] - matrix[self.leap_start])[first : last + 1])
        errors = np.zeros(len(positions))
        errors[first + 1 : last + 1] = self.covariances - decoded
        elapsed = (positions - positions[self.leap_start]).clip(0)
        correction = np.outer(divide_or_zero(elapsed, elapsed[-1]), errors.cumsum())
        matrix += correction + correction.T
