"""Forest, residual, calibration and Duane plots."""

from typing import Any

import polars as pl

from polars_cyclic._plot.canvas import (
    BLACK,
    BLUE,
    GREY,
    alt,
    build_tooltips,
    build_x_axis,
    build_y_axis,
    combine_layers,
    create_chart,
    draw_reference_line,
    escape_label,
    escape_labels,
    widen_constant_domain,
)


def draw_forest(coefficients: pl.DataFrame, title: str) -> alt.LayerChart:
    """Draw each coefficient's `ratio` on a log scale or, without that column, its `estimate`."""
    labels = escape_labels(coefficients["term"])
    if "type" in coefficients:
        labels += pl.Series(
            ["" if name is None else f" · {escape_label(name)}" for name in coefficients["type"]]
        )
    if has_ratios := "ratio" in coefficients:
        table = coefficients.select(estimate="ratio", low="ratio_low", high="ratio_high")
        table = table.select(pl.all().replace(0.0, None))  # 0 is not on a log scale
    else:
        table = coefficients.select("estimate", low="conf_low", high="conf_high")
    base = create_chart(table.with_columns(label=labels))
    scale = {"type": "log" if has_ratios else "linear", "nice": False, "padding": 16}
    # An explicit domain keeps the order, and the row of a null coefficient.
    y_scale = alt.Scale(domain=labels.to_list())
    y = alt.Y("label:N", scale=y_scale, axis=alt.Axis(title=None, labelLimit=260))
    tooltips = build_tooltips("label", "estimate", "low", "high")
    return combine_layers(
        draw_reference_line(x=float(has_ratios)),
        base.mark_rule(color=BLUE, strokeWidth=2).encode(
            build_x_axis("low", title, **scale), alt.X2("high"), y
        ),
        base.mark_circle(color=BLUE, size=60, opacity=1).encode(
            build_x_axis("estimate", title, **scale), y, tooltip=tooltips
        ),
    )


def draw_effects(bins: pl.DataFrame, x: alt.X) -> alt.LayerChart:
    """Draw a coefficient's `estimate` in each bin, and its `overall` value."""
    base, title = create_chart(bins.drop("type", "term", strict=False)), "log rate ratio"
    return combine_layers(
        draw_reference_line(y=bins["overall"][0]),
        base.mark_rule(color=BLUE, strokeWidth=2).encode(
            x, build_y_axis("low", title, zero=False), alt.Y2("high")
        ),
        base.mark_circle(color=BLUE, size=60, opacity=1).encode(
            x,
            build_y_axis("estimate", title),
            tooltip=build_tooltips("when", "estimate", "low", "high"),
        ),
    )


def draw_residuals(
    cells: pl.DataFrame, means: pl.DataFrame, *, x_title: str, y_title: str, row_name: str
) -> alt.LayerChart:
    """Draw merged residuals against expected values, and the line of their group means."""
    x = build_x_axis(
        "expected", x_title, zero=False, padding=8, **widen_constant_domain(cells["expected"])
    )
    y = build_y_axis("residual", y_title)
    is_merged = cells.select(pl.col("count").max() > 1).item()
    size = alt.Size(
        "count:Q",
        scale=alt.Scale(range=[20, 160 if is_merged else 20], zero=False),
        legend=alt.Legend(title=row_name, tickMinStep=1, tickCount=4) if is_merged else None,
    )
    fields = "expected", "residual", "count"
    circles = create_chart(cells.select(fields)).mark_circle(color=GREY, opacity=0.7)
    return combine_layers(
        circles.encode(x, y, size, tooltip=build_tooltips(*fields)),
        draw_reference_line(y=0),
        create_chart(means.select("expected", "residual")).mark_line(color=BLUE).encode(x, y),
    )


def draw_calibration(means: pl.DataFrame, quantity: str) -> alt.LayerChart:
    """Draw mean observed against mean expected values, over the identity line."""
    table = means.select("expected", "count", observed=pl.col("expected") + pl.col("residual"))
    ends = pl.concat([table["expected"], table["observed"]]).sort().gather([0, -1])
    scale: dict[str, Any] = {"zero": False, "nice": False, "padding": 12}
    scale |= widen_constant_domain(ends)
    if "domain" in scale:
        ends = pl.Series(values=scale["domain"])
    x = build_x_axis("expected", f"expected {quantity}", **scale)
    y = build_y_axis("observed", f"observed {quantity}", **scale)
    diagonal = create_chart(pl.DataFrame({"expected": ends, "observed": ends}))
    circles = create_chart(table).mark_circle(color=BLUE, size=60, opacity=1)
    return combine_layers(
        diagonal.mark_line(color=GREY, strokeDash=[4, 3], strokeWidth=1).encode(x, y),
        circles.encode(x, y, tooltip=build_tooltips("expected", "observed", "count")),
    )


def draw_duane(mean_cumulative: pl.DataFrame, unit_suffix: str) -> alt.LayerChart:
    """Draw the cumulative MTBF against age on log scales, where a power law is a line."""
    events = pl.col("observed")
    table = mean_cumulative.filter(pl.col("age") > 0, events > 0).select(
        "age",
        "at_risk",
        observed=pl.when(events.diff().fill_null(1) > 0).then(pl.col("age") / events),
        fitted=pl.col("age") / pl.col("expected"),
    )
    scale = {"type": "log", "nice": False, "padding": 12}
    x, title = build_x_axis("age", f"age{unit_suffix}", **scale), f"cumulative MTBF{unit_suffix}"
    base, tooltips = create_chart(table), build_tooltips("age", "observed", "at_risk")
    return combine_layers(
        base.mark_circle(color=BLACK, size=20).encode(
            x, build_y_axis("observed", title, **scale), tooltip=tooltips
        ),
        base.mark_line(color=BLUE).encode(x, build_y_axis("fitted", title, **scale)),
    )
