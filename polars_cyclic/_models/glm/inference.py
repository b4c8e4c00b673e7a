"""From a GLM's solution to its coefficients, their covariance and its statistics."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._design.design import Design
from polars_cyclic._errors import FitError
from polars_cyclic._inference.covariance import Variance, estimate_covariance
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._inference.tables import HypothesisTest, build_f_test
from polars_cyclic._models.glm.covariance import build_covariance_problem
from polars_cyclic._models.glm.objective import MIN_VARIANCE, GLMObjective, GLMSolution
from polars_cyclic._models.glm.support import DesignSupport
from polars_cyclic._models.glm.variance_components import (
    VarianceComponents,
    sum_residuals,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMEstimates(CoefficientEstimates):
    residual_df: float = math.inf
    """Finite where the model's variance is itself an estimate, as a Gaussian's is."""

    @property
    def df(self) -> float:
        return self.residual_df if self.method == "model" else super().df

    def run_wald_test(self, contrasts: Array) -> HypothesisTest:
        if self.uncertainty is not None:
            return super().run_wald_test(contrasts)
        contrast_count = len(contrasts)
        # Only models from version 1 files are automatic and have no `uncertainty`.
        singular = (
            self.is_automatic and self.cluster_count <= len(self.values) and contrast_count > 1
        )
        if self.method != "model" and not singular:
            return super().run_wald_test(contrasts)
        test = CoefficientEstimates.run_wald_test(replace(self, method="model"), contrasts)
        if math.isfinite(self.residual_df):
            test = _build_f_test(test.statistic / contrast_count, contrast_count, self.residual_df)
        if self.method == "model":
            return test
        # Too few clusters for their own covariance can still show by how much, on average, the
        # model's is too small (Rao and Scott's correction). The weaker evidence stands.
        model, empirical = (
            contrasts @ c @ contrasts.T for c in (self.model_covariance, self.covariance)
        )
        effects = contrasts @ self.values
        solved = np.linalg.solve(model, np.column_stack([empirical, effects]))
        ratio = effects @ solved[:, -1] / max(np.trace(solved), 1e-300)
        corrected = _build_f_test(ratio, contrast_count, contrast_count * (self.cluster_count - 1))
        return max(test, corrected, key=lambda candidate: candidate.p_value)


def _build_f_test(statistic: float, contrast_count: int, df: float) -> HypothesisTest:
    return build_f_test("wald", statistic, contrast_count, df)


@dataclass(frozen=True, eq=False, kw_only=True)
class CentredGLM:
    """The model about its columns' means, where no digits cancel however far those are from 0."""

    design: Design
    centre: Array
    estimates: GLMEstimates
    alpha: float
    variance_components: VarianceComponents
    support: DesignSupport

    @property
    def has_intercept(self) -> bool:
        return len(self.estimates.values) > len(self.centre)


class GLMInference(NamedTuple):
    estimates: GLMEstimates
    model: CentredGLM
    statistics: tuple[tuple[str, Any], ...]


def compute_glm_inference(
    objective: GLMObjective, solution: GLMSolution, variance: Variance
) -> GLMInference:
    objective, shrunk_count = (
        objective.condition_on_strata(solution.theta),
        objective.count_shrunk_parameters(solution),
    )
    dataset, coefficient_count = objective.dataset, len(solution.theta) - shrunk_count
    totals, columns, cluster_count = dataset.totals, dataset.columns, dataset.cluster_count
    residual_df, is_quasi = (
        objective.free_row_count - coefficient_count,
        columns.family == "quasipoisson",
    )
    has_estimated_scale = objective.is_gaussian or is_quasi
    if has_estimated_scale and residual_df <= 0:
        raise FitError(
            f"{objective.total_weight:g} rows and {coefficient_count:g} coefficients leave no "
            "degrees of freedom for the dispersion",
            "use fewer terms; weights count rows, so do not scale them to add up to 1",
        )
    variance_components, deviance = VarianceComponents(), -2 * solution.value
    scale = dispersion = 1.0
    if objective.is_gaussian:
        scale = float(objective.compute_residual_variance(solution.value, residual_df))
    if dataset.has_count_response or cluster_count:
        residual_sums = objective.blocks.sum(
            sum_residuals, solution.family, solution.theta, dataset.encoding
        )
        deviance, excess = residual_sums.deviance, 0.0
        if is_quasi:  # the response over the dispersion has the variance of a Poisson count
            scale = max(float(residual_sums.pearson / residual_df), MIN_VARIANCE)
            time_bin_sums = residual_sums.time_bin_sums / scale
            residual_sums = residual_sums._replace(time_bin_sums=time_bin_sums)
        elif dataset.has_count_response and residual_df > 0:
            ratio = max(residual_sums.pearson / residual_df, 1.0)
            excess = (ratio - 1) * objective.total_weight / residual_sums.slope
            if columns.family != "negative_binomial":
                dispersion = float(ratio)
        non_basis_count = 1 + sum(term.basis is None for term in objective.design.column_terms)
        variance_components = VarianceComponents.from_residual_sums(
            residual_sums,
            dataset.encoding,
            cluster_count,
            excess,
            objective.response_scale,
            non_basis_count,
        )
    residual_df = residual_df if has_estimated_scale else math.inf
    problem = build_covariance_problem(
        objective, solution, scale=scale, dispersion=dispersion, residual_df=residual_df
    )
    covariance = estimate_covariance(problem, variance)
    if objective.smoothing is not None and covariance.method != "model":
        # The smoothing bias, which the model's Bayesian covariance includes, and a sandwich lacks.
        inverse = covariance.inverse_information
        bias = inverse @ objective.smoothing.penalty @ inverse * covariance.dispersion
        covariance = replace(covariance, covariance=covariance.covariance + bias)
    term_names = (
        objective.coefficient_names[0],
        *(term.name for term in objective.design.column_terms),
    )

    def build_estimates(centre: Array | float, rows: slice) -> GLMEstimates:
        matrix, vector = (array[rows] for array in objective.build_unscaling(centre))
        return GLMEstimates.from_covariance(
            covariance,
            matrix,
            event_type_indices=(None,) * len(matrix),
            names=tuple(objective.coefficient_names[rows]),
            terms=term_names[rows],
            values=matrix @ solution.theta + vector,
            estimable=objective.is_free[rows],
            cluster_count=problem.cluster_count or totals.row_count,
            dispersion=covariance.dispersion * objective.response_scale**2,
            residual_df=residual_df,
        )

    centre = objective.column_sums[1:] / objective.total_weight
    log_likelihood = objective.compute_log_likelihood(solution)
    effective_count = objective.parameter_count - shrunk_count
    statistics: dict[str, Any] = {
        "family": columns.family,
        "rows": totals.row_count,
        "parameters": objective.parameter_count,
        "log_likelihood": log_likelihood,
        "aic": 2 * effective_count - 2 * log_likelihood,
        "bic": math.log(totals.total_weight) * effective_count - 2 * log_likelihood,
        "deviance": max(float(deviance), 0.0) * objective.response_scale**2,
        **({"alpha": solution.alpha} if columns.family == "negative_binomial" else {}),
        "iterations": solution.iterations,
    }
    if objective.smoothing is not None:
        statistics["edf"] = coefficient_count - (objective.strata is not None)
    if objective.strata is not None:
        statistics["strata"] = objective.strata.informative_count
    if is_quasi:
        statistics |= dict.fromkeys(("log_likelihood", "aic", "bic"))
    centred = build_estimates(centre, objective.reported_coefficients)
    if centred.uncertainty is not None:  # its intercept is not the reported one
        uncertainty = replace(centred.uncertainty, coefficient_inverse_df=None)
        centred = replace(centred, uncertainty=uncertainty)
    model = CentredGLM(
        design=objective.design,
        centre=centre,
        estimates=centred,
        alpha=solution.alpha,
        variance_components=variance_components,
        support=objective.support,
    )
    return GLMInference(
        estimates=build_estimates(0.0, objective.reported_coefficients),
        model=model,
        statistics=tuple(statistics.items()),
    )
