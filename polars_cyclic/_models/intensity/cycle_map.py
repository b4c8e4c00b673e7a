"""The map from time to one reference cycle, for an intensity that repeats exactly."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._time.folding import build_fold_table
from polars_cyclic._time.resolved_cycle import ResolvedCycle


@dataclass(frozen=True, eq=False, kw_only=True)
class CycleMap:
    """Segments of time, which end at each renewal and each change of the UTC offset.

    Segments with the same range of gaps form a class, and have the same image.
    """

    reference: Array
    """The ticks at which the reference cycle starts and stops."""
    edges: Array
    """Segment i is (edges[i], edges[i + 1]], in ticks."""
    segment_class: Array
    class_start: Array
    class_stop: Array
    """The image of each class in the reference cycle."""
    cumulative_counts: Array
    """Segments by classes: the number of earlier segments in each class."""

    @classmethod
    def from_range(cls, cycle: ResolvedCycle, first: Any, last: Any) -> Self | None:
        """Cover the ticks (first, last]; None if every cycle has a change of the UTC offset."""
        table = build_fold_table(cycle, first, last)
        whole = np.flatnonzero(np.diff(table.edges) == np.diff(table.renewals).max())
        if not len(whole):
            return None
        start_gaps, start_codes = np.unique(table.start_gaps, return_inverse=True)
        stop_gaps, stop_codes = np.unique(table.stop_gaps, return_inverse=True)
        codes, segment_class = np.unique(
            start_codes * len(stop_gaps) + stop_codes, return_inverse=True
        )
        reference = table.edges[whole[0] : whole[0] + 2]
        is_in_class = segment_class[:, None] == np.arange(len(codes))
        return cls(
            reference=table.to_ticks(reference),
            edges=table.to_ticks(table.edges),
            segment_class=segment_class,
            class_start=table.to_ticks(reference[0] + start_gaps[codes // len(stop_gaps)]),
            class_stop=table.to_ticks(reference[0] + stop_gaps[codes % len(stop_gaps)]),
            cumulative_counts=is_in_class.cumsum(axis=0) - is_in_class,
        )

    def map_ticks(self, segment: Array, ticks: Array) -> Array:
        """Return the image in the reference cycle of ticks that lie in these segments."""
        segment_class = self.segment_class.take(segment)
        low, high = self.class_start.take(segment_class), self.class_stop.take(segment_class)
        return np.asarray(np.clip(low + (ticks - self.edges.take(segment)), low, high))
