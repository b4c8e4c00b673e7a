"""The roughness penalties of a GLM's splines, and their REML smoothing parameters."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._design.design import Design
from polars_cyclic._design.scaling import ColumnScaling
from polars_cyclic._inference.smoothing import (
    QuadraticPenalty,
    SmoothingSolution,
    add_penalty,
    maximise_reml,
    sum_penalties,
)
from polars_cyclic._inference.solver import maximise_batch
from polars_cyclic._models.glm import likelihood
from polars_cyclic._models.glm.family import Poisson, create_family
from polars_cyclic._models.glm.objective import MIN_VARIANCE, GLMObjective, Smoothing


def apply_penalties(
    objective: GLMObjective, log_smoothing: Mapping[str, float] | None = None
) -> GLMObjective:
    """Return the objective with its penalties, at `log_smoothing` or else at the REML estimate."""
    penalties = _build_penalties(objective)
    if not penalties:
        return objective
    listed = list(penalties.values())

    def fix_smoothing(
        values: Array, theta: Array | None = None, alpha: float = 0.0
    ) -> GLMObjective:
        smoothing = Smoothing(
            log_smoothing=dict(zip(penalties, values.tolist(), strict=True)),
            penalty=sum_penalties(listed, values),
            theta=theta,
            alpha=alpha,
        )
        return replace(objective, smoothing=smoothing)

    if log_smoothing is not None:
        return fix_smoothing(np.array([log_smoothing[name] for name in penalties]))
    family_name = objective.dataset.columns.family
    evaluator = objective.create_evaluator(create_family(family_name))
    information = evaluator(objective.intercept_only_start[None]).information[0]
    neutral = np.array([penalty.compute_neutral_smoothing(information) for penalty in listed])
    start = SmoothingSolution(theta=fix_smoothing(neutral).maximize().theta, log_smoothing=neutral)
    has_scale = family_name in ("gaussian", "quasipoisson")
    scale_estimator = partial(_estimate_scale, objective) if has_scale else None
    solution = maximise_reml(evaluator, listed, start, scale_estimator)
    alpha = objective.estimate_initial_alpha(solution.theta)
    if not alpha:
        return fix_smoothing(solution.log_smoothing, solution.theta)
    evaluator = partial(objective.blocks.sum, likelihood.evaluate_likelihood_with_alpha)
    penalised = add_penalty(evaluator, sum_penalties(listed, solution.log_smoothing))
    theta = maximise_batch(penalised, np.append(solution.theta, math.log(alpha))[None]).estimate[0]
    solution = maximise_reml(evaluator, listed, replace(solution, theta=theta))
    return fix_smoothing(solution.log_smoothing, solution.theta[:-1], math.exp(solution.theta[-1]))


def diagonalise_penalties(design: Design, scaling: ColumnScaling) -> ColumnScaling:
    """Return a scaling in which each penalised curve is orthogonal, and its penalty diagonal.

    The penalised information is then well conditioned at any λ, and where knots have no rows.
    """
    whitening = dict(scaling.whitening)
    for term, column_slice in zip(design.terms, design.column_slices, strict=True):
        if term.basis is None or (root := term.build_penalty()) is None:
            continue
        edges = np.unique(np.append(term.basis.breakpoints, [0, 1] if term.basis.cycle else []))
        nodes = np.linspace(edges[:-1], edges[1:], 4, endpoint=False).ravel()
        columns = np.array(term.basis.build_columns(nodes)).T
        triangle = np.linalg.qr(columns - columns.mean(axis=0), "r")
        orthogonal = np.linalg.inv(triangle) * math.sqrt(len(nodes)) / 2
        rotated = np.linalg.svd(root @ orthogonal, full_matrices=False).Vh @ orthogonal.T
        for first in range(column_slice.start, column_slice.stop, len(rotated)):
            if np.isfinite(scale := scaling.scale[first : first + len(rotated)]).all():
                whitening[first] = rotated * scale
    return replace(scaling, whitening=tuple(whitening.items()))


def _build_penalties(objective: GLMObjective) -> dict[str, QuadraticPenalty]:
    """Return each penalised term's ∫ f''², summed over its groups, in the solver's parameters."""
    design, penalties = objective.design, {}
    for term, column_slice in zip(design.terms, design.column_slices, strict=True):
        if term.basis is not None and (root := term.build_penalty()) is not None:
            unscaling = objective.build_unscaling(0.0)[0][1:][column_slice]
            is_fitted = objective.is_free[1:][column_slice].reshape(-1, root.shape[1]).all(axis=1)
            curves = unscaling.reshape(len(is_fitted), root.shape[1], -1)[is_fitted]
            if len(curves):
                factor = np.concatenate(root @ curves)
                rank = len(curves) * (root.shape[1] - (term.basis.cycle is None))
                penalties[term.name] = QuadraticPenalty(matrix=factor.T @ factor, rank=rank)
    return penalties


def _estimate_scale(objective: GLMObjective, theta: Array, value: float, edf: float) -> float:
    pearson = -2 * value
    if not objective.is_gaussian:
        blocks = objective.condition_on_strata(theta).blocks
        pearson = blocks.sum(likelihood.sum_pearson_statistic, Poisson(), theta)
    return max(pearson / max(objective.free_row_count - edf, 1), MIN_VARIANCE)
