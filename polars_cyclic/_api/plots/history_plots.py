"""`history.plot`."""

from collections.abc import Sequence
from typing import Any, Literal

from polars_cyclic._data.history_spec import EventHistorySpec, TimeBound
from polars_cyclic._data.period_totals import Period, tabulate_periods
from polars_cyclic._errors import require_choice
from polars_cyclic._models.mean_function.table import tabulate_mean_cumulative
from polars_cyclic._plot.canvas import (
    Chart,
    arrange_panels,
    draw_panels,
    filter_event_types,
    format_percent,
)
from polars_cyclic._plot.events import MAX_SEPARATED_BARS, draw_event_bars
from polars_cyclic._plot.mean_cumulative import draw_mean_cumulative
from polars_cyclic._plot.time_axis import format_period

_TITLES = {"events": "Events", "rate": "Crude rate", "at_risk": "Subjects at risk"}


class HistoryPlots:
    """Charts of an event history, from `history.plot`."""

    def __init__(self, history_spec: EventHistorySpec) -> None:
        self._spec = history_spec

    def events(
        self,
        y: Literal["events", "rate", "at_risk"] = "events",
        *,
        every: Period | None = None,
        types: Any = None,
    ) -> Chart:
        """Draw a bar for each period. Inspection counts are drawn at the inspection time.

        Parameters
        ----------
        y : {"events", "rate", "at_risk"}, default "events"
            The event count, the events per subject and unit of time, or the mean number of
            subjects at risk.
        every : str, float or timedelta, optional
            The period of a bar, such as `"1mo"`. The default gives at most 130 bars.
        types : optional
            An event type or a list of types. Defaults to all.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per event type.

        Raises
        ------
        DataError
            If the history has invalid rows or no exposure.
        LimitError
            If there are too many periods or panels.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> cy.simulate(20).history().plot.events("rate", every=0.5).title.text
        'Crude rate'
        """
        require_choice("y", y, _TITLES)
        table, period = tabulate_periods(self._spec, every, MAX_SEPARATED_BARS)
        panels = draw_panels(
            filter_event_types(table, types),
            ["type"],
            lambda rows: draw_event_bars(rows, y, self._spec.event_schema.time),
        )
        return arrange_panels(panels, _TITLES[y], f"One bar per {format_period(period)}")

    def mean_cumulative(
        self,
        by: str | Sequence[str] | None = None,
        *,
        origin: TimeBound | None = None,
        types: Any = None,
        level: float = 0.95,
    ) -> Chart:
        """Draw the mean cumulative function of each group, with pointwise confidence bands.

        Parameters
        ----------
        by, origin, level
            As in `EventHistory.mean_cumulative`.
        types : optional
            An event type or a list of types. Defaults to all.

        Returns
        -------
        altair.LayerChart or altair.ConcatChart
            One panel per event type, with one curve per group.

        Raises
        ------
        DataError
            If the history has invalid rows, no events, or only counts.
        LimitError
            If there are too many groups or panels.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> cy.simulate(20).history().plot.mean_cumulative().title.text
        'Mean cumulative function'
        """
        table = tabulate_mean_cumulative(self._spec, by, None, origin, level)
        keys = table.columns[int("type" in table.columns) : table.get_column_index("time")]
        time_name = self._spec.event_schema.time if origin is None else "age"
        panels = draw_panels(
            filter_event_types(table, types),
            ["type"],
            lambda rows: draw_mean_cumulative(rows, keys, time_name),
        )
        subtitle = f"{format_percent(level)} pointwise confidence bands"
        subtitle += "; no events count after a terminal event" * (self._spec.terminal is not None)
        return arrange_panels(panels, "Mean cumulative function", subtitle)
