"""The cumulative baseline over single cycles' baselines, and the level of each cycle."""

import math

import numpy as np
import polars as pl

from polars_cyclic._arrays import sort_unique
from polars_cyclic._inference.overdispersion import compute_count_bounds
from polars_cyclic._plot.canvas import (
    BLACK,
    BLUE,
    PALE_BLUE,
    alt,
    build_tooltips,
    build_y_axis,
    combine_layers,
    create_chart,
    draw_reference_line,
)
from polars_cyclic._plot.phase_axis import PhaseAxis
from polars_cyclic._plot.time_axis import (
    build_time_axis,
    build_time_fields,
    convert_times_to_numbers,
    format_times,
)

MAX_RATIO_POINTS = 400
_MAX_CYCLE_LINES, _MAX_STEPS = 10, 400


def draw_baseline(
    baseline: pl.DataFrame, axis: PhaseAxis | None, observed: pl.DataFrame | None, time_name: str
) -> alt.LayerChart:
    """Draw one baseline and its band. `axis` is None for a baseline in calendar time.

    `observed` has the columns of `fit.observed()`, and adds the baselines of single cycles.
    """
    steps = baseline.select("estimate", "band_low", "band_high")
    if axis is None:
        field, x = "time", build_time_axis(baseline["time"].dtype, time_name)
        steps = steps.with_columns(time=convert_times_to_numbers(baseline["time"]))
    else:
        field, x = "phase", axis.build_encoding()
        phases = convert_times_to_numbers(baseline["gap"]) / axis.length
        steps = steps.with_columns(phase=phases.clip(0, 1))
        first_step = pl.DataFrame([dict.fromkeys(steps.columns, 0.0)])
        steps = pl.concat([first_step, steps, steps.tail(1).with_columns(phase=1.0)])
    low, high = pl.col(field).min(), pl.col(field).max()
    bin_index = ((pl.col(field) - low) / (high - low) * _MAX_STEPS).ceil()
    steps = steps.filter(bin_index.is_last_distinct())
    title, base = "expected events per subject", create_chart(steps)
    layers = [
        base.mark_area(color=PALE_BLUE, opacity=0.7, interpolate="step-after").encode(
            x, build_y_axis("band_low", title), alt.Y2("band_high")
        )
    ]
    if axis is not None and observed is not None:
        layers.append(
            create_chart(_compute_cycle_baselines(observed, steps, axis))
            .mark_line(strokeWidth=1.1)
            .encode(
                x,
                build_y_axis("cycle_baseline", title),
                alt.Color("label:N", sort=None, legend=alt.Legend(title="cycle start")),
                tooltip=build_tooltips("label", "cycle_baseline"),
            )
        )
    line = base.mark_line(color=BLACK, strokeWidth=2.2, interpolate="step-after")
    tooltips = build_tooltips("estimate", "band_low", "band_high")
    return combine_layers(
        *layers, line.encode(x, build_y_axis("estimate", title), tooltip=tooltips)
    )


def _compute_cycle_baselines(
    observed: pl.DataFrame, steps: pl.DataFrame, axis: PhaseAxis
) -> pl.DataFrame:
    """Accumulate evenly spaced cycles. An unobserved phase takes the fitted increment."""
    cycles, lines = observed.partition_by("cycle"), []
    indices = np.linspace(0, len(cycles) - 1, _MAX_CYCLE_LINES).round().astype(np.intp)
    for rows in (cycles[index] for index in sort_unique(indices)):
        start, stop = rows["phase_from"].to_numpy(), rows["phase_to"].to_numpy()
        increments = (rows["events"] / rows["exposure"]).to_numpy() * (stop - start) * axis.length
        fitted_start, fitted_stop = np.interp([start, stop], steps["phase"], steps["estimate"])
        excess = (increments - (fitted_stop - fitted_start)).cumsum()
        line = {
            "phase": np.append(start[0], stop),
            "cycle_baseline": np.append(fitted_start[0], fitted_stop + excess),
            "label": format_times(rows["cycle"].head(1)).item(),
        }
        lines.append(pl.DataFrame(line))
    return pl.concat(lines)


def draw_cycle_ratios(cycles: pl.DataFrame, time_name: str, level: float) -> alt.LayerChart:
    """Draw observed / expected with Poisson bounds. Many cycles are pooled into runs."""
    run_index = pl.int_range(pl.len()) // math.ceil(cycles.height / MAX_RATIO_POINTS)
    runs = (
        cycles.group_by(run=run_index, maintain_order=True)
        .agg(pl.col("cycle").first(), pl.col("observed", "expected").sum())
        .filter(pl.col("expected") > 0)
    )
    expected = runs["expected"].to_numpy()
    low, high = compute_count_bounds(expected, 0 * expected, level)
    table = runs.select(
        "observed",
        "expected",
        ratio=pl.col("observed") / expected,
        low=low / expected,
        high=high / expected,
        **build_time_fields(runs["cycle"]),
    )
    base, title = create_chart(table), "observed / expected"
    tick_count = min(table.height, 7)
    x = build_time_axis(cycles["cycle"].dtype, time_name, padding=16, tick_count=tick_count)
    width = min(max(300 / max(table.height, 1), 1), 14)
    tooltips = build_tooltips("when", "observed", "expected", "ratio")
    return combine_layers(
        base.mark_rule(color=PALE_BLUE, strokeWidth=width).encode(
            x, build_y_axis("low", title, zero=False), alt.Y2("high")
        ),
        draw_reference_line(y=1),
        base.mark_circle(color=BLUE, size=10 + 4 * width, opacity=1).encode(
            x, build_y_axis("ratio", title), tooltip=tooltips
        ),
    )
