"""Tail probabilities of a new log's counts under the forecast, with false-discovery control."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._arrays import Array, search_sorted
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._data.type_column import build_type_series
from polars_cyclic._data.validation import reject_spelling_variants
from polars_cyclic._data.windows import TickShifts
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._execution.progress import track_progress
from polars_cyclic._frames import make_unique_name, normalize_names
from polars_cyclic._inference.tables import to_float_series, validate_level
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._prediction.aggregation import Aggregator, RowBatch
from polars_cyclic._prediction.distribution import (
    compute_prediction_bounds,
    compute_tail_probabilities,
)
from polars_cyclic._prediction.methods import build_forecasts, get_states, open_new_history
from polars_cyclic._time.cycle import IntoCycle
from polars_cyclic._time.folding import find_cycle_edges
from polars_cyclic._time.periods import resolve_period

# The variance beyond Poisson's is an estimate, so the far tails are Student's on these degrees
# of freedom.
_EXCESS_VARIANCE_DF, _MAX_DF = 20, 200
# The mean given to a closed period, so that an event in it is unlikely but not impossible.
_MIN_MEAN = 1e-4


def detect_anomalies(
    model: FittedEventModel,
    history: EventHistorySpec,
    every: IntoCycle | None,
    by: str | Sequence[str] | None,
    level: float,
) -> pl.DataFrame:
    """Return the observed and forecast counts, with `p_value`, by group, event type and period."""
    validate_level(level)
    names = list(dict.fromkeys(normalize_names(by)))
    if model.event_types is not None:
        names = [name for name in names if name != history.event_schema.type]
    if every is not None and history.event_schema.input_format == "counts":
        raise ArgumentError("the history has counts without event times, so `every` must be None")
    if history.time_covariates is not None:
        model = model.bind_time_covariates(history.time_covariates.frame)
    history = replace(history, allows_empty_ends=True)  # an outage is what is looked for
    keys = [f"key{index}" for index in range(len(names))]
    forecasts = build_forecasts(model, get_states(model), usual=True)
    with (
        track_progress("anomalies"),
        open_new_history(model, history, "anomalies", names or None) as dataset,
    ):
        if not dataset.summary.spell_count:
            raise DataError("the history has no exposure", "check its start and stop")
        edges = None
        if every is not None:
            period = resolve_period(every, model.axis, model.list_cycles())
            edges = find_cycle_edges(period, dataset.summary.first_tick, dataset.summary.last_tick)
        aggregator = Aggregator(
            forecasts=forecasts,
            types=model.event_types,
            axis=model.axis,
            shifts=TickShifts(),
            period_edges=edges,
            level=level,
            as_moments=True,
            is_cumulative=False,
        )
        counts: list[pl.DataFrame] = []

        def iter_batches() -> Iterator[RowBatch]:
            for block in dataset.blocks.iter_blocks():
                for batch, observed in _iter_type_batches(block, keys, aggregator):
                    counts.append(observed)
                    yield batch

        table = aggregator.tabulate_groups(iter_batches())
    labels = [*keys, *(name for name in ("type", "period") if name in table.columns)]
    observed = pl.concat(counts).group_by("all", *labels).agg(pl.col("observed").sum())
    table = table.join(observed, ["all", *labels], "left", nulls_equal=True, maintain_order="left")
    results = _test_counts(table.with_columns(pl.col("observed").fill_null(0)), level)
    taken = [*labels, *results, "q_value", "is_anomaly"]
    renamed = {key: make_unique_name(name, taken) for key, name in zip(keys, names, strict=True)}
    reject_spelling_variants(table.select(keys).rename(dict(zip(keys, names, strict=True))))
    return table.with_columns(**results).select(*labels, *results).rename(renamed)


def control_false_discoveries(table: pl.DataFrame, rate: float) -> pl.DataFrame:
    """Add Benjamini and Hochberg's `q_value`, and `is_anomaly` where it is at most `rate`."""
    if not isinstance(rate, float) or not 0 < rate < 1:
        raise ArgumentError(f"`fdr` must lie between 0 and 1, such as 0.05, not {rate!r}")
    p_values = table["p_value"].to_numpy()
    order, q_values = np.argsort(-p_values), np.empty(len(p_values))
    q_values[order] = np.minimum.accumulate(
        p_values[order] * len(order) / np.arange(len(order), 0, -1)
    )
    return table.with_columns(q_value=q_values, is_anomaly=q_values <= rate)


def _iter_type_batches(
    block: EventBlock, keys: list[str], aggregator: Aggregator
) -> Iterator[tuple[RowBatch, pl.DataFrame]]:
    """Yield each event type's spells as rows to forecast, with its events by key and period."""
    for index, data in enumerate(block.event_types):
        size = len(data.start)
        labels = {"all": pl.zeros(size, pl.Int8, eager=True)}
        if block.passthrough is not None and data.row is not None:
            labels |= {
                key: block.passthrough[f"passthrough{i}"].gather(data.row)
                for i, key in enumerate(keys)
            }
        ids = block.ids.gather(data.subject)
        rows = PredictionRows(
            start=data.start,
            stop=data.stop,
            z=data.z,
            offset=data.offset,
            origin=data.origin,
            time_key=data.time_key,
            event_type_index=np.full(size, index),
        )
        batch = RowBatch(
            rows=rows, keys=pl.DataFrame(labels), ids=ids, units=ids, require_valid=_require_valid
        )
        events = batch.keys[data.event_spell].with_columns(
            observed=pl.Series(data.event_count, dtype=pl.Float64)
        )
        if aggregator.types is not None:
            events = events.with_columns(
                build_type_series(aggregator.types, np.full(events.height, index))
            )
        if (edges := aggregator.period_edges) is not None:
            periods = search_sorted(edges[1:-1], data.event_time, "left")
            events = events.with_columns(period=aggregator.axis.to_times(edges[periods]))
        yield batch, events.group_by(pl.exclude("observed")).sum()


def _require_valid(is_valid: Array, description: str) -> None:
    if not is_valid.all():
        raise DataError(f"the history has {description}", "rescale or correct them")


def _test_counts(table: pl.DataFrame, level: float) -> dict[str, pl.Series]:
    observed, mean = table["observed"].to_numpy(), table["estimate"].to_numpy()
    variance = (table["count_common"] + table["count_own"]).to_numpy()
    low, high = compute_prediction_bounds(mean, variance, level)
    test_mean = np.maximum(mean, _MIN_MEAN)
    variance = np.where(mean > _MIN_MEAN, variance, test_mean)
    tail = np.minimum(*compute_tail_probabilities(observed, test_mean, variance)).clip(1e-300, 0.5)
    excess_share = np.abs(1 - test_mean / variance).clip(1e-3, 1)
    p_value = 2 * special.stdtr(
        1 / (excess_share**2 / _EXCESS_VARIANCE_DF + 1 / _MAX_DF), special.ndtri(tail)
    )
    columns = {
        "observed": observed,
        "estimate": mean,
        "pred_low": low,
        "pred_high": high,
        "p_value": p_value,
    }
    return {name: to_float_series(values) for name, values in columns.items()}
