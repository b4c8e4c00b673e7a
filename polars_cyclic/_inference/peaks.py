"""The peak, trough and amplitude of a periodic curve."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.matrices import compute_quadratic_forms
from polars_cyclic._inference.tables import (
    ESTIMATE_COLUMNS,
    build_estimate_columns,
    compute_critical_value,
)
from polars_cyclic._time.phase_format import PhaseFormatter
from polars_cyclic._time.resolved_cycle import ResolvedCycle

type CurveFunction = Callable[[Array], tuple[Array, Array]]
"""From n phases in [0, 1] to the values (n,) and their gradients (n, p) in the estimates."""

_GRID_SIZE = 720
_DIFFERENCE_STEP = 1e-5


@dataclass(frozen=True, kw_only=True)
class PeakQuantity:
    """An estimate with its bounds, which are phases if `is_time`. NaN marks an unknown value."""

    name: str
    is_time: bool
    estimate: float = math.nan
    std_error: float = math.nan
    conf_low: float = math.nan
    conf_high: float = math.nan

    @staticmethod
    def from_phases(name: str, values: Iterable[float]) -> PeakQuantity:
        """Return a time from its values, in the order of `get_values`."""
        return PeakQuantity(
            name=name, is_time=True, **dict(zip(ESTIMATE_COLUMNS, values, strict=True))
        )

    def get_values(self) -> Array:
        return np.array([self.estimate, self.std_error, self.conf_low, self.conf_high], float)


UNKNOWN_PEAKS = (
    PeakQuantity(name="peak", is_time=True),
    PeakQuantity(name="trough", is_time=True),
    PeakQuantity(name="amplitude", is_time=False),
)


def find_peaks(
    curve: CurveFunction,
    covariance: Array,
    df: float,
    level: float,
    *,
    steps: int | None = None,
    get_limits: Callable[[Array], Array] = np.zeros_like,
) -> list[PeakQuantity]:
    """Return the peak, the trough, and the amplitude, which is half of their difference.

    With `steps`, the curve is constant on that many equal parts, and a time is a part's midpoint.
    `get_limits` gives NaN at unobserved phases, ±inf in steps where the curve is infinite, and 0
    elsewhere. An extreme of a smooth curve at the edge of the observed phases is unknown.
    """
    critical_value = float(compute_critical_value(level, df))
    grid_size = steps or max(_GRID_SIZE, 8 * min(len(covariance), 800))
    grid = (np.arange(grid_size) + 0.5) / grid_size
    limits = get_limits(grid)
    is_finite = limits == 0
    if not is_finite.any():
        return list(UNKNOWN_PEAKS)
    values, gradient = curve(grid[is_finite])
    if not (np.ptp(values) > 1e-13 * np.abs(values).max() or np.isinf(limits).any()):
        return [*UNKNOWN_PEAKS[:2], replace(UNKNOWN_PEAKS[2], estimate=0.0, conf_low=0.0)]
    times = []
    for name, sign in (("peak", 1), ("trough", -1)):
        signed_curve = _SignedCurve(
            curve=curve, sign=sign, covariance=covariance, get_limits=get_limits
        )
        index = np.flatnonzero(is_finite)[(sign * values).argmax()]
        if steps:
            numbers = _locate_extreme_step(signed_curve, grid, grid[index], df, level)
        elif is_finite.take([index - 1, index + 1], mode="wrap").all():
            phase, std_error = signed_curve.refine_maximum(grid[index], 1 / grid_size)
            bounds = signed_curve.compute_phase_interval(phase, std_error, grid, critical_value)
            numbers = phase, std_error, *bounds
        else:
            numbers = (math.nan,) * 4
        times.append(PeakQuantity.from_phases(name, numbers))
    if np.isinf(limits).any() or any(math.isnan(time.estimate) for time in times):
        return [*times, UNKNOWN_PEAKS[2]]
    extreme_values, extreme_gradients = curve(np.array([time.estimate for time in times]))
    amplitude = float(extreme_values[0] - extreme_values[1]) / 2
    std_error = float(
        _compute_std_errors((extreme_gradients[:1] - extreme_gradients[1:]) / 2, covariance)[0]
    )
    lower_multiplier = critical_value + _compute_amplitude_bias_bound(
        values, gradient, covariance, df, level
    )
    conf_low = max(amplitude - lower_multiplier * std_error, 0.0) if std_error > 0 else amplitude
    return [
        *times,
        PeakQuantity(
            name="amplitude",
            is_time=False,
            estimate=amplitude,
            std_error=std_error,
            conf_low=conf_low,
            conf_high=amplitude + critical_value * std_error,
        ),
    ]


def _locate_extreme_step(
    curve: _SignedCurve, midpoints: Array, best_phase: float, df: float, level: float
) -> tuple[float, float, float, float]:
    """Return the highest step's midpoint, NaN, and the arc of the steps that may be highest."""
    limits = curve.sign * curve.get_limits(midpoints)
    accepted_mask = is_infinite = limits == np.inf
    if not is_infinite.any():
        # Each step is compared with the best of the others: a one-sided Bonferroni bound.
        adjusted_level = max(1 - 2 * (1 - level) / max((limits == 0).sum() - 1, 1), level)
        differences = curve.standardize_differences(best_phase, midpoints)
        accepted_mask = (differences <= compute_critical_value(float(adjusted_level), df)) & (
            limits == 0
        )
    first, last = _find_covering_arc(midpoints, accepted_mask)
    if is_infinite.any():  # these steps tie: report the middle one
        tied = np.roll(midpoints, -first)[np.roll(is_infinite, -first)]
        best_phase = tied[len(tied) // 2]
    if accepted_mask.all():
        return best_phase, math.nan, 0, 1
    half_width = 0.5 / len(midpoints)
    return best_phase, math.nan, midpoints[first] - half_width, midpoints[last] + half_width


@dataclass(frozen=True, eq=False, kw_only=True)
class _SignedCurve:
    """A curve multiplied by `sign`, so that the extreme of interest is its maximum."""

    curve: CurveFunction
    sign: int
    covariance: Array
    get_limits: Callable[[Array], Array]

    def compute_slopes(self, phases: Array) -> tuple[Array, Array]:
        """Return the slopes and their standard errors."""
        values, gradient = self.curve(
            np.concatenate([phases + _DIFFERENCE_STEP, phases - _DIFFERENCE_STEP]) % 1
        )
        phase_count = len(phases)
        std_errors = _compute_std_errors(
            gradient[:phase_count] - gradient[phase_count:], self.covariance
        )
        return self.sign * (values[:phase_count] - values[phase_count:]) / (
            2 * _DIFFERENCE_STEP
        ), std_errors / (2 * _DIFFERENCE_STEP)

    def standardize_differences(self, peak_phase: float, phases: Array) -> Array:
        """Return how many standard errors each point lies below the one at `peak_phase`."""
        values, gradient = self.curve(np.append(peak_phase, phases))
        std_errors = _compute_std_errors(gradient[1:] - gradient[0], self.covariance)
        return np.asarray(self.sign * (values[0] - values[1:]) / np.maximum(std_errors, 1e-150))

    def refine_maximum(self, phase: float, max_step: float) -> tuple[float, float]:
        """Return the root of the slope near `phase`, and its delta-method standard error."""
        for _ in range(8):
            (before, slope, after), std_errors = self.compute_slopes(
                phase + np.array([-5, 0, 5]) * _DIFFERENCE_STEP
            )
            curvature = (before - after) / (10 * _DIFFERENCE_STEP)
            if not curvature > 0:
                return phase % 1, math.nan
            step = min(max(slope / curvature, -max_step), max_step)
            phase += step
            if abs(step) < 1e-8:
                break
        return round(phase, 10) % 1, std_errors[1] / curvature

    def compute_phase_interval(
        self, peak_phase: float, std_error: float, grid: Array, critical_value: float
    ) -> tuple[float, float]:
        """Return the shortest arc over the phases at which neither of two tests rejects a maximum.

        The tests are of a zero slope and of equality with the peak. Unlike the Wald interval, the
        arc has nominal coverage for weak or twin peaks. For one harmonic it is Fieller's interval.
        """
        if std_error < 1e-9:
            return peak_phase, peak_phase
        local_offsets = np.linspace(-2, 2, 81) * min(0.2, critical_value * std_error)
        phases = np.unique(np.append(grid, (peak_phase + local_offsets) % 1))
        slopes, std_errors = self.compute_slopes(phases)
        slope_statistic = slopes / np.maximum(std_errors, 1e-150)
        excess = (
            np.maximum(np.abs(slope_statistic), self.standardize_differences(peak_phase, phases))
            - critical_value
        )
        excess[self.get_limits(phases) != 0] = math.inf
        excess[np.abs(phases - peak_phase).argmin()] = -critical_value
        if (excess <= 0).all():
            return 0.0, 1.0

        def interpolate_bound(inside: int, direction: int) -> float:
            outside = (inside + direction) % len(phases)
            distance = direction * (phases[outside] - phases[inside]) % 1
            fraction = excess[inside] / (excess[inside] - excess[outside])
            return float(phases[inside] + direction * distance * fraction) % 1

        first, last = _find_covering_arc(phases, excess <= 0)
        return interpolate_bound(first, -1), interpolate_bound(last, 1)


def _find_covering_arc(phases: Array, accepted_mask: Array) -> tuple[int, int]:
    """Return the first and last index of the shortest arc that covers the accepted phases."""
    indices = np.flatnonzero(accepted_mask)
    gaps = np.diff(phases[indices], append=phases[indices[0]] + 1)
    gaps[(np.roll(indices, -1) - indices) % len(phases) == 1] = 0
    widest = int(gaps.round(12).argmax())
    return int(indices[(widest + 1) % len(indices)]), int(indices[widest])


def _compute_std_errors(gradient: Array, covariance: Array) -> Array:
    return np.asarray(np.sqrt(compute_quadratic_forms(gradient, covariance)))


def _compute_amplitude_bias_bound(
    values: Array, gradient: Array, covariance: Array, df: float, level: float
) -> float:
    """Return an upper bound on the amplitude's bias, in standard errors.

    The curve's standardised distance from a constant is a noncentral chi variable, which is biased
    upwards. The bound is infinite if a constant curve is not rejected.
    """
    scale = np.sqrt(covariance.diagonal().clip(0))
    eigenvalues, eigenvectors = np.linalg.eigh(divide_or_zero(covariance, np.outer(scale, scale)))
    noise_basis = ((gradient - gradient.mean(axis=0)) * scale) @ (
        eigenvectors * np.sqrt(eigenvalues.clip(0))
    )
    coordinates, _, rank, _ = np.linalg.lstsq(noise_basis, values - values.mean(), rcond=1e-6)
    distance, probability = float(np.linalg.norm(coordinates)), (1 + level) / 2
    if rank < 2:
        return 0.0
    denominator_df = max(df - rank + 1, 1)  # Hotelling's test of a flat curve, where df is finite
    if (
        math.isfinite(df)
        and special.fdtr(rank, denominator_df, distance**2 * denominator_df / (rank * df)) < level
    ):
        return math.inf
    if distance > 100:
        return float(rank - 1) / (2 * distance)
    if special.chdtr(rank, distance**2) <= probability:
        return math.inf
    noncentrality = math.sqrt(special.chndtrinc(distance**2, rank, probability))
    return max(distance - noncentrality - float(compute_critical_value(level)), 0.0)


def build_peaks_frame(quantities: Sequence[PeakQuantity], cycle: ResolvedCycle) -> pl.DataFrame:
    """Return a row per quantity. Times are in `unit`, from the start of the cycle.

    An interval that includes the start of the cycle has `conf_low` above `conf_high`.
    """
    formatter = PhaseFormatter(cycle)
    is_time = np.array([quantity.is_time for quantity in quantities], bool)
    numbers = np.array([quantity.get_values() for quantity in quantities], float).reshape(-1, 4).T
    phases = np.where(is_time, numbers, np.nan)
    unit, length = formatter.unit
    covers_cycle = pl.Series(phases[3] - phases[2] == 1)
    return pl.DataFrame(
        {
            "quantity": pl.Series([quantity.name for quantity in quantities], dtype=pl.String),
            **build_estimate_columns(*np.where(is_time, numbers * length, numbers)),
            "unit": pl.Series([unit if time else None for time in is_time], dtype=pl.String),
            "gap": formatter.to_gaps(phases[0]),
            "when": formatter.format_phases(phases[0]),
            "when_low": formatter.format_phases(phases[2]).set(covers_cycle, "any time"),
            "when_high": formatter.format_phases(phases[3]).set(covers_cycle, "any time"),
        }
    )
