"""The reported coefficients of a fit, with their covariance, degrees of freedom and Wald tests."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array
from polars_cyclic._errors import FitError
from polars_cyclic._inference.covariance import CovarianceEstimate, VarianceMethod
from polars_cyclic._inference.joint_tests import JointCovariance
from polars_cyclic._inference.matrices import compute_quadratic_forms
from polars_cyclic._inference.tables import HypothesisTest, build_chi_squared_test, build_f_test
from polars_cyclic._inference.uncertainty import CovarianceUncertainty, format_variance_name


@dataclass(frozen=True, kw_only=True, eq=False)
class CoefficientEstimates:
    event_type_indices: tuple[int | None, ...]
    """None for a coefficient that the event types share."""
    names: tuple[str, ...]
    terms: tuple[str, ...]
    """The name of the term that each coefficient belongs to."""
    values: Array
    estimable: Array
    covariance: Array
    model_covariance: Array
    """The inverse information, times `dispersion`."""
    method: VarianceMethod
    is_automatic: bool
    cluster_count: int
    dispersion: float = 1.0
    effective_cluster_count: float = math.inf
    """Kish's effective number of clusters. Only models from version 1 files have one."""
    uncertainty: CovarianceUncertainty | None = None
    """None under an explicit `variance`, where all contrasts have the same degrees of freedom."""

    @classmethod
    def from_covariance(cls, estimate: CovarianceEstimate, report: Array, **fields: Any) -> Self:
        """Build the estimates of `report @ parameters`. `fields` are those not about variance."""
        fields.setdefault("dispersion", estimate.dispersion)
        model_covariance = report @ estimate.inverse_information @ report.T * estimate.dispersion
        return cls(
            covariance=report @ estimate.covariance @ report.T,
            model_covariance=model_covariance,
            method=estimate.method,
            is_automatic=estimate.is_automatic,
            uncertainty=estimate.report_uncertainty(report),
            **fields,
        )

    @property
    def df(self) -> float:
        """The most degrees of freedom that any contrast has. `compute_df` gives each its own."""
        if self.uncertainty is not None:
            return self.uncertainty.max_df
        return self.cluster_count - 1 if self.method == "jackknife" else math.inf

    @property
    def variance_name(self) -> str:
        shocks = self.uncertainty.shocks if self.uncertainty else None
        return format_variance_name(self.method, shocks)

    def compute_df(self, contrasts: Array, variances: Array | None = None) -> Array:
        """Return the degrees of freedom of each row of `contrasts`, or one value for them all."""
        if self.uncertainty is None or self.uncertainty.is_constant:
            return np.asarray(self.df)
        if variances is None:
            variances = compute_quadratic_forms(contrasts, self.covariance)
        return self.uncertainty.compute_df(contrasts, variances)

    def compute_coefficient_df(self) -> Array:
        identity = np.eye(len(self.values))
        return np.broadcast_to(self.compute_df(identity, self.covariance.diagonal()), len(identity))

    def run_wald_test(self, contrasts: Array) -> HypothesisTest:
        """Test that `contrasts @ values` is zero. The rows must be linearly independent."""
        if not len(contrasts):
            raise FitError("none of these coefficients can be estimated, so none can be tested")
        effects = contrasts @ self.values
        if self.uncertainty is None:
            return self._run_fixed_df_test(contrasts, effects)
        shocks = self.uncertainty.shocks and self.uncertainty.shocks.transform(contrasts)
        covariance = contrasts @ self.covariance @ contrasts.T
        inverse_df = self.uncertainty.compute_base_inverse_df(contrasts).mean()
        test = JointCovariance.from_matrices(
            covariance - shocks.covariance if shocks else covariance,
            contrasts @ self.model_covariance @ contrasts.T,
            shocks,
            base_df=1 / inverse_df if inverse_df else math.inf,
            is_sandwich=self.method != "model",
        ).run_wald_test(effects)
        return test._replace(variance=self.variance_name)

    def run_boundary_wald_test(
        self, contrasts: Array, boundary_ratio: float, boundary_count: int
    ) -> HypothesisTest:
        """Test `contrasts` together with `boundary_count` infinite coefficients.

        Those have no Wald statistic. Their likelihood ratio, over the design effect, is added to
        the χ² value with the p-value of the contrasts.
        """
        variances, model_variances = (
            matrix.diagonal()[self.estimable] for matrix in (self.covariance, self.model_covariance)
        )
        design_effect = max(np.mean(variances / model_variances), 1.0) if len(variances) else 1.0
        statistic = boundary_ratio / (design_effect * self.dispersion)
        if len(contrasts):
            p_value = max(self.run_wald_test(contrasts).p_value, 1e-300)
            statistic += special.chdtri(len(contrasts), p_value)
        test = build_chi_squared_test("wald", statistic, len(contrasts) + boundary_count)
        return test._replace(variance=self.variance_name)

    def _run_fixed_df_test(self, contrasts: Array, effects: Array) -> HypothesisTest:
        size, method = len(contrasts), self.method
        df = self.cluster_count - 1.0 if method == "jackknife" else math.inf
        if method != "model" and self.cluster_count <= size:
            if not self.is_automatic:
                raise FitError(
                    f"variance={method!r} cannot test {size} coefficients with "
                    f"{self.cluster_count} clusters",
                    'test fewer coefficients at once, or fit with variance="auto"',
                )
            method, df = "model", math.inf  # the default of version 1
        covariance = self.model_covariance if method == "model" else self.covariance
        covariance = contrasts @ covariance @ contrasts.T
        scale = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
        inverse = np.linalg.pinv(covariance / np.outer(scale, scale), rcond=1e-15, hermitian=True)
        statistic = float(effects / scale @ inverse @ (effects / scale)) / size
        if method == "jackknife":
            df = df if size == 1 else min(df, max(self.effective_cluster_count, size))
            statistic, df = statistic * (df - size + 1) / df, df - size + 1
        return build_f_test("wald", statistic, size, df)._replace(variance=method)
