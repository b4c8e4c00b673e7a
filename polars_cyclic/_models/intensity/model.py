"""An intensity model with its estimates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import TimeBound
from polars_cyclic._data.time_covariates import TimeCovariates
from polars_cyclic._inference.uncertainty import CovarianceUncertainty
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.spec import IntensitySpec, select_local_coefficients


@dataclass(frozen=True, eq=False, kw_only=True)
class IntensityModel:
    spec: IntensitySpec
    estimate: Array
    """The scaled parameters."""
    covariance: Array
    unit: float
    """The unit of reported ages and rates, in ticks."""
    origin: TimeBound | None
    exposure: Array
    """The total exposure of each event type, in ticks."""
    uncertainty: CovarianceUncertainty | None = None
    """Of `covariance`; None under an explicit `variance`."""

    @property
    def required_origin(self) -> TimeBound | None:
        """The origin that prediction rows must supply."""
        return self.origin if self.spec.baseline.slope_count else None

    def replace_time_covariates(self, covariates: TimeCovariates | None) -> Self:
        """Return this model on another table, which was read with the fitted encoding."""
        time_terms = replace(self.spec.time_terms, covariates=covariates)
        return replace(self, spec=replace(self.spec, time_terms=time_terms))

    def split_coefficients(self, parameter_indices: Array) -> tuple[Array, Array]:
        """Return the coefficients of the constant local columns, and of the time-varying ones."""
        coefficients = select_local_coefficients(self.estimate, parameter_indices)
        constant_count = self.spec.constant_column_count
        return coefficients[:constant_count], coefficients[constant_count:]

    def compute_risk(self, event_type_index: int, z: Array) -> Array:
        """Return each row's factor from its unscaled columns `z`; 0 for a level without events."""
        spec = self.spec
        if not spec.has_events[event_type_index]:
            return np.zeros(z.shape[1])
        first_groups = np.zeros(len(spec.time_terms.bases), np.intp)
        indices = spec.get_parameter_indices(event_type_index, first_groups)
        risk = np.exp(self.split_coefficients(indices)[0] @ spec.build_constant_columns(z))
        return np.asarray(np.where(spec.has_zero_rate(event_type_index, z), 0, risk))

    def iter_curve_batches(
        self, event_type_index: int, groups: Array, rows: Array, mesh: Mesh | None
    ) -> Iterator[tuple[Array, Array]]:
        """Yield batches of `rows` that share their curves, with the time-varying coefficients."""
        for batch_rows, indices in self.spec.iter_batches(event_type_index, groups, rows, mesh):
            yield batch_rows, self.split_coefficients(indices)[1]

    def integrate_time_effects(
        self, event_type_index: int, groups: Array, intervals: TimeIntervals, mesh: Mesh | None
    ) -> Array:
        """Return the integral of the baseline times the time terms over each interval."""
        integral = np.zeros(len(intervals.start))
        all_rows = np.arange(len(integral) * self.spec.has_events[event_type_index])
        for rows, coefficients in self.iter_curve_batches(event_type_index, groups, all_rows, mesh):
            rule = self.spec.build_rule(mesh, intervals.select_rows(rows))
            integral[rows] = rule.compute_integral(coefficients[None])[0]
        return integral

    def compute_df(self, gradient: Any, variances: Array, max_df: float) -> Array:
        """Return the degrees of freedom of the `variances` of dense or sparse gradients."""
        if self.uncertainty is None or self.uncertainty.is_constant:
            return np.asarray(max_df)
        rows = gradient.toarray() if sparse.issparse(gradient) else gradient
        return self.uncertainty.compute_df(rows, variances)

    def compute_variance(self, gradient: Any) -> Array:
        """Return delta-method variances, from dense or sparse gradients (rows by parameters)."""
        return np.asarray((gradient * (gradient @ self.covariance)).sum(axis=1)).clip(0)
