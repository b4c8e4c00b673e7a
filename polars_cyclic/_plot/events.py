"""Bars of events, crude rates or subjects at risk over time."""

import polars as pl

from polars_cyclic._plot.canvas import (
    BLUE,
    alt,
    build_tooltips,
    build_y_axis,
    combine_layers,
    create_chart,
)
from polars_cyclic._plot.time_axis import (
    build_time_axis,
    build_time_fields,
    choose_rate_unit,
    convert_times_to_numbers,
)

MAX_SEPARATED_BARS = 130


def draw_event_bars(periods: pl.DataFrame, field: str, time_name: str) -> alt.LayerChart:
    """Draw `field` for rows of `start`, `stop`, `events`, `exposure` and `at_risk`."""
    dtype = periods["start"].dtype
    if dtype in (pl.Datetime, pl.Duration):
        days = (periods["stop"] - periods["start"]).dt.total_days(fractional=True)
        unit = choose_rate_unit("datetime", days.to_numpy().max())
    else:
        unit = choose_rate_unit("date" if dtype == pl.Date else "number", 1)
    bars = periods.select(
        "events",
        "at_risk",
        rate=pl.col("events") / pl.col("exposure") / unit.units_per_day,
        end=convert_times_to_numbers(periods["stop"]),
        **build_time_fields(periods["start"]),
    )
    title = {"events": "events", "rate": unit.title, "at_risk": "subjects at risk"}[field]
    stroke_width = 0.4 * (bars.height <= MAX_SEPARATED_BARS)
    return combine_layers(
        create_chart(bars)
        .mark_rect(color=BLUE, stroke="white", strokeWidth=stroke_width)
        .encode(
            build_time_axis(dtype, time_name),
            alt.X2("end"),
            build_y_axis(field, title),
            alt.Y2(datum=0),
            tooltip=build_tooltips("when", "events", "at_risk", "rate"),
        )
    )
