"""`predict` under imperfect repair, by seeded simulation of failure histories."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, divide_or_zero, expand_counts, search_sorted
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.prediction_rows import PredictionRowReader, PredictionRows
from polars_cyclic._data.subject_ids import find_ids
from polars_cyclic._data.type_column import insert_type_column
from polars_cyclic._frames import group_rows
from polars_cyclic._inference.tables import compute_critical_value, compute_log_interval
from polars_cyclic._models.intensity.predictor import build_prediction_intervals
from polars_cyclic._models.intensity.repair.fitted_model import FittedRepairModel
from polars_cyclic._models.intensity.repair.simulation import PathStates
from polars_cyclic._models.intensity.repair.virtual_age import split_dataset, tabulate_final_states
from polars_cyclic._prediction.methods import open_new_history
from polars_cyclic._random import create_generator

_MIN_REPLICATES, _MAX_REPLICATES = 400, 4_000
_TARGET_PATHS = 1_000_000


def find_subject_states(
    model: FittedRepairModel, history: EventHistorySpec | None
) -> pl.DataFrame | None:
    """Return the subjects' virtual ages at the end of `history`, or of the fitted log."""
    if history is None:
        return model.subject_states
    with open_new_history(model, history, "history") as dataset:
        blocks = split_dataset(dataset).blocks
        return pl.concat(blocks.map(tabulate_final_states, model.repair_kind, model.profile.q))


@dataclass(frozen=True, eq=False, kw_only=True)
class RepairForecast:
    model: FittedRepairModel
    subject_states: pl.DataFrame | None
    period_edges: Array | None
    level: float

    def tabulate_forecast(
        self, reader: PredictionRowReader, frame: pl.DataFrame, keys: list[str], *, is_grouped: bool
    ) -> pl.DataFrame:
        """Return the forecast of each row of `frame`, or of each group of its `keys`."""
        rows, key_table, group = (
            reader.read_batch(frame),
            frame.select(keys),
            np.arange(frame.height),
        )
        if is_grouped:
            key_table, group = group_rows(key_table)
        windows, states = (
            build_prediction_intervals(self.model.model, rows),
            self._match_states(frame, rows),
        )
        if (covariates := self.model.time_covariates) is not None:
            covariates.validate_intervals(
                frame["time_key"],
                states.time,
                rows.stop,
                windows.length > 0,
                lambda is_invalid, description, hint: reader.require_valid(
                    ~is_invalid, frame, description, hint
                ),
            )
        first_period, period_counts = self._find_periods(rows, group, key_table.height)
        cell_group, cell_position = expand_counts(period_counts)
        first_cell, cell_count = period_counts.cumsum() - period_counts, len(cell_group)
        size = max(frame.height, cell_count)
        _limits.REPAIR_FORECAST_ROWS.check_count(size, "forecast fewer rows or periods in one call")
        rng = create_generator(0)
        replicate_count = min(max(_TARGET_PATHS // size, _MIN_REPLICATES), _MAX_REPLICATES)
        sampled, scores = self.model.create_sampled_simulator(replicate_count, rng)
        simulators = self.model.create_fitted_simulator(len(scores)), sampled
        counts = np.zeros((2, len(scores), cell_count), np.int32)
        for simulated, simulator in zip(counts, simulators, strict=True):
            for replicate, row, ends in simulator.iter_events(
                windows, states, rows.z, rows.offset, rng
            ):
                cell = (
                    first_cell[group[row]]
                    + self._locate_ticks(ends, "left")
                    - first_period[group[row]]
                )
                np.add.at(simulated, (replicate, cell), np.int32(1))
        columns = self._summarize_replicates(counts, scores)
        if self.period_edges is not None:
            totals = counts.cumsum(axis=2)
            totals -= (totals - counts)[..., first_cell[cell_group]]
            columns |= {
                f"cumulative_{name}": v
                for name, v in self._summarize_replicates(totals, scores).items()
            }
            columns["period"] = self.model.axis.to_times(
                self.period_edges[first_period[cell_group] + cell_position]
            )
        table = pl.DataFrame(key_table[cell_group].to_dict() | columns)
        table = table.with_columns(subject_effect=pl.lit(None, pl.Float64))
        return insert_type_column(table, self.model.event_types, 0)

    def _match_states(self, frame: pl.DataFrame, rows: PredictionRows) -> PathStates:
        """Continue a subject whose observation ended by the window's start. Others start new."""
        origin = np.zeros_like(rows.start) if rows.origin is None else rows.origin
        time, repair_time, known = origin.copy(), origin.copy(), self.subject_states
        repair_age, elasticity = np.zeros((2, len(origin)))
        if known is not None and ("id" in frame.columns or self.model.event_schema.id is None):
            ids = frame["id"] if "id" in frame.columns else known["id"][[0] * frame.height]
            known_rows = find_ids(known["id"], ids)
            indices = np.flatnonzero(known_rows >= 0)
            indices = indices[known["stop"].to_numpy()[known_rows[indices]] <= rows.start[indices]]
            matched = known[known_rows[indices]]
            time[indices], repair_time[indices] = matched["stop"], matched["repair_time"]
            repair_age[indices], elasticity[indices] = matched["repair_age"], matched["elasticity"]
        return PathStates(
            time=time, repair_time=repair_time, repair_age=repair_age, elasticity=elasticity
        )

    def _locate_ticks(self, ticks: Array, side: Literal["left", "right"]) -> Array:
        if self.period_edges is None:
            return np.zeros(len(ticks), np.intp)
        return search_sorted(self.period_edges[1:-1], ticks, side)

    def _find_periods(self, rows: PredictionRows, group: Array, size: int) -> tuple[Array, Array]:
        """Return each group's first period, and the number of periods that its windows span."""
        first, last = np.full(size, np.iinfo(np.intp).max), np.zeros(size, np.intp)
        np.minimum.at(first, group, self._locate_ticks(rows.start, "right"))
        np.maximum.at(last, group, self._locate_ticks(rows.stop, "left"))
        return first, np.maximum(last - first, 0) + 1

    def _summarize_replicates(self, counts: Array, scores: Array) -> dict[str, pl.Series]:
        """`counts` has replicates at the estimate, and replicates with sampled parameters.

        The regression of the second on the parameters' `scores` gives the gradient of the log mean.
        """
        (fitted, sampled), (replicate_count, size) = counts, scores.shape
        explained = ((np.linalg.qr(scores).Q.T @ sampled) ** 2).sum(axis=0) / replicate_count
        noise = (sampled.var(axis=0) - explained) / (replicate_count - size - 1)
        log_variance = divide_or_zero((explained - size * noise).clip(0), sampled.mean(axis=0) ** 2)
        mean = fitted.mean(axis=0)
        error = np.sqrt(mean**2 * log_variance + fitted.var(axis=0) / replicate_count)
        critical_value = compute_critical_value(self.level, self.model.estimates.df)
        tails = [(1 - self.level) / 2, (1 + self.level) / 2]
        low, high = np.quantile(sampled, tails, axis=0, method="inverted_cdf").astype(float)
        columns = compute_log_interval(mean, np.where(mean > 0, error, np.nan), critical_value)
        return columns | {"pred_low": pl.Series(low), "pred_high": pl.Series(high)}
