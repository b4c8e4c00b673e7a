"""The profile likelihood of a frailty variance, tabulated so that it gives any interval."""

import math
from dataclasses import dataclass

import numpy as np
lazy from scipy import interpolate

from polars_cyclic._arrays import Array
from polars_cyclic._models.frailty.likelihood import FrailtyLikelihood, FrailtySolution

# In units of the deviance's square root, which is near a standard normal.
_ROOT_STEP, _MAX_ROOT = 0.5, 4.0
_MAX_LOG_STEP, _MAX_VARIANCE = 0.4, 1e6
_REFIT_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False, kw_only=True)
class VarianceProfile:
    shift: float
    positions: Array
    """Increasing values of log(θ + `shift`)."""
    deviances: Array
    """Twice the loss of log-likelihood, over the design effect."""
    slopes: Array

    @staticmethod
    def from_solution(
        likelihood: FrailtyLikelihood, best: FrailtySolution, index: int, design_effect: float
    ) -> VarianceProfile:
        """Refit at fixed variances of event type `index`, outwards from the estimate."""
        shift, rows = best.totals[index].shift, []
        for sign in (-1, 1):
            current, drift = best, 0.0
            while True:
                variance, totals = current.variances[index], current.totals[index]
                deviance = max(2 * (best.value - current.value) / design_effect, 0)
                slope = (
                    -2
                    * totals.evaluate_likelihood(variance)[1]
                    * (variance + shift)
                    / design_effect
                )
                if sign < 0 or current is not best:
                    rows.append((math.log(variance + shift), deviance, slope))
                is_at_limit = variance > _MAX_VARIANCE if sign > 0 else variance == 0
                if deviance > _MAX_ROOT**2 or is_at_limit:
                    break
                information = totals.compute_information(variance).sum() / design_effect
                gain = (math.sqrt(deviance) + _ROOT_STEP) ** 2 - deviance
                root = math.sqrt(slope**2 + 4 * gain * information * (variance + shift) ** 2)
                step = sign * min(2 * gain / (abs(slope) + root), _MAX_LOG_STEP)
                fixed = {index: max((variance + shift) * math.exp(step) - shift, 0)}
                previous, start = current.parameters, current.parameters + drift * step
                current = likelihood.maximise(start, current.variances, fixed, _REFIT_TOLERANCE)
                drift = (current.parameters - previous) / step
        positions, deviances, slopes = np.array(sorted(rows)).T
        return VarianceProfile(shift=shift, positions=positions, deviances=deviances, slopes=slopes)

    def compute_bounds(self, critical_value: float) -> tuple[float, float]:
        """Return the variances at which the deviance's square root is `critical_value`."""
        positions, roots = self.positions, np.sqrt(self.deviances)
        spline = interpolate.CubicHermiteSpline(positions, self.deviances, self.slopes)
        crossings, centre = (
            spline.solve(critical_value**2, extrapolate=False),
            positions[roots.argmin()],
        )
        bounds = []
        for end, side, limit in (
            (0, crossings < centre, -np.inf),
            (-1, crossings > centre, np.inf),
        ):
            if roots[end] >= critical_value:
                bounds.append(crossings[side][end])
            elif roots[end] > _MAX_ROOT:  # a level above 99.99%: the root is nearly linear
                excess = 2 * roots[end] * (critical_value - roots[end])
                bounds.append(positions[end] + excess / self.slopes[end])
            else:
                bounds.append(limit)
        low, high = (np.exp(bounds) - self.shift).clip(0)
        return float(low), float(high)
