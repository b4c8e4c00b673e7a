"""The baselines, each as exp(θu) for a scaled age u, and their integrals in closed form.

u is the log age for a power law and the age for a log-linear rate. It is 0 at the maximum age.
"""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._models.intensity.intervals import IntervalIntegrals

type BaselineKind = Literal["constant", "power_law", "log_linear"]

# Below this |slope x width|, the closed-form moments cancel and their Taylor series are used.
_SERIES_THRESHOLD = 0.05


@dataclass(frozen=True, kw_only=True)
class ParametricBaseline:
    baseline_kind: BaselineKind
    max_age: float
    """The maximum observed age, in ticks."""
    scale: float
    """The length of one unit of u: in log age for a power law, and otherwise in ticks."""
    is_virtual: bool = False
    """Whether the ages are virtual ages under imperfect repair, and so not whole ticks."""

    @classmethod
    def from_age_range(cls, baseline_kind: BaselineKind, min_age: float, max_age: float) -> Self:
        scale = max_age - min_age
        if baseline_kind == "power_law":
            scale = math.log(max_age / max(min_age, max_age / math.e))
        return cls(baseline_kind=baseline_kind, max_age=max_age, scale=scale)

    @property
    def slope_count(self) -> int:
        """The number of parameters besides the level: 0 or 1."""
        return int(self.baseline_kind != "constant")

    @property
    def is_power_law(self) -> bool:
        return self.baseline_kind == "power_law"

    def scale_age(self, age: Array) -> Array:
        if not self.is_power_law:
            return np.asarray((age - self.max_age) / self.scale)
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(age / self.max_age) / self.scale)

    def compute_max_cell_width(self, age: Array) -> Array | float:
        """Return the width from each age over which the mesh's polynomials match the baseline."""
        if self.is_power_law:
            return age
        return self.scale / 8 if self.slope_count else math.inf

    def build_age_intervals(self, age: Array, length: Array) -> AgeIntervals:
        """Return the intervals (age, age + length] on the scale of u."""
        end, width = age + length, length
        if self.is_power_law:
            is_empty = length <= 0
            with np.errstate(divide="ignore", over="ignore"):
                width = np.log1p(length / np.where(is_empty, 1, age))
            end = np.where(is_empty, self.max_age, end)
        return AgeIntervals(baseline=self, upper=self.scale_age(end), width=width / self.scale)


@dataclass(frozen=True, eq=False, kw_only=True)
class AgeIntervals:
    """Intervals (upper - width, upper] of u, on which the integrand is an exponential.

    Under a power law, an interval from age 0 has an infinite width.
    """

    baseline: ParametricBaseline
    upper: Array
    width: Array

    def select_rows(self, rows: Array) -> AgeIntervals:
        upper, width = self.upper.take(rows), self.width.take(rows)
        return AgeIntervals(baseline=self.baseline, upper=upper, width=width)

    def compute_integral(self, coefficients: Array) -> Array:
        baseline, slope = self.baseline, self._compute_slope(coefficients)
        with np.errstate(over="ignore", invalid="ignore"):
            integral = np.exp(slope * self.upper) * -np.expm1(-slope * self.width) / slope
        jacobian = baseline.scale * (baseline.max_age if baseline.is_power_law else 1)
        return np.asarray(integral * jacobian)

    def compute_moments(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the mean and variance of u on each interval: those of a truncated exponential."""
        slope = self._compute_slope(coefficients)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            x = np.clip(slope * self.width, -300, 300)
            ratio = x / np.expm1(x)
            distance_from_upper = (1 - ratio) / slope
            variance = (1 - ratio * (ratio + x)) / slope**2
            if (is_small := np.abs(x) < _SERIES_THRESHOLD).any():
                square = x * x
                series = 1 / 2 - x * (1 / 12 - square * (1 / 720 - square / 30240))
                distance_from_upper = np.where(is_small, self.width * series, distance_from_upper)
                series = 1 / 12 - square * (1 / 240 - square / 6048)
                variance = np.where(is_small, self.width**2 * series, variance)
        return self.upper - distance_from_upper, variance

    def integrate(self, coefficients: Array) -> IntervalIntegrals:
        integral, batch_size = self.compute_integral(coefficients), len(coefficients)
        if not self.baseline.slope_count:
            return IntervalIntegrals(
                integral=integral,
                compute_mean=lambda: np.zeros((batch_size, 0, len(self.upper))),
                sum_second_moments=lambda _: np.zeros((batch_size, 0, 0)),
            )
        mean, variance = self.compute_moments(coefficients)

        def sum_second_moments(multiplier: Array) -> Array:
            total = (multiplier * integral * (mean**2 + variance)).sum(axis=1)
            return np.asarray(total[:, None, None])

        return IntervalIntegrals(
            integral=integral,
            compute_mean=lambda: mean[:, None],
            sum_second_moments=sum_second_moments,
        )

    def invert_integral(self, coefficients: Array, tail_fraction: Array) -> Array:
        """Return the age above which `tail_fraction` of each interval's integral lies."""
        slope, baseline = self._compute_slope(coefficients[None])[0], self.baseline
        u = self.upper + np.log1p(tail_fraction * np.expm1(-slope * self.width)) / slope
        if baseline.is_power_law:
            return np.asarray(baseline.max_age * np.exp(u * baseline.scale))
        return np.asarray(baseline.max_age + u * baseline.scale)

    def _compute_slope(self, coefficients: Array) -> Array:
        """Return the log integrand's slope in u, (B, 1). A power law's includes d age / du."""
        has_slope = self.baseline.slope_count
        slope = coefficients[:, :1] if has_slope else np.zeros((len(coefficients), 1))
        if self.baseline.is_power_law:
            slope = slope + self.baseline.scale
        return np.where(slope == 0, 1e-100, slope)
