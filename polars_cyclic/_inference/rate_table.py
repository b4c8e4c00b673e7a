"""Crude rates by event type and level, with exact Poisson intervals."""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._arrays import mark_run_starts, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.event_types import remove_type_column
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import open_history
from polars_cyclic._data.type_column import build_type_series
from polars_cyclic._data.validation import reject_spelling_variants
from polars_cyclic._frames import (
    make_unique_name,
)
from polars_cyclic._inference.tables import (
    compute_two_sided_p_value,
    to_float_series,
    validate_level,
)
from polars_cyclic._time.cycle import convert_span_to_ticks


def build_rate_table(
    history_spec: EventHistorySpec,
    by: str | Sequence[str] | None,
    per: str | float | timedelta | None,
    level: float,
) -> pl.DataFrame:
    validate_level(level)
    names = remove_type_column(history_spec, by)
    keys = [f"passthrough{index}" for index in range(len(names))]
    with open_history(
        history_spec, ModelColumns(passthrough_columns=tuple(names)), "rate_table"
    ) as dataset:
        axis, types = dataset.read_plan.axis, dataset.read_plan.types
        unit = (
            axis.ticks_per_day
            if per is None
            else convert_span_to_ticks(per, axis, "per")
            if isinstance(per, str | timedelta) or axis.time_kind == "number"
            else per * axis.ticks_per_day
        )
        parts = pl.concat(dataset.blocks.map(_sum_by_level, keys))
    reject_spelling_variants(parts.select(**dict(zip(names, keys, strict=True))))
    parts = parts.clear() if types == () else parts
    totals = (
        parts.group_by("event_type_index", *keys)
        .sum()
        .sort("event_type_index", *keys, nulls_last=True)
    )
    events, exposure = (
        totals["events"].to_numpy(),
        totals["exposure"].to_numpy() / axis.ticks_per_day,
    )
    units = exposure * axis.ticks_per_day / unit
    is_reference = mark_run_starts(totals["event_type_index"].to_numpy())
    reference = np.flatnonzero(is_reference)[is_reference.cumsum() - 1]
    rate, tail = events / units, (1 - level) / 2
    with np.errstate(all="ignore"):
        ratio = np.where(events[reference] > 0, rate / rate[reference], np.nan)
        statistic = np.log(ratio) / np.sqrt(1 / events + 1 / events[reference])
    statistic[is_reference | ~np.isfinite(statistic)] = np.nan
    results = {
        "events": pl.Series(events).cast(pl.Int64),
        "exposure": to_float_series(exposure),
        "rate": to_float_series(rate),
        "std_error": to_float_series(np.sqrt(events) / units),
        "conf_low": to_float_series(
            np.where(events > 0, special.gammaincinv(np.maximum(events, 1), tail), 0) / units
        ),
        "conf_high": to_float_series(special.gammaincinv(events + 1, 1 - tail) / units),
        "ratio": to_float_series(ratio),
        "method": pl.Series(["wald"]).new_from_index(0, len(rate)),
        "statistic": to_float_series(statistic**2),
        "df": pl.Series([1]).new_from_index(0, len(rate)),
        "p_value": to_float_series(compute_two_sided_p_value(statistic)),
        "denominator_df": to_float_series(np.full(len(rate), np.nan)),
        "variance": pl.Series(["model"]).new_from_index(0, len(rate)),
    }
    labels = {} if types is None else {"type": build_type_series(types, totals["event_type_index"])}
    for name, key in zip(names, keys, strict=True):
        labels[make_unique_name(name, [*labels, *results])] = totals[key]
    return pl.DataFrame(labels | results)


def _sum_by_level(block: EventBlock, keys: list[str]) -> pl.DataFrame:
    assert block.passthrough is not None
    tables = []
    for event_type_index, type_data in enumerate(block.event_types):
        size = len(type_data.start)
        totals = {
            "event_type_index": np.full(size, event_type_index),
            "events": sum_by_index(type_data.event_spell, type_data.event_count, size),
            "exposure": (type_data.stop - type_data.start).astype(float),
        }
        levels = block.passthrough.select("id", *keys)[np.asarray(type_data.row)].drop("id")
        tables.append(
            pl.DataFrame(totals | levels.to_dict()).group_by("event_type_index", *keys).sum()
        )
    return pl.concat(tables)
