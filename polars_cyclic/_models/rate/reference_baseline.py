"""One event type's baseline, band and smoothed rate at covariates 0 and reference levels."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks, sort_unique
from polars_cyclic._errors import ArgumentError, FitError
from polars_cyclic._inference.multiplier_tests import compute_band_factor
from polars_cyclic._inference.peaks import UNKNOWN_PEAKS, PeakQuantity, find_peaks
from polars_cyclic._inference.tables import (
    compute_critical_value,
    compute_log_interval,
    to_float_series,
)
from polars_cyclic._models.predictor import ExpectedCounts
from polars_cyclic._models.rate.compressed_covariance import CompressedCovariance
from polars_cyclic._models.rate.grid_covariance import GridCovariance
from polars_cyclic._models.rate.predictor import RateForecaster
from polars_cyclic._models.rate.smooth import MAX_BINS, KernelSmoother, RateBins
from polars_cyclic._time.axis import parse_time_literal
from polars_cyclic._time.cycle import convert_span_to_ticks

_BAND_POINTS = 96
_DF_POINTS = 24


@dataclass(frozen=True, kw_only=True)
class ReferenceBaseline:
    forecaster: RateForecaster
    influence: Callable[[], GridCovariance]
    jump_variances: Array | None = None
    """`RateFitCache.variances`, if they are more accurate than the covariance: once loaded."""

    @cached_property
    def _fixed_df(self) -> float:
        """The degrees of freedom of every result, if the forecaster has no `uncertainty`."""
        gradient, one = sparse.csr_array(self.scaled_zero[None]), np.ones(1)
        return float(np.max(self.forecaster.compute_df(gradient, one, one)))

    def compute_df(self, gradient: sparse.csr_array, variances: Array) -> Array:
        if (uncertainty := self.forecaster.uncertainty) is None:
            return np.asarray(self._fixed_df)
        return uncertainty.compute_df(gradient, self.forecaster.baseline.mean, variances)

    def compute_jump_df(self, variances: Array) -> Array:
        """Return the degrees of freedom at each jump, from its variance without `risk`."""
        mean = self.forecaster.baseline.mean
        values = sparse.eye_array(len(mean) - 1, len(mean), k=1)
        coefficients = sparse.csr_array(np.outer(mean[1:], self.scaled_zero))
        return self.compute_df(sparse.hstack([coefficients, values], "csr"), variances)

    @cached_property
    def scaled_zero(self) -> Array:
        return self.forecaster.model.spec.scale_reference_row(self.forecaster.event_type_index)

    @cached_property
    def risk(self) -> float:
        """The factor from the centre of the covariates to 0."""
        model, event_type_index = self.forecaster.model, self.forecaster.event_type_index
        parameters = model.spec.parameters
        reference_row = parameters.build_reference_row(event_type_index)
        if parameters.mark_zero_event_rows(event_type_index, reference_row)[0]:
            return 0.0
        linear = (
            float(model.split_coefficients()[event_type_index][0] @ self.scaled_zero)
            - model.spec.offset_centre
        )
        if abs(linear) > 300:
            raise FitError(
                "covariates of 0 lie so far from the data that the baseline there is out of range",
                "subtract a typical value from each covariate, or use predict()",
            )
        return math.exp(linear)

    def parse_positions(self, at: Iterable[Any]) -> Array:
        """Convert gaps, or without a cycle times, to the positions of `RateBaseline.gaps`."""
        axis, cycle = self.forecaster.axis, self.forecaster.resolved_cycle
        if cycle is None:
            return np.array(
                [axis.convert_literal(value, "at", after=True) for value in at],
                self.forecaster.baseline.gaps.dtype,
            )
        ticks = []
        for value in at:
            gap = (
                convert_span_to_ticks(value, axis, "at")
                if isinstance(value, str)
                else parse_time_literal(value, "at").item()
            )
            if isinstance(gap, timedelta) and axis.time_kind != "number":
                gap = gap // timedelta(microseconds=1) * axis.ticks_per_day // 86_400_000_000
            elif not isinstance(gap, float) or not (
                isinstance(value, str) or axis.time_kind in ("number", "date")
            ):
                expected_type = "numbers" if axis.time_kind == "number" else "timedeltas"
                raise ArgumentError(
                    f"`at` takes gaps since the cycle began, as {expected_type}: {value!r}"
                )
            if not 0 <= gap * cycle.steps_per_tick < 2**62:
                raise ArgumentError(f"`at` takes gaps within a cycle, not {value!r}")
            ticks.append(round(gap * cycle.steps_per_tick))
        return np.array(ticks, np.int64)

    def build_labels(self, positions: Array) -> dict[str, pl.Series]:
        axis, cycle = self.forecaster.axis, self.forecaster.resolved_cycle
        if cycle is None:
            return {"time": axis.to_times(positions - 1 if axis.is_calendar else positions)}
        return {
            "gap": axis.to_gaps(
                positions / cycle.steps_per_tick if axis.time_kind == "number" else positions
            )
        }

    def integrate_from_start(self, positions: Array) -> ExpectedCounts:
        """Return the baseline's increment from the start of the cycle, or of the history."""
        forecaster, ones = self.forecaster, np.ones(len(positions))
        unobserved_ranges = forecaster.baseline.unobserved_ranges
        if forecaster.resolved_cycle is None:
            # Unobserved ranges within the span add 0 to (6); only later times are refused.
            self.forecaster.require_observed(
                [
                    (np.maximum(positions, unobserved_ranges[-1, 0]), ones),
                    (unobserved_ranges[-1, :1], -ones),
                ]
            )
            start = np.minimum(unobserved_ranges[0, 1], positions)
        else:
            start = np.zeros_like(positions)
            self.forecaster.require_observed([(positions, ones), (start, -ones)])
        return self._integrate_between(start, positions)

    def _integrate_between(self, start: Array, stop: Array) -> ExpectedCounts:
        ones = np.ones(len(stop))
        return self.forecaster.integrate_baseline(
            [(stop, ones), (start, -ones)], ones * self.risk, self.scaled_zero[:, None] * ones
        )

    def estimate_cumulative(self, positions: Array, level: float) -> dict[str, pl.Series]:
        mean, gradient, per_event, _ = self.integrate_from_start(positions)
        variances = self.forecaster.compute_variance(gradient)
        if self.jump_variances is not None:
            baseline = self.forecaster.baseline
            index = baseline.gaps.searchsorted(positions, "right")
            is_at_jump = np.isclose(mean, baseline.mean[index] * self.risk, rtol=1e-12, atol=0)
            variances = np.where(is_at_jump, self.jump_variances[index] * self.risk**2, variances)
        critical_value = compute_critical_value(level, self.compute_df(gradient, variances))
        columns = compute_log_interval(mean, np.sqrt(variances), critical_value)
        zero_event_bound = -math.log((1 - level) / 2) * per_event
        return columns | {
            "conf_high": to_float_series(
                np.where(mean > 0, columns["conf_high"].to_numpy(), zero_event_bound)
            )
        }

    def compute_band(
        self, estimate: Array, error: Array, level: float, rng: np.random.Generator
    ) -> dict[str, pl.Series]:
        """Return a simultaneous confidence band.

        The first few events are too few for the log scale. The baseline is non-decreasing, so
        the band up to them runs from 0 to its first upper bound.
        """
        baseline = self.forecaster.baseline
        if not len(baseline.gaps) or not baseline.mean[-1] or not self.risk:
            return {
                "band_low": to_float_series(estimate * np.nan),
                "band_high": to_float_series(estimate * np.nan),
            }
        events = np.maximum.accumulate(divide_or_zero(baseline.mean**2, baseline.poisson_variance))
        first = max(min(int(events.searchsorted(max(5, 0.02 * events[-1]))), len(events) - 1), 1)
        values = sort_unique(
            np.geomspace(first, len(events) - 1, _BAND_POINTS).round().astype(np.intp)
        )
        ends = baseline.gaps[values - 1]
        mean, gradient, *_ = self._integrate_between(
            np.minimum(baseline.unobserved_ranges[0, 1], ends), ends
        )
        rows = self.influence().compute_rows(gradient, baseline.poisson_variance)
        df = float(1 / np.mean(1 / self.compute_df(gradient, np.vecdot(rows, rows)).clip(1, 1e18)))
        if self.forecaster.uncertainty is not None:
            factor = compute_band_factor(rows, df, level, rng)
        else:
            max_df = self.forecaster.max_df
            factor = compute_band_factor(rows, max_df, level, rng)
            factor *= float(
                compute_critical_value(level, df) / compute_critical_value(level, max_df)
            )
        _, _, low, high = (
            column.to_numpy() for column in compute_log_interval(estimate, error, factor).values()
        )
        early = estimate < mean[0] * (1 - 1e-9)
        first_upper_bound = mean[0] * math.exp(min(factor * np.linalg.norm(rows[0]) / mean[0], 700))
        return {
            "band_low": to_float_series(np.where(early, 0, low)),
            "band_high": to_float_series(np.where(early, first_upper_bound, high)),
        }

    def build_smoother(self, bandwidth: float | None) -> KernelSmoother | None:
        """Return the smoother of the rate, per day on a calendar; None without events."""
        if not self.forecaster.baseline.mean[-1] or not self.risk:
            return None
        bins, rows, poisson_variance, _ = self._binned_rates
        if bandwidth is None:
            dispersion = max(self.compute_bin_dispersion(), 1)
            uncertainty = self.forecaster.uncertainty
            autocovariance = uncertainty.shock_autocovariance if uncertainty else None
            bandwidth = bins.select_bandwidth(poisson_variance * dispersion, autocovariance)
        return KernelSmoother(bins, rows, bandwidth)

    def compute_bin_dispersion(self) -> float:
        """Return the variance of differences between adjacent bins, over its Poisson value.

        Such differences show bursts of events, and not the clusters' own levels.
        """
        if isinstance(influence := self.influence(), CompressedCovariance):
            return influence.bin_dispersion
        if self.forecaster.resolved_cycle is None or not self.forecaster.baseline.mean[-1]:
            return 1.0
        _, rows, poisson_variance, _ = self._binned_rates
        poisson_total = (poisson_variance[1:] + poisson_variance[:-1]).sum()
        return float(divide_or_zero((np.diff(rows, axis=0) ** 2).sum(), poisson_total))

    @cached_property
    def _cycle_length(self) -> int:
        """The position that has phase 1."""
        baseline, cycle = self.forecaster.baseline, self.forecaster.resolved_cycle
        assert cycle is not None
        length: int = round(cycle.gap_length * cycle.steps_per_tick)
        if cycle.listed_renewals is None:
            return length
        return max(int(baseline.unobserved_ranges[-1, 0]), length)

    def _compute_limits(self, phases: Array) -> Array:
        """Return NaN at each phase at which nobody was at risk, and 0 at the others."""
        ranges, length = self.forecaster.baseline.unobserved_ranges, self._cycle_length
        position = np.floor(phases * length + 1e-6).astype(np.int64)
        # A calendar time stands for the tick that it starts. A number has two adjacent steps.
        ends = position[None] + np.arange(self.forecaster.axis.is_calendar, 2)[:, None]
        ends = (ends - 1) % length + 1
        is_unobserved = ends <= ranges[ranges[:, 0].searchsorted(ends) - 1, 1]
        return np.asarray(np.where(is_unobserved.all(axis=0), np.nan, 0))

    @cached_property
    def _binned_rates(self) -> tuple[RateBins, Array, Array, sparse.csr_array]:
        """The bins, and their rates' rows of influence, Poisson variances and gradients."""
        baseline, cycle = self.forecaster.baseline, self.forecaster.resolved_cycle
        assert cycle is not None
        length = self._cycle_length
        edges = sort_unique(np.rint(np.linspace(0, length, MAX_BINS + 1)).astype(np.int64))
        # Each bin's width, less its unobserved part.
        unobserved_length = np.clip(
            edges,
            baseline.unobserved_ranges[:, :1].clip(0),
            baseline.unobserved_ranges[:, 1:].clip(0, length),
        ).sum(axis=0)
        width = np.diff(edges - unobserved_length) / (
            cycle.steps_per_tick * cycle.axis.ticks_per_day
        )
        increments, gradient, *_ = self._integrate_between(edges[:-1], edges[1:])
        exposure = np.where(width > 0, np.diff(baseline.interpolate_exposure(edges)), 0)
        # A date stands for its whole day, and has the phase of the day's start.
        middle = (edges[:-1] + edges[1:] - (cycle.axis.time_kind == "date")) / (2 * length)
        bins = RateBins(phases=middle, rates=divide_or_zero(increments, width), exposure=exposure)
        rows = self.influence().compute_rows(
            gradient, baseline.poisson_variance, for_smoothing=True
        )
        poisson_variance = np.diff(
            baseline.compute_weights(edges).evaluate(baseline.poisson_variance)
        )
        poisson_variance *= divide_or_zero(self.risk, width) ** 2
        gradient = sparse.diags_array(divide_or_zero(1.0, width)) @ gradient
        return bins, divide_or_zero(rows, width[:, None]), poisson_variance, gradient.tocsr()

    def _compute_curve_df(self, weights: Array) -> Array:
        """Return the degrees of freedom of the sums `weights @` the bins' rates."""
        _, rows, _, gradient = self._binned_rates
        influence = weights @ rows
        return self.compute_df(
            sparse.csr_array(weights) @ gradient, np.vecdot(influence, influence)
        )

    def estimate_curve(
        self, phases: Array, bandwidth: float | None, level: float
    ) -> dict[str, pl.Series]:
        smoother, limits = self.build_smoother(bandwidth), self._compute_limits(phases)
        if smoother is None:
            missing = np.full(len(phases), np.nan)
            return compute_log_interval(limits, missing, 1) | {
                "bandwidth": to_float_series(missing)
            }
        parts = [smoother(phases[chunk]) for chunk in iter_chunks(max(len(phases), 1), 10_000)]
        rate = np.concatenate([values for values, _ in parts])
        error = np.concatenate([np.linalg.norm(gradient, axis=1) for _, gradient in parts])
        widths = to_float_series(np.full(len(rate), smoother.bandwidth))
        grid = np.arange(_DF_POINTS) / _DF_POINTS
        weights = self._binned_rates[0].compute_weights(grid, smoother.bandwidth)
        inverse_df = np.broadcast_to(1 / self._compute_curve_df(weights), grid.shape)
        df = 1 / np.interp(phases, grid, inverse_df, period=1).clip(1e-18)
        critical_value = compute_critical_value(level, df)
        return compute_log_interval(rate + limits, error + limits, critical_value) | {
            "bandwidth": widths
        }

    def estimate_peaks(self, bandwidth: float | None, level: float) -> list[PeakQuantity]:
        smoother = self.build_smoother(bandwidth)
        if smoother is None:
            return list(UNKNOWN_PEAKS)
        locate = partial(find_peaks, level=level, get_limits=self._compute_limits)
        if self.forecaster.uncertainty is None:
            dfs = self.forecaster.max_df, self._fixed_df
            peaks = {df: locate(smoother, smoother.covariance, df) for df in set(dfs)}
            return [*peaks[dfs[0]][:2], peaks[dfs[1]][2]]
        # The times do not depend on the level, so they come from the curve over its mean.
        bins, grid = self._binned_rates[0], np.arange(_DF_POINTS) / _DF_POINTS
        weights, (rates, gradients) = bins.compute_weights(grid, smoother.bandwidth), smoother(grid)
        level_gradient = gradients.sum(axis=0) / rates.sum()
        shape_weights = weights - np.outer(rates / rates.sum(), weights.sum(axis=0))
        shape_df = float(1 / np.mean(1 / self._compute_curve_df(shape_weights).clip(1, 1e18)))

        def evaluate_shape(phases: Array) -> tuple[Array, Array]:
            values, gradient = smoother(phases)
            return values, gradient - np.outer(values, level_gradient)

        range_weights = weights[[rates.argmax()]] - weights[[rates.argmin()]]
        amplitude_df = float(self._compute_curve_df(range_weights).min())
        peak, trough, _ = locate(evaluate_shape, smoother.covariance, shape_df)
        return [peak, trough, locate(smoother, smoother.covariance, amplitude_df)[2]]
