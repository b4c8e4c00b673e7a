"""Tests and simultaneous bands from normal multipliers on the clusters' contributions.

The multiplied contributions have a normal sum, which is drawn directly.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.joint_tests import JointCovariance
from polars_cyclic._inference.matrices import map_eigenvalues
from polars_cyclic._inference.tables import HypothesisTest

DRAW_COUNT = 9_999
_POOLING_DF = 8
"""The sandwich and its pooled form have equal weight at these degrees of freedom."""


@dataclass(frozen=True, kw_only=True, eq=False)
class QuadraticTest:
    """A test whose null distribution is Σ λ χ²(1), over an independent χ²(df) / df."""

    statistic: float
    eigenvalues: Array
    df: float
    variance: str

    @classmethod
    def from_covariance(
        cls, score: Array, measure: Array, covariance: JointCovariance, variance: str
    ) -> QuadraticTest:
        """Build the test of `|measure @ score|²`."""
        coloured, shocks, df = measure @ covariance.colouring, covariance.shocks, covariance.base_df
        metric = coloured.T @ coloured
        weight = _POOLING_DF / (_POOLING_DF + df) if covariance.is_sandwich else 1
        parts = (1 - weight) * covariance.base, weight * covariance.pooled_base
        null_covariance = coloured @ (sum(parts) + shocks.covariance) @ coloured.T
        eigenvalues = np.linalg.eigvalsh(null_covariance)[::-1][: covariance.size].clip(0)
        inverse_df = 0.0
        if (total := eigenvalues.sum()) > 0:
            # A sandwich's trace has `df` for each direction that it averages over.
            direction_counts = metric.trace() ** 2 / np.vdot(metric, metric), covariance.size
            inverse_df = np.vdot(metric, shocks.uncertainty) / total + sum(
                (np.vdot(metric, part) / total) ** 2 / (count * df)
                for part, count in zip(parts, direction_counts, strict=True)
            )
        return cls(
            statistic=float(((measure @ score) ** 2).sum()),
            eigenvalues=eigenvalues,
            df=float(1 / inverse_df) if inverse_df else math.inf,
            variance=variance,
        )

    def run(self, generator: np.random.Generator) -> HypothesisTest:
        if not self.eigenvalues.any():
            return HypothesisTest.without_result("multiplier")
        shape = len(self.eigenvalues), DRAW_COUNT
        draws = self.eigenvalues @ generator.standard_normal(shape) ** 2
        if math.isfinite(self.df):
            draws /= generator.gamma(self.df / 2, 2 / self.df, DRAW_COUNT)
        return HypothesisTest(
            method="multiplier",
            statistic=self.statistic,
            df=None,
            p_value=(1 + np.count_nonzero(draws >= self.statistic)) / (DRAW_COUNT + 1),
            denominator_df=self.df,
            variance=self.variance,
        )


def compute_band_factor(
    rows: Array, df: float, level: float, generator: np.random.Generator
) -> float:
    """Return the multiple of the standard errors that covers all points at once.

    `rows @ rows.T` is the covariance of the points.
    """
    unit_rows = divide_or_zero(rows, np.linalg.norm(rows, axis=1, keepdims=True))
    # The symmetric root does not depend on which factor `rows` is.
    root = map_eigenvalues(unit_rows @ unit_rows.T, lambda values: np.sqrt(values.clip(0)))
    largest = np.abs(root @ generator.standard_normal((len(root), DRAW_COUNT // 4))).max(axis=0)
    normal = float(np.quantile(largest, level))
    return normal if math.isinf(df) else float(special.stdtrit(df, special.ndtr(normal)))
