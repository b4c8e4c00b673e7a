"""Expected events and rates for prediction rows, with their gradients in the parameters."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._data.history_spec import TimeBound
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._errors import DataError, build_row_error
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.observed_phases import (
    require_observed_intervals,
    require_observed_times,
)
from polars_cyclic._models.intensity.spec import IntensitySpec
from polars_cyclic._models.predictor import ExpectedCounts, Windows
from polars_cyclic._time.resolved_cycle import ResolvedCycle

_MAX_MEAN = 1e100


def build_prediction_intervals(model: IntensityModel, rows: PredictionRows) -> TimeIntervals:
    intervals = TimeIntervals.from_ticks(rows.start, rows.stop, rows.origin, rows.time_key)
    require_valid_ages(model.spec, intervals)
    return intervals


def require_valid_ages(spec: IntensitySpec, intervals: TimeIntervals) -> None:
    if spec.baseline.slope_count and (is_before_origin := intervals.age < 0).any():
        invalid = intervals.select_rows(np.flatnonzero(is_before_origin))
        to_times = spec.time_terms.axis.to_times
        table = pl.DataFrame({"start": to_times(invalid.start), "origin": to_times(invalid.origin)})
        hint = "a window must not start before its subject's origin: give start= a column"
        raise build_row_error("negative ages in the frame", table, hint)


def compute_expected_counts(
    model: IntensityModel,
    event_type_index: int,
    intervals: TimeIntervals,
    groups: Array,
    z: Array,
    risk: Array,
) -> tuple[Array, sparse.csr_array]:
    """Return `risk` times each interval's integral, and its gradient."""
    spec, mesh = model.spec, None
    rows = np.flatnonzero((risk > 0) & (intervals.length > 0) & spec.has_events[event_type_index])
    if len(rows):
        require_observed_intervals(spec, event_type_index, intervals, z, rows)
        mesh = spec.build_mesh(intervals.start[rows].min(), intervals.stop[rows].max())
    width = spec.constant_column_count + spec.baseline.slope_count + spec.time_terms.column_count
    mean, columns = np.zeros(len(risk)), np.zeros((len(risk), width))
    column_parameters = np.zeros(columns.shape, np.intp)
    for batch_rows, indices in spec.iter_batches(event_type_index, groups, rows, mesh):
        with np.errstate(over="ignore", invalid="ignore"):
            rule = spec.build_rule(mesh, intervals.select_rows(batch_rows))
            integrals = rule.integrate(model.split_coefficients(indices)[1][None])
            mean[batch_rows] = risk[batch_rows] * integrals.integral[0]
            constant_columns = spec.build_constant_columns(z[:, batch_rows])
            columns[batch_rows] = np.vstack([constant_columns, integrals.mean[0]]).T
        column_parameters[batch_rows] = indices
    return mean, _build_gradient(model, mean, columns, column_parameters)


def compute_rates(
    model: IntensityModel, event_type_index: int, rows: PredictionRows
) -> tuple[Array, sparse.csr_array]:
    """Return the rate per tick at each row's time, and its gradient."""
    spec, intervals = model.spec, build_prediction_intervals(model, rows)
    groups = spec.compute_curve_groups(rows.z)
    with np.errstate(over="ignore"):
        risk = model.compute_risk(event_type_index, rows.z) * np.exp(rows.offset)
    if spec.time_terms.axis.time_kind == "date":
        return compute_expected_counts(model, event_type_index, intervals, groups, rows.z, risk)
    if spec.baseline.is_power_law and (intervals.age == 0).any():
        raise DataError("a power law's rate at age 0 is 0 or infinite", "give `at` a later time")
    require_observed_times(spec, event_type_index, intervals, rows.z, np.flatnonzero(risk))
    u = [spec.baseline.scale_age(intervals.age)] * spec.baseline.slope_count
    time_columns = np.vstack(
        [*u, spec.time_terms.build_event_columns(rows.stop, intervals.time_key)]
    )
    columns = np.vstack([spec.build_constant_columns(rows.z), time_columns]).T
    mean, column_parameters = np.zeros(len(risk)), np.zeros(columns.shape, np.intp)
    for batch_rows, indices in spec.iter_batches(
        event_type_index, groups, np.flatnonzero(risk), None
    ):
        log_factor = model.split_coefficients(indices)[1] @ time_columns[:, batch_rows]
        with np.errstate(over="ignore"):
            mean[batch_rows] = risk[batch_rows] * np.exp(log_factor)
        column_parameters[batch_rows] = indices
    return mean, _build_gradient(model, mean, columns, column_parameters)


def _build_gradient(
    model: IntensityModel, mean: Array, columns: Array, parameter_indices: Array
) -> sparse.csr_array:
    """Build the gradient from rows by local columns, and the parameter index of each entry."""
    if not (mean < _MAX_MEAN).all():
        raise DataError(
            "the fitted rate overflows at these times or covariates",
            "check that they have the units of the fitted data",
        )
    values = (columns * (parameter_indices >= 0) * mean[:, None]).ravel()
    pointer = np.arange(len(mean) + 1) * columns.shape[1]
    shape = (len(mean), model.spec.parameter_count)
    return sparse.csr_array((values, parameter_indices.clip(0).ravel(), pointer), shape)


@dataclass(eq=False, kw_only=True)
class IntensityPredictor:
    """The `Predictor` of one event type."""

    model: IntensityModel
    event_type_index: int
    overdispersion: CycleOverdispersion
    resolved_cycle: ResolvedCycle | None
    origin: TimeBound | None
    max_df: float

    def compute_df(self, gradient: sparse.csr_array, mean: Array, variance: Array) -> Array:
        return self.model.compute_df(gradient, variance, self.max_df)

    def compute_risk(self, rows: PredictionRows) -> Array:
        if not self.model.spec.has_events[self.event_type_index]:
            return np.ones(len(rows.start))
        return self.model.compute_risk(self.event_type_index, rows.z)

    def build_context(self, rows: PredictionRows) -> Array:
        intervals = build_prediction_intervals(self.model, rows)
        groups = self.model.spec.compute_curve_groups(rows.z)
        return np.vstack([intervals.origin, intervals.time_key, groups])

    def predict_mean(self, windows: Windows) -> ExpectedCounts:
        model, origin, indices = self.model, windows.context[0], windows.context[1:].astype(np.intp)
        intervals = TimeIntervals.from_ticks(windows.start, windows.stop, origin, indices[0])
        mean, gradient = compute_expected_counts(
            model, self.event_type_index, intervals, indices[1:], windows.z, windows.risk
        )
        per_event = np.where(intervals.length > 0, np.nan, 0)
        if not model.spec.has_events[self.event_type_index]:
            exposure = model.exposure[self.event_type_index]
            per_event = divide_or_zero(windows.risk * intervals.length, exposure)
            per_event += 0 if exposure else np.nan
        return ExpectedCounts(mean=mean, gradient=gradient, per_event=per_event)

    def compute_variance(self, gradient: sparse.csr_array) -> Array:
        return self.model.compute_variance(gradient)
