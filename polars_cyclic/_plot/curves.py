"""A seasonal curve, in Cartesian and in polar coordinates."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.period_totals import round_step
from polars_cyclic._plot.canvas import (
    BLACK,
    BLUE,
    GREY,
    PALE_BLUE,
    alt,
    build_tooltips,
    build_y_axis,
    combine_layers,
    create_chart,
)
from polars_cyclic._plot.phase_axis import PhaseAxis

POLAR_SIZE = 340
CURVE_FIELDS = ("estimate", "conf_low", "conf_high")
_POLAR_HALF_WIDTH = 1.22  # in radii of the outer ring
_GRID_COLOUR = "#dddddd"


@dataclass(frozen=True, kw_only=True)
class CurvePanel:
    """The data of one seasonal curve."""

    name: str
    axis: PhaseAxis
    y_title: str
    curve: pl.DataFrame
    """`phase`, `when` and `CURVE_FIELDS`, which are null at unobserved phases."""
    points: pl.DataFrame | None
    """`phase` and `observed`, on the curve's scale."""
    from_zero: bool = True


def draw_cartesian_curve(panel: CurvePanel) -> alt.LayerChart:
    """Draw the band, the curve and the observed points against the phase."""
    max_phase = panel.axis.max_phase
    curve = panel.curve.select("phase", "when", *CURVE_FIELDS)
    base = create_chart(curve.filter(pl.col("phase") <= max_phase + 1e-9))
    x = panel.axis.build_encoding(max_phase)

    def build_y(field: str) -> alt.Y:
        return build_y_axis(field, panel.y_title, zero=panel.from_zero)

    layers = [
        base.mark_area(color=PALE_BLUE).encode(x, build_y("conf_low"), alt.Y2("conf_high")),
        base.mark_line(color=BLUE).encode(
            x, build_y("estimate"), tooltip=build_tooltips("when", *CURVE_FIELDS)
        ),
    ]
    if (points := _label_points(panel)) is not None:
        circles = create_chart(points).mark_circle(color=BLACK, size=24, opacity=0.8)
        tooltips = build_tooltips("when", "observed")
        layers.append(circles.encode(x, build_y("observed"), tooltip=tooltips))
    return combine_layers(*layers)


def draw_polar_curve(panel: CurvePanel) -> alt.LayerChart:
    """Draw the curve with the phase clockwise from the top and the value as the radius."""
    points = _label_points(panel)
    curve = (
        panel.curve.select("phase", "when", *CURVE_FIELDS)
        .with_columns(segment=pl.col("estimate").is_null().cum_sum())
        .drop_nulls("estimate")
    )
    values = curve.select(CURVE_FIELDS).to_numpy().ravel()
    if points is not None:
        values = np.append(values, points["observed"].to_numpy())
    rings = _choose_rings(values[np.isfinite(values)], from_zero=panel.from_zero)

    def compute_radius(name: str) -> pl.Expr:
        return (pl.col(name) - rings[0]) / (rings[-1] - rings[0])

    phases, labels = panel.axis.compute_ticks()
    spokes = pl.DataFrame({"phase": phases, "when": labels})
    ring_labels = pl.DataFrame({"value": rings[1:], "when": [f"{r:.6g}" for r in rings[1:]]})
    circles = ring_labels.join(pl.DataFrame({"phase": np.linspace(0, 1, 73)}), how="cross")
    # The upper bound followed by the reversed lower bound is a polygon that can be filled.
    band = pl.concat(
        [
            curve.select("phase", "segment", value="conf_high"),
            curve.select("phase", "segment", value="conf_low").reverse(),
        ]
    ).with_row_index("vertex")
    layers = [
        _create_polar_chart(band, compute_radius("value"))
        .mark_line(fill=PALE_BLUE, strokeWidth=0)
        .encode(order="vertex:Q", detail="segment:N"),
        _create_polar_chart(circles, compute_radius("value"))
        .mark_line(color=_GRID_COLOUR, strokeWidth=1)
        .encode(order="phase:Q", detail="value:N"),
        _create_polar_chart(spokes, pl.lit(1))
        .mark_rule(color=_GRID_COLOUR, strokeWidth=1)
        .encode(alt.X2(datum=0), alt.Y2(datum=0)),
        _create_polar_chart(spokes, pl.lit(1.12)).mark_text(color=BLACK).encode(text="when:N"),
        _create_polar_chart(curve, compute_radius("estimate"))
        .mark_line(color=BLUE)
        .encode(order="phase:Q", detail="segment:N", tooltip=build_tooltips("when", *CURVE_FIELDS)),
        _create_polar_chart(ring_labels.with_columns(phase=0.0), compute_radius("value"))
        .mark_text(color=GREY, fontSize=9, align="right", dx=-3, dy=7)
        .encode(text="when:N"),
    ]
    if points is not None:
        layers.append(
            _create_polar_chart(points, compute_radius("observed"))
            .mark_circle(color=BLACK, size=20, opacity=0.8)
            .encode(tooltip=build_tooltips("when", "observed"))
        )
    return combine_layers(*layers).properties(view={"stroke": None})


def _label_points(panel: CurvePanel) -> pl.DataFrame | None:
    if panel.points is None:
        return None
    labels = panel.axis.format_phases(panel.points["phase"].to_numpy())
    return panel.points.select("phase", "observed", when=labels)


def _create_polar_chart(table: pl.DataFrame, radius: pl.Expr) -> alt.Chart:
    angle = pl.col("phase") * math.tau
    scale = alt.Scale(domain=[-_POLAR_HALF_WIDTH, _POLAR_HALF_WIDTH], nice=False)
    return create_chart(table.with_columns(x=radius * angle.sin(), y=radius * angle.cos())).encode(
        alt.X("x:Q", axis=None, scale=scale), alt.Y("y:Q", axis=None, scale=scale)
    )


def _choose_rings(values: Array, *, from_zero: bool) -> list[float]:
    """Return round values from the centre to the outer ring."""
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    low = 0.0 if from_zero else low - (high - low) / 3
    step = round_step((high - low) / 5) if high > low else 1.0
    first = math.floor(low / step)
    return [step * ring for ring in range(first, max(math.ceil(high / step), first + 1) + 1)]
