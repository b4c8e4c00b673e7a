"""One event type's rate without its cyclic baseline: row covariates times terms of time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventTypeData
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._models.rate.baseline import RateBaseline
from polars_cyclic._models.rate.model import RateModel, RateSpec
from polars_cyclic._models.rate.spell_parts import SpellParts, TimeCells
from polars_cyclic._models.rate.time_terms import RateTimeTerms


@dataclass(frozen=True, eq=False, kw_only=True)
class CovariateEffects:
    """The `BaseRate` of a rate model."""

    spec: RateSpec
    event_type_index: int
    row_beta: Array
    time_beta: Array
    parameter_covariance: Array
    time_terms: RateTimeTerms | None
    calendar_baseline: RateBaseline | None = None
    """The baseline of a model without a cycle, which is part of the profile."""
    has_ageing: bool = False

    @staticmethod
    def from_model(
        model: RateModel, event_type_index: int, time_terms: RateTimeTerms | None
    ) -> CovariateEffects:
        indices = model.get_parameter_indices(event_type_index)
        is_time = np.isin(model.spec.free_columns[event_type_index], model.spec.time_columns)
        return CovariateEffects(
            spec=model.spec,
            event_type_index=event_type_index,
            row_beta=model.beta[indices[~is_time]],
            time_beta=model.beta[indices[is_time]],
            parameter_covariance=model.covariance[np.ix_(indices[~is_time], indices[~is_time])],
            time_terms=time_terms,
        )

    def compute_relative_risk(self, z: Array) -> Array:
        """Return exp(β'z) for unscaled row columns, relative to the baseline's own offset."""
        columns, index = self.spec.row_subset, self.event_type_index
        risk = np.exp(
            self.row_beta @ columns.scale_free_columns(index, z) - self.spec.offset_centre
        )
        return np.asarray(np.where(columns.mark_zero_event_rows(index, z), 0, risk))

    def compute_risk(self, rows: EventTypeData | PredictionRows) -> Array:
        return np.asarray(self.compute_relative_risk(rows.z) * np.exp(rows.offset))

    def build_profile_keys(self, rows: EventTypeData | PredictionRows) -> Array:
        if self.time_terms is None:
            return np.zeros(len(rows.start), np.intp)
        return self.time_terms.compute_keys(rows.time_key, rows.z)

    def compute_multipliers(self, cells: TimeCells) -> Array:
        """Return exp(γ'x) for the result of `RateSpec.scale_cells`."""
        return np.asarray(np.exp(self.time_beta @ cells.z) * cells.weight)

    def integrate_profiles(self, keys: Array, edges: Array) -> Array:
        if self.time_terms is None:
            return np.tile(np.diff(self._measure_time(edges, edges[0])), (len(keys), 1))
        cells = self.time_terms.build_cells(edges[0], edges[-1])
        multipliers = self.compute_multipliers(self.spec.scale_cells(self.event_type_index, cells))
        start = self._measure_time(cells.start, edges[0])
        # The last cell of a key gets a length of 0, which no difference within the key includes.
        cumulative = np.append(0, (multipliers[:-1] * np.diff(start).clip(0)).cumsum())
        cell = cells.locate_cells(keys.repeat(len(edges)), np.tile(edges, len(keys)), "right")
        cell = cell.reshape(len(keys), len(edges))
        within_cell = multipliers[cell] * (self._measure_time(edges, edges[0]) - start[cell])
        return np.asarray((np.diff(cumulative[cell]) + np.diff(within_cell)).clip(0))

    def average_ageing(self, start_age: Array, stop_age: Array) -> Array:
        return np.ones(len(start_age))

    def build_log_gradient(self, z: Array, start_age: Array, stop_age: Array) -> Array:
        return self.spec.row_subset.scale_free_columns(self.event_type_index, z)

    def split_exposure(
        self, data: EventTypeData, time_scale: TimeScale, risk: Array
    ) -> tuple[Array, Array, Array]:
        """Return intervals and their total risk relative to covariates 0, which replaces `risk`."""
        times, index = time_scale.compute_positions(data), self.event_type_index
        reference = self.spec.scale_reference_row(index)
        row_reference, time_reference = np.split(reference, [len(self.row_beta)])
        z = self.spec.row_subset.scale_free_columns(index, data.z) - row_reference[:, None]
        risk = data.weight * np.exp((self.row_beta @ z + data.offset).clip(-600, 600))
        risk *= ~self.spec.row_subset.mark_zero_event_rows(index, data.z)
        if self.time_terms is None or not len(risk):
            return times.start, times.stop, risk
        cells = self.spec.scale_cells(
            index, self.time_terms.build_cells(data.start.min(), data.stop.max())
        )
        cells = cells.convert_to_positions(time_scale.folding)
        parts = SpellParts.from_spells(
            cells, self.build_profile_keys(data), times.start, times.stop
        )
        multipliers = self.compute_multipliers(replace(cells, z=cells.z - time_reference[:, None]))
        return parts.start, parts.stop, parts.sum_by_part(risk).clip(0) * multipliers[parts.cell]

    def with_calendar_baseline(self, baseline: RateBaseline) -> CovariateEffects:
        return replace(self, calendar_baseline=baseline) if baseline.mean[-1] else self

    def _measure_time(self, ticks: Array, origin: Any) -> Array:
        if self.calendar_baseline is None:
            return np.asarray(ticks - origin, float)
        return self.calendar_baseline.evaluate(ticks)
