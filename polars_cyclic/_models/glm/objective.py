"""The likelihood of one design on an open dataset: scaling, initial values and maximisation."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Self

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array
from polars_cyclic._data.glm_dataset import GLMDataset
from polars_cyclic._design.design import Design
from polars_cyclic._design.scaling import ColumnScaling
from polars_cyclic._errors import FitError
from polars_cyclic._execution.blocks import Blocks, LocalBlocks
from polars_cyclic._frames import make_unique_name
from polars_cyclic._inference.restricted import maximise_in_subspace
from polars_cyclic._inference.smoothing import add_penalty, compute_edf
from polars_cyclic._inference.solver import (
    Objective,
    find_dependent_columns,
    format_names,
    maximise_batch,
    require_independent,
)
from polars_cyclic._models.glm import likelihood
from polars_cyclic._models.glm.family import Family, NegativeBinomial, create_family
from polars_cyclic._models.glm.firth import evaluate_firth_likelihood
from polars_cyclic._models.glm.likelihood import DesignBlock
from polars_cyclic._models.glm.strata import Strata
from polars_cyclic._models.glm.support import (
    DesignSupport,
)

MIN_VARIANCE = 1e-32


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMSolution:
    theta: Array
    alpha: float
    family: Family
    value: float
    """The log-likelihood less the terms that do not depend on `theta`."""
    information: Array
    """The expected information, plus the matrix of any roughness penalty."""
    iterations: int
    penalty_value: float = 0.0
    """What the penalties add to `value` in the objective."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Smoothing:
    log_smoothing: dict[str, float]
    penalty: Array
    theta: Array | None = None
    """The penalised maximum, if REML has found it."""
    alpha: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMObjective:
    dataset: GLMDataset
    design: Design
    """The requested design, with estimable reference levels."""
    support: DesignSupport
    is_free: Array
    """The mask of the intercept and design columns that have a parameter in `theta`."""
    scaling: ColumnScaling
    blocks: Blocks[DesignBlock]
    response_shift: float
    response_scale: float
    """A Gaussian response is fitted as (response − response_shift) / response_scale."""
    sample: DesignBlock | None = None
    strata: Strata | None = None
    smoothing: Smoothing | None = None

    @cached_property
    def coefficient_names(self) -> list[str]:
        return [make_unique_name("intercept", self.design.column_names), *self.design.column_names]

    @cached_property
    def column_sums(self) -> Array:
        return np.asarray(self.blocks.sum(_get_column_sums))

    @property
    def total_weight(self) -> float:
        """The weight of the rows in the likelihood, without levels whose estimate is infinite."""
        return float(self.column_sums[0])

    @property
    def free_row_count(self) -> float:
        """The rows less the strata's levels, of which the intercept in `theta` stands for one."""
        return self.total_weight - (self.strata.informative_count - 1 if self.strata else 0)

    @property
    def reported_coefficients(self) -> slice:
        """A conditional likelihood has no intercept."""
        return slice(int(self.strata is not None), None)

    @property
    def is_gaussian(self) -> bool:
        return self.dataset.columns.family == "gaussian"

    @property
    def intercept_only_start(self) -> Array:
        """The estimate of the intercept-only model; approximate for a binomial with an offset."""
        totals, start = self.dataset.totals, np.zeros(self.is_free.sum())
        if self.dataset.columns.family == "binomial":
            start[0] = (
                special.logit(totals.response / totals.trials) - totals.offset / totals.total_weight
            )
        elif not self.is_gaussian and self.strata is None:
            start[0] = math.log(totals.response / totals.offset)
        return start

    def build_unscaling(self, centre: Array | float) -> tuple[Array, Array]:
        """Return A and b such that A @ theta + b are the coefficients of columns − `centre`."""
        matrix, vector = np.eye(len(self.coefficient_names)), np.zeros(len(self.coefficient_names))
        matrix[1:, 1:] = self.scaling.transform.T
        matrix[0, 1:] = (centre - self.scaling.centre) @ matrix[1:, 1:]
        vector[0] = self.response_shift
        return matrix[:, self.is_free] * self.response_scale, vector

    def create_evaluator(self, family: Family, excluded_clusters: Array | None = None) -> Objective:
        """Return the function that is maximised: the log-likelihood with any penalty."""
        if self.dataset.columns.penalty == "firth":
            return partial(
                evaluate_firth_likelihood, self.blocks, family, excluded_clusters=excluded_clusters
            )
        objective = self._create_likelihood(family, excluded_clusters)
        return add_penalty(objective, self.smoothing.penalty) if self.smoothing else objective

    def condition_on_strata(self, theta: Array) -> Self:
        """Return an objective whose rows have their conditional means and scores at `theta`."""
        if self.strata is None:
            return self
        return replace(self, blocks=self.strata.centre_blocks(self.blocks, theta))

    def maximize(self) -> GLMSolution:
        family = self._create_initial_family()
        objective, start = self.create_evaluator(family), self._compute_warm_start(family)
        with np.errstate(all="ignore"):
            evaluation = objective(start[None])
        self._require_independent(evaluation.information[0])
        is_firth = self.dataset.columns.penalty == "firth"
        solution = maximise_batch(objective, start[None], evaluation, use_trust_region=not is_firth)
        if solution.infinite_mask.any():
            raise self._create_separation_error(self._expand_mask(solution.infinite_mask[0]))
        if not solution.converged[0]:
            raise FitError(
                f"the fit did not converge in {solution.iterations} iterations",
                "look for separation, and for extreme covariates, weights or offsets",
                code="no_convergence",
            )
        theta, evaluation = solution.estimate[0], solution.evaluation
        if is_firth or self.smoothing:
            return self._build_solution(theta, family, solution.iterations)
        fitted = GLMSolution(
            theta=theta,
            alpha=0.0,
            family=family,
            value=evaluation.value[0],
            information=evaluation.information[0],
            iterations=solution.iterations,
        )
        return self._estimate_alpha(fitted, np.eye(len(theta)))

    def maximize_in_subspace(self, start: Array, subspace: Array) -> GLMSolution:
        """Maximise over `start` plus the column space of `subspace`."""
        family = self._create_initial_family()
        theta, iterations = maximise_in_subspace(self.create_evaluator(family), start, subspace)
        solution = self._build_solution(theta, family, iterations)
        return solution if self.smoothing else self._estimate_alpha(solution, subspace)

    def compute_residual_variance(self, value: Array | float, count: float) -> Array:
        """Return the residual sum of squares of a standardised Gaussian, divided by `count`."""
        return np.asarray(np.maximum(-2 * value / count, MIN_VARIANCE))

    def compute_log_likelihood(self, solution: GLMSolution) -> float:
        total_weight = self.dataset.totals.total_weight
        if self.is_gaussian:
            variance = (
                self.compute_residual_variance(solution.value, total_weight)
                * self.response_scale**2
            )
            return -total_weight / 2 * (math.log(2 * math.pi * variance) + 1)
        if not self.dataset.has_count_response:
            return float(solution.value)
        constant = self.blocks.sum(likelihood.sum_likelihood_constant, solution.family)
        return float(
            solution.value + constant + (self.strata.likelihood_constant if self.strata else 0)
        )

    @property
    def parameter_count(self) -> int:
        """The number of finite and infinite coefficients, plus one for a scale parameter."""
        has_scale = self.dataset.columns.family not in ("binomial", "poisson")
        coefficient_count = int(self.is_free[self.reported_coefficients].sum())
        return coefficient_count + self.support.count_boundary_levels() + has_scale

    def count_shrunk_parameters(self, solution: GLMSolution) -> float:
        """Return the degrees of freedom that the roughness penalties remove."""
        if self.smoothing is None:
            return 0
        return len(solution.theta) - compute_edf(solution.information, self.smoothing.penalty)

    def compute_aic(self, solution: GLMSolution) -> float:
        effective_count = self.parameter_count - self.count_shrunk_parameters(solution)
        return 2 * (effective_count - self.compute_log_likelihood(solution))

    def estimate_initial_alpha(self, theta: Array) -> float:
        """Return the moment estimate at a Poisson fit: 0 without overdispersion or an alpha."""
        if self.dataset.columns.family != "negative_binomial":
            return 0.0
        excess, squares = self.blocks.sum(likelihood.compute_overdispersion_score, theta)
        return float(excess / squares) if excess > 1e-3 * math.sqrt(squares) else 0.0

    def _create_initial_family(self) -> Family:
        return create_family(
            self.dataset.columns.family, self.smoothing.alpha if self.smoothing else 0
        )

    def _create_likelihood(self, family: Family, excluded_clusters: Array | None) -> Objective:
        if self.strata is not None:
            return partial(
                self.strata.evaluate_likelihood, self.blocks, excluded_clusters=excluded_clusters
            )
        return lambda theta: self.blocks.sum(
            likelihood.evaluate_likelihood, family, theta, excluded_clusters
        )

    def _build_solution(self, theta: Array, family: Family, iterations: int) -> GLMSolution:
        evaluation = self._create_likelihood(family, None)(theta[None])
        value, information, penalty_value = evaluation.value[0], evaluation.information[0], 0.0
        alpha = family.alpha if isinstance(family, NegativeBinomial) else 0.0
        if alpha:  # with a canonical link, the observed information is the expected one
            information = self.blocks.sum(likelihood.compute_expected_information, family, theta)
        if self.smoothing is not None:
            information = information + self.smoothing.penalty
            penalty_value = -theta @ self.smoothing.penalty @ theta / 2
        elif self.dataset.columns.penalty == "firth":
            penalty_value = np.linalg.slogdet(information)[1] / 2
        return GLMSolution(
            theta=theta,
            alpha=alpha,
            family=family,
            value=value,
            information=information,
            iterations=iterations,
            penalty_value=float(penalty_value),
        )

    def _estimate_alpha(self, poisson: GLMSolution, subspace: Array) -> GLMSolution:
        """Extend a Poisson solution with alpha, which is 0 without overdispersion."""
        if not (alpha := self.estimate_initial_alpha(poisson.theta)):
            return poisson
        subspace = np.pad(subspace, (0, 1))
        subspace[-1, -1] = 1
        theta, iterations = maximise_in_subspace(
            lambda theta: self.blocks.sum(likelihood.evaluate_likelihood_with_alpha, theta),
            np.append(poisson.theta, math.log(alpha)),
            subspace,
            "the negative binomial's alpha did not converge",
            'use family="poisson", whose default variance allows for overdispersion',
        )
        return self._build_solution(
            theta[:-1], NegativeBinomial(math.exp(theta[-1])), poisson.iterations + iterations
        )

    def _compute_warm_start(self, family: Family) -> Array:
        if self.smoothing is not None and self.smoothing.theta is not None:
            return self.smoothing.theta
        if self.sample is None or self.is_gaussian or self.smoothing:
            return self.intercept_only_start
        sampled = replace(self, blocks=LocalBlocks([self.sample], self.blocks.spill))
        sample_solution = maximise_batch(
            sampled.create_evaluator(family), self.intercept_only_start[None]
        )
        is_valid = sample_solution.converged[0] and not sample_solution.singular[0]
        return sample_solution.estimate[0] if is_valid else self.intercept_only_start

    def _require_independent(self, information: Array) -> None:
        if not np.isfinite(information).all():
            raise FitError("the likelihood overflows", "rescale extreme covariates or weights")
        if self.strata is not None:
            # Scaled columns lie in [-1, 1], so the total bounds their information.
            is_absorbed = self._expand_mask(information.diagonal() < 1e-14 * information[0, 0])
            if is_absorbed.any():
                raise FitError(
                    f"collinear terms: {format_names(self.coefficient_names, is_absorbed)} is "
                    "constant within the strata",
                    "drop it: the strata already adjust for it",
                    code="collinear",
                )
        dependent = self._expand_mask(find_dependent_columns(information))[1:]
        terms = {
            t
            for t, is_dependent in zip(self.design.column_terms, dependent, strict=True)
            if is_dependent
        }
        bases = [term for term in terms if term.basis]
        basis = bases[0].basis if len(bases) == 1 else None
        if basis and all(term.basis or term.name == basis.by for term in terms):
            raise FitError(
                f"{basis.column!r} has too few distinct values, or too close ones, for the "
                f"{len(basis.labels)} columns of {basis.name}: they are collinear",
                "use fewer knots, harmonics or steps, and check the unit of the cycle",
                code="collinear",
            )
        require_independent(information, list(compress(self.coefficient_names, self.is_free)))

    def _expand_mask(self, parameter_mask: Array) -> Array:
        """Convert a mask over `theta` to one over all coefficients."""
        mask = self.is_free.copy()
        mask[self.is_free] = parameter_mask
        return mask

    def _create_separation_error(self, infinite: Array) -> FitError:
        reported_mask = np.append(not infinite[1:].any(), infinite[1:])
        names = format_names(self.coefficient_names, reported_mask)
        return FitError(
            f"separation: the coefficient of {names} is infinite, because a level or range has "
            "only events, or none",
            'drop the term, use fewer knots, or pass penalty="firth"; cast a 0/1 number to '
            "pl.Boolean",
            code="infinite_coefficient",
        )


def _get_column_sums(block: DesignBlock) -> Array:
    return block.column_sums
