"""Fitting the intensity model with imperfect repair."""

import math
from dataclasses import fields, replace
from datetime import timedelta
from functools import partial

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import Dataset, open_history
from polars_cyclic._data.time_design import bind_time_terms
from polars_cyclic._design.selection import find_aic_terms
from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._execution.config import get_config
from polars_cyclic._inference.covariance import Variance, estimate_covariance
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._models.intensity.estimate import IntensityFitter
from polars_cyclic._models.intensity.parametric_baseline import BaselineKind
from polars_cyclic._models.intensity.repair.fitted_model import FittedRepairModel
from polars_cyclic._models.intensity.repair.likelihood import RepairLikelihood, reduce_joint_scores
from polars_cyclic._models.intensity.repair.profile import RepairProfile, RepairSearch
from polars_cyclic._models.intensity.repair.virtual_age import (
    RepairKind,
    apply_virtual_ages,
    split_dataset,
    tabulate_final_states,
)
from polars_cyclic._models.intensity.terms import validate_row_terms


def fit_imperfect_repair(
    history_spec: EventHistorySpec,
    columns: ModelColumns,
    *,
    repair: RepairKind,
    baseline: BaselineKind,
    unit: str | float | timedelta | None,
    variance: Variance,
) -> FittedRepairModel:
    require_choice("repair", repair, (None, "kijima1", "kijima2"))
    require_choice("baseline with `repair`", baseline, ("power_law", "log_linear"))
    require_choice("variance with `repair`", variance, ("auto", "robust", "model"))
    design, row_columns = bind_time_terms(history_spec, columns)
    if find_aic_terms(design):
        raise ArgumentError('`repair` does not support knots="aic"', "give the number of knots")
    validate_row_terms(history_spec, row_columns, baseline)
    with open_history(history_spec, row_columns, "fit_intensity") as dataset:
        fitter = IntensityFitter.from_dataset(
            history_spec, dataset, design, baseline, unit, variance
        )
        fitter = replace(fitter, baseline=replace(fitter.baseline, is_virtual=True))
        split = split_dataset(dataset)
        minimal = fitter.solve_design(fitter.encoding.design)
        # Under type II, a virtual age is a polynomial in q of the degree of the repair count.
        degree = dataset.summary.event_counts.sum() / dataset.summary.subject_count
        log_step = 0.005 / max(degree * (repair == "kijima2"), 2)
        likelihood = RepairLikelihood(context=minimal.context, kind=repair, log_step=log_step)
        search = RepairSearch(
            blocks=split.blocks,
            likelihood=likelihood,
            start=minimal.solution.estimate[0],
            is_in_memory=len(dataset.summary.cluster_offsets) == 1 and get_config().client is None,
        )
        profile, information = search.find_maximum()
        return _build_fit(fitter, split, likelihood, profile, information)


def _build_fit(
    fitter: IntensityFitter,
    split: Dataset,
    likelihood: RepairLikelihood,
    profile: RepairProfile,
    information: Array | None,
) -> FittedRepairModel:
    """Fit at the estimate of q. Without the joint `information`, q is treated as known."""
    kind, q = likelihood.kind, profile.q
    blocks = split.blocks.transform(apply_virtual_ages, kind, q, keep=True)
    fitter = replace(fitter, dataset=replace(split, blocks=blocks))
    solved = fitter.solve_design(fitter.encoding.design)
    model = fitter.build_model(solved)
    problem, size = fitter.build_covariance_problem(solved, model), len(model.estimate)
    if information is not None:
        column_variances = information.diagonal() / fitter.totals.events.sum()
        arguments = (
            replace(likelihood, context=solved.context),
            np.append(model.estimate, math.log(q)),
        )
        problem = replace(
            problem,
            information=information,
            report=np.pad(problem.report, ((0, 0), (0, 1))),
            score_source=partial(
                split.blocks.map, reduce_joint_scores, *arguments, column_variances
            ),
        )
    covariance = estimate_covariance(problem, fitter.variance)
    fit = fitter.assemble_fit(solved, model, problem, covariance)
    joint_size = len(problem.information)
    joint_estimates = CoefficientEstimates.from_covariance(
        replace(covariance, clusters=None),
        np.eye(size + 1, joint_size),
        event_type_indices=(),
        names=(),
        terms=(),
        values=np.append(model.estimate, math.log(q) if q else 0),
        estimable=np.arange(size + 1) < joint_size,
        cluster_count=problem.cluster_count,
    )
    statistics = dict(fit.statistics)
    statistics["parameters"] += 1
    statistics["aic"] += 2
    statistics["bic"] += math.log(fitter.totals.events.sum())
    state = {item.name: getattr(fit, item.name) for item in fields(fit)}
    state["statistics"] = (*statistics.items(), ("repair", kind))
    return FittedRepairModel(
        **state,
        has_terminal_events=fitter.history_spec.terminal is not None,
        repair_kind=kind,
        profile=profile,
        joint_estimates=joint_estimates,
        subject_states=pl.concat(split.blocks.map(tabulate_final_states, kind, q)),
    )
