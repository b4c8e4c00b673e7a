"""The marginal likelihood of a model with a gamma frailty, and its maximisation.

ψ is the model's own parameters, and θ has one variance for each event type. A joint vector is ψ
followed by θ.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._errors import FitError
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.cluster_scores import ClusterScores
from polars_cyclic._inference.gamma_frailty import SubjectTotals
from polars_cyclic._models.frailty.units import FrailtyUnits

SOLVE_TOLERANCE = 1e-8
_STEP_TOLERANCE = 1e-2
_MAX_ITERATIONS, _MAX_HALVINGS, _MAX_STEP = 300, 30, 3.0
# Newton decrements: the squared distance from the maximum, in standard errors.
_DECREMENT_TOLERANCE, _ROUNDING_DECREMENT = 1e-15, 1e-10


class FrailtyBlock(Protocol):
    """A block at the point that the likelihood last linearised."""

    @property
    def units(self) -> FrailtyUnits: ...

    def sum_scores(self, directions: Any) -> Array:
        """Return the scores of ψ along each direction, with shape (directions, clusters)."""

    def tabulate_scores(self, directions: Any, variance_rows: Array) -> list[ClusterScores]:
        """Return the tables of the sandwich. There is one direction for each coefficient."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FrailtySolution:
    parameters: Array
    variances: Array
    value: float
    totals: list[SubjectTotals]
    iterations: int


class FrailtyLikelihood(ABC):
    blocks: Blocks[Any]
    """Of `FrailtyBlock`."""
    coefficient_count: int
    """The first parameters, whose covariance is reported. The others are profiled out."""
    complete_information: Array
    """The coefficients' information at the last linearised point, if the frailties were known."""

    @abstractmethod
    def evaluate(self, parameters: Array) -> tuple[float, list[SubjectTotals]]:
        """Return the sum of the log intensity over events, and each event type's totals."""

    @abstractmethod
    def linearise(self, parameters: Array, variances: Array) -> Array:
        """Return the score of ψ. The other methods then refer to this point."""

    @abstractmethod
    def solve(self, targets: Array, tolerance: float = SOLVE_TOLERANCE) -> Array:
        """Multiply each row by the inverse information of ψ at fixed θ."""

    @abstractmethod
    def compute_cross_information(self) -> Array:
        """Return the information between θ and ψ, with shape (event types, parameters)."""

    def expand_directions(self, directions: Array) -> Any:
        """Convert rows over ψ to the form that the blocks take."""
        return directions

    def sum_level_information(self) -> Array:
        """Return `CovarianceProblem.level_information`."""
        return np.zeros(0)

    def maximise(
        self,
        parameters: Array,
        variances: Array | None = None,
        fixed: Mapping[int, float] | None = None,
        tolerance: float = _DECREMENT_TOLERANCE,
    ) -> FrailtySolution:
        """Alternate Newton steps in θ and in ψ, which are nearly orthogonal.

        `fixed` gives the variances that are not estimated, by event type.
        """
        (event_term, totals), fixed = self.evaluate(parameters), fixed or {}
        start = [t.search_variance() for t in totals] if variances is None else variances
        variances = np.array([fixed.get(index, value) for index, value in enumerate(start)])
        terms, previous_decrement = (
            list(map(SubjectTotals.evaluate_likelihood, totals, variances, strict=True)),
            math.inf,
        )
        for iteration in range(_MAX_ITERATIONS):
            results = [
                (variance, term[0], 0.0)
                if index in fixed
                else total.improve_variance(variance, term)
                for index, (total, variance, term) in enumerate(
                    zip(totals, variances, terms, strict=True)
                )
            ]
            variances, values, decrements = np.array(results).T
            score, value = self.linearise(parameters, variances), event_term + values.sum()
            step = self.solve(score[None], _STEP_TOLERANCE)[0]
            decrement = (score @ step + decrements.sum()) / _get_mean_weight(totals)
            is_stalled = previous_decrement < decrement < _ROUNDING_DECREMENT
            if decrement < tolerance or is_stalled:
                return FrailtySolution(
                    parameters=parameters,
                    variances=variances,
                    value=float(value + score @ step / 2),
                    totals=totals,
                    iterations=iteration,
                )
            # `value` is extrapolated in θ, so the line search compares with the last exact value.
            floor = event_term + sum(term[0] for term in terms)
            floor, previous_decrement = floor - 1e-11 * (abs(floor) + 1), decrement
            step *= _MAX_STEP / max(np.abs(step).max(), _MAX_STEP)
            for halving in range(_MAX_HALVINGS):
                trial = parameters + step / 2**halving
                with np.errstate(all="ignore"):
                    event_term, totals = self.evaluate(trial)
                    terms = list(
                        map(SubjectTotals.evaluate_likelihood, totals, variances, strict=True)
                    )
                if event_term + sum(term[0] for term in terms) >= floor:
                    break
            else:
                break
            parameters = trial
        raise FitError(
            f"the frailty model did not converge in {iteration + 1} iterations",
            "look for extreme covariates, weights or offsets, or fit with frailty=None",
            code="no_convergence",
        )


def _get_mean_weight(totals: list[SubjectTotals]) -> float:
    return float(sum(t.weight @ t.observed for t in totals) / sum(t.observed.sum() for t in totals))


def concatenate_totals(parts: list[Array]) -> list[SubjectTotals]:
    """Merge the blocks' weight, observed and expected, of shape (3, event types, subjects)."""
    by_type = np.concatenate(parts, axis=2).transpose(1, 0, 2)
    return [SubjectTotals(weight=w, observed=n, expected=h) for w, n, h in by_type]


@dataclass(frozen=True, eq=False, kw_only=True)
class JointInverse:
    """The inverse information of (ψ, θ). A variance on its boundary 0 counts as known."""

    likelihood: FrailtyLikelihood
    regression: Array
    """How far the best ψ falls as each θ rises, with shape (event types, parameters)."""
    variance_covariance: Array
    coefficient_rows: Array
    """The rows of the inverse for the coefficients."""

    @staticmethod
    def from_solution(likelihood: FrailtyLikelihood, solution: FrailtySolution) -> JointInverse:
        """`likelihood` must be linearised at `solution`."""
        variances, size = solution.variances, likelihood.coefficient_count
        is_free = variances > 0
        cross = likelihood.compute_cross_information() * is_free[:, None]
        targets = np.vstack([np.eye(size, cross.shape[1]), cross])
        rows, regression = np.split(likelihood.solve(targets), [size])
        curvature = [
            -t.evaluate_likelihood(v)[2] for t, v in zip(solution.totals, variances, strict=True)
        ]
        information = np.diag(np.where(is_free, curvature, 1)) - regression @ cross.T
        covariance = np.linalg.inv(information) * np.outer(is_free, is_free)
        variance_part = -regression[:, :size].T @ covariance
        return JointInverse(
            likelihood=likelihood,
            regression=regression,
            variance_covariance=covariance,
            coefficient_rows=np.hstack([rows - variance_part @ regression, variance_part]),
        )

    def solve(self, targets: Array) -> Array:
        """Multiply joint vectors by the inverse."""
        own, variance_targets = np.hsplit(targets, [self.regression.shape[1]])
        variance_part = (variance_targets - own @ self.regression.T) @ self.variance_covariance
        return np.hstack(
            [self.likelihood.solve(own) - variance_part @ self.regression, variance_part]
        )

    def split_directions(self, directions: Array) -> tuple[Any, Array]:
        """Return the arguments of `compute_cluster_influence` for joint vectors."""
        own, variance_rows = np.hsplit(directions, [self.regression.shape[1]])
        return self.likelihood.expand_directions(own), variance_rows


def compute_cluster_influence(block: FrailtyBlock, directions: Any, variance_rows: Array) -> Array:
    """Return the joint scores along each direction, with shape (directions, clusters)."""
    variance_scores = block.units.sum_variance_scores()
    return np.asarray(block.sum_scores(directions) + variance_rows @ variance_scores)
