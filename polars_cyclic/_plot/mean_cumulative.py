"""Step curves of the mean cumulative function, with pointwise confidence bands."""

from collections.abc import Sequence

import polars as pl

from polars_cyclic._plot.canvas import (
    BLUE,
    alt,
    build_tooltips,
    build_y_axis,
    combine_layers,
    create_chart,
    escape_label,
    split_panels,
)
from polars_cyclic._plot.time_axis import build_time_axis, build_time_fields

_MAX_STEPS = 400
_TITLE = "mean events per subject"


def draw_mean_cumulative(
    table: pl.DataFrame, keys: Sequence[str], time_name: str
) -> alt.LayerChart:
    """Draw the rows of `mean_cumulative`, with one curve for each value of `keys`."""
    curves = []
    for label, rows in split_panels(table, keys):
        time = pl.col("time").to_physical()
        bin_index = ((time - time.min()) / (time.max() - time.min()) * _MAX_STEPS).ceil()
        steps = rows.filter(bin_index.is_last_distinct())
        fields = build_time_fields(steps["time"])
        columns = "estimate", "conf_low", "conf_high", "at_risk"
        curves.append(steps.select(*columns, label=pl.lit(label), **fields))
    base, x = create_chart(pl.concat(curves)), build_time_axis(table["time"].dtype, time_name)
    legend = alt.Legend(title=escape_label(", ".join(keys)), symbolOpacity=1)
    scale = alt.Scale(scheme="tableau10" if len(curves) <= 10 else "tableau20")
    color = (
        alt.Color("label:N", sort=None, legend=legend, scale=scale)
        if keys
        else alt.ColorValue(BLUE)
    )
    tooltips = build_tooltips(*["label"] * bool(keys), "when", *columns)
    return combine_layers(
        base.mark_area(opacity=0.18, interpolate="step-after").encode(
            x, build_y_axis("conf_low", _TITLE), alt.Y2("conf_high"), color=color
        ),
        base.mark_line(strokeWidth=2, interpolate="step-after").encode(
            x, build_y_axis("estimate", _TITLE), color=color, tooltip=tooltips
        ),
    )
