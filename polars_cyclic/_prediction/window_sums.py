"""Windows to predict over, and the additive sums from which their bounds follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl
from scipy import sparse

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, divide_or_zero, expand_counts, search_sorted, sum_by_index
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._data.windows import TickShifts
from polars_cyclic._frames import group_rows
from polars_cyclic._models.predictor import Windows

# The first rows of `WindowSums.additive`: the mean, and the sum of its rows' squared means.
MEAN, SQUARES = range(2)


@dataclass(frozen=True, kw_only=True, eq=False)
class RowWindows:
    windows: Windows
    square_weights: Array
    """Rows that are summed by squared share of the risk when windows merge. The first is 1."""
    subject_effect: Array | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class WindowSums:
    """One column for each row of output."""

    additive: Array
    first: Array
    last: Array
    """The earliest and the latest time that contributes."""
    gradient: sparse.csr_array | None = None
    gradient_basis: sparse.csr_array | None = None
    """See `ExpectedCounts.gradient_basis`. It is applied after summing by group."""

    def sum_by_group(self, group: Array, size: int) -> WindowSums:
        first, last, gradient = np.full(size, np.inf), np.full(size, -np.inf), self.gradient
        np.minimum.at(first, group, self.first)
        np.maximum.at(last, group, self.last)
        if gradient is not None:
            members = np.ones(len(group)), (group, np.arange(len(group)))
            gradient = sparse.csr_array(members, (size, len(group))) @ gradient
            if self.gradient_basis is not None:
                gradient = gradient @ self.gradient_basis
        additive = sum_by_index(group, self.additive, size)
        return WindowSums(additive=additive, first=first, last=last, gradient=gradient)

    @staticmethod
    def concatenate(parts: Sequence[WindowSums]) -> WindowSums:
        gradients = [part.gradient for part in parts if part.gradient is not None]
        return WindowSums(
            additive=np.hstack([part.additive for part in parts]),
            first=np.hstack([part.first for part in parts]),
            last=np.hstack([part.last for part in parts]),
            gradient=sparse.vstack(gradients, "csr") if gradients else None,
        )


class TypeForecast(Protocol):
    """One event type under one `method`."""

    def build_windows(
        self, rows: PredictionRows, ids: pl.Series | None, shifts: TickShifts
    ) -> RowWindows: ...

    def validate_windows(self, windows: Windows) -> None:
        """Raise a `DataError` if the fit says nothing of part of a window."""

    def sum_windows(self, windows: Windows, square_weights: Array) -> WindowSums: ...

    def compute_bounds(self, sums: WindowSums, level: float) -> dict[str, pl.Series]:
        """Return the estimate, its standard error and its two intervals."""

    def compute_moments(self, sums: WindowSums, level: float) -> dict[str, pl.Series]:
        """Return the `MOMENT_COLUMNS`."""


def repeat_shifts(shifts: TickShifts, row_count: int) -> Array:
    return np.repeat(np.array([[shifts.start], [shifts.stop]], np.int8), row_count, axis=1)


def split_windows(
    windows: Windows, edges: Array, *, to_end: bool = False
) -> tuple[Array, Array, Windows]:
    """Cut windows at `edges`, and return each part's window and period, and the parts.

    With `to_end`, a window also has an empty part in every later period.
    """
    first = search_sorted(edges[1:-1], windows.start, "right")
    last = np.maximum(search_sorted(edges[1:-1], windows.stop, "left"), first)
    counts = (len(edges) - 2 if to_end else last) - first + 1
    _limits.OUTPUT_ROWS.check_count(counts.sum(), "use a longer period, or fewer distinct windows")
    rows, copy = expand_counts(counts)
    period, parts = first[rows] + copy, windows.select_rows(rows)
    start = np.where(copy == 0, parts.start, np.minimum(edges[period], parts.stop))
    stop = np.where(period >= last[rows], parts.stop, edges[period + 1])
    start = np.where(period > last[rows], stop, start)
    shifts = parts.shifts * np.array([copy == 0, period >= last[rows]])
    shifts[0] = np.where(period > last[rows], shifts[1], shifts[0])
    return rows, period, parts._replace(start=start, stop=stop, shifts=shifts)


def merge_windows(rows: RowWindows, group: Array) -> tuple[RowWindows, Array, Array]:
    """Merge the rows of a group that share a window, which changes no sum.

    Also return the group of each merged window, and the merged window of each row.
    """
    windows = rows.windows
    keys = [
        key for key in (windows.start, windows.stop, *windows.context) if (key != key[:1]).any()
    ]
    distinct, merged_indices = group_rows(
        pl.DataFrame({str(i): key for i, key in enumerate([group, *keys])})
    )
    size = distinct.height
    first = np.zeros(size, np.intp)
    first[merged_indices] = np.arange(len(group))
    risk = sum_by_index(merged_indices, windows.risk, size)
    share = divide_or_zero(windows.risk, risk[merged_indices])
    merged = RowWindows(
        windows=windows.select_rows(first)._replace(
            risk=risk, z=sum_by_index(merged_indices, windows.z * share, size)
        ),
        square_weights=sum_by_index(merged_indices, rows.square_weights * share**2, size),
    )
    return merged, group[first], merged_indices
