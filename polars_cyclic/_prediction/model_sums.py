"""`method="model"`: the fitted mean function for new subjects, Su and Lin's equation (9)."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._data.windows import TickShifts
from polars_cyclic._errors import FitError
from polars_cyclic._inference.overdispersion import CycleTrend, compute_count_bounds
from polars_cyclic._inference.tables import (
    add_prediction_bounds,
    compute_critical_value,
    compute_log_interval,
    to_float_series,
)
from polars_cyclic._models.predictor import Predictor, Windows
from polars_cyclic._prediction.moments import MOMENT_COLUMNS
from polars_cyclic._prediction.window_sums import (
    MEAN,
    SQUARES,
    RowWindows,
    WindowSums,
    repeat_shifts,
    split_windows,
)
from polars_cyclic._time.folding import find_cycle_edges

# Further rows of `WindowSums.additive`: `ExpectedCounts.per_event`, and the mean times its
# distance in time from the centre of the drift.
_PER_EVENT, _LEVER = range(2, 4)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Variances:
    """Each squared half-width has its own degrees of freedom, and they add."""

    of_mean: Array
    mean_width: Array
    frailty_width: Array
    shock_width: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelForecast:
    predictor: Predictor
    drift: CycleTrend | None

    def build_windows(
        self, rows: PredictionRows, ids: pl.Series | None, shifts: TickShifts
    ) -> RowWindows:
        windows = Windows(
            start=rows.start,
            stop=rows.stop,
            risk=self.predictor.compute_risk(rows) * np.exp(rows.offset),
            z=rows.z,
            context=self.predictor.build_context(rows),
            shifts=repeat_shifts(shifts, len(rows.start)),
        )
        return RowWindows(windows=windows, square_weights=np.ones((1, len(rows.start))))

    def validate_windows(self, windows: Windows) -> None:
        """Do nothing: the predictor validates the windows that it integrates."""

    def sum_windows(self, windows: Windows, square_weights: Array) -> WindowSums:
        predictor, drift, size = self.predictor, self.drift, len(windows.start)
        rows, parts, lever = None, windows, np.zeros(size)
        if drift is not None and predictor.resolved_cycle is not None and size:
            edges = find_cycle_edges(
                predictor.resolved_cycle, windows.start.min(), windows.stop.max()
            )
            rows, cycle, parts = split_windows(windows, edges)
            lever = edges[cycle] + predictor.overdispersion.cycle_length / 2 - drift.centre
            parts = parts._replace(
                risk=parts.risk * np.exp(np.minimum(drift.level + drift.slope * lever, 200))
            )
        mean, gradient, per_event, gradient_basis = predictor.predict_mean(parts)
        is_empty = parts.stop <= parts.start
        sums = WindowSums(
            additive=np.array([mean, mean, np.where(mean > 0, 0, per_event), mean * lever]),
            first=np.where(is_empty, np.inf, parts.start),
            last=np.where(is_empty, -np.inf, parts.stop),
            gradient=gradient,
            gradient_basis=gradient_basis,
        )
        sums = sums if rows is None else sums.sum_by_group(rows, size)
        sums.additive[SQUARES] = sums.additive[MEAN] ** 2 * square_weights[0]
        return sums

    def compute_bounds(self, sums: WindowSums, level: float) -> dict[str, pl.Series]:
        mean, variances = sums.additive[MEAN], self._compute_variances(sums, level)
        critical_value = np.sqrt(divide_or_zero(variances.mean_width, variances.of_mean))
        columns = compute_log_interval(mean, np.sqrt(variances.of_mean), critical_value)
        width = variances.mean_width + variances.frailty_width + variances.shock_width
        low, high = compute_count_bounds(mean, width / compute_critical_value(level) ** 2, level)
        if (is_zero := mean == 0).any():
            # Without events: the exact Poisson bound, and the geometric count that it allows.
            per_event, log_tail = sums.additive[_PER_EVENT], math.log((1 - level) / 2)
            conf_high = np.where(is_zero, -log_tail * per_event, columns["conf_high"].to_numpy())
            columns["conf_high"], per_event = to_float_series(conf_high), per_event[is_zero]
            allowed = np.ceil(log_tail / -np.log1p(divide_or_zero(1, per_event) + 1e-300)) - 1
            high[is_zero] = np.where(per_event > 0, allowed, per_event)
        return add_prediction_bounds(columns, low, high)

    def compute_moments(self, sums: WindowSums, level: float) -> dict[str, pl.Series]:
        mean, variances = sums.additive[MEAN], self._compute_variances(sums, level)
        scale = compute_critical_value(level) ** -2.0
        moments = (
            mean,
            variances.mean_width * scale,
            np.where(np.isnan(sums.additive[_PER_EVENT]), np.nan, 0),
            (variances.mean_width + variances.shock_width) * scale,
            mean + variances.frailty_width * scale,
        )
        return {
            name: pl.Series(values) for name, values in zip(MOMENT_COLUMNS, moments, strict=True)
        }

    def _compute_variances(self, sums: WindowSums, level: float) -> _Variances:
        overdispersion, drift = self.predictor.overdispersion, self.drift
        mean, squares, _, lever = sums.additive
        gradient, basis = sums.gradient, sums.gradient_basis
        gradient = gradient if basis is None else gradient @ basis
        variance = np.maximum(self.predictor.compute_variance(gradient), 0)
        df = self.predictor.compute_df(gradient, mean, variance)
        student = compute_critical_value(level, df)
        width = student**2 * variance
        if drift is not None:
            variance = variance + (lever * drift.slope_std_error) ** 2
            width += (compute_critical_value(level, drift.df) * lever * drift.slope_std_error) ** 2
        duration = np.maximum(sums.last - sums.first, 0)
        return _Variances(
            of_mean=variance,
            mean_width=width,
            frailty_width=student**2 * overdispersion.frailty * squares,
            shock_width=mean**2 * overdispersion.compute_shock_variance(duration, level, drift),
        )


def require_drift(predictor: Predictor) -> CycleTrend | None:
    if not predictor.overdispersion.observed.any():
        return None
    drift = None if predictor.resolved_cycle is None else predictor.overdispersion.fit_trend()
    if drift is None:
        raise FitError("drift=True needs three or more past cycles with events", "leave it out")
    return drift
