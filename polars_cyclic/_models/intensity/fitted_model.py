"""The fitted intensity model."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import Closed, TimeBound
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_covariate_table import select_time_covariate_terms
from polars_cyclic._data.time_covariates import TimeCovariates
from polars_cyclic._design.design import Design
from polars_cyclic._design.selection import KnotCandidate, build_candidate_frame
from polars_cyclic._errors import ArgumentError, DataError, FitError, require_choice
from polars_cyclic._execution.config import Config, get_config
from polars_cyclic._frames import FrameLike, make_unique_name
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._inference.tables import (
    build_chi_squared_test,
    build_test_frame,
    compute_critical_value,
    compute_log_interval,
    compute_wald_interval,
    to_float_series,
    validate_level,
)
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._models.intensity.base_rate import IntensityBaseRate
from polars_cyclic._models.intensity.baseline_parameters import (
    BaselineForm,
    compute_baseline_parameters,
)
from polars_cyclic._models.intensity.cycle_overdispersion import estimate_overdispersion
from polars_cyclic._models.intensity.frailty import IntensityFrailtyLikelihood
from polars_cyclic._models.intensity.frames import build_rate_frame, simulate_event_log
from polars_cyclic._models.intensity.goodness_of_fit import run_cramer_von_mises_test
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.mean_cumulative import compute_mean_cumulative
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.mtbf import tabulate_mtbf
from polars_cyclic._models.intensity.nested_tests import NestedStatistics, compute_nested_statistics
from polars_cyclic._models.intensity.observed_phases import require_observed_intervals
from polars_cyclic._models.intensity.predictor import IntensityPredictor, require_valid_ages
from polars_cyclic._models.intensity.residuals import (
    compute_martingale_residuals,
    compute_rescaled_residuals,
)
from polars_cyclic._models.intensity.sampling import iter_simulated_events
from polars_cyclic._models.intensity.shape_pivot import ShapePivot
from polars_cyclic._models.intensity.spell_batches import LikelihoodContext, prepare_blocks
from polars_cyclic._models.peak_differences import build_peak_differences
from polars_cyclic._models.periodic_curves import PeriodicCurves, SeasonTerm, select_periodic_terms
from polars_cyclic._models.predictor import Windows
from polars_cyclic._models.residual_table import MARTINGALE_DTYPES, ResidualTable
from polars_cyclic._models.spline_curves import build_term_curve
from polars_cyclic._random import create_generator
from polars_cyclic._time.axis import TimeValue
from polars_cyclic._time.resolved_cycle import ResolvedCycle

type RateTimes = TimeBound | Sequence[TimeValue] | Array | pl.Series


@dataclass(eq=False, kw_only=True)
class IntensityFitCache:
    """Results that need another pass over the data. A saved model has all of them."""

    overdispersions: tuple[CycleOverdispersion, ...] | None = None
    nested_statistics: tuple[NestedStatistics, ...] = ()
    """Those of each periodic term, and of all of them together."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedIntensityModel(FittedEventModel):
    """A Poisson process whose rate is a baseline by age, times seasons, times covariates."""

    model: IntensityModel
    model_covariance: Array
    likelihood_signature: tuple[Any, ...]
    """The kind of likelihood, followed by totals of the fitted data."""
    candidates: tuple[KnotCandidate, ...]
    fixed_knots_fit: FittedIntensityModel | None
    """After `knots="aic"`, the fit with the default knot count, which the seasonal tests use."""
    cache: IntensityFitCache
    shape_pivot: ShapePivot | None = None
    """Set for a power law under `variance="auto"`."""
    truncating_counts: Array | None = None
    """For a single system with event times: by type, 1 if its last failure ends its observation."""

    title: ClassVar[str] = "Poisson-process intensity model"

    def tabulate_parameters(
        self, form: BaselineForm | None = None, *, level: float = 0.95
    ) -> pl.DataFrame:
        parameters = compute_baseline_parameters(self.model, form)
        values, variances = parameters.values, self.model.compute_variance(parameters.gradient)
        df = self.model.compute_df(parameters.gradient, variances, self.estimates.df)
        errors, critical_value = np.sqrt(variances) + values * 0, compute_critical_value(level, df)
        is_log_linear = self.model.spec.baseline.baseline_kind == "log_linear"
        compute_interval = compute_wald_interval if is_log_linear else compute_log_interval
        columns = compute_interval(values, errors, critical_value)
        if self.shape_pivot is not None:
            rows = np.flatnonzero((np.array(parameters.roles) == "shape") & np.isfinite(values))
            critical_values = np.broadcast_to(critical_value, len(values))[rows]
            low, high = self.shape_pivot.compute_bounds(errors[rows], critical_values)
            columns["conf_low"].scatter(rows, low)
            columns["conf_high"].scatter(rows, high)
        labels = {"term": parameters.names, "role": parameters.roles}
        return pl.DataFrame(
            {**self.build_type_column(parameters.event_type_indices), **labels, **columns}
        )

    def tabulate_covariance(
        self, *, joint: bool = False, form: BaselineForm | None = None
    ) -> pl.DataFrame:
        if not joint and form is None:
            return super().tabulate_covariance()
        parameters, estimates = compute_baseline_parameters(self.model, form), self.estimates
        rows = np.vstack([parameters.gradient, self.model.spec.unscaling[0]])
        joint_estimates = replace(
            estimates,
            event_type_indices=(*parameters.event_type_indices, *estimates.event_type_indices),
            names=(*parameters.names, *estimates.names),
            estimable=np.append(np.isfinite(parameters.values), estimates.estimable),
            covariance=rows @ self.model.covariance @ rows.T,
        )
        return replace(self, estimates=joint_estimates).tabulate_covariance()

    def predict_rate(
        self, frame: FrameLike = None, at: RateTimes | None = None, *, level: float = 0.95
    ) -> Any:
        validate_level(level)
        model, schema = self.get_prediction_model(), self.build_prediction_schema()
        return build_rate_frame(model, schema, frame, at, level, self.estimates.df)

    def estimate_curve(
        self,
        term: SeasonTerm = None,
        *,
        points: int = 101,
        at: Iterable[Any] | None = None,
        reference: Any = None,
        level: float = 0.95,
    ) -> pl.DataFrame:
        curves = self.build_periodic_curves()
        return build_term_curve(
            curves, term, points=points, at=at, reference=reference, level=level
        )

    def estimate_peak_differences(self, term: SeasonTerm, *, level: float) -> pl.DataFrame:
        return build_peak_differences(self.build_periodic_curves(), term, level)

    def estimate_peaks(self, term: SeasonTerm = None, *, level: float = 0.95) -> pl.DataFrame:
        return self.build_periodic_curves().build_peaks_table(term, level=level)

    def tabulate_candidates(self) -> pl.DataFrame:
        return build_candidate_frame(self.candidates)

    def test_seasonality(
        self, *terms: SeasonTerm, method: Literal["score", "lrt", "wald"] | None = None
    ) -> pl.DataFrame:
        require_choice("method", method, (None, "score", "lrt", "wald"))
        if self.fixed_knots_fit is not None:
            return self.fixed_knots_fit.test_seasonality(*terms, method=method)
        estimates = self.estimates
        contrasts = self.build_periodic_curves().build_flat_contrasts(terms)
        is_poisson = estimates.method == "model" and not estimates.is_automatic and not self.frailty
        if method is None:
            method = "score" if is_poisson else "wald"
        if method != "wald":
            self.reject_frailty(f"method={method!r}", 'use method="wald", or cy.compare')
        selected = select_periodic_terms(self.design, terms)
        names = tuple(term.name for term in self.design.terms if term in selected)
        boundary_count = sum(len(self.model.spec.find_zero_rate_coefficients(n)) for n in names)
        if not boundary_count and (method == "wald" or not len(contrasts)):
            return build_test_frame(estimates.run_wald_test(contrasts))
        nested = self._get_nested_statistics(names)
        if method == "wald":
            test = estimates.run_boundary_wald_test(
                contrasts, nested.boundary_ratio, boundary_count
            )
            return build_test_frame(test)
        statistic = nested.score if method == "score" else nested.likelihood_ratio
        statistic, df = statistic + nested.boundary_ratio, len(contrasts) + boundary_count
        return build_test_frame(build_chi_squared_test(method, statistic, df))

    def test_groups(self, term: SeasonTerm = None) -> pl.DataFrame:
        if self.fixed_knots_fit is not None:
            return self.fixed_knots_fit.test_groups(term)
        return build_test_frame(
            self.estimates.run_wald_test(self.build_periodic_curves().build_group_contrasts(term))
        )

    def test_ageing(self) -> pl.DataFrame:
        model, spec = self.model, self.model.spec
        if not spec.baseline.slope_count:
            raise ArgumentError("a constant baseline has no ageing", "use history.trend_test()")
        scaled = replace(
            self.estimates,
            covariance=model.covariance,
            model_covariance=self.model_covariance,
            uncertainty=model.uncertainty,
        )
        slope_indices = [spec.get_level_index(index) + 1 for index in spec.active_types]
        contrasts, values = np.eye(spec.parameter_count)[slope_indices], model.estimate.copy()
        if self.shape_pivot is not None:
            errors = np.sqrt(model.compute_variance(contrasts))
            scores = self.shape_pivot.compute_null_scores(errors / spec.baseline.scale)
            values[slope_indices] = scores * errors
        return build_test_frame(replace(scaled, values=values).run_wald_test(contrasts))

    def compute_residuals(
        self, kind: Literal["martingale", "rescaled"] = "martingale"
    ) -> pl.DataFrame:
        return self.plan_residuals(kind).collect()

    def plan_residuals(self, kind: Literal["martingale", "rescaled"]) -> ResidualTable:
        require_choice("kind", kind, ("martingale", "rescaled"))
        dtypes: dict[str, pl.DataType] = {**MARTINGALE_DTYPES}
        if kind == "rescaled":
            self._require_event_times('residuals("rescaled")')
            dtypes = {"time": self.axis.dtype, "residual": pl.Float64()}
        return ResidualTable(
            source=self.source,
            iter_rows=partial(self._iter_residual_rows, kind),
            dtypes=dtypes | {"event_type_index": pl.Int32()},
            format_rows=self._format_residuals,
        )

    def _iter_residual_rows(self, kind: str) -> Iterator[pl.DataFrame]:
        compute = compute_rescaled_residuals if kind == "rescaled" else compute_martingale_residuals
        with self.open_dataset("residuals") as dataset:
            mesh = self.model.spec.build_mesh(dataset.summary.first_tick, dataset.summary.last_tick)
            yield from self._condition_on_frailties(dataset).blocks.map(compute, self.model, mesh)

    def _format_residuals(self, table: pl.DataFrame) -> pl.DataFrame:
        table = table.sort("event_type_index", "id", maintain_order=True)
        type_column = self.build_type_column(table["event_type_index"].to_numpy())
        columns = type_column | table.drop("event_type_index").to_dict()
        user_names = {"id": self.event_schema.id, "time": self.event_schema.time}
        output_columns: dict[str, pl.Series] = {}
        for key, values in columns.items():
            if name := user_names.get(key, key):
                reserved_names = [*output_columns, *(set(columns) - {key, *user_names})]
                output_columns[make_unique_name(name, reserved_names)] = values
        return pl.DataFrame(output_columns)

    def test_goodness_of_fit(
        self, replicates: int = 199, *, seed: int | None = 0, failure_truncated: bool | None = None
    ) -> pl.DataFrame:
        self._require_event_times("goodness_of_fit()")
        self.reject_frailty(
            "goodness_of_fit", "it tests a Poisson process; see residuals('rescaled')"
        )
        require_choice("failure_truncated", failure_truncated, (None, True, False))
        if isinstance(replicates, bool) or not isinstance(replicates, int) or replicates < 1:
            raise ArgumentError(f"`replicates` must be a positive integer, not {replicates!r}")
        _limits.REPLICATES.check_count(replicates, "9,999 replicates give p-values down to 0.0001")
        _limits.BOOTSTRAP_EVENTS.check_count(
            dict(self.statistics)["events"], "test a sample of the subjects"
        )
        rng = create_generator(seed)
        progress = get_config(self.source.config if self.source else None).progress
        # The statistic ranks all events together, so this process holds them in one block.
        with (
            Config(memory=sys.maxsize, progress=progress),
            self.open_dataset("goodness_of_fit") as dataset,
        ):
            context = LikelihoodContext.from_dataset(self.model.spec, dataset)
            (block,) = dataset.blocks.gather()
            tests = run_cramer_von_mises_test(
                block, self.model, context, failure_truncated, replicates, rng
            )
        event_type_indices = [index for index, test in enumerate(tests) if test]
        if not event_type_indices:
            raise FitError("every event ends its subject's observation, so none can be tested")
        return pl.DataFrame(
            self.build_type_column(event_type_indices)
            | build_test_frame(*filter(None, tests)).to_dict()
        )

    def simulate_events(
        self,
        exposure: FrameLike = None,
        *,
        start: TimeBound | None = None,
        stop: TimeBound | None = None,
        closed: Closed | None = None,
        seed: int | None = 0,
    ) -> pl.DataFrame:
        model, schema = self.get_prediction_model(), self.build_prediction_schema()
        draw_events = partial(self.iter_simulated_events, rng=(rng := create_generator(seed)))
        draw_frailties = partial(self.frailty.draw_frailties, rng) if self.frailty else None
        return simulate_event_log(
            model, schema, exposure, (start, stop), closed, draw_events, draw_frailties
        )

    def iter_simulated_events(
        self,
        event_type_index: int,
        intervals: TimeIntervals,
        z: Array,
        offset: Array,
        rng: np.random.Generator,
    ) -> Iterator[tuple[Array, Array]]:
        return iter_simulated_events(
            self.get_prediction_model(), event_type_index, intervals, z, offset, rng
        )

    def test_repair(self) -> pl.DataFrame:
        raise ArgumentError(
            "the fit assumes minimal repair", 'fit with repair="kijima1" or "kijima2"'
        )

    def estimate_mtbf(self, level: float) -> pl.DataFrame:
        self.reject_frailty("mtbf", "use rate() and subject_effects()")
        validate_level(level)
        return tabulate_mtbf(
            self.model,
            dict(self.statistics)["events"],
            self.truncating_counts if self.offset is None else None,
            level,
        )

    def estimate_mean_cumulative(self, points: int = 200) -> pl.DataFrame:
        if isinstance(points, bool) or not isinstance(points, int) or not 2 <= points <= 100_000:
            raise ArgumentError(f"`points` must be an integer from 2 to 100,000, not {points!r}")
        with self.open_dataset("mean_cumulative") as dataset:
            ages, tables = compute_mean_cumulative(self.model, dataset, points)
        event_type_indices, age_indices = np.nonzero(tables[:, 0] > 0)
        values = map(to_float_series, tables[event_type_indices, :, age_indices].T)
        columns = dict(zip(("at_risk", "observed", "expected"), values, strict=True))
        age = ages[age_indices] / self.model.unit
        return pl.DataFrame({**self.build_type_column(event_type_indices), "age": age, **columns})

    def get_row_design(self) -> Design:
        return self.model.spec.row_design

    def get_likelihood_signature(self) -> tuple[Any, ...]:
        return self.likelihood_signature

    def build_periodic_curves(self) -> PeriodicCurves:
        return PeriodicCurves(
            design=self.design,
            estimates=self.estimates,
            build_type_column=self.build_type_column,
            get_support=lambda curve: self.model.spec.get_support(
                curve.basis.name, curve.event_type_index, curve.group_index
            ),
        )

    def build_frailty_likelihood(self, dataset: Dataset) -> IntensityFrailtyLikelihood:
        blocks = prepare_blocks(dataset, LikelihoodContext.from_dataset(self.model.spec, dataset))
        return IntensityFrailtyLikelihood(blocks, len(self.model.estimate))

    def _condition_on_frailties(self, dataset: Dataset) -> Dataset:
        return dataset if self.frailty is None else self.frailty.condition_dataset(dataset)

    def _require_event_times(self, call: str) -> None:
        if self.event_schema.input_format == "counts":
            raise DataError(
                f"{call} needs event times, and the history has only counts",
                "use the martingale residuals, or compare baselines with cy.compare",
            )

    def _get_nested_statistics(self, names: tuple[str, ...]) -> NestedStatistics:
        if all(nested.terms != names for nested in self.cache.nested_statistics):
            with self.open_dataset("test_seasonality") as dataset:
                self.cache.nested_statistics += (
                    *compute_nested_statistics(self.model, dataset, [names]),
                )
        return next(nested for nested in self.cache.nested_statistics if nested.terms == names)

    def _list_missing_hypotheses(self) -> list[tuple[str, ...]]:
        """List the seasonal hypotheses that the cache lacks: each term, and all of them."""
        if self.fixed_knots_fit is not None:
            return []
        names = tuple(term.name for term in self.design.terms if term.basis and term.basis.cycle)
        hypotheses = dict.fromkeys([names, *((name,) for name in names)] if names else [])
        cached = [nested.terms for nested in self.cache.nested_statistics]
        return [hypothesis for hypothesis in hypotheses if hypothesis not in cached]

    def fill_cache(self, dataset: Dataset) -> None:
        """Compute every cached result that is missing, from the open data."""
        if self.cache.overdispersions is None:
            self.cache.overdispersions = estimate_overdispersion(
                self.model, self._condition_on_frailties(dataset)
            )
        if hypotheses := self._list_missing_hypotheses():
            self.cache.nested_statistics += (
                *compute_nested_statistics(self.model, dataset, hypotheses),
            )

    def require_observed_windows(self, event_type_index: int, windows: Windows) -> None:
        """The context of `windows` starts with the profile key, and ends with the origin."""
        spec = self.get_prediction_model().spec
        time_key = windows.context[0].astype(np.intp) % spec.time_terms.key_count
        intervals = TimeIntervals.from_ticks(
            windows.start, windows.stop, windows.context[-1], time_key
        )
        require_valid_ages(spec, intervals)
        rows = np.flatnonzero((windows.risk > 0) & (intervals.length > 0))
        require_observed_intervals(spec, event_type_index, intervals, windows.z, rows)

    def get_overdispersions(self) -> Sequence[CycleOverdispersion]:
        if self.cache.overdispersions is None:
            with self.open_dataset("predict") as dataset:
                self.cache.overdispersions = estimate_overdispersion(
                    self.model, self._condition_on_frailties(dataset)
                )
        return self.cache.overdispersions

    def build_forecaster(self, event_type_index: int) -> IntensityPredictor:
        return IntensityPredictor(
            model=self.get_prediction_model(),
            event_type_index=event_type_index,
            overdispersion=self.get_type_overdispersion(event_type_index),
            resolved_cycle=self.get_cycle(event_type_index),
            origin=self.model.required_origin,
            max_df=self.estimates.df,
        )

    def build_base_rate(
        self, event_type_index: int, time_covariates: TimeCovariates | None
    ) -> IntensityBaseRate:
        if time_covariates is not None:  # a reopened dataset holds them without levels and knots
            time_covariates = time_covariates.encode_terms(select_time_covariate_terms(self.design))
        model = self.model.replace_time_covariates(time_covariates)
        return IntensityBaseRate(model=model, event_type_index=event_type_index)

    def get_age_origin(self) -> TimeBound | None:
        return self.model.required_origin

    def get_cycle(self, event_type_index: int) -> ResolvedCycle | None:
        return self.model.spec.time_terms.longest_cycle

    def get_prediction_model(self) -> IntensityModel:
        if self.time_covariates is self.model.spec.time_terms.covariates:
            return self.model
        return self.model.replace_time_covariates(self.time_covariates)

    def materialize_cache(self) -> FittedIntensityModel:
        if self.source and (self.cache.overdispersions is None or self._list_missing_hypotheses()):
            with self.open_dataset("save") as dataset:
                self.fill_cache(dataset)
        if self.fixed_knots_fit is not None:
            self.fixed_knots_fit.materialize_cache()
        self.ensure_frailty_profiles()
        return self

    def build_notes(self) -> list[str]:
        is_power_law, notes = self.model.spec.baseline.is_power_law, []
        parameters = self.tabulate_parameters("crow_amsaa" if is_power_law else None)
        for row in parameters.filter(pl.col("role") != "repair").drop_nulls().head(40).to_dicts():
            type_label = f" of {row['type']!r}" if "type" in row else ""
            notes.append(
                f"Baseline {row['role'].replace('_', ' ')}{type_label}: {row['estimate']:.4g} "
                f"({row['conf_low']:.4g} to {row['conf_high']:.4g})."
            )
        if notes and self.axis.time_kind != "number":
            days = self.model.unit / self.axis.ticks_per_day
            notes.append(f"Ages and rates count in units of {days:.5g} day{'s' * (days != 1)}.")
        notes += self.frailty.build_notes() if self.frailty else []
        return notes + (super().build_notes() if self.model.spec.time_terms.longest_cycle else [])
