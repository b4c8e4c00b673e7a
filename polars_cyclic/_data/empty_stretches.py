"""Find stretches of exposure in which a log has no events because it was not recording."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.binned_totals import count_between, integrate_between
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._time.axis import TimeAxis

_MAX_BIN_COUNT = 200_000
_DAYS_PER_YEAR = 365.2425
# An end of at least this many years, and five times the span of the events, is a placeholder.
_PLACEHOLDER_YEARS = 50
# The numbers of non-empty bins, next to an empty end, in which its abruptness is tested.
_WINDOW_SIZES = (12, 30, 60, 120, 240, 480)
# The cap keeps a small departure from a log-linear trend from being significant in a large log.
_MAX_EFFECTIVE_EVENTS = 120
_MIN_LOG_LIKELIHOOD_RATIO = 14
_SLOPES = np.linspace(-40, 40, 160)
_MIN_EXPECTED_EVENTS = 25


@dataclass(frozen=True, kw_only=True)
class EmptyStretch:
    location: Literal["start", "end", "interior"]
    start: Any
    stop: Any
    """The stretch is (start, stop] in ticks."""
    expected: float
    """The event count that its exposure would give at the rate of the rest of the log."""
    is_error: bool
    """Whether it is long enough to distort a fit, and cannot be an off-season."""

    def format_description(self, axis: TimeAxis) -> str:
        return (
            f"the log has no events {format_period(axis, self.start, self.stop)}, "
            f"where the exposure implies about {self.expected:,.0f}"
        )

    @property
    def hint(self) -> str:
        if self.location == "interior":
            return "if the log was not recording, reload this period or remove it from the exposure"
        argument, verb, end = (
            ("since", "begins", "start") if self.location == "start" else ("until", "ends", "stop")
        )
        return (
            f"pass {argument}=, the time at which the log {verb}: it clips every `{end}`, "
            "and confirms a stretch that really had no events"
        )


@dataclass(frozen=True, kw_only=True)
class TimeSpans:
    """The ticks (first, last] of a history's exposure, and of its events."""

    axis: TimeAxis
    exposure: tuple[Any, Any]
    events: tuple[Any, Any]

    @property
    def event_span(self) -> float:
        return float(self.events[1]) - float(self.events[0])

    @property
    def year(self) -> float:
        """The ticks in a year; infinite for numbers, whose unit is unknown."""
        is_number = self.axis.time_kind == "number"
        return math.inf if is_number else _DAYS_PER_YEAR * self.axis.ticks_per_day

    def list_long_ends(self) -> list[Literal["start", "end"]]:
        """Return the ends whose distance from the nearest event could distort a fit."""
        minimum = min(self.event_span / 4, self.year)
        lengths = self.get_end_length("start"), self.get_end_length("end")
        return [end for end, length in zip(ENDS, lengths, strict=True) if length > minimum]

    def can_test_ends(self, event_count: float) -> bool:
        """Whether an end could be an error. Small logs skip the pass over their blocks."""
        length = max(map(self.get_end_length, ENDS))
        return event_count >= _WINDOW_SIZES[0] or length > _PLACEHOLDER_YEARS * self.year

    def get_end_length(self, end: Literal["start", "end"]) -> float:
        index = ENDS.index(end)
        return abs(float(self.exposure[index]) - float(self.events[index]))


ENDS: tuple[Literal["start", "end"], ...] = ("start", "end")


def screen_group_ends(
    block: EventBlock, subject_group: Array, group_count: int, axis: TimeAxis
) -> Array:
    """Return a mask of the groups that may have an empty end, and need the test of their own."""
    first, last = np.full(group_count, np.inf), np.full(group_count, -np.inf)
    event_counts = np.zeros(group_count)
    for data in block.event_types:
        group = subject_group.take(data.subject).take(data.event_spell)
        np.minimum.at(first, group, data.event_time.astype(float))
        np.maximum.at(last, group, data.event_time.astype(float))
        event_counts += np.bincount(group, data.event_count, group_count)
    first, last = np.where(event_counts > 0, [first, last], 0)
    longest_end, (total_exposure, end_exposure) = np.zeros(group_count), np.zeros((2, group_count))
    for data in block.distinct_exposures:
        group, durations = subject_group.take(data.subject), (data.stop - data.start).astype(float)
        total_exposure += np.bincount(group, durations, group_count)
        for lengths in (first.take(group) - data.start, data.stop - last.take(group)):
            np.maximum.at(longest_end, group, lengths)
            end_exposure += np.bincount(group, lengths.clip(0, durations), group_count)
    year = _DAYS_PER_YEAR * axis.ticks_per_day if axis.time_kind != "number" else np.inf
    is_long = longest_end > np.minimum((last - first) / 4, year)
    implies_events = event_counts * end_exposure > 10 * (total_exposure - end_exposure)
    is_testable = is_long & implies_events & (event_counts >= _WINDOW_SIZES[0])
    return np.asarray(is_testable | (longest_end > _PLACEHOLDER_YEARS * year))


def format_period(axis: TimeAxis, start: Any, stop: Any) -> str:
    """Format the ticks (start, stop]. Dates are the first and the last day."""
    times = axis.to_times(np.array([start, stop - (axis.time_kind == "date")]))
    first, last = (f"{time:.12g}" if isinstance(time, float) else time for time in times)
    return f"from {first} to {last}"


def build_bin_edges(axis: TimeAxis, first: Any, last: Any) -> Array:
    """Return evenly spaced edges around the ticks [first, last], at multiples of a round width."""
    min_width = (float(last) - float(first)) / _MAX_BIN_COUNT
    if axis.time_kind == "number":
        width = 10.0 ** math.ceil(math.log10(min_width)) if min_width > 0 else 1.0
        return np.arange(math.ceil(first / width) - 2, math.ceil(last / width) + 2) * width
    widths = (max(axis.ticks_per_day * seconds // 86_400, 1) for seconds in (1, 60, 3_600, 86_400))
    width = next((width for width in widths if width >= min_width), math.ceil(min_width))
    return np.arange((int(first) - 1) // width, (int(last) - 1) // width + 2) * width


class EventTimeline:
    """The event counts and exposure of a history in fine bins, over all subjects and types."""

    def __init__(self, blocks: Blocks[EventBlock], spans: TimeSpans) -> None:
        self._spans = spans
        self._edges = edges = build_bin_edges(spans.axis, *spans.events)
        first, last = min(spans.exposure[0], edges[0]), max(spans.exposure[1], edges[-1])
        events, exposure = blocks.sum(_tabulate_block, np.concatenate([[first], edges, [last]]))
        self._events, self._exposure = events[1:-1], exposure[1:-1]
        self._occupied = np.flatnonzero(self._events)
        inner = slice(self._occupied[0] + 1, self._occupied[-1] + 2)
        self._event_span_exposure = exposure[inner].sum()
        self._end_exposure = {
            "start": exposure[: inner.start].sum(),
            "end": exposure[inner.stop :].sum(),
        }
        self._bin_width = float(edges[1] - edges[0])
        self._rate = events.sum() / max(self._event_span_exposure, 1e-300)

    def find_empty_end(self, end: Literal["start", "end"]) -> EmptyStretch | None:
        """Return the stretch between this end of the exposure and the events, if it is suspect."""
        spans, exposure = self._spans, self._end_exposure[end]
        length, expected = spans.get_end_length(end), self._rate * exposure
        # A gap that may be an off-season explains an empty end, but a known outage does not.
        outages = [gap.start for gap in self.gaps if spans.event_span > 2 * spans.year]
        is_outage = np.isin(self._edges[self._occupied[:-1] + 1], outages)
        longest_gap = np.diff(self._occupied)[~is_outage].max(initial=0) * self._bin_width
        if expected < 5 or length <= 2 * longest_gap:
            return None
        is_placeholder = spans.axis.is_calendar and length > max(
            _PLACEHOLDER_YEARS * spans.year, 5 * spans.event_span
        )
        order = slice(None, None, 1 if end == "start" else -1)
        if not (is_placeholder or _is_abrupt(self._events[order], self._exposure[order], exposure)):
            return None
        if spans.axis.time_kind == "number":
            # The length of a season is unknown, but an off-season applies to all subjects.
            at_risk = self._event_span_exposure / spans.event_span
            may_be_off_season = exposure / length > 0.75 * at_risk
            may_be_off_season &= length < 12 * spans.event_span
        else:
            may_be_off_season = max(length, spans.event_span) < spans.year
        first_event = spans.events[0] - spans.axis.is_calendar
        start, stop = (
            (spans.exposure[0], first_event)
            if end == "start"
            else (spans.events[1], spans.exposure[1])
        )
        is_error = end in spans.list_long_ends() and not may_be_off_season
        return EmptyStretch(
            location=end, start=start, stop=stop, expected=expected, is_error=is_error
        )

    @cached_property
    def gaps(self) -> list[EmptyStretch]:
        """The interior runs of empty bins that do not recur, as nights and holidays do."""
        starts, stops = self._occupied[:-1] + 1, self._occupied[1:]
        if not len(starts):
            return []
        cumulative_exposure = np.append(0, self._exposure.cumsum())
        lengths = stops - starts
        expected = self._rate * (cumulative_exposure[stops] - cumulative_exposure[starts])
        # In a log of weekly or monthly totals, the usual gap is one period.
        is_candidate = lengths + 1 > 1.8 * np.median(lengths + 1)
        is_candidate &= (expected >= _MIN_EXPECTED_EVENTS / 10) & (lengths > 0)
        starts, lengths = starts[is_candidate], lengths[is_candidate]
        expected = expected[is_candidate]
        comparable = self._count_comparable_events(starts, lengths, lengths)
        if self._spans.axis.is_calendar:
            in_phase = np.full(len(starts), np.nan)
            for days in (1, 7, 364, _DAYS_PER_YEAR):
                period = days * self._spans.axis.ticks_per_day / self._bin_width
                shifted = self._count_comparable_events(starts, lengths, period)
                in_phase = np.fmin(in_phase, np.where(period > lengths, shifted, np.nan))
            comparable = np.where(np.isnan(in_phase), comparable, in_phase)
            is_suspect = np.ones(len(starts), bool)
        else:
            ordered = np.sort(lengths)
            similar_counts = ordered.searchsorted(2 * lengths) - ordered.searchsorted(lengths / 2)
            is_suspect = similar_counts < 3
        is_suspect &= comparable >= np.maximum(_MIN_EXPECTED_EVENTS, expected / 4)
        return [
            EmptyStretch(
                location="interior",
                start=self._edges[start],
                stop=self._edges[start + length],
                expected=count,
                is_error=False,
            )
            for start, length, count in zip(
                starts[is_suspect], lengths[is_suspect], comparable[is_suspect], strict=True
            )
        ]

    def _count_comparable_events(
        self, starts: Array, lengths: Array, period: Array | float
    ) -> Array:
        """Return the lower median count in each window moved by 1 to 3 periods, or NaN if none."""
        cumulative_events = np.append(0, self._events.cumsum())
        moved = starts + np.round(np.array([-3, -2, -1, 1, 2, 3])[:, None] * period).astype(int)
        is_inside = (moved >= self._occupied[0]) & (moved + lengths <= self._occupied[-1] + 1)
        counts = cumulative_events.take(moved + lengths, mode="clip")
        counts = np.where(is_inside, counts - cumulative_events.take(moved, mode="clip"), np.nan)
        median_index = np.maximum(is_inside.sum(axis=0) - 1, 0) // 2
        return np.asarray(np.sort(counts, axis=0)[median_index, np.arange(len(starts))])


def _tabulate_block(block: EventBlock, edges: Array) -> tuple[Array, Array]:
    events, exposure = np.zeros((2, len(edges) - 1))
    for data in block.event_types:
        events += count_between(edges, data.event_time, data.event_count)
    for data in block.distinct_exposures:
        ends = data.start, data.stop
        exposure += integrate_between(edges, ends, np.ones(len(data.start)), (*ends, edges))
    return events, exposure


def _is_abrupt(events: Array, exposure: Array, empty_exposure: float) -> bool:
    """Whether the events begin too abruptly after `empty_exposure` for a smooth trend.

    The bins run from the empty end inwards, and time is measured in exposure. In a window of the
    first events, a log-linear rate that starts at the window is compared with one that also
    covers the empty end. Under ageing or decay the log-likelihood ratio is about Exp(1); where a
    constant rate is switched on, it is up to 0.31 for each event.
    """
    occupied = np.flatnonzero(events)
    all_positions = (exposure.cumsum() - exposure / 2)[occupied]
    if len(occupied) < _WINDOW_SIZES[0]:
        return False
    for size in _WINDOW_SIZES:
        positions, counts = all_positions[:size], events[occupied[:size]]
        steps = np.diff(positions)
        margin, width = steps.mean() / 2, steps.mean() * len(positions)
        if not width > 0:
            continue
        fractions = (positions - positions[0] + margin) / width
        # The events of one bin may be one burst, unless the bins are regular periods.
        is_regular = steps.max() <= 2 * np.median(steps)
        event_count = min(counts.sum() if is_regular else len(counts), _MAX_EFFECTIVE_EVENTS)
        mean = float(np.average(fractions, weights=counts))
        gain = _maximize_log_linear(mean, 0) - _maximize_log_linear(
            mean, max(empty_exposure - margin, 0) / width
        )
        # A rate that rises from 0 leaves the first fifth of the window nearly empty.
        has_sharp_edge = counts[fractions < 0.2].sum() >= 0.11 * counts.sum()
        if has_sharp_edge and event_count * gain > _MIN_LOG_LIKELIHOOD_RATIO:
            return True
    return False


def _maximize_log_linear(mean: float, extension: float) -> float:
    """Return the maximum mean log density of exp(b x) on [-extension, 1], given the mean of x."""
    slopes = _SLOPES[_SLOPES * extension > -600]
    normalizer = -np.expm1(-slopes * (1 + extension)) / slopes
    return float((slopes * (mean - 1) - np.log(normalizer)).max())
