"""The chart of a `detect_anomalies` result."""

from typing import Any

import polars as pl

from polars_cyclic import _limits
from polars_cyclic._plot.canvas import (
    Chart,
    arrange_panels,
    draw_panels,
    escape_label,
    filter_event_types,
    format_percent,
)
from polars_cyclic._plot.forecasts import draw_forecast, draw_ranked_counts
from polars_cyclic._plot.time_axis import format_period
from polars_cyclic._time.cycle import IntoCycle

_MAX_PANELS, _MAX_RANKED_ROWS = 12, 30
_FIELDS = ("observed", "estimate", "pred_low", "pred_high", "p_value", "q_value")


def draw_anomalies(
    anomalies: pl.DataFrame, *, every: IntoCycle | None, time_name: str, types: Any, level: float
) -> Chart:
    """Draw a panel per series or, without periods, a row per group. Small p-values come first."""
    anomalies = filter_event_types(anomalies, types)
    labels = anomalies.columns[: anomalies.get_column_index("observed")]
    key_names = labels if every is None else labels[:-1]
    keys = {f"key{index}": anomalies[name] for index, name in enumerate(key_names)}
    table = anomalies.select(*_FIELDS, is_flagged="is_anomaly", **keys)
    subtitle = (
        f"Forecast with {format_percent(level)} prediction interval. "
        f"Red: {table['is_flagged'].sum():,} of {table.height:,} counts"
    )
    if every is None:
        rows = table.sort("p_value", maintain_order=True).head(_MAX_RANKED_ROWS)
        key_rows = rows.select(*keys).rows() if keys else [("total",)]
        names = pl.Series([", ".join(map(escape_label, key)) for key in key_rows])
        chart = draw_ranked_counts(rows.with_columns(label=names))
        if table.height > rows.height:
            subtitle += f". The {rows.height} smallest p-values are drawn"
        return arrange_panels([("", chart)], "Anomalies", subtitle, (460, 18 * rows.height + 20))
    table = table.with_columns(time=anomalies["period"])
    _limits.CHART_PERIODS.check_count(table["time"].n_unique(), "use a longer `every`")
    if keys and (series_count := table.select(*keys).n_unique()) > _MAX_PANELS:
        ranked = table.sort("p_value", maintain_order=True).unique(list(keys), maintain_order=True)
        table = (ranked.head(_MAX_PANELS).select(*keys)).join(
            table, list(keys), nulls_equal=True, maintain_order="left"
        )
        subtitle += f". The {_MAX_PANELS} of {series_count:,} series with the smallest p-values"
    y_title = f"events per {format_period(every)}"
    panels = draw_panels(
        table,
        list(keys),
        lambda rows: draw_forecast(rows, time_name=time_name, y_title=y_title, from_zero=True),
    )
    return arrange_panels(panels, "Anomalies", subtitle)
