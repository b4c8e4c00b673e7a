"""The score test for a cycle of any shape, with the number of harmonics chosen by BIC."""

import math
from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, sort_unique
from polars_cyclic._inference.common_shocks import (
    MIN_CYCLES,
    ResidualSeries,
    estimate_shock_covariance,
)
from polars_cyclic._inference.joint_tests import JointCovariance
from polars_cyclic._inference.tables import HypothesisTest
from polars_cyclic._inference.trend import fit_log_linear_trend
from polars_cyclic._inference.uncertainty import format_variance_name

_MAX_HARMONICS = 16
_MIN_CELLS_PER_HARMONIC = 6
_FIRST_HARMONIC_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class HarmonicTest:
    harmonics: int
    evidence: float
    """The chi-squared statistic, less BIC's penalty."""
    test: HypothesisTest


def run_harmonic_test(
    observed: Array, exposure: Array, times: Array, phases: Array, cycle_count: float
) -> HarmonicTest | None:
    """Test cells in time order against a log-linear trend. Return None if that is impossible."""
    if len(observed) < _MIN_CELLS_PER_HARMONIC or not observed.any():
        return None
    trend = fit_log_linear_trend(observed, exposure * (observed.sum() / exposure.sum()), times)
    if trend is None:
        return None
    expected, residuals = trend.fitted, observed - trend.fitted
    distinct_count = len(sort_unique(np.rint(phases * 4 * _MAX_HARMONICS)))
    max_harmonics = min(_MAX_HARMONICS, len(observed) // _MIN_CELLS_PER_HARMONIC)
    max_harmonics = min(max_harmonics, max((distinct_count - 1) // 2, 1))
    powers = np.exp(2j * np.pi * phases)[:, None].repeat(max_harmonics, axis=1).cumprod(axis=1)
    waves = powers.view(float).T
    waves = waves - waves @ np.linalg.solve(trend.information, trend.columns * expected).T @ (
        trend.columns
    )
    score, information = waves @ residuals, (waves * expected) @ waves.T
    scale = np.full(len(score), math.sqrt(observed.sum()) * 10)

    # Without a repeat, a pattern in the cycle cannot be told from a shock, and stays in the series.
    nuisance = np.vstack([trend.columns, waves[: len(waves) * (cycle_count >= MIN_CYCLES)]])
    series = ResidualSeries(
        residuals=residuals,
        information=expected,
        parameter_indices=np.arange(len(waves)),
        loadings=waves * expected,
        nuisance_columns=nuisance,
    )
    shocks = estimate_shock_covariance([series], None)

    candidates, penalty = [], math.log(max(observed.sum(), 8))
    for harmonics in range(1, max_harmonics + 1):
        rows = slice(2 * harmonics)
        covariance = JointCovariance.from_matrices(
            information[rows, rows],
            information[rows, rows],
            shocks and shocks.transform(np.eye(len(score))[rows]),
            base_df=math.inf,
            is_sandwich=False,
            scale=scale[rows],
        )
        effects = covariance.whitening @ score[rows]
        statistic = effects @ np.linalg.solve(
            covariance.base + covariance.shocks.covariance, effects
        )
        candidates.append((float(statistic) - covariance.size * penalty, harmonics, covariance))
    evidence, harmonics, covariance = max(candidates, key=lambda candidate: candidate[0])
    if not covariance.size:
        return None
    test = covariance.run_wald_test(score[: 2 * harmonics], "score")
    # A weighted Bonferroni correction. Without a cycle, BIC nearly always selects one harmonic.
    other_share = 2 * (1 - _FIRST_HARMONIC_SHARE) / (harmonics * (harmonics + 1))
    p_value = min(test.p_value / (_FIRST_HARMONIC_SHARE if harmonics == 1 else other_share), 1.0)
    test = test._replace(p_value=p_value, variance=format_variance_name("model", shocks))
    return HarmonicTest(harmonics=harmonics, evidence=evidence, test=test)
