"""Time covariates as one step function of time per key, with no subjects x periods table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, expand_counts, search_sorted, search_within_groups
from polars_cyclic._data.subject_ids import cast_ids_to_common_dtype
from polars_cyclic._data.time_covariate_table import TIME_COVARIATE_TABLE
from polars_cyclic._design.design import Design
from polars_cyclic._frames import require_columns
from polars_cyclic._time.axis import TimeAxis

KEY_SEPARATOR = "\x1f"

_COVERAGE_HINT = (
    "Add rows for these times (upsample() and forward_fill() fill a gap) or shorten the windows; "
    "with_time_covariates(max_gap=) sets how long a row may hold"
)


@dataclass(frozen=True, kw_only=True)
class TimeCovariateSchema:
    """How a table of time covariates is read. A saved model holds this, and not the table."""

    time: str
    on: tuple[str, ...] = ()
    max_gap: float | None = None
    """How long a row may hold, in ticks; None to infer it from the table."""
    row_duration: float | None = None
    """How long the fitted table's last rows held, in ticks; None if without limit."""

    def build_key(self, frame_schema: pl.Schema, table_name: str) -> pl.Expr:
        """Return the join key as text, so that keys match across integer and text dtypes."""
        require_columns(frame_schema, self.on, table_name)
        dtypes = {name: [frame_schema[name], pl.String()] for name in self.on}
        parts = [next(cast_ids_to_common_dtype(name, pair)) for name, pair in dtypes.items()]
        return pl.concat_str(parts, separator=KEY_SEPARATOR) if parts else pl.lit("")


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeCovariates:
    """Table rows sorted by key and time. Row i applies to the ticks (start[i], stop[i]]."""

    schema: TimeCovariateSchema
    axis: TimeAxis
    design: Design
    """The terms that read the table. Levels and knots are set only after `encode_terms`."""
    keys: pl.Series
    """The distinct keys as text, in the order of their indices. A table without `on` has one."""
    key_offsets: Array
    """The rows of key k are key_offsets[k]:key_offsets[k + 1]."""
    start: Array
    stop: Array
    """The next row's start; for a key's last row, the end of its coverage."""
    valid_stop: Array
    """Equal to `stop`, except before a gap (earlier) and in a row without values (`start`)."""
    values: pl.DataFrame
    """One column for each of `design.keys`."""
    row_issue: pl.Series
    """Why a row has no usable values, or null."""

    @cached_property
    def row_key(self) -> Array:
        return np.repeat(np.arange(len(self.keys)), np.diff(self.key_offsets))

    @cached_property
    def z(self) -> Array:
        """Unscaled design columns by rows. Rows without usable values hold placeholders."""
        is_unused = self.row_issue.is_not_null().to_numpy()
        values = self.design.extract_values(self.values, is_unused)
        return self.design.build_matrix([np.where(is_unused, 0, v) for v in values], len(is_unused))

    def encode_terms(self, design: Design) -> Self:
        """Set the fitted levels and knots. A row with another level has no usable values."""
        issues = [self.row_issue]
        for key, term in zip(design.keys, design.terms, strict=True):
            if term.term_kind == "category":
                level = pl.col(key).cast(pl.String)
                issue = pl.format("level '{}' of {} was not in the fit", level, pl.lit(term.name))
                is_unknown = ~level.is_in(list(term.levels))
                issues.append(self.values.select(pl.when(is_unknown).then(issue)).to_series())
        row_issue = pl.select(pl.coalesce(issues)).to_series()
        valid_stop = np.where(row_issue.is_null().to_numpy(), self.valid_stop, self.start)
        return replace(self, design=design, row_issue=row_issue, valid_stop=valid_stop)

    def select_keys(self, key_indices: Array) -> Self:
        """Return the rows of these keys, which get the indices 0, 1, ..."""
        counts = np.diff(self.key_offsets)[key_indices]
        source, copy = expand_counts(counts)
        rows = self.key_offsets[key_indices][source] + copy
        return replace(
            self,
            keys=self.keys.gather(key_indices),
            key_offsets=np.append(0, counts.cumsum()),
            start=self.start[rows],
            stop=self.stop[rows],
            valid_stop=self.valid_stop[rows],
            values=self.values[rows],
            row_issue=self.row_issue.gather(rows),
        )

    def extend_rows(self, first: Any, last: Any) -> Self:
        """Stretch each key's first and last rows so that its rows span the ticks (first, last]."""
        start, stop = self.start.copy(), self.stop.copy()
        first_rows, last_rows = self.key_offsets[:-1], self.key_offsets[1:] - 1
        start[first_rows] = np.minimum(start[first_rows], first)
        stop[last_rows] = np.maximum(stop[last_rows], last)
        return replace(self, start=start, stop=stop)

    def locate_rows(self, key: Array, ticks: Array, side: Literal["left", "right"]) -> Array:
        """Return the row that applies just before (`"left"`) or just after each tick.

        Ticks outside a key's rows get its first or last row.
        """
        if len(self.keys) == 1:
            return search_sorted(self.start[1:], ticks, side)
        return search_within_groups(self.start, self.key_offsets, key, ticks, side)

    def clip_rows(self, first: Any, last: Any) -> tuple[Array, Array, Array]:
        """Return the rows that overlap the ticks (first, last], and the overlaps' two ends."""
        stop = self.stop.copy()
        stop[self.key_offsets[1:] - 1] += self._end_tolerance
        low, high = np.maximum(self.start, first), np.minimum(stop, last)
        rows = np.flatnonzero(high > low)
        return rows, low[rows], high[rows]

    def count_overlaps(self, key: Array, start: Array, stop: Array) -> Array:
        """Return for each row how many of the intervals (start, stop] overlap it."""
        size = len(self.start) + 1
        entries = np.bincount(self.locate_rows(key, start, "right"), minlength=size)
        exits = np.bincount(self.locate_rows(key, stop, "left") + 1, minlength=size)
        return np.asarray((entries - exits).cumsum()[:-1])

    def validate_intervals(
        self,
        keys: pl.Series,
        start: Array,
        stop: Array,
        is_used: Array,
        reject_rows: Callable[[Array, str, str], None],
    ) -> Array:
        """Return the index of each value of `schema.build_key`, and check the coverage.

        `reject_rows(is_invalid, description, hint)` reports the used rows with an unknown key,
        or with a time in (start, stop] that has no values.
        """
        codes = keys.cast(pl.Enum(self.keys), strict=False).to_physical()
        key, is_used = codes.fill_null(0).cast(pl.Int64).to_numpy(), is_used & (stop > start)
        if (is_unknown := is_used & codes.is_null().to_numpy()).any():
            label = self._format_key(keys[int(is_unknown.argmax())])
            hint = f"{TIME_COVARIATE_TABLE} have no row with {label}; add its rows, or correct it"
            reject_rows(is_unknown, f"key missing from {TIME_COVARIATE_TABLE}", hint)
        if (is_uncovered := is_used & ~is_unknown & self._mark_uncovered(key, start, stop)).any():
            row = is_uncovered.argmax()
            hint = f"{self._describe_uncovered(key[row], start[row])}. {_COVERAGE_HINT}"
            reject_rows(is_uncovered, f"times not covered by {TIME_COVARIATE_TABLE}", hint)
        return key

    def _mark_uncovered(self, key: Array, start: Array, stop: Array) -> Array:
        row = self.locate_rows(key, start, "right")
        covered_until = self.valid_stop.take(self._next_incomplete_row.take(row))
        is_late = stop - self._end_tolerance > covered_until
        return np.asarray((start < self.start.take(row)) | is_late)

    def _describe_uncovered(self, key: int, start: float) -> str:
        """Describe the first time without values after the tick `start`, for an error message."""
        first_row = self.locate_rows(np.array([key]), np.array([start]), "right")[0]
        row = self._next_incomplete_row[first_row]
        if start < self.start[first_row]:
            cause = f"the first row is at {self._format_tick(self.start[first_row])}"
        elif issue := self.row_issue[int(row)]:
            cause = f"{issue}, at {self._format_tick(self.start[row])}"
        elif row + 1 == self.key_offsets[key + 1]:
            cause = f"the last row holds until {self._format_tick(self.stop[row])}"
        else:
            before, after = map(self._format_tick, (self.start[row], self.stop[row]))
            cause = f"there is a gap between the rows at {before} and {after}"
        label = self._format_key(self.keys[int(key)])
        return f"for {label}, {cause}" if label else cause

    @property
    def _end_tolerance(self) -> int:
        """An event exactly on a datetime stop extends its spell by one tick."""
        return int(self.axis.time_kind == "datetime")

    @cached_property
    def _next_incomplete_row(self) -> Array:
        """For each row, the first one from it on at which its key's coverage is interrupted."""
        is_incomplete = self.valid_stop < self.stop
        is_incomplete[self.key_offsets[1:] - 1] = True
        rows = np.flatnonzero(is_incomplete)
        return rows.repeat(np.diff(rows, prepend=-1))

    def _format_key(self, key: str | None) -> str:
        if key is None:
            return f"a null in {', '.join(map(repr, self.schema.on))}"
        values = zip(self.schema.on, key.split(KEY_SEPARATOR), strict=False)
        return ", ".join(f"{name}={value!r}" for name, value in values)

    def _format_tick(self, tick: float) -> str:
        return str(self.axis.to_times(np.array([tick]))[0])
