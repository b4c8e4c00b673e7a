"""The Laplace and MIL-HDBK-189C tests for a trend, on contiguous observation windows."""

import math
from typing import Any

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._arrays import Array, mark_run_starts
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData, mark_window_starts
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import open_history, require_events
from polars_cyclic._data.type_column import build_type_series
from polars_cyclic._errors import DataError, FitError, require_choice
from polars_cyclic._inference.tables import HypothesisTest, build_test_frame
from polars_cyclic._time.axis import TimeAxis


def run_trend_tests(
    history_spec: EventHistorySpec, *, failure_truncated: bool | None = None
) -> pl.DataFrame:
    """Run both tests for each event type with events, with one- and two-sided p-values."""
    require_choice("failure_truncated", failure_truncated, (None, True, False))
    if history_spec.event_schema.input_format == "counts":
        raise DataError(
            "trend_test() needs event times, and the history has only counts",
            "fit an ageing baseline with fit_intensity, and call its test_ageing()",
        )
    with open_history(history_spec, ModelColumns(), "trend_test") as dataset:
        read_plan, summary = dataset.read_plan, dataset.summary
        require_events(summary)
        sums = dataset.blocks.sum(
            _compute_trend_sums,
            read_plan.axis,
            summary.last_tick,
            summary.subject_count,
            failure_truncated,
        )
    event_type_indices = np.flatnonzero(sums[:, 0] > 0)
    if not len(event_type_indices):
        raise FitError(
            "every event ends its subject's observation, so none can be tested",
            "if observation did not stop because of them, pass failure_truncated=False",
        )
    tests: list[HypothesisTest] = []
    tails: list[tuple[float, float, int]] = []
    for events, centred, variance, logs in sums[event_type_indices]:
        normal, df = centred / math.sqrt(variance), round(2 * events)
        p_increasing = special.ndtr(-normal), special.chdtr(df, 2 * logs)
        p_decreasing = special.ndtr(normal), special.chdtrc(df, 2 * logs)
        p_two_sided = np.minimum(2 * np.minimum(p_increasing, p_decreasing), 1)
        tests += [
            HypothesisTest(method="laplace", statistic=normal, df=None, p_value=p_two_sided[0]),
            HypothesisTest(
                method="mil_hdbk_189c", statistic=2 * logs, df=df, p_value=p_two_sided[1]
            ),
        ]
        tails += zip(p_increasing, p_decreasing, [round(events)] * 2, strict=True)
    sides = pl.DataFrame(tails, ["p_increasing", "p_decreasing", "events"], orient="row")
    table = build_test_frame(*tests).hstack(sides)
    if read_plan.types is None:
        return table
    return table.insert_column(0, build_type_series(read_plan.types, event_type_indices.repeat(2)))


def mark_truncating_events(
    type_data: EventTypeData,
    axis: TimeAxis,
    last_tick: Any,
    subject_count: int,
    truncated: bool | None,
) -> Array:
    """Return 1 for each event that ended its subject's observation, and 0 for the others.

    On dates, events of a fleet fall on `last_tick` by chance, so they are only marked if
    `truncated` is true.
    """
    is_truncating = np.zeros(len(type_data.event_time))
    if truncated is not False:
        spell, time = type_data.event_spell, type_data.event_time
        is_last_spell = np.roll(mark_run_starts(type_data.subject), -1)
        event_indices = np.flatnonzero(
            (time >= type_data.stop.take(spell)) & is_last_spell.take(spell)
        )
        if truncated is None and axis.time_kind == "date" and subject_count > 1:
            event_indices = event_indices[time[event_indices] < last_tick]
        is_truncating[event_indices[np.unique(spell[event_indices], return_index=True)[1]]] = 1
    return is_truncating


def _compute_trend_sums(
    block: EventBlock, axis: TimeAxis, last_tick: Any, subject_count: int, truncated: bool | None
) -> Array:
    """By type: the events used, Σ (t − middle), its variance, and Σ log((e − s) / (t − s))."""
    sums = []
    for type_data in block.event_types:
        counts = type_data.event_count - mark_truncating_events(
            type_data, axis, last_tick, subject_count, truncated
        )
        first = mark_window_starts(type_data)
        window = (first.cumsum() - 1).take(type_data.event_spell)
        start = type_data.start[first].take(window)
        length = (type_data.stop[np.roll(first, -1)].take(window) - start).astype(float)
        elapsed = (type_data.event_time - start).astype(float)
        if axis.is_calendar:
            # An event lies anywhere in its tick, so each term is its mean over the tick.
            mean_log = (
                np.log(elapsed) - 1 + (elapsed - 1) * np.log1p(1 / np.maximum(elapsed - 1, 1))
            )
            elapsed -= 0.5
        elif (elapsed < 1e-300 * length).any():
            raise DataError(
                "an event lies on the start of its window, where MIL-HDBK-189C is infinite",
                "begin the window earlier, or exclude such events",
            )
        else:
            mean_log = np.log(elapsed)
        terms = (
            np.ones(len(elapsed)),
            elapsed - length / 2,
            length**2 / 12,
            np.log(length) - mean_log,
        )
        sums.append([counts @ term for term in terms])
    return np.array(sums)
