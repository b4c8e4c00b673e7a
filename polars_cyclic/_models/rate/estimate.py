"""Fitting the rate model: from a history to coefficients and their covariance."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import Dataset, DataSource, open_history, require_events
from polars_cyclic._data.time_covariates import TimeCovariates
from polars_cyclic._data.time_design import bind_time_terms, fit_time_encoding
from polars_cyclic._design.design import Design
from polars_cyclic._design.holidays import Holidays
from polars_cyclic._errors import ArgumentError, FitError
from polars_cyclic._inference.common_shocks import ResidualSeries
from polars_cyclic._inference.covariance import (
    CovarianceEstimate,
    CovarianceProblem,
    Variance,
    build_model_estimate,
    estimate_covariance,
)
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._inference.solver import (
    Evaluation,
    Solution,
    format_names,
    maximise_likelihood,
    require_independent,
)
from polars_cyclic._models.frailty.estimate import FrailtyEstimate, FrailtyFit
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.cache import RateFitCache
from polars_cyclic._models.rate.cluster_scores import build_cluster_problem
from polars_cyclic._models.rate.fitted_model import FittedRateModel
from polars_cyclic._models.rate.frailty_likelihood import RateFrailtyLikelihood
from polars_cyclic._models.rate.likelihood import PartialLikelihood
from polars_cyclic._models.rate.marginal import MarginalRiskSetDataset
from polars_cyclic._models.rate.model import RateModel, RateSpec
from polars_cyclic._models.rate.residual_series import tabulate_rate_series
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset
from polars_cyclic._models.rate.specification import RateOptions, build_spec
from polars_cyclic._models.rate.stratified_reader import (
    MAX_BASELINES,
    get_baseline_types,
    get_strata_layout,
)
from polars_cyclic._models.rate.time_terms import RateTimeTerms
from polars_cyclic._time.axis import TimeAxis


@dataclass(frozen=True, eq=False, kw_only=True)
class RateFitStatistics:
    subject_count: int
    cluster_count: int
    event_count: int
    dropped_event_count: int
    log_likelihood: float
    iterations: int


def fit_rate(
    history_spec: EventHistorySpec, model_columns: ModelColumns, options: RateOptions
) -> FittedRateModel:
    design, row_columns = bind_time_terms(history_spec, model_columns)
    with open_history(history_spec, row_columns, "fit_rate") as dataset:
        return fit_rate_dataset(dataset, design, options)


def fit_rate_dataset(dataset: Dataset, design: Design, options: RateOptions) -> FittedRateModel:
    """Fit an open dataset, which has the row terms of `design`."""
    read_plan, summary = dataset.read_plan, dataset.summary
    require_events(summary)
    strata = get_strata_layout(dataset.source)
    design = fit_time_encoding(design, dataset).design
    time_terms = RateTimeTerms.from_dataset(design, dataset)
    is_marginal = options.estimand == "marginal"
    if is_marginal and strata is not None and strata.stacked_axis is not None:
        raise ArgumentError(
            f'estimand="marginal" needs at most {MAX_BASELINES} pairs of event type and stratum',
            "merge strata",
        )
    if is_marginal and summary.cluster_count < 2:
        raise FitError('estimand="marginal" needs two or more clusters, and there is one')
    dataset_class = MarginalRiskSetDataset if is_marginal else RiskSetDataset
    risk_data = dataset_class(build_spec(dataset, options, time_terms), design, dataset)
    likelihood, solution = _maximise_likelihood(
        risk_data,
        design,
        read_plan.types if strata is None else strata.types,
        has_strata=strata is not None,
    )
    spec = risk_data.spec
    unscaling_matrix = spec.parameters.build_unscaling_matrix(spec.scaling.transform)
    beta, information = solution.estimate[0], solution.evaluation.information[0]
    problem = build_cluster_problem(risk_data, likelihood, information, unscaling_matrix)
    log_likelihood, frailty = float(solution.evaluation.value[0]), None
    if isinstance(risk_data, MarginalRiskSetDataset):
        problem = replace(problem, score_source=risk_data.build_score_source(beta))
    if options.frailty is not None:
        types, type_indices = get_baseline_types(dataset)
        mixture = RateFrailtyLikelihood(risk_data, type_indices)
        fit = FrailtyFit.from_start(mixture, mixture.build_start(beta), summary.subject_count)
        problem, frailty = fit.estimate_uncertainty(problem, options.variance, types, type_indices)
        beta, log_likelihood = fit.solution.parameters[: len(beta)], log_likelihood + fit.gain
        risk_data.blocks, information = mixture.blocks, mixture.complete_information
    model, covariance = _estimate_covariance(
        risk_data, problem, beta, information, options.variance
    )
    counts = RateFitStatistics(
        subject_count=summary.subject_count,
        cluster_count=risk_data.cluster_count,
        event_count=int(summary.event_counts.sum()),
        dropped_event_count=summary.dropped_event_count,
        log_likelihood=log_likelihood,
        iterations=solution.iterations,
    )
    return assemble_fit(
        model,
        covariance,
        unscaling_matrix,
        counts,
        dataset.source,
        read_plan.axis,
        design,
        None if time_terms is None else time_terms.encoded_covariates,
        frailty,
    )


def assemble_fit(
    model: RateModel,
    covariance: CovarianceEstimate,
    unscaling_matrix: Array,
    counts: RateFitStatistics,
    source: DataSource,
    axis: TimeAxis,
    design: Design,
    time_covariates: TimeCovariates | None = None,
    frailty: FrailtyEstimate | None = None,
) -> FittedRateModel:
    model_columns, parameters = source.model_columns, model.spec.parameters
    free_count = len(model.beta) + (frailty.parameter_count if frailty else 0)
    estimates = CoefficientEstimates.from_covariance(
        covariance,
        unscaling_matrix,
        event_type_indices=parameters.event_type_indices,
        names=parameters.list_names(design),
        terms=tuple(design.column_terms[column].name for column in parameters.columns),
        values=unscaling_matrix @ model.beta,
        estimable=parameters.estimable,
        cluster_count=counts.cluster_count,
    )
    statistics: dict[str, float | None] = {
        "subjects": counts.subject_count,
        "events": counts.event_count,
        "dropped_events": counts.dropped_event_count,
        "log_likelihood": counts.log_likelihood,
        "aic": 2 * (free_count - counts.log_likelihood),
        "bic": free_count * math.log(counts.event_count) - 2 * counts.log_likelihood,
        "iterations": counts.iterations,
    }
    if model.spec.estimand == "marginal":  # It solves an estimating equation.
        statistics |= dict.fromkeys(("log_likelihood", "aic", "bic"))
    return FittedRateModel(
        design=design,
        estimates=estimates,
        event_types=source.types,
        statistics=tuple(statistics.items()),
        offset=model_columns.offset,
        event_schema=source.reader.history_spec.event_schema,
        axis=axis,
        cluster=model_columns.cluster,
        model=model,
        cache=RateFitCache(),
        efron_cache=RateFitCache() if model.spec.ties == "efron" else None,
        time_covariate_schema=None if time_covariates is None else time_covariates.schema,
        time_covariates=time_covariates,
        frailty=frailty,
        source=source,
    )


def _maximise_likelihood(
    risk_data: RiskSetDataset, design: Design, types: tuple[Any, ...] | None, *, has_strata: bool
) -> tuple[PartialLikelihood, Solution]:
    likelihood, evaluation, is_common = _evaluate_at_zero(risk_data)
    parameters = risk_data.spec.parameters
    if risk_data.spec.risk_sets == "pooled" and risk_data.spec.time_columns:
        # A holiday on a fixed date of the cycle is already part of the baseline.
        is_absorbed = np.array([isinstance(t.basis, Holidays) for t in design.column_terms])
        is_absorbed = is_absorbed[list(parameters.columns)] & parameters.free_mask
        is_absorbed[parameters.free_mask] &= is_common
        if is_absorbed.any():
            risk_data.fix_time_parameters(is_absorbed)
            likelihood, evaluation, is_common = _evaluate_at_zero(risk_data)
    parameters = risk_data.spec.parameters
    labels = np.array(parameters.format_labels(design, types), str)[parameters.free_mask].tolist()
    if is_common.any():
        raise _build_common_term_error(format_names(labels, is_common), risk_data.spec, has_strata)
    require_independent(evaluation.information[0], labels, likelihood.gram_diagonal[0])
    return likelihood, maximise_likelihood(likelihood, np.zeros(len(labels)), labels, evaluation)


def _evaluate_at_zero(risk_data: RiskSetDataset) -> tuple[PartialLikelihood, Evaluation, Array]:
    """Return the likelihood, its value at 0, and which columns are constant in every risk set."""
    likelihood = risk_data.build_likelihood()
    with np.errstate(all="ignore"):
        evaluation = likelihood(np.zeros((1, risk_data.spec.parameters.free_mask.sum())))
    if not np.isfinite(evaluation.value[0] + evaluation.information.sum()):
        raise FitError(
            "the log-likelihood is not finite at coefficients of 0: `weights` or `offset` has too "
            "wide a range",
            "`offset` is on the log scale; pass pl.col(...).log() for an exposure",
        )
    gram = likelihood.gram_diagonal[0]
    is_common = (gram > 0) & (evaluation.information[0].diagonal() <= 1e-10 * gram)
    return likelihood, evaluation, is_common


def _build_common_term_error(names: str, spec: RateSpec, has_strata: bool) -> FitError:
    if has_strata:
        hint = "each stratum's baseline already includes it: drop the term"
    elif spec.risk_sets == "pooled":
        hint = "the baseline already includes it: drop the term, or use a shorter cycle"
    elif any(spec.cycles):
        hint = 'use risk_sets="pooled" for what differs between cycles, or use fit_intensity'
    else:
        hint = (
            "a baseline in calendar time already includes it: drop the term, or use fit_intensity"
        )
    return FitError(
        f"collinear terms: {names} is the same for everyone at risk at each "
        f"{'gap' if spec.risk_sets == 'pooled' else 'time'}, so it cancels out of the risk sets",
        hint,
        code="collinear",
    )


def _estimate_covariance(
    risk_data: RiskSetDataset,
    problem: CovarianceProblem,
    beta: Array,
    information: Array,
    variance: Variance,
) -> tuple[RateModel, CovarianceEstimate]:
    """`information` is the partial likelihood's, at the posterior means of any frailties."""
    summary, spec = risk_data.summary, risk_data.spec
    problem = replace(
        problem,
        build_jackknife=partial(risk_data.build_jackknife, beta),
        # A shock that is common to everyone at risk cancels out of calendar risk sets.
        tabulate_series=partial(_tabulate_coefficient_series, risk_data, beta, information)
        if spec.risk_sets == "pooled" and len(beta)
        else None,
    )
    covariance = estimate_covariance(problem, variance)
    model = RateModel.from_estimate(
        spec, beta, covariance, risk_data.totals, summary.cluster_offsets
    )
    if problem.shock_information is not None:
        model = replace(model, inverse_information=np.linalg.inv(information))
    return model, covariance


def _tabulate_coefficient_series(
    risk_data: RiskSetDataset, beta: Array, information: Array
) -> list[ResidualSeries]:
    """Return the series for the coefficients' covariance. This consumes the blocks."""
    spec, estimate = risk_data.spec, build_model_estimate(information)
    model = RateModel.from_estimate(spec, beta, estimate, risk_data.totals, {})
    all_series = tabulate_rate_series(BaselineEstimator(model, risk_data, influence=False))
    return [
        series.select_coefficients(indices)
        for series, indices in zip(all_series, spec.parameter_indices, strict=True)
        if series is not None
    ]
