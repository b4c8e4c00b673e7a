"""Score and likelihood-ratio tests of any contrasts, from a refit with the contrasts fixed at 0."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, Protocol

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.glm_dataset import GLMDataset
from polars_cyclic._design.design import Covariate, Design
from polars_cyclic._design.selection import FIXED_KNOTS, replace_basis, set_knot_count
from polars_cyclic._inference.covariance import Variance
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._inference.tables import HypothesisTest, build_chi_squared_test
from polars_cyclic._models.fitted_model import FittedModel
from polars_cyclic._models.glm.inference import compute_glm_inference
from polars_cyclic._models.glm.objective import GLMObjective, GLMSolution
from polars_cyclic._models.glm.objective_setup import open_glm_objective
from polars_cyclic._models.periodic_curves import PeriodicCurves

type TestMethod = Literal["score", "lrt", "wald"]
METHODS = ("score", "lrt", "wald")

type TestResults = tuple[HypothesisTest, ...]
"""A test by each of `METHODS`. The Wald test is absent if the fit's own estimates give it."""


class GLMHypothesis(Protocol):
    @property
    def terms(self) -> tuple[str, ...]:
        """The terms that are tested whole."""

    @property
    def omitted_terms(self) -> tuple[str, ...]:
        """The terms that are absent under the null hypothesis."""

    def build_contrasts(self, design: Design, estimates: CoefficientEstimates) -> Array: ...


@dataclass(frozen=True, kw_only=True)
class SeasonalHypothesis:
    """The periodic `terms` are flat or, with `compares_groups`, parallel between groups."""

    terms: tuple[str, ...]
    compares_groups: bool = False

    @property
    def omitted_terms(self) -> tuple[str, ...]:
        return () if self.compares_groups else self.terms

    def build_contrasts(self, design: Design, estimates: CoefficientEstimates) -> Array:
        curves = PeriodicCurves(design=design, estimates=estimates, build_type_column=lambda _: {})
        if self.compares_groups:
            return np.concatenate([curves.build_group_contrasts(term) for term in self.terms])
        return curves.build_flat_contrasts(self.terms)


@dataclass(frozen=True, eq=False, kw_only=True)
class CoefficientHypothesis:
    """The `covariates` have no effect."""

    model: FittedModel
    covariates: Sequence[Covariate]

    @property
    def omitted_terms(self) -> tuple[str, ...]:
        mask = self.model.select_coefficients(self.covariates)
        names = np.array(self.model.estimates.terms)
        return tuple(map(str, set(names[mask]) - set(names[~mask])))

    @property
    def terms(self) -> tuple[str, ...]:
        """The omitted terms, and those whose curves are compared between groups."""
        contrasts = self.model.build_contrasts(self.covariates) != 0
        is_compared = contrasts[contrasts.sum(axis=1) > 1].any(axis=0)
        return (*self.omitted_terms, *compress(self.model.estimates.terms, is_compared))

    def build_contrasts(self, design: Design, estimates: CoefficientEstimates) -> Array:
        model = replace(self.model, design=design, estimates=estimates)
        return model.build_contrasts(self.covariates)


def remove_penalties(dataset: GLMDataset, design: Design, names: Collection[str]) -> Design:
    """Return the design with `FIXED_KNOTS` unpenalised knots in these terms, if penalised."""
    for index, term in enumerate(design.terms):
        if term.basis and term.basis.is_penalised and term.name in names:
            design = replace_basis(design, index, term.basis.replace(penalty=None))
            design = set_knot_count(design, index, FIXED_KNOTS, dataset.count_positions(index))
    return design


def run_likelihood_tests(
    dataset: GLMDataset,
    design: Design,
    hypotheses: Sequence[GLMHypothesis],
    variance: Variance,
    fitted_estimates: CoefficientEstimates | None,
) -> list[TestResults]:
    """Test each hypothesis. `fitted_estimates` is None if `design` is not the fit's own."""
    with open_glm_objective(dataset, design) as objective:
        solution = objective.maximize()
        estimates = (
            fitted_estimates or compute_glm_inference(objective, solution, variance).estimates
        )
        return [
            _test_hypothesis(objective, solution, estimates, hypothesis, fitted_estimates is None)
            for hypothesis in hypotheses
        ]


def get_model_dispersion(estimates: CoefficientEstimates) -> float:
    """Return the dispersion that scales a model-based variance; 1 for any other variance."""
    return float(estimates.dispersion) if estimates.method == "model" else 1.0


def _test_hypothesis(
    objective: GLMObjective,
    solution: GLMSolution,
    estimates: CoefficientEstimates,
    hypothesis: GLMHypothesis,
    needs_wald_test: bool,
) -> TestResults:
    contrasts = hypothesis.build_contrasts(objective.design, estimates)
    null_solution = _maximize_under_null(objective, solution, contrasts)
    null_likelihood = objective.compute_log_likelihood(null_solution)
    score = objective.create_evaluator(null_solution.family)(null_solution.theta[None]).score[0]
    score_statistic = score @ np.linalg.lstsq(null_solution.information, score)[0]
    likelihood_ratio = 2 * (objective.compute_log_likelihood(solution) - null_likelihood)
    dispersion, df = get_model_dispersion(estimates), len(contrasts)
    penalty_ratio = 2 * (solution.penalty_value - null_solution.penalty_value)
    if objective.is_gaussian:
        residual_df = objective.total_weight - len(solution.theta) + df
        penalty_ratio /= float(
            objective.compute_residual_variance(solution.value, objective.total_weight)
        )
        score_statistic /= objective.compute_residual_variance(null_solution.value, residual_df)
        dispersion = 1.0
    elif objective.dataset.columns.family == "quasipoisson":
        dispersion = estimates.dispersion
    statistics = {
        "score": score_statistic / dispersion,
        "lrt": (likelihood_ratio + penalty_ratio) / dispersion,
    }
    boundary_count = objective.support.count_boundary_levels(hypothesis.omitted_terms)
    if not boundary_count:
        tests = [build_chi_squared_test(name, value, df) for name, value in statistics.items()]
        return (*tests, estimates.run_wald_test(contrasts)) if needs_wald_test else tuple(tests)

    # An infinite coefficient has no Wald or score statistic here, since its rows were left out.
    # Its evidence is the likelihood that the null model loses by having to fit those rows too.
    with open_glm_objective(objective.dataset, objective.design, hypothesis.omitted_terms) as null:
        boundary_ratio = 2 * (null_likelihood - null.compute_log_likelihood(null.maximize()))
    statistics = {name: value + boundary_ratio / dispersion for name, value in statistics.items()}
    df += boundary_count
    tests = [build_chi_squared_test(name, value, df) for name, value in statistics.items()]
    return (*tests, estimates.run_boundary_wald_test(contrasts, boundary_ratio, boundary_count))


def _maximize_under_null(
    objective: GLMObjective, solution: GLMSolution, contrasts: Array
) -> GLMSolution:
    if not len(contrasts):
        return solution
    matrix, vector = (a[objective.reported_coefficients] for a in objective.build_unscaling(0.0))
    contrast_count, scaled = len(contrasts), contrasts @ matrix
    axes, triangle = np.linalg.qr(scaled.T, "complete")
    constrained_axes, free_axes = axes[:, :contrast_count], axes[:, contrast_count:]
    constraint_residual = np.linalg.solve(
        triangle[:contrast_count].T, scaled @ solution.theta + contrasts @ vector
    )
    # Start from the projection on the null hypothesis, in the metric of the information.
    directions = np.linalg.solve(solution.information, constrained_axes)
    step = directions @ np.linalg.solve(constrained_axes.T @ directions, constraint_residual)
    return objective.maximize_in_subspace(solution.theta - step, free_axes)
