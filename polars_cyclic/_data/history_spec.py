"""The frames and options that define an event history. This module reads no data."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from polars_cyclic._data.time_covariate_table import TimeCovariateTable
from polars_cyclic._design.variable import Variable
from polars_cyclic._time.axis import TimeValue

type Closed = Literal["left", "right", "both", "none"]
type TimeBound = str | TimeValue
"""A column's name, or a time."""

LOG_TABLE, EXPOSURE_TABLE = "the log", "the exposure"
CLOSURES = (None, "left", "right", "both", "none")


@dataclass(frozen=True, kw_only=True)
class EventSchema:
    """The column names and interval closure of a history, also used to read prediction rows."""

    input_format: Literal["events", "intervals", "counts"]
    id: str | None
    time: str
    """The column of event times; for rows with a start and a stop, the stop."""
    type: str | None
    start: TimeBound | None
    stop: TimeBound | None
    closed: Closed | None

    @property
    def exposure_table_name(self) -> str:
        """The name that error messages use for the frame of exposure rows."""
        return EXPOSURE_TABLE if self.input_format == "events" else LOG_TABLE


@dataclass(frozen=True, eq=False, kw_only=True)
class EventHistorySpec:
    event_schema: EventSchema
    events: pl.DataFrame | pl.LazyFrame
    exposure: pl.DataFrame | pl.LazyFrame | None = None
    count: Variable | None = None
    """An event's count; for rows with a start and a stop, their flag, count or label."""
    since: TimeBound | None = None
    until: TimeBound | None = None
    outside: Literal["error", "drop"] = "error"
    cutoff: float | None = None
    """For backtests, the tick after which events and exposure are ignored."""
    terminal: Variable | None = None
    """A flag of the exposure rows whose `stop` is a terminal event."""
    has_dates: bool | None = None
    """Whether datetime event times stand for dates. If None, their values decide."""
    count_is_flag: bool = False
    """Whether `count` was passed as `event`, and so is 0, 1 or a label."""
    has_default_closure: bool = False
    """For intervals and counts, whether `closed` was omitted."""
    allows_empty_ends: bool = False
    """Skip the check for exposure long before the first event or after the last."""
    time_covariates: TimeCovariateTable | None = None

    @property
    def exposure_rows(self) -> pl.DataFrame | pl.LazyFrame:
        """The frame of observation windows and covariates."""
        if self.event_schema.input_format != "events":
            return self.events
        return pl.DataFrame({"system": [0]}) if self.exposure is None else self.exposure
