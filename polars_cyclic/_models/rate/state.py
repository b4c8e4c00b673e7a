"""The state of a fitted rate model: its estimates, its cached summaries and its predictors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import Array
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_covariate_table import select_row_terms
from polars_cyclic._data.time_covariates import TimeCovariates
from polars_cyclic._design.design import Design
from polars_cyclic._errors import FitError
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._models.frailty.estimate import require_frailty
from polars_cyclic._models.observed import ExposureSplitter
from polars_cyclic._models.predictor import Windows
from polars_cyclic._models.rate.base_rate import CovariateEffects
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.cache import (
    GRID_POINTS,
    BaselineInfluence,
    RateFitCache,
)
from polars_cyclic._models.rate.compressed_covariance import CompressedCovariance, needs_pooling
from polars_cyclic._models.rate.covariance_grid import find_boundary_values
from polars_cyclic._models.rate.frailty_influence import FrailtyBaselineEstimator
from polars_cyclic._models.rate.frailty_likelihood import RateFrailtyLikelihood
from polars_cyclic._models.rate.grid_covariance import GridCovariance, find_used_values
from polars_cyclic._models.rate.marginal import MarginalBaselineEstimator, MarginalRiskSetDataset
from polars_cyclic._models.rate.model import RateModel
from polars_cyclic._models.rate.predictor import RateForecaster
from polars_cyclic._models.rate.reference_baseline import (
    ReferenceBaseline,
)
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset
from polars_cyclic._models.rate.time_terms import RateTimeTerms
from polars_cyclic._time.resolved_cycle import ResolvedCycle, resolve_cycle

# Up to this many clusters, the covariance on a grid costs less than another pass over the data.
MAX_EAGER_INFLUENCE_CLUSTERS = 2_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RateFitState(FittedEventModel):
    model: RateModel
    cache: RateFitCache
    efron_cache: RateFitCache | None = None
    """The baseline with Efron's increments, which `baseline` reports under `ties="efron"`.

    Curves and predictions use `cache`: a subject stays at risk after an event, so Efron's
    increments would overstate the expected counts.
    """

    @property
    def is_marginal(self) -> bool:
        return self.model.spec.estimand == "marginal"

    @property
    def event_type_indices(self) -> range:
        return range(len(self.model.spec.cycles))

    def get_cycle(
        self, event_type_index: int, month_end_days: int | None = None
    ) -> ResolvedCycle | None:
        """Return the aligned cycle. To fold times for a baseline, pass its `month_end_days`."""
        cycle = self.model.spec.cycles[event_type_index]
        return (
            None if cycle is None else resolve_cycle(cycle, self.axis).align_dates(month_end_days)
        )

    def select_reported_baseline(self) -> Self:
        """Return this model with the cache of the baseline that `baseline` reports."""
        return self if self.efron_cache is None else replace(self, cache=self.efron_cache)

    def get_row_design(self) -> Design:
        return select_row_terms(self.design, self.event_schema.time)

    def build_effects(
        self, event_type_index: int, time_covariates: TimeCovariates | None
    ) -> CovariateEffects:
        time_terms = None
        if self.model.spec.time_columns:
            time_terms = RateTimeTerms(
                design=self.design,
                time_column=self.event_schema.time,
                axis=self.axis,
                covariates=time_covariates,
            )
        return CovariateEffects.from_model(self.model, event_type_index, time_terms)

    def build_base_rate(
        self, event_type_index: int, time_covariates: TimeCovariates | None
    ) -> CovariateEffects:
        effects = self.build_effects(event_type_index, time_covariates)
        if self.model.spec.cycles[event_type_index] is not None:
            return effects
        return effects.with_calendar_baseline(self.build_integrator(event_type_index).baseline)

    def build_exposure_splitter(self, event_type_index: int, dataset: Dataset) -> ExposureSplitter:
        time_terms = RateTimeTerms.from_dataset(self.design, dataset)
        return CovariateEffects.from_model(self.model, event_type_index, time_terms).split_exposure

    def require_observed_windows(self, event_type_index: int, windows: Windows) -> None:
        self.build_integrator(event_type_index).require_observed_windows(windows)

    @contextmanager
    def open_estimator(
        self, method_name: str, *, influence: bool = False
    ) -> Iterator[BaselineEstimator]:
        """Index the data on the baseline grids, and cache the baselines."""
        with self.open_dataset(method_name) as dataset:
            assert self.source is not None
            retained = None if method_name == "residuals" else self.source.retained
            use_efron = self.cache is self.efron_cache
            previous = None if retained is None else retained.derived
            if previous and previous.model is self.model and previous.use_efron == use_efron:
                estimator = previous.bind_spill(dataset.blocks.spill)
            else:
                # An `AnchoredBaselineEstimator` replaces its blocks, so it cannot be shared.
                is_anchored = self.frailty is not None or self.is_marginal
                is_shared = (
                    retained is not None and retained.snapshot is not None and not is_anchored
                )
                estimator = self._build_estimator(dataset, influence=influence or is_shared)
                if retained and is_shared and estimator.blocks.get_resident_block() is not None:
                    retained.keep_derived(estimator)
            self.cache.fill_baselines(estimator)
            yield estimator

    def _build_estimator(self, dataset: Dataset, *, influence: bool) -> BaselineEstimator:
        model = self.model
        if self.is_marginal:
            return MarginalBaselineEstimator(
                model, MarginalRiskSetDataset(model.spec, self.design, dataset)
            )
        risk_data, use_efron = (
            RiskSetDataset(model.spec, self.design, dataset),
            self.cache is self.efron_cache,
        )
        if self.frailty is not None:
            return FrailtyBaselineEstimator(model, risk_data, self.frailty)
        return BaselineEstimator(model, risk_data, influence=influence, use_efron=use_efron)

    def ensure_cached(self, *, variances: bool = False, influences: bool = False) -> None:
        """Cache the baselines and the requested summaries, in at most one read of the data."""
        cache = self.cache
        variances = variances and cache.variances is None
        influences = influences and cache.influences is None
        if cache.baselines is not None and not variances and not influences:
            return
        with self.open_estimator("baseline", influence=variances or influences) as estimator:
            if variances:
                cache.fill_variances(estimator)
            if influences:
                cache.fill_influences(estimator, self._list_boundary_values())

    def complete_summaries(self) -> Self:
        for model in (
            [self] if self.efron_cache is None else [self.select_reported_baseline(), self]
        ):
            with model.open_estimator("fit_rate", influence=True) as estimator:
                model.cache.fill_variances(estimator)
                model.cache.fill_influences(estimator, model._list_boundary_values())
                model.cache.fill_exact_influences(estimator)
                if model is self and self.frailty is None:
                    self.cache.fill_seasonality_tests(estimator)
                    with suppress(FitError):  # The data may span only one cycle.
                        self.cache.fill_periodicity_tests(estimator)
        self.ensure_frailty_profiles()
        return self

    def build_frailty_likelihood(self, dataset: Dataset) -> RateFrailtyLikelihood:
        risk_data = RiskSetDataset(self.model.spec, self.design, dataset)
        return RateFrailtyLikelihood(risk_data, require_frailty(self.frailty).type_indices)

    def get_influence(self, event_type_index: int) -> GridCovariance:
        self.ensure_cached(influences=True)
        assert self.cache.influences is not None
        return self.cache.influences[event_type_index]

    def compress_influence(self, event_type_index: int) -> CompressedCovariance:
        """Return the covariance in the form that a saved model holds."""
        influence, cache = self.get_influence(event_type_index), self.cache
        if isinstance(influence, CompressedCovariance):
            return influence
        assert isinstance(influence, BaselineInfluence)
        if event_type_index not in cache.compressed_influences:
            integrator = self.build_integrator(event_type_index)
            reference = ReferenceBaseline(forecaster=integrator, influence=lambda: influence)
            try:
                bin_dispersion = reference.compute_bin_dispersion()
            except FitError:  # Covariates of 0 are out of range, so there is no curve to smooth.
                bin_dispersion = 1.0
            cache.compressed_influences[event_type_index] = CompressedCovariance.from_factor(
                factor=influence.factor,
                columns=influence.columns,
                boundaries=self._list_boundary_values()[event_type_index],
                baseline=integrator.baseline,
                cycle=integrator.resolved_cycle,
                cluster_count=self.estimates.cluster_count,
                bin_dispersion=bin_dispersion,
            )
        return cache.compressed_influences[event_type_index]

    def _uses_pooled_covariance(self, event_type_index: int) -> bool:
        """Return whether predictions and curves pool the covariance, as a saved model must.

        With few clusters, no summary can both match the exact variance of every window and hide
        whose events are whose. The default variance is therefore defined as the pooled one.
        """
        assert self.cache.baselines is not None
        return self.model.method == "corrected" and needs_pooling(
            self.cache.baselines[event_type_index],
            self.estimates.cluster_count,
            len(self.model.get_parameter_indices(event_type_index)),
        )

    def _list_boundary_values(self) -> list[Array]:
        assert self.cache.baselines is not None
        return [
            find_boundary_values(baseline, self.axis, self.get_cycle(index))
            for index, baseline in enumerate(self.cache.baselines)
        ]

    def build_forecaster(self, event_type_index: int) -> RateForecaster:
        self.ensure_cached(influences=self.estimates.cluster_count <= MAX_EAGER_INFLUENCE_CLUSTERS)
        integrator = self.build_integrator(event_type_index)
        if not self._uses_pooled_covariance(event_type_index):
            return integrator

        def compute_variance(gradient: sparse.csr_array) -> Array:
            pooled = self.compress_influence(event_type_index)
            return pooled.compute_variance(gradient, integrator.baseline.poisson_variance)

        return replace(integrator, compute_variance=compute_variance)

    def build_integrator(self, event_type_index: int) -> RateForecaster:
        self.ensure_cached()
        cache = self.cache
        exact = list(filter(None, [cache.exact_influences.get(event_type_index)]))
        assert cache.baselines is not None
        baseline = cache.baselines[event_type_index]

        def compute_variance(gradient: sparse.csr_array) -> Array:
            """Exact at a few gaps if the data are at hand, and otherwise interpolated."""
            used = find_used_values(
                gradient, len(self.model.get_parameter_indices(event_type_index))
            )
            known = [*exact, *(cache.influences or ())[event_type_index : event_type_index + 1]]
            influence = next(
                (candidate for candidate in known if candidate.contains_values(used)), None
            )
            if (
                influence is None
                and self.source is not None
                and self.source.is_stable
                and len(exact) < 2
                and len(used) <= GRID_POINTS
            ):
                with self.open_estimator("predict", influence=True) as estimator:
                    influence = BaselineInfluence.from_estimator(
                        estimator, cache.automatic, event_type_index, np.union1d(used, [0])
                    )
                exact.append(influence)
            return (influence or self.get_influence(event_type_index)).compute_variance(
                gradient, baseline.poisson_variance
            )

        return RateForecaster(
            model=self.model,
            effects=self.build_effects(event_type_index, self.time_covariates),
            event_type_index=event_type_index,
            axis=self.axis,
            baseline=baseline,
            overdispersion=self.get_type_overdispersion(event_type_index),
            resolved_cycle=self.get_cycle(event_type_index, baseline.month_end_days),
            compute_variance=compute_variance,
            max_df=self.estimates.df,
            uncertainty=cache.uncertainties[event_type_index] if cache.uncertainties else None,
        )

    def build_reference_baseline(self, event_type_index: int) -> ReferenceBaseline:
        integrator, cache = self.build_integrator(event_type_index), self.cache
        is_pooled = self._uses_pooled_covariance(event_type_index)
        get_influence = self.compress_influence if is_pooled else self.get_influence
        is_loaded = cache.influences and isinstance(cache.influences[0], CompressedCovariance)
        return ReferenceBaseline(
            forecaster=integrator,
            influence=lambda: get_influence(event_type_index),
            jump_variances=cache.variances[event_type_index]
            if is_loaded and cache.variances
            else None,
        )

    def get_overdispersions(self) -> Sequence[CycleOverdispersion]:
        self.ensure_cached()
        assert self.cache.overdispersions is not None
        return self.cache.overdispersions

    def materialize_cache(self) -> Self:
        self.ensure_cached(variances=True, influences=True)
        self.select_reported_baseline().ensure_cached(variances=True, influences=True)
        self.ensure_frailty_profiles()
        return self
