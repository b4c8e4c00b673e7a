"""Map the times of an event type to calendar time or to gap time."""

from dataclasses import dataclass, field, replace

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventTypeData
from polars_cyclic._data.windows import TickShifts
from polars_cyclic._time.folding import FoldTable


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledTimes:
    """The spell ends and event times of an event type, on a `TimeScale`."""

    start: Array
    stop: Array
    event: Array
    pieces: tuple[Array, Array] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeScale:
    """Calendar time if `folding` is None, and otherwise the gap since the last renewal."""

    folding: FoldTable | None = None
    shifts: TickShifts = field(default_factory=TickShifts)

    @property
    def month_end_days(self) -> int | None:
        """The days counted from the end of each month, if the cycle is aligned by date."""
        alignment = self.folding and self.folding.resolved_cycle.alignment
        return alignment.month_end_days if alignment else None

    def compute_positions(self, type_data: EventTypeData) -> ScaledTimes:
        """Return the times as positions of the fold table, before they are folded."""
        if self.folding is None or self.folding.resolved_cycle.axis.time_kind != "number":
            return ScaledTimes(
                start=type_data.start, stop=type_data.stop, event=type_data.event_time
            )
        position, spell = self.folding.to_positions, type_data.event_spell
        # Rounding must leave no spell empty and no event outside its spell.
        start = position(type_data.start) + self.shifts.start
        stop = np.maximum(position(type_data.stop) + self.shifts.stop, start + 1)
        event = position(type_data.event_time) + self.shifts.event
        return ScaledTimes(
            start=start, stop=stop, event=event.clip(start.take(spell) + 1, stop.take(spell))
        )

    def transform_times(self, type_data: EventTypeData, *, events: bool = True) -> ScaledTimes:
        if not events:
            type_data = replace(
                type_data,
                event_time=type_data.event_time[:0],
                event_spell=type_data.event_spell[:0],
            )
        positions = self.compute_positions(type_data)
        if self.folding is None:
            return positions
        (first, start), (last, stop), (_, event) = map(
            self.folding.locate_positions, (positions.start, positions.stop, positions.event)
        )
        return ScaledTimes(start=start, stop=stop, event=event, pieces=(first, last))
