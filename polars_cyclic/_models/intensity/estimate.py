"""Fitting the intensity model: from a history to parameters and their covariance."""

import math
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Self

import numpy as np

from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import Dataset, open_history, require_events
from polars_cyclic._data.time_design import TimeEncoding, bind_time_terms, fit_time_encoding
from polars_cyclic._design.design import Design
from polars_cyclic._design.selection import (
    find_aic_terms,
    select_knots,
)
from polars_cyclic._errors import require_choice
from polars_cyclic._inference.covariance import (
    CovarianceEstimate,
    CovarianceProblem,
    Variance,
    estimate_covariance,
    validate_variance,
)
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._inference.jackknife import JackknifeProblem
from polars_cyclic._models.cluster_keys import find_cluster_layout
from polars_cyclic._models.frailty.estimate import Frailty, validate_frailty
from polars_cyclic._models.intensity.cluster_scores import reduce_cluster_scores
from polars_cyclic._models.intensity.data_summary import EventTotals, summarize_events
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel, IntensityFitCache
from polars_cyclic._models.intensity.likelihood import build_objective
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.parametric_baseline import BaselineKind, ParametricBaseline
from polars_cyclic._models.intensity.residual_series import tabulate_intensity_series
from polars_cyclic._models.intensity.shape_pivot import ShapePivot, count_truncating_events
from polars_cyclic._models.intensity.solve import IntensitySolution, solve_intensity
from polars_cyclic._models.intensity.spec import IntensitySpec
from polars_cyclic._models.intensity.spell_batches import estimate_problem_size
from polars_cyclic._models.intensity.terms import choose_row_knots, validate_row_terms
from polars_cyclic._time.cycle import convert_span_to_ticks


def fit_intensity(
    history_spec: EventHistorySpec,
    columns: ModelColumns,
    *,
    baseline: BaselineKind,
    unit: str | float | timedelta | None,
    variance: Variance,
    frailty: Frailty = None,
) -> FittedIntensityModel:
    require_choice("baseline", baseline, ("constant", "power_law", "log_linear"))
    validate_variance(variance)
    validate_frailty(frailty, history_spec.event_schema.id, variance)
    design, row_columns = bind_time_terms(history_spec, columns)
    validate_row_terms(history_spec, row_columns, baseline)
    if find_aic_terms(row_columns.design):
        refit = partial(
            fit_intensity,
            history_spec,
            baseline=baseline,
            unit=unit,
            variance=variance,
            frailty=frailty,
        )
        return choose_row_knots(history_spec, replace(columns, design=design), refit)
    with open_history(history_spec, row_columns, "fit_intensity") as dataset:
        fitter = IntensityFitter.from_dataset(
            history_spec, dataset, design, baseline, unit, variance
        )
        fitter, encoding = replace(fitter, frailty=frailty), fitter.encoding
        if not (searched_terms := find_aic_terms(design)):
            return fitter.fit_design(encoding.design)
        tallies = {index: encoding.position_tallies[index] for index in searched_terms}
        selection = select_knots(encoding.design, tallies, lambda d: fitter.solve_design(d).aic)
        return replace(
            fitter.fit_design(selection.design),
            candidates=selection.candidates,
            fixed_knots_fit=fitter.fit_design(encoding.design),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class IntensityFitter:
    """Fits designs that differ only in the knots of their time terms to one open dataset."""

    history_spec: EventHistorySpec
    dataset: Dataset
    encoding: TimeEncoding
    baseline: ParametricBaseline
    totals: EventTotals
    unit: float
    variance: Variance
    frailty: Frailty = None

    @classmethod
    def from_dataset(
        cls,
        history_spec: EventHistorySpec,
        dataset: Dataset,
        design: Design,
        baseline_kind: BaselineKind,
        unit: str | float | timedelta | None,
        variance: Variance,
    ) -> Self:
        require_events(dataset.summary)
        axis = dataset.read_plan.axis
        unit_ticks = (
            axis.ticks_per_day if unit is None else convert_span_to_ticks(unit, axis, "unit")
        )
        baseline, totals = summarize_events(dataset, baseline_kind)
        return cls(
            history_spec=history_spec,
            dataset=dataset,
            encoding=fit_time_encoding(design, dataset),
            baseline=baseline,
            totals=totals,
            unit=float(unit_ticks),
            variance=variance,
        )

    def solve_design(self, design: Design) -> IntensitySolution:
        encoding = replace(self.encoding, design=design)
        spec = IntensitySpec.from_dataset(encoding, self.baseline, self.dataset)
        return solve_intensity(spec, self.dataset, self.totals, self.frailty)

    def fit_design(self, design: Design) -> FittedIntensityModel:
        solved = self.solve_design(design)
        model = self.build_model(solved)
        problem, frailty = self.build_covariance_problem(solved, model), None
        if solved.frailty is not None:
            types, type_indices = (
                self.dataset.read_plan.types,
                np.arange(len(model.spec.has_events)),
            )
            problem, frailty = solved.frailty.estimate_uncertainty(
                problem, self.variance, types, type_indices
            )
            condition = partial(frailty.condition_dataset, self.dataset)
            problem = replace(
                problem, tabulate_series=lambda: tabulate_intensity_series(model, condition())
            )
        covariance = estimate_covariance(problem, self.variance)
        return replace(self.assemble_fit(solved, model, problem, covariance), frailty=frailty)

    def build_model(self, solved: IntensitySolution) -> IntensityModel:
        """Return the model at the solution, with a covariance of 0."""
        estimate = solved.solution.estimate[0]
        return IntensityModel(
            spec=solved.context.spec,
            estimate=estimate,
            covariance=np.zeros((len(estimate),) * 2),
            unit=self.unit,
            origin=self.dataset.read_plan.model_columns.origin,
            exposure=self.totals.exposure,
        )

    def assemble_fit(
        self,
        solved: IntensitySolution,
        model: IntensityModel,
        problem: CovarianceProblem,
        covariance: CovarianceEstimate,
    ) -> FittedIntensityModel:
        """The parameters of `problem` start with those of `model`."""
        read_plan, spec, estimate, size = (
            self.dataset.read_plan,
            model.spec,
            model.estimate,
            len(model.estimate),
        )
        uncertainty = covariance.uncertainty
        if uncertainty is not None and len(problem.information) > size:
            uncertainty = uncertainty.transform(np.eye(size, len(problem.information)))
        design, parameters, unscale = spec.design, spec.parameters, spec.unscaling[0]
        estimates = CoefficientEstimates.from_covariance(
            covariance,
            problem.report,
            event_type_indices=parameters.event_type_indices,
            names=parameters.list_names(design),
            terms=tuple(design.column_terms[column].name for column in parameters.columns),
            values=unscale @ estimate,
            estimable=parameters.estimable,
            cluster_count=problem.cluster_count,
        )
        covariates, shape_pivot = spec.time_terms.covariates, None
        truncating_counts = count_truncating_events(self.dataset)
        is_poisson = not spec.baseline.is_virtual and solved.frailty is None
        if spec.baseline.is_power_law and covariance.is_automatic and is_poisson:
            shape_pivot = ShapePivot.from_solution(solved, self.dataset, truncating_counts)
        return FittedIntensityModel(
            design=design,
            estimates=estimates,
            event_types=read_plan.types,
            statistics=self._build_statistics(solved),
            offset=read_plan.model_columns.offset,
            event_schema=self.history_spec.event_schema,
            axis=read_plan.axis,
            cluster=read_plan.model_columns.cluster,
            time_covariate_schema=None if covariates is None else covariates.schema,
            time_covariates=covariates,
            model=replace(
                model, covariance=covariance.covariance[:size, :size], uncertainty=uncertainty
            ),
            model_covariance=covariance.inverse_information[:size, :size] * covariance.dispersion,
            likelihood_signature=self._build_likelihood_signature(solved),
            candidates=(),
            fixed_knots_fit=None,
            cache=IntensityFitCache(),
            shape_pivot=shape_pivot,
            truncating_counts=truncating_counts,
            source=self.dataset.source,
        )

    def build_covariance_problem(
        self, solved: IntensitySolution, model: IntensityModel
    ) -> CovarianceProblem:
        blocks, estimate = solved.blocks, model.estimate
        information = solved.solution.evaluation.information[0]
        column_variances = information.diagonal() / self.totals.events.sum()
        layout, cluster_count = find_cluster_layout(self.dataset)
        return CovarianceProblem(
            information=information,
            report=model.spec.unscaling[0],
            cluster_count=cluster_count,
            layout=layout,
            score_source=partial(blocks.map, reduce_cluster_scores, estimate, column_variances),
            build_jackknife=lambda: JackknifeProblem(
                estimate=estimate,
                build_objective=partial(build_objective, blocks),
                cells_per_refit=max(blocks.map(estimate_problem_size)) + len(estimate) ** 2,
            ),
            tabulate_series=partial(tabulate_intensity_series, model, self.dataset),
        )

    def _build_likelihood_signature(self, solved: IntensitySolution) -> tuple[object, ...]:
        totals, ticks_per_day = self.totals, self.dataset.read_plan.axis.ticks_per_day
        sums = np.array(
            [totals.events, totals.exposure / ticks_per_day, totals.times / ticks_per_day]
        )
        data_kind = "counts" if solved.context.is_interval_censored else "event times"
        return (f"Poisson-process likelihood of {data_kind}", *sums.ravel().tolist())

    def _build_statistics(self, solved: IntensitySolution) -> tuple[tuple[str, object], ...]:
        summary, parameter_count = self.dataset.summary, solved.parameter_count
        penalty = parameter_count * math.log(self.totals.events.sum())
        return (
            ("baseline", self.baseline.baseline_kind),
            ("subjects", summary.subject_count),
            ("events", int(summary.event_counts.sum())),
            ("dropped_events", summary.dropped_event_count),
            ("parameters", parameter_count),
            ("log_likelihood", solved.log_likelihood),
            ("aic", solved.aic),
            ("bic", penalty - 2 * solved.log_likelihood),
            ("iterations", solved.solution.iterations),
        )
