"""`method="forecast"`: covariates × seasonal shape × current level × subject effect."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._data.subject_ids import find_ids
from polars_cyclic._data.windows import TickShifts
from polars_cyclic._errors import DataError
from polars_cyclic._inference.matrices import compute_quadratic_forms
from polars_cyclic._models.base_rate import BaseRate
from polars_cyclic._models.predictor import Windows
from polars_cyclic._prediction.exposure import ExposureGrid, GridWindows
from polars_cyclic._prediction.gaussian_process import compute_averaging_factor
from polars_cyclic._prediction.level import Level
from polars_cyclic._prediction.moments import MOMENT_COLUMNS, build_bound_columns
from polars_cyclic._prediction.shape import evaluate_shape
from polars_cyclic._prediction.state import CountNoise, ForecastState
from polars_cyclic._prediction.window_sums import RowWindows, WindowSums, repeat_shifts

# Rows of `Windows.context`.
_PROFILE_KEY, _PANEL_INDEX, _ORIGIN = range(3)
# Rows appended to `Windows.z`: the long-run over the current multiplier, and the share of a
# coefficient's error that the subject's own history has not corrected.
_FAR_RATIO, _UNCORRECTED = -2, -1
# Rows of `WindowSums.additive` after the mean and the squares; the gradient's rows follow.
_ROW_SQUARES, _SUBJECT_VARIANCE, _COUNT_VARIANCE, _UNKNOWN, _GRADIENT = range(2, 7)
# The variances hold the square of the integral times a risk, which must stay finite.
_MAX_INTEGRAL = 1e50


@dataclass(frozen=True, kw_only=True, eq=False)
class StateForecast:
    """One event type's forecast from its state."""

    base_rate: BaseRate
    state: ForecastState
    level: Level
    noise: CountNoise
    require_observed: Callable[[Windows], None] | None
    """The model's check of windows; None if it would pass any."""
    _multipliers: dict[tuple[int, int], tuple[Array, Array]] = field(default_factory=dict)

    def build_windows(
        self, rows: PredictionRows, ids: pl.Series | None, shifts: TickShifts
    ) -> RowWindows:
        subjects, size = self.state.subjects, len(rows.start)
        prior_variance = self.state.prior.total_variance
        effect, far_ratio = np.full(size, np.nan), np.ones(size)
        variances, panel_index = np.full((2, size), prior_variance), np.zeros(size, np.intp)
        if subjects is not None and ids is not None:
            indices, posterior = find_ids(subjects.ids, ids), subjects.posterior
            known = np.flatnonzero(indices >= 0)
            indices = indices[known]
            effect[known] = posterior.multiplier[indices]
            far_ratio[known] = np.exp(-posterior.drifting[indices])
            variances[0, known] = posterior.relative_variance[indices]
            variances[1, known] = (
                posterior.permanent_variance[indices] + self.state.prior.drift_variance
            )
            panel_index = find_ids(subjects.panel_ids, ids) + 1
        uncorrected = np.ones(size)
        if prior_variance and not self.base_rate.has_ageing:
            uncorrected = np.minimum(variances[1] / prior_variance, 1)
        origin = np.zeros_like(rows.start) if rows.origin is None else rows.origin
        windows = Windows(
            start=rows.start,
            stop=rows.stop,
            risk=self.base_rate.compute_risk(rows) * np.nan_to_num(effect, nan=1),
            z=np.vstack([rows.z, far_ratio, uncorrected]),
            context=np.vstack([self.base_rate.build_profile_keys(rows), panel_index, origin]),
            shifts=repeat_shifts(shifts, size),
        )
        return RowWindows(
            windows=windows,
            square_weights=np.vstack([np.ones(size), variances]),
            subject_effect=effect,
        )

    def validate_windows(self, windows: Windows) -> None:
        if self.require_observed is not None:
            self.require_observed(windows)

    def sum_windows(self, windows: Windows, square_weights: Array) -> WindowSums:
        state, prior = self.state, self.state.prior
        start, stop = (state.grid.to_positions(ticks) for ticks in (windows.start, windows.stop))
        first_bin = math.floor(start.min()) if len(start) else 0
        bin_count = max(math.ceil(stop.max(initial=first_bin)) - first_bin, 1)
        _limits.FORECAST_BINS.check_count(
            bin_count, "forecast a shorter span, or use method='model'"
        )
        exposure_grid = ExposureGrid(
            base_rate=self.base_rate, grid=state.grid, first_bin=first_bin, bin_count=bin_count
        )
        grid_windows = GridWindows(
            start=start - first_bin,
            stop=stop - first_bin,
            profile_key=windows.context[_PROFILE_KEY].astype(np.intp),
            origin=windows.context[_ORIGIN],
        )
        panel_index = windows.context[_PANEL_INDEX].astype(np.intp)
        multipliers, decay = self._get_multipliers(exposure_grid)
        series = panel_index if len(multipliers) > 1 else None
        integral = exposure_grid.integrate_windows(grid_windows, multipliers, series)
        if not (integral < _MAX_INTEGRAL).all():
            raise DataError(
                "the fitted rate overflows in the forecast window",
                "check that start= and stop= are in the unit of the fit's times",
            )
        first, last = (state.to_block_times(ends - state.first_bin) for ends in (start, stop))
        variance_now, variance_far = square_weights[1:]
        mean, subject_variance = windows.risk * integral, variance_now
        if prior.drift_variance:
            recent = exposure_grid.integrate_windows(grid_windows, multipliers * decay, series)
            mean = windows.risk * (recent + (integral - recent).clip(0) * windows.z[_FAR_RATIO])
            forgotten = 1 - divide_or_zero(recent, integral) ** 2
            averaged = 1 - compute_averaging_factor((last - first - 1).clip(0) / prior.drift_memory)
            growth = (
                variance_far - variance_now - prior.drift_variance * averaged * square_weights[0]
            )
            subject_variance = np.maximum(variance_now + forgotten * growth, 0)
        horizon = np.abs(first + 0.45 * (last - first))
        subject_variance = subject_variance + prior.walk_variance * horizon * square_weights[0]
        linear, quadratic = self.noise.own.compute_coefficients(last - first)
        squares = mean**2 * square_weights[0]
        panel_ratios = (
            np.ones((2, 0)) if state.subjects is None else state.subjects.panel_variance_ratios
        )
        count_ratio, effect_ratio = np.hstack([np.ones((2, 1)), panel_ratios])[:, panel_index]
        count_variance = (linear * mean + quadratic * squares) * count_ratio
        gradient = self.base_rate.build_log_gradient(
            windows.z[:_FAR_RATIO], *exposure_grid.compute_ages(grid_windows)
        )
        gradient = (gradient - state.gradient_centre[:, None]) * (mean * windows.z[_UNCORRECTED])
        unknown = np.where((windows.risk == 0) & (stop > start), np.nan, 0)
        return WindowSums(
            additive=np.vstack(
                [
                    mean,
                    squares,
                    squares,
                    mean**2 * subject_variance * effect_ratio,
                    count_variance,
                    unknown,
                    gradient,
                ]
            ),
            first=np.where(mean > 0, first, np.inf),
            last=np.where(mean > 0, last, -np.inf),
        )

    def compute_bounds(self, sums: WindowSums, level: float) -> dict[str, pl.Series]:
        return build_bound_columns(self.compute_moments(sums, level), level)

    def compute_moments(self, sums: WindowSums, level: float) -> dict[str, pl.Series]:
        mean, squares, row_squares, subject_variance, count_variance, unknown = sums.additive[
            :_GRADIENT
        ]
        gradient = sums.additive[_GRADIENT:]
        first, last = (np.where(mean > 0, ends, 0) for ends in (sums.first, sums.last))
        level_variance, shock_variance = self.level.compute_variances(first, last)
        shock_variance += self.noise.common.compute_coefficients(last - first)[1]
        # Rows of one subject share its multiplier, which `squares` allows for.
        mean_own = subject_variance * divide_or_zero(squares, row_squares)
        mean_own += compute_quadratic_forms(gradient.T, self.base_rate.parameter_covariance)
        mean_common = mean**2 * level_variance
        moments = (
            mean,
            mean_common,
            mean_own + unknown,
            mean_common + mean**2 * shock_variance,
            mean_own + count_variance,
        )
        return {
            name: pl.Series(values) for name, values in zip(MOMENT_COLUMNS, moments, strict=True)
        }

    def _get_multipliers(self, exposure_grid: ExposureGrid) -> tuple[Array, Array]:
        """Return level × shape by bin, for others and each panel subject, and the drift's decay."""
        state, bins = self.state, exposure_grid.bins
        key = exposure_grid.first_bin, exposure_grid.bin_count
        if key not in self._multipliers:
            times = state.to_block_times(bins - state.first_bin + 0.5)
            level = self.level.evaluate_mean(times) * self.noise.mean_multiplier
            multipliers = level * evaluate_shape(state.shape, state.grid, bins)
            if state.subjects is not None and state.subjects.panel_shape:
                own = evaluate_shape(state.subjects.panel_shape, state.grid, bins)
                multipliers = np.vstack([multipliers, multipliers * own])
            self._multipliers.clear()
            self._multipliers[key] = multipliers, np.exp(-np.abs(times) / state.prior.drift_memory)
        return self._multipliers[key]
