"""Forecasts over time, with their intervals and the observed values."""

import polars as pl

from polars_cyclic._plot.canvas import (
    BLACK,
    BLUE,
    GREY,
    MID_BLUE,
    PALE_BLUE,
    RED,
    alt,
    build_tooltips,
    build_x_axis,
    build_y_axis,
    combine_layers,
    create_chart,
)
from polars_cyclic._plot.time_axis import build_time_axis, build_time_fields

FORECAST_FIELDS = ("estimate", "conf_low", "conf_high", "pred_low", "pred_high")
MAX_MARKED_PERIODS = 48


def draw_forecast(
    rows: pl.DataFrame, *, time_name: str, y_title: str, from_zero: bool
) -> alt.LayerChart:
    """Draw rows of `time`, `FORECAST_FIELDS`, `observed` and `is_flagged`.

    A row without an `estimate` is history, and one with both values is an outcome. The
    confidence interval is drawn only if `rows` has its columns.
    """
    rows = rows.sort("time")
    x = build_time_axis(rows["time"].dtype, time_name, padding=8)
    rows = rows.with_columns(**build_time_fields(rows["time"]))
    fields = [name for name in FORECAST_FIELDS if name in rows]
    is_forecast = pl.col("estimate").is_not_null()
    forecast = rows.filter(is_forecast).select("time", "when", *fields)
    past = rows.filter(~is_forecast).select("time", "when", past="observed")
    outcomes = rows.filter(is_forecast, pl.col("observed").is_not_null())
    base = create_chart(forecast)

    def build_y(field: str) -> alt.Y:
        return build_y_axis(field, y_title, zero=from_zero)

    def draw_band(prefix: str, colour: str) -> alt.Chart:
        if forecast.height == 1:  # an area of one row has no width
            mark = base.mark_rule(color=colour, strokeWidth=14)
        else:
            mark = base.mark_area(color=colour)
        band: alt.Chart = mark.encode(x, build_y(f"{prefix}_low"), alt.Y2(f"{prefix}_high"))
        return band

    is_sparse = rows.height <= 2 * MAX_MARKED_PERIODS
    layers = [draw_band("pred", PALE_BLUE)]
    if "conf_low" in fields:
        layers.append(draw_band("conf", MID_BLUE))
    if past.height:
        marker = past.height == 1 and alt.OverlayMarkDef(color=GREY)
        line = create_chart(past).mark_line(color=GREY, strokeWidth=1.3, point=marker)
        layers.append(line.encode(x, build_y("past"), tooltip=build_tooltips("when", "past")))
    has_markers = forecast.height == 1 or (is_sparse and outcomes.is_empty())
    marker = has_markers and alt.OverlayMarkDef(color=BLUE, size=18)
    line = base.mark_line(color=BLUE, strokeWidth=2 if is_sparse else 1.3, point=marker)
    layers.append(line.encode(x, build_y("estimate"), tooltip=build_tooltips("when", *fields)))
    for is_flagged, colour, size in ((False, BLACK, 22 if is_sparse else 9), (True, RED, 40)):
        points = outcomes.filter(pl.col("is_flagged").fill_null(False) == is_flagged)
        if points.height:
            table = points.select("time", "when", "observed", "is_flagged")
            circles = create_chart(table).mark_circle(color=colour, size=size, opacity=1)
            tooltips = build_tooltips("when", "observed")
            layers.append(circles.encode(x, build_y("observed"), tooltip=tooltips))
    return combine_layers(*layers)


def draw_ranked_counts(rows: pl.DataFrame) -> alt.LayerChart:
    """Draw each `label`'s `observed` count beside its `estimate` and prediction interval."""
    y_scale = alt.Scale(domain=rows["label"].to_list())
    y = alt.Y("label:N", scale=y_scale, axis=alt.Axis(title=None, labelLimit=260))
    colour = alt.Color(
        "is_flagged:N", scale=alt.Scale(domain=[False, True], range=[BLACK, RED]), legend=None
    )
    base = create_chart(rows)
    return combine_layers(
        base.mark_rule(color=PALE_BLUE, strokeWidth=10).encode(
            build_x_axis("pred_low", "events"), alt.X2("pred_high"), y
        ),
        base.mark_tick(color=BLUE, thickness=2, size=10).encode(
            build_x_axis("estimate", "events"), y
        ),
        base.mark_circle(size=40, opacity=1).encode(
            build_x_axis("observed", "events"),
            y,
            colour,
            tooltip=build_tooltips("label", "observed", "estimate", "q_value"),
        ),
    )
