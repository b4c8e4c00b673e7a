"""Score tests of the rate model's shape: seasonality, periodicity and constant effects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sort_unique
from polars_cyclic._errors import FitError
from polars_cyclic._inference.common_shocks import ShockCovariance
from polars_cyclic._inference.joint_tests import JointCovariance
from polars_cyclic._inference.matrices import clip_negative_eigenvalues, compute_smooth_step
from polars_cyclic._inference.multiplier_tests import QuadraticTest
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._inference.tables import HypothesisTest
from polars_cyclic._inference.uncertainty import format_variance_name
from polars_cyclic._inference.within_dispersion import estimate_series_dispersion
from polars_cyclic._models.rate.baseline import RateBaseline
from polars_cyclic._models.rate.baseline_correction import AutomaticVariance
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.cell_scores import CellRequest, CellScores, sum_cell_scores
from polars_cyclic._models.rate.residual_series import compute_bin_increments
from polars_cyclic._time.folding import FoldTable

_SEASON_BINS, _TIME_GROUPS, _PERIODIC_BINS, _CONSTANT_BINS = 24, 12, 3, 8
_FRAILTY_Z_LIMITS = (3.0, 5.0)
"""The frailty is phased in between these multiples of its standard error without frailty."""
_MAX_CONCENTRATION = 0.8


@dataclass(frozen=True, eq=False, kw_only=True)
class SeasonalityTests:
    multiplier: QuadraticTest
    wald: HypothesisTest
    score: HypothesisTest

    def run(self, method: str, generator: np.random.Generator) -> HypothesisTest:
        if method == "multiplier":
            return self.multiplier.run(generator)
        return self.wald if method == "wald" else self.score


@dataclass(frozen=True, eq=False, kw_only=True)
class ShapeTester:
    """Builds the tests of one event type, which has a cycle."""

    estimator: BaselineEstimator
    event_type_index: int
    overdispersion: CycleOverdispersion
    automatic: AutomaticVariance | None

    def build_seasonality_tests(self) -> SeasonalityTests:
        """Test a flat rate: by Watson's statistic, and by the first two harmonics."""
        gaps, baseline = self._build_gap_edges(_SEASON_BINS), self._baseline
        rate = divide_or_zero(self.overdispersion.observed.sum(), baseline.exposure_profile[1, -1])
        request = replace(self._build_request(gaps), cumulative_baseline=partial(np.multiply, rate))
        (sums,) = sum_cell_scores(self.estimator, request)
        projection = _build_projection(sums.information, np.ones((len(sums.score), 1)))
        shocks = self._estimate_bin_shocks(gaps)
        angles = np.pi * (gaps[1:] + gaps[:-1]) / gaps[-1]
        waves = np.array([wave(h * angles) for h in (1, 2) for wave in (np.cos, np.sin)])
        waves, measure = waves @ projection, _build_watson_measure(len(angles)) @ projection
        covariance = self._estimate_covariance(sums, waves, shocks)
        wald = covariance.run_wald_test(waves @ sums.score)
        poisson = replace(
            covariance,
            base=np.eye(covariance.size),
            base_df=math.inf,
            is_sandwich=False,
            shocks=covariance.shocks.transform(np.zeros((covariance.size,) * 2)),
        )
        return SeasonalityTests(
            multiplier=self._build_quadratic_test(sums, projection, [measure], shocks),
            wald=wald._replace(variance=format_variance_name(self.estimator.model.method, shocks)),
            score=poisson.run_wald_test(waves @ sums.score, "score"),
        )

    def build_periodicity_test(self) -> QuadraticTest:
        """Compare the calendar baseline with the cyclic one: cumulatively, and cell by cell."""
        folding, summary = self._folding, self.estimator.summary
        low, high = folding.to_positions(np.array([summary.first_tick, summary.last_tick]))
        inner = folding.cycle_edges[(folding.cycle_edges > low) & (folding.cycle_edges < high)]
        if not len(inner):
            raise FitError("testing periodicity needs more than one cycle of data")
        edge_indices = _build_edges(-1, len(inner), min(_TIME_GROUPS, len(inner) + 1))[1:-1]
        times = np.concatenate([[low - 1], inner[edge_indices], [high + 1]])
        gaps = self._build_gap_edges(_PERIODIC_BINS)
        (sums,) = sum_cell_scores(self.estimator, replace(self._build_request(gaps), times=times))
        season = np.tile(np.eye(len(gaps) - 1), (len(times) - 1, 1))
        projection = _build_projection(sums.information, season)
        measures = [np.tri(len(season)) @ projection, projection]
        return self._build_quadratic_test(
            sums, projection, measures, dispersion=self._estimate_burst_dispersion()
        )

    def build_constant_effect_tests(self, contrasts: Array) -> list[QuadraticTest]:
        """For each row of `contrasts`, test that its effect is the same throughout the cycle."""
        gaps = self._build_gap_edges(_CONSTANT_BINS)
        size, tests = len(gaps) - 1, []
        fitted = np.eye(2 * size, size + 1)
        fitted[size:, size] = 1
        measure = np.pad(_build_watson_measure(size), ((0, 0), (size, 0)))
        request = replace(self._build_request(gaps), contrasts=contrasts)
        for sums in sum_cell_scores(self.estimator, request):
            projection = _build_projection(sums.information, fitted)
            tests.append(
                self._build_quadratic_test(
                    sums,
                    projection,
                    [measure @ projection],
                    dispersion=self._estimate_burst_dispersion(),
                    compares_clusters=True,
                )
            )
        return tests

    @property
    def _folding(self) -> FoldTable:
        folding = self.estimator.time_scales[self.event_type_index].folding
        assert folding is not None
        return folding

    @property
    def _baseline(self) -> RateBaseline:
        return self.estimator.baselines[self.event_type_index]

    def _build_gap_edges(self, bin_count: int) -> Array:
        """Bins of a cycle of several days are whole days, so that a daily pattern cancels."""
        cycle, length = self._folding.resolved_cycle, self._folding.anchor_gaps[-1]
        day = cycle.axis.ticks_per_day
        if cycle.axis.time_kind == "datetime" and length >= 2 * day and not length % day:
            return _build_edges(0, length // day, bin_count) * day
        return _build_edges(0, length, bin_count)

    def _build_request(self, gaps: Array) -> CellRequest:
        frailty, cluster_count = self.overdispersion.frailty, self.estimator.summary.cluster_count
        mean = self.overdispersion.expected.sum() / cluster_count
        z = frailty * math.sqrt(cluster_count * mean**3 / (2 * mean + 1))
        # A cluster that may lie in several blocks has no total to estimate its level from.
        frailty *= not self.estimator.layout.key_count
        return CellRequest(
            event_type_index=self.event_type_index,
            time_scale=self.estimator.time_scales[self.event_type_index],
            times=self._folding.edges[[0, -1]] + [-1, 1],
            gaps=gaps,
            cumulative_baseline=self._baseline.evaluate,
            frailty=frailty * float(compute_smooth_step(z, _FRAILTY_Z_LIMITS)),
        )

    def _estimate_burst_dispersion(self) -> float:
        """Return one cluster's dispersion at short range, which changes in level do not affect."""
        rate_series = self.automatic and self.automatic.series[self.event_type_index]
        if not rate_series or self.estimator.model.method != "model":
            return 1.0
        series = rate_series.series
        fitted_count = int(np.count_nonzero(rate_series.bin_information))
        return estimate_series_dispersion(series.residuals, series.information, fitted_count)

    def _estimate_bin_shocks(self, gaps: Array) -> ShockCovariance | None:
        """Return the shocks' covariance of the counts between `gaps`, given their total."""
        shocks = self.automatic and self.automatic.estimate_shocks((self.event_type_index,))
        if self.automatic is None or not shocks:
            return None
        series = self.automatic.series[self.event_type_index]
        assert series is not None
        overlap = np.diff(compute_bin_increments(series.mean_edges, self._baseline.evaluate(gaps)))
        counts = overlap.T * divide_or_zero(series.bin_information, np.diff(series.mean_edges))
        counts -= np.outer(counts.sum(axis=1), counts.sum(axis=0) / counts.sum())
        return shocks.transform(np.pad(counts, ((0, 0), (len(self.estimator.model.beta), 0))))

    def _estimate_covariance(
        self,
        sums: CellScores,
        rows: Array,
        shocks: ShockCovariance | None,
        *,
        dispersion: float = 1.0,
        compares_clusters: bool = False,
    ) -> JointCovariance:
        """Return the covariance of `rows @ sums.score`."""
        method, information = self.estimator.model.method, rows @ sums.information @ rows.T
        base, df, total = information * dispersion, math.inf, sums.expected_total
        concentration = sums.meat[-1, -1] / total**2 if total else 1.0
        lost_share = concentration * (1 + compares_clusters)
        if method == "robust":
            base = rows @ sums.meat[:-1, :-1] @ rows.T
        elif method != "model" and lost_share < _MAX_CONCENTRATION:
            # Each cluster's score is centred on its share of the total score.
            centring = rows @ np.column_stack([np.eye(len(sums.score)), -sums.score / total])
            if compares_clusters:
                centring[:, -1] = 0
            base, score = centring @ sums.meat @ centring.T, rows @ sums.score
            base -= compares_clusters * concentration * np.outer(score, score)
            base = clip_negative_eigenvalues(base) / (1 - lost_share)
            df = max((1 - lost_share) / concentration, 1)
        return JointCovariance.from_matrices(
            base,
            information,
            shocks and shocks.transform(rows),
            base_df=df,
            is_sandwich=method == "robust" or math.isfinite(df),
            scale=np.full(len(rows), math.sqrt(total)),
        )

    def _build_quadratic_test(
        self,
        sums: CellScores,
        projection: Array,
        measures: Sequence[Array],
        shocks: ShockCovariance | None = None,
        *,
        dispersion: float = 1.0,
        compares_clusters: bool = False,
    ) -> QuadraticTest:
        """Build the test of the sum of `measures`, each scaled to the same mean under the model."""
        variance = format_variance_name(self.estimator.model.method, shocks)
        sizes = np.array([np.trace(rows @ sums.information @ rows.T) for rows in measures])
        if not sizes.min() > 1e-9 * sums.expected_total:
            return QuadraticTest(
                statistic=math.nan, eigenvalues=np.zeros(0), df=math.inf, variance=variance
            )
        scales = np.sqrt(sizes * len(sizes))
        measure = np.vstack([rows / scale for rows, scale in zip(measures, scales, strict=True)])
        covariance = self._estimate_covariance(
            sums, projection, shocks, dispersion=dispersion, compares_clusters=compares_clusters
        )
        return QuadraticTest.from_covariance(sums.score, measure, covariance, variance)


def _build_edges(low: int, high: int, bin_count: int) -> Array:
    return sort_unique(low + np.rint(np.linspace(0, high - low, bin_count + 1)).astype(np.int64))


def _build_watson_measure(size: int) -> Array:
    """Return centred cumulative sums, whose squares do not depend on where the cycle begins."""
    return np.asarray(np.tri(size) - np.tri(size).mean(axis=0))


def _build_projection(information: Array, fitted: Array) -> Array:
    """Return the matrix that removes from a score the part that the columns `fitted` explain."""
    eigenvalues, eigenvectors = np.linalg.eigh(fitted.T @ information @ fitted)
    is_identified = eigenvalues > 1e-10 * information.trace()
    basis = fitted @ eigenvectors[:, is_identified] / np.sqrt(eigenvalues[is_identified])
    return np.asarray(np.eye(len(information)) - information @ basis @ basis.T)
