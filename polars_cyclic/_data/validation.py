"""Row validation for all readers. Issues are collected by block, then raised or listed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.deduplication import COPIES
from polars_cyclic._data.windows import convert_ticks
from polars_cyclic._design.levels import iter_text_issues
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import MAX_EXAMPLE_ROWS, DataError, build_row_error

NULL_HINT = "fill these values in, or filter the rows out"
# Sums of squares of smaller values cannot overflow.
MAX_MAGNITUDE = 1e100


@dataclass(frozen=True, kw_only=True)
class ValidationIssue:
    table: str | None
    """The table's name in messages; None if the call has only one."""
    description: str
    hint: str
    row_count: int
    rows: pl.DataFrame
    """The invalid rows, or the first few, with working column names."""


@dataclass(kw_only=True)
class ValidationReport:
    keep_all_rows: bool = False
    issues: list[ValidationIssue] = field(default_factory=list)

    def add_issue(
        self,
        table: str | None,
        description: str,
        hint: str,
        frame: pl.DataFrame,
        row_indices: Array,
    ) -> None:
        """Record the rows of `frame` at `row_indices`, unless there are none."""
        if not len(row_indices):
            return
        is_deduplicated = COPIES in frame.columns
        row_count = frame[COPIES].gather(row_indices).sum() if is_deduplicated else len(row_indices)
        rows = frame[row_indices if self.keep_all_rows else row_indices[:MAX_EXAMPLE_ROWS]]
        self.issues.append(
            ValidationIssue(
                table=table, description=description, hint=hint, row_count=int(row_count), rows=rows
            )
        )


def merge_first_issue(reports: Iterable[ValidationReport]) -> ValidationIssue | None:
    """Return the first issue, merged with the same issue in the other blocks."""
    issues = [issue for report in reports for issue in report.issues]
    if not issues:
        return None
    first = issues[0]
    matching_issues = [
        issue
        for issue in issues
        if issue.table == first.table and issue.description == first.description
    ]
    return replace(
        first,
        row_count=sum(issue.row_count for issue in matching_issues),
        rows=pl.concat(issue.rows for issue in matching_issues),
    )


def raise_first_issue(
    reports: Iterable[ValidationReport], restore_columns: Callable[[pl.DataFrame], pl.DataFrame]
) -> None:
    """Raise a `DataError` for the first issue. `restore_columns` gives rows the user's names."""
    if issue := merge_first_issue(reports):
        description = issue.description + (f" in {issue.table}" if issue.table else "")
        raise build_row_error(description, restore_columns(issue.rows), issue.hint, issue.row_count)


def reject_spelling_variants(keys: pl.DataFrame) -> None:
    """Refuse group keys that spell one value in several ways, as covariates are refused."""
    for series in keys:
        if series.dtype in (pl.String, pl.Categorical):
            levels = series.drop_nulls().unique().cast(pl.String).sort()
            # As a Categorical, text of digits is a valid key.
            for issue in iter_text_issues(levels, pl.Categorical(), series.name, "covariate"):
                raise DataError(issue.message, issue.hint)


class RowValidator:
    """Check the working columns of `frame`, and add the invalid rows to `report`."""

    def __init__(
        self,
        frame: pl.DataFrame,
        table: str | None,
        report: ValidationReport,
        display_frame: pl.DataFrame | None = None,
    ) -> None:
        self.frame = frame
        self.is_valid = np.ones(frame.height, bool)
        self.is_exempt: Array | None = None
        """Rows that later checks skip, because the model does not use them."""
        self._table, self._report = table, report
        self._display_frame = frame if display_frame is None else display_frame

    def reject_rows(self, is_invalid: Array, description: str, hint: str = NULL_HINT) -> None:
        if is_invalid.any():
            is_invalid = is_invalid if self.is_exempt is None else is_invalid & ~self.is_exempt
            self._report.add_issue(
                self._table, description, hint, self._display_frame, np.flatnonzero(is_invalid)
            )
            self.is_valid &= ~is_invalid

    def reject_nulls(self, key: str, description: str, hint: str = NULL_HINT) -> None:
        series = self.frame.get_column(key, default=None)
        if series is not None and series.null_count():
            self.reject_rows(series.is_null().to_numpy(), description, hint)

    def validate_variables(self, variables: Mapping[str, Variable]) -> None:
        """Reject nulls, non-finite numbers and negative weights, in the columns that were read."""
        for key, variable in variables.items():
            series, name = self.frame.get_column(key, default=None), variable.name
            if series is None or series.is_empty():
                continue
            hint = f"no row is dropped silently: use drop_nulls({name!r}), or fill the values in"
            self.reject_nulls(key, f"{name!r} is null", hint)
            if series.dtype != pl.Float64:
                continue
            values = (series.fill_null(0) if series.null_count() else series).to_numpy()
            if not -MAX_MAGNITUDE < values.min() <= values.max() < MAX_MAGNITUDE:
                self.reject_rows(
                    ~(abs(values) < MAX_MAGNITUDE),
                    f"{name!r} is NaN, infinite or huge",
                    "filter these rows out; the logarithm of 0 is a common cause",
                )
            if key == "weights":
                hint = "`weights` are case weights, which are 0 or more"
                self.reject_rows(values < 0, f"{name!r} is a negative weight", hint)

    def read_ticks(self, key: str, description: str, hint: str = NULL_HINT) -> Array:
        """Return a column of ticks, and reject the rows where it is null or not finite."""
        ticks, is_missing = convert_ticks(self.frame.get_column(key))
        is_invalid = is_missing | np.isinf(ticks) if ticks.dtype.kind == "f" else is_missing
        self.reject_rows(is_invalid, f"null, non-finite or unreadable {description}", hint)
        return ticks

    def read_windows(self, start_hint: str, stop_hint: str) -> tuple[Array, Array]:
        """Return the `start` and `stop` ticks, and reject null ends and reversed windows."""
        ends = []
        for key, hint in (("start", start_hint), ("stop", stop_hint)):
            ticks, is_missing = convert_ticks(self.frame.get_column(key))
            self.reject_rows(is_missing, f"null or unreadable {key}", hint)
            ends.append(ticks)
        if (is_reversed := self.frame.get_column("is_reversed")).any():
            self.reject_rows(is_reversed.to_numpy(), "stop before start", "correct these rows")
        return ends[0], ends[1]
