"""Tests of several contrasts at once, when their covariance has few degrees of freedom.

Hotelling's T² inverts the sandwich, which needs many more clusters than contrasts. Rao and Scott's
statistic only scales the model-based one by the sandwich's trace. The test moves continuously
from the first to the second as the contrasts approach the clusters in number.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.common_shocks import ShockCovariance
from polars_cyclic._inference.matrices import compute_smooth_step
from polars_cyclic._inference.tables import HypothesisTest, build_f_test

_RAO_SCOTT_LIMITS = (0.1, 0.4)
"""The ratio of (contrasts - 1) to degrees of freedom over which Rao and Scott's takes over."""


@dataclass(frozen=True, kw_only=True, eq=False)
class JointCovariance:
    """The covariance of q estimates, in coordinates where the model-based one is the identity."""

    whitening: Array
    """(q, estimates). Directions without model-based variance are left out."""
    colouring: Array
    """(estimates, q): the right inverse of `whitening`."""
    base: Array
    """The part that is not from shocks."""
    base_df: float
    is_sandwich: bool
    """Whether `base` is a sum over clusters. Otherwise only its scale is an estimate."""
    shocks: ShockCovariance

    @classmethod
    def from_matrices(
        cls,
        base: Array,
        model_covariance: Array,
        shocks: ShockCovariance | None,
        *,
        base_df: float,
        is_sandwich: bool,
        scale: Array | None = None,
    ) -> JointCovariance:
        """`scale` is each estimate's size, against which rounding error is judged."""
        scale = np.sqrt(model_covariance.diagonal().clip(0)) if scale is None else scale
        eigenvalues, axes = np.linalg.eigh(divide_or_zero(model_covariance, np.outer(scale, scale)))
        is_kept = eigenvalues > 1e-13 * max(eigenvalues.max(initial=0), 1e3)
        axes, roots = axes[:, is_kept], np.sqrt(eigenvalues[is_kept])
        whitening, zeros = divide_or_zero((axes / roots).T, scale), np.zeros(base.shape)
        shocks = shocks or ShockCovariance(covariance=zeros, uncertainty=zeros, weight=0)
        return cls(
            whitening=whitening,
            colouring=axes * roots * scale[:, None],
            base=whitening @ base @ whitening.T,
            base_df=base_df,
            is_sandwich=is_sandwich,
            shocks=shocks.transform(whitening),
        )

    @property
    def size(self) -> int:
        return len(self.base)

    @cached_property
    def rao_scott_weight(self) -> float:
        ratio = (self.size - 1) / self.base_df
        return float(compute_smooth_step(ratio, _RAO_SCOTT_LIMITS)) if self.is_sandwich else 0.0

    @cached_property
    def pooled_base(self) -> Array:
        """The model-based covariance, scaled to the trace of `base`."""
        return np.asarray(np.eye(self.size) * self.base.trace() / self.size)

    def run_wald_test(self, estimates: Array, method: str = "wald") -> HypothesisTest:
        """Test that the true values of `estimates` are 0."""
        if not self.size:
            return HypothesisTest.without_result(method)
        effects, weight = self.whitening @ estimates, self.rao_scott_weight
        if not weight:
            return self._run_hotelling_test(effects, method)
        ratio, df, p_value = self._compute_rao_scott_test(effects)
        if weight < 1:
            hotelling = self._run_hotelling_test(effects, method)
            df = 1 / (weight / df + (1 - weight) / hotelling.denominator_df)
            p_value = p_value**weight * hotelling.p_value ** (1 - weight)
        # Report the F statistic that has this p-value on the reported degrees of freedom.
        if quantile := special.betaincinv(df / 2, self.size / 2, p_value):
            ratio = df / self.size * (1 / quantile - 1)
        return build_f_test(method, ratio, self.size, df)._replace(p_value=p_value)

    def _run_hotelling_test(self, effects: Array, method: str) -> HypothesisTest:
        inverse = np.linalg.pinv(self.base + self.shocks.covariance, hermitian=True)
        base_share = np.vdot(inverse, self.base) / self.size
        base_inverse_df = base_share**2 / self.base_df
        retained = 1 - self.is_sandwich * (self.size - 1) * base_inverse_df
        inverse_df = base_inverse_df / retained
        inverse_df += np.vdot(inverse, self.shocks.uncertainty) / self.size
        statistic = effects @ inverse @ effects / self.size * retained
        return build_f_test(
            method, statistic, self.size, 1 / inverse_df if inverse_df else math.inf
        )

    def _compute_rao_scott_test(self, effects: Array) -> tuple[float, float, float]:
        """Return the statistic, its denominator's degrees of freedom and its p-value."""
        size, df = self.size, self.base_df
        inverse = np.linalg.pinv(self.pooled_base + self.shocks.covariance, hermitian=True)
        base, shocks = inverse @ self.base, inverse @ self.shocks.covariance
        trace = base.trace() + shocks.trace()
        if not trace > 0:
            return math.nan, df, math.nan
        # The second-order correction, from the unbiased estimate of a Wishart's tr(Σ²).
        squares = base.trace() ** 2 / size
        if df > 1.5:
            sample_squares = np.vdot(base, base.T) - base.trace() ** 2 / df
            squares = max(squares, sample_squares * df**2 / ((df + 2) * (df - 1)))
        squares += np.vdot(2 * base + shocks, shocks.T)
        effective_size = min(max(trace**2 / squares, 1), size)
        ratio = effects @ inverse @ effects / trace
        inverse_df = (base.trace() / trace) ** 2 / (effective_size * df)
        inverse_df += np.vdot(inverse, self.shocks.uncertainty) / size
        return ratio, 1 / inverse_df, float(special.fdtrc(effective_size, 1 / inverse_df, ratio))
