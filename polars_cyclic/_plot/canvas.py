"""Chart data, labels, colours and panel layout.

Field names are constants. User text goes only into data values and titles, which Vega displays
and never evaluates.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import polars as pl

from polars_cyclic import _limits
from polars_cyclic._errors import ArgumentError, CyclicError
from polars_cyclic._frames import select_column

try:
    import altair as alt
except ImportError as error:
    raise CyclicError(
        "charts require Altair, which is not installed",
        "install the `plot` extra (pip install altair)",
    ) from error

__all__ = ["Chart", "alt"]

type Chart = alt.LayerChart | alt.ConcatChart
type Panel = tuple[str, alt.LayerChart]

BLUE, MID_BLUE, PALE_BLUE = "#2166ac", "#8fb8de", "#c6dbef"
BLACK, GREY, RED = "#333333", "#8c8c8c", "#d6301d"
_WORD_JOINER = "\u2060"
_OBJECT_PROPERTIES = {"constructor", "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable"}
_OBJECT_PROPERTIES |= {"toLocaleString", "toString", "valueOf"}


def escape_label(value: object) -> str:
    """Return a user's value as label text.

    Altair writes a chart into a `<script>` element unescaped, so U+2060 follows every `<`. It
    also follows a property name of JavaScript's `Object`, which Vega's lookup tables inherit.
    """
    label = "null" if value is None else str(value).replace("<", "<" + _WORD_JOINER)
    is_inherited = label.startswith("__") or label in _OBJECT_PROPERTIES
    return label + _WORD_JOINER * is_inherited


def escape_labels(values: Iterable[object]) -> pl.Series:
    return pl.Series([escape_label(value) for value in values], dtype=pl.String)


def format_percent(level: float) -> str:
    return f"{100 * level:.6g}%"


def create_chart(table: pl.DataFrame) -> alt.Chart:
    """Embed `table` in a chart, bypassing Altair's row limit and data transformer."""
    floats = pl.col(pl.Float64)
    finite = table.with_columns(pl.when(floats.is_finite()).then(floats).name.keep())
    return alt.Chart(alt.InlineData(values=finite.to_dicts()))


def build_tooltips(*fields: str) -> list[alt.Tooltip]:
    """The fields `when` and `label` are text; all others are numbers."""
    return [
        alt.Tooltip(f"{name}:N")
        if name in ("when", "label")
        else alt.Tooltip(f"{name}:Q", format=",.6~g")
        for name in fields
    ]


def build_y_axis(field: str, title: str, **scale: Any) -> alt.Y:
    # Vega-Lite splices a field's title into an expression, but not an axis's title.
    axis = alt.Axis(title=escape_label(title))
    return alt.Y(f"{field}:Q", axis=axis, scale=alt.Scale(**scale))


def build_x_axis(field: str, title: str, **scale: Any) -> alt.X:
    axis = alt.Axis(title=escape_label(title), tickCount=8, labelSeparation=6)
    return alt.X(f"{field}:Q", axis=axis, scale=alt.Scale(**scale))


def widen_constant_domain(*columns: pl.Series) -> dict[str, Any]:
    """Return scale options for values that are equal up to rounding, and none otherwise.

    Vega labels a domain of zero width with all 17 digits of its value.
    """
    values = pl.concat(columns).drop_nulls().to_numpy()
    if not len(values) or values.max() - values.min() > 1e-6 * abs(values).max():
        return {}
    margin = abs(values[0]) / 2 or 1.0
    return {"domain": [float(values[0] - margin), float(values[0] + margin)], "nice": True}


def draw_reference_line(**position: float) -> alt.Chart:
    """Draw a dashed line across the chart at the given `x` or `y`."""
    rule = create_chart(pl.DataFrame([position])).mark_rule(color=GREY, strokeDash=[4, 3])
    channels: dict[str, Any] = {name: f"{name}:Q" for name in position}
    line: alt.Chart = rule.encode(**channels)
    return line


def combine_layers(*layers: alt.Chart) -> alt.LayerChart:
    return alt.LayerChart(layer=list(layers))


def filter_event_types(table: pl.DataFrame, types: Any) -> pl.DataFrame:
    """Keep the rows of one event type or a list of types, and rows shared by all types."""
    if types is None:
        return table
    requested = list(types) if isinstance(types, list | tuple | set) else [types]
    available = table["type"].unique(maintain_order=True).to_list() if "type" in table else []
    if not requested or any(event_type not in available for event_type in requested):
        names = ", ".join(repr(event_type) for event_type in available if event_type is not None)
        raise ArgumentError(
            f"`types` must name event types of this chart, not {types!r}",
            f"choose from {names}" if names else "the data have no event types: omit `types`",
        )
    return table.filter(pl.col("type").is_in(requested).fill_null(True))


def filter_panel_type(table: pl.DataFrame, panel_rows: pl.DataFrame) -> pl.DataFrame:
    """Keep the rows of `table` that have the event type of `panel_rows`."""
    return table.filter(type=panel_rows["type"][0]) if "type" in panel_rows else table


def split_panels(table: pl.DataFrame, keys: Sequence[str]) -> list[tuple[str, pl.DataFrame]]:
    """Return the title and the rows of each panel. Keys that `table` lacks are ignored."""
    key_columns = [select_column(key) for key in keys if key in table]
    if not key_columns:
        return [("", table)]
    _limits.CHART_PANELS.check_count(
        table.select(key_columns).n_unique(), "select event types with types=, or use fewer groups"
    )
    groups = table.group_by(key_columns, maintain_order=True)
    return [(", ".join(map(escape_label, key)), rows) for key, rows in groups]


def draw_panels(
    table: pl.DataFrame, keys: Sequence[str], draw_panel: Callable[[pl.DataFrame], alt.LayerChart]
) -> list[Panel]:
    return [(title, draw_panel(rows)) for title, rows in split_panels(table, keys)]


def arrange_panels(
    panels: Sequence[Panel], title: str, subtitle: str, size: tuple[int, int] | None = None
) -> Chart:
    """Return a single panel, or a grid of smaller titled panels."""
    heading = alt.Title(
        escape_label(title),
        subtitle=escape_label(subtitle),
        anchor="start",
        subtitleColor="#666666",
    )
    if len(panels) == 1:
        name, panel = panels[0]
        heading["text"] += f": {name}" if name else ""
        width, height = size or (560, 280)
        return panel.properties(title=heading, width=width, height=height)
    width, height = size or (360, 190)
    grid = [
        panel.properties(
            title=alt.Title(name, fontSize=12, limit=width), width=width, height=height
        )
        for name, panel in panels
    ]
    return alt.ConcatChart(concat=grid, columns=2 if len(grid) < 7 else 3, title=heading)
