"""A forecast whose rate is multiplied by the probability that the subject is in service.

A window is cut into parts over which that probability falls little. Within a part, the rate is
taken as constant.
"""

from copy import replace
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._arrays import (
    Array,
    cumsum_within_runs,
    divide_or_zero,
    expand_counts,
    sum_by_index,
)
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._data.subject_ids import find_ids
from polars_cyclic._data.windows import TickShifts
from polars_cyclic._models.predictor import Windows
from polars_cyclic._prediction.forecast_sums import StateForecast
from polars_cyclic._prediction.moments import MOMENT_COLUMNS, build_bound_columns
from polars_cyclic._prediction.terminal_hazard import TerminalHazard
from polars_cyclic._prediction.window_sums import MEAN, RowWindows, WindowSums

# The last rows of `Windows.context`: the last tick at which the subject is known to be in
# service, whether that was its terminal event, and its log hazard in steps, for merging windows.
_LAST_TICK, _IS_TERMINAL, _HAZARD_STEP = range(-3, 0)
_LOG_HAZARD_STEP = 0.01
_MAX_PART_PROBABILITY = 0.02
_MAX_LOG_HAZARD = 300


@dataclass(frozen=True, kw_only=True, eq=False)
class SurvivalForecast:
    """`WindowSums.additive` gains rows: the variance from the time of the terminal event, and the
    mean's error from each independent error of the hazard."""

    survivors: StateForecast
    hazard: TerminalHazard

    def build_windows(
        self, rows: PredictionRows, ids: pl.Series | None, shifts: TickShifts
    ) -> RowWindows:
        result, exits = self.survivors.build_windows(rows, ids, shifts), self.survivors.state.exits
        last_tick, is_terminal = rows.start.copy(), np.zeros(len(rows.start), bool)
        if exits is not None and ids is not None:
            indices = find_ids(exits["id"], ids)
            known, is_known = exits[indices[indices >= 0]], indices >= 0
            last_tick[is_known], is_terminal[is_known] = known["stop"], known["is_terminal"]
        steps = np.rint(self._compute_log_hazard(rows.z) / _LOG_HAZARD_STEP).astype(np.int64)
        context = np.vstack([result.windows.context, last_tick, is_terminal, steps])
        return replace(result, windows=result.windows._replace(context=context))

    def validate_windows(self, windows: Windows) -> None:
        self.survivors.validate_windows(_remove_survival_context(windows))

    def sum_windows(self, windows: Windows, square_weights: Array) -> WindowSums:
        last_tick = windows.context[_LAST_TICK].astype(windows.start.dtype)
        known_until = last_tick.clip(windows.start, windows.stop)
        stop = np.where(windows.context[_IS_TERMINAL], known_until, windows.stop)
        windows = _remove_survival_context(windows)._replace(stop=stop)
        fraction, relative_variance, slope = self._integrate_survival(
            windows, square_weights, last_tick, known_until
        )
        sums = self.survivors.sum_windows(
            windows._replace(risk=windows.risk * fraction.clip(1e-100)), square_weights
        )
        mean = sums.additive[MEAN]
        variance = mean**2 * relative_variance * square_weights[:2].sum(axis=0)
        errors = self.hazard.error_factor @ self.hazard.build_columns(windows.z) * (mean * slope)
        return replace(sums, additive=np.vstack([sums.additive, variance, errors]))

    def compute_bounds(self, sums: WindowSums, level: float) -> dict[str, pl.Series]:
        return build_bound_columns(self.compute_moments(sums, level), level)

    def compute_moments(self, sums: WindowSums, level: float) -> dict[str, pl.Series]:
        own, added = np.split(sums.additive, [-1 - len(self.hazard.coefficients)])
        moments = self.survivors.compute_moments(replace(sums, additive=own), level)
        *_, mean_own, _, count_own = MOMENT_COLUMNS
        error_variance = (added[1:] ** 2).sum(axis=0)
        moments[mean_own] += pl.Series(error_variance)
        moments[count_own] += pl.Series(error_variance + added[0])
        return moments

    def _compute_log_hazard(self, z: Array) -> Array:
        log_hazard = self.hazard.coefficients @ self.hazard.build_columns(z)
        return np.asarray(log_hazard.clip(-_MAX_LOG_HAZARD, _MAX_LOG_HAZARD))

    def _integrate_survival(
        self, windows: Windows, square_weights: Array, last_tick: Array, known_until: Array
    ) -> tuple[Array, Array, Array]:
        """Describe the fraction of each window's mean that precedes the terminal event.

        Return its mean, its relative variance, and the mean's elasticity in the hazard.
        """
        hazard, length = np.exp(self._compute_log_hazard(windows.z)), windows.stop - known_until
        probability = -np.expm1(-hazard * length)
        counts = np.ceil(probability / _MAX_PART_PROBABILITY).astype(np.intp)
        # Part 0 is the time before `known_until`. The others have equal probabilities.
        rows, part = expand_counts(counts + 1)
        hazard, is_first, parts = hazard[rows], part == 0, windows.select_rows(rows)
        shares = (divide_or_zero(probability, counts)[rows] * part).clip(0, 1 - 1e-15)
        offsets = np.minimum(-np.log1p(-shares) / hazard, length[rows]).astype(length.dtype)
        stop = np.where(part == counts[rows], parts.stop, known_until[rows] + offsets)
        start = np.where(is_first, parts.start, np.roll(stop, 1))
        parts = parts._replace(start=start, stop=stop)
        means = self.survivors.sum_windows(parts, square_weights[:, rows]).additive[MEAN]
        means = divide_or_zero(means, sum_by_index(rows, means, len(counts))[rows])
        before, within = (
            hazard * (start - last_tick[rows]).clip(0),
            hazard * (stop - start) * ~is_first,
        )
        # Over a part, the means of the survival, and of the survival times the elapsed fraction.
        survival, x = np.exp(-before) * special.exprel(-within), np.maximum(within, 1e-30)
        moment = np.exp(-before) * special.gammainc(2, x) / x**2
        earlier = cumsum_within_runs(means, is_first) - means
        terms = (
            survival,
            2 * (earlier * survival + means * moment),
            before * survival + within * moment,
        )
        fraction, square, slope = sum_by_index(rows, np.array(terms) * means, len(counts))
        relative_variance = (divide_or_zero(square, fraction**2) - 1).clip(0)
        return fraction, relative_variance, divide_or_zero(slope, fraction)


def _remove_survival_context(windows: Windows) -> Windows:
    return windows._replace(context=windows.context[:_LAST_TICK])
