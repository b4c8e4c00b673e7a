"""The summaries of a rate fit that need a pass over the data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import (
    Array,
    iter_chunks,
)
from polars_cyclic._inference.multiplier_tests import QuadraticTest
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._models.rate.baseline import RateBaseline
from polars_cyclic._models.rate.baseline_correction import AutomaticVariance, BaselineUncertainty
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.compressed_covariance import CompressedCovariance
from polars_cyclic._models.rate.covariance_grid import select_grid
from polars_cyclic._models.rate.cycles import estimate_overdispersions
from polars_cyclic._models.rate.grid_covariance import GridCovariance
from polars_cyclic._models.rate.influence import (
    compute_influence_factor,
    compute_reference_variance,
)
from polars_cyclic._models.rate.shape_tests import SeasonalityTests, ShapeTester

GRID_POINTS = 512
_MAX_FACTOR_CELLS = 250_000
_MAX_EXACT_FACTOR_CELLS = 2_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class BaselineInfluence(GridCovariance):
    """The exact covariance F'F. It reveals the clusters' events, and is compressed for saving."""

    factor: Array

    @staticmethod
    def from_estimator(
        estimator: BaselineEstimator,
        automatic: AutomaticVariance | None,
        event_type_index: int,
        columns: Array,
    ) -> BaselineInfluence:
        """Evaluate the covariance at the values `columns`."""
        return BaselineInfluence(
            columns=columns,
            factor=compute_influence_factor(
                estimator,
                automatic,
                {event_type_index: columns},
                estimator.model.get_parameter_indices(event_type_index),
            ),
        )

    def compute_rows(
        self, gradient: sparse.csr_array, poisson_variance: Array, *, for_smoothing: bool = False
    ) -> Array:
        return np.asarray(self._project_onto_grid(gradient, poisson_variance) @ self.factor.T)

    def _compute_grid_variance(self, gradient: sparse.csr_array) -> Array:
        factor = np.ascontiguousarray(self.factor.T)
        variance = np.zeros(gradient.shape[0])
        for chunk in iter_chunks(len(variance), (1 << 19) // max(len(self.factor), 1)):
            rows = gradient[chunk] @ factor
            variance[chunk] = np.vecdot(rows, rows)
        return variance

    def _sum_step_variances(self) -> float:
        return float((np.diff(self.factor[:, -len(self.columns) :]) ** 2).sum())


@dataclass(eq=False, kw_only=True)
class RateFitCache:
    """Each is None until some call needs it. A saved model has them all."""

    baselines: tuple[RateBaseline, ...] | None = None
    overdispersions: tuple[CycleOverdispersion, ...] | None = None
    variances: tuple[Array, ...] | None = None
    """The result of `compute_reference_variance` for each event type."""
    influences: tuple[GridCovariance, ...] | None = None
    uncertainties: tuple[BaselineUncertainty, ...] | None = None
    """None also under an explicit `variance`."""
    automatic: AutomaticVariance | None = None
    """Not saved, because it is needed only to fill in the rest."""
    exact_influences: dict[int, BaselineInfluence] = field(default_factory=dict)
    """By event type, the covariance of all values, for a fit that cannot read its data again."""
    compressed_influences: dict[int, CompressedCovariance] = field(default_factory=dict)
    seasonality_tests: dict[int, SeasonalityTests] = field(default_factory=dict)
    periodicity_tests: dict[int, QuadraticTest] = field(default_factory=dict)

    def fill_baselines(self, estimator: BaselineEstimator) -> None:
        if self.baselines is not None:
            return
        self.automatic = AutomaticVariance.from_estimator(estimator)
        if self.automatic is not None:
            indices = range(len(estimator.baselines))
            self.uncertainties = tuple(map(self.automatic.build_uncertainty, indices))
        self.overdispersions = estimate_overdispersions(estimator)
        self.baselines = estimator.baselines

    def fill_variances(self, estimator: BaselineEstimator) -> None:
        scale_reference_row = estimator.model.spec.scale_reference_row
        self.variances = self.variances or tuple(
            compute_reference_variance(estimator, self.automatic, index, scale_reference_row(index))
            for index in range(len(estimator.baselines))
        )

    def fill_influences(self, estimator: BaselineEstimator, boundaries: Sequence[Array]) -> None:
        """`boundaries` lists, for each event type, the values that a grid must include."""
        has_cluster_rows = estimator.model.method != "model"
        max_points = max(
            GRID_POINTS, has_cluster_rows * _MAX_FACTOR_CELLS // estimator.summary.cluster_count
        )
        self.influences = self.influences or tuple(
            BaselineInfluence.from_estimator(
                estimator,
                self.automatic,
                index,
                select_grid(baseline.poisson_variance, boundaries[index], max_points),
            )
            for index, baseline in enumerate(estimator.baselines)
        )

    def fill_exact_influences(self, estimator: BaselineEstimator) -> None:
        """Add the covariance of all of a baseline's values, where it is small but has a grid."""
        assert self.influences is not None
        for index, baseline in enumerate(estimator.baselines):
            size, is_by_cluster = len(baseline.mean), estimator.model.method != "model"
            row_count = estimator.summary.cluster_count if is_by_cluster else size
            cell_count = size * row_count * len(estimator.baselines)
            if len(self.influences[index].columns) < size and cell_count <= _MAX_EXACT_FACTOR_CELLS:
                self.exact_influences[index] = BaselineInfluence.from_estimator(
                    estimator, self.automatic, index, np.arange(size)
                )

    def fill_seasonality_tests(self, estimator: BaselineEstimator) -> None:
        testers = self.build_shape_testers(estimator).items()
        self.seasonality_tests = {i: tester.build_seasonality_tests() for i, tester in testers}

    def fill_periodicity_tests(self, estimator: BaselineEstimator) -> None:
        testers = self.build_shape_testers(estimator).items()
        self.periodicity_tests = {i: tester.build_periodicity_test() for i, tester in testers}

    def build_shape_testers(self, estimator: BaselineEstimator) -> dict[int, ShapeTester]:
        """Return a tester for each event type that has a cycle."""
        assert self.overdispersions is not None
        return {
            index: ShapeTester(
                estimator=estimator,
                event_type_index=index,
                overdispersion=self.overdispersions[index],
                automatic=self.automatic,
            )
            for index, time_scale in enumerate(estimator.time_scales)
            if time_scale.folding is not None
        }
