"""Integrals of a periodic intensity, at a cost that does not depend on the number of cycles.

An interval is its first and last partial cycles plus a count of whole cycles. Each part is mapped
to one reference cycle, and only that cycle has a mesh.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import Array, divide_or_zero, search_sorted
from polars_cyclic._models.intensity.intervals import IntervalIntegrals, TimeIntervals
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.quadrature import QuadratureRule


@dataclass(frozen=True, eq=False, kw_only=True)
class PeriodicRule:
    """A `QuadratureRule` for the parts of intervals, and the sums that reassemble them."""

    parts: QuadratureRule
    part_counts: sparse.csr_array
    """Intervals by parts."""

    @classmethod
    def from_intervals(cls, mesh: Mesh, intervals: TimeIntervals) -> Self:
        cycle_map = mesh.cycle_map
        assert cycle_map is not None
        first = search_sorted(cycle_map.edges[1:-1], intervals.start, "right")
        last = np.maximum(search_sorted(cycle_map.edges[1:-1], intervals.stop, "left"), first)
        spanning = np.flatnonzero(last > first)
        stop = cycle_map.map_ticks(last, intervals.stop)
        head_stop = np.where(
            last > first, cycle_map.class_stop[cycle_map.segment_class[first]], stop
        )
        tail_start = cycle_map.class_start[cycle_map.segment_class[last[spanning]]]
        parts = TimeIntervals.from_ticks(
            np.concatenate(
                [cycle_map.map_ticks(first, intervals.start), tail_start, cycle_map.class_start]
            ),
            np.concatenate([head_stop, stop[spanning], cycle_map.class_stop]),
        )
        counts = cycle_map.cumulative_counts
        whole_counts = counts[last] - counts[np.minimum(first + 1, last)]
        identity = sparse.eye_array(len(first), format="csc")
        blocks = [identity, identity[:, spanning], sparse.csc_array(whole_counts)]
        return cls(
            parts=QuadratureRule.from_intervals(mesh, parts),
            part_counts=sparse.hstack(blocks, format="csr"),
        )

    @property
    def nbytes(self) -> int:
        return int(self.parts.nbytes + 2 * self.part_counts.data.nbytes)

    def compute_integral(self, coefficients: Array) -> Array:
        return self._sum_parts(self.parts.compute_integral(coefficients))

    def integrate(self, coefficients: Array) -> IntervalIntegrals:
        parts = self.parts.integrate(coefficients)
        integral, sum_first_moments = self._sum_parts(parts.integral), parts.sum_first_moments
        assert sum_first_moments is not None
        return IntervalIntegrals(
            integral=integral,
            compute_mean=lambda: divide_or_zero(
                self._sum_parts(parts.mean * parts.integral[:, None]), integral[:, None]
            ),
            sum_first_moments=lambda weights: sum_first_moments(weights @ self.part_counts),
            sum_second_moments=lambda weights: parts.sum_second_moments(weights @ self.part_counts),
        )

    def _sum_parts(self, values: Array) -> Array:
        sums = self.part_counts @ values.reshape(-1, values.shape[-1]).T
        return np.asarray(sums.T.reshape(*values.shape[:-1], len(sums)))
