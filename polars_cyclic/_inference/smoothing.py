"""Quadratic penalties, and their smoothing parameters by restricted maximum likelihood (REML).

With S = Σ λ_j S_j and H the observed information, log λ minimises the Laplace approximation

    V = (−log L + θ'Sθ / 2) / φ + log|H + S| / 2 − Σ rank(S_j) log λ_j / 2

at the penalised maximum θ. The penalties act on separate parameters. Each pass over the data
replaces log L by a quadratic, in which V is minimised with small matrices alone; the change of H
with θ enters to first order, so that the fixed point is exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize

from polars_cyclic._arrays import Array
from polars_cyclic._errors import FitError
from polars_cyclic._inference.solver import Evaluation, Objective, maximise_batch

_MAX_ITERATIONS, _UNDAMPED_ITERATIONS = 100, 20
_LOG_SMOOTHING_RANGE = 18.0
_DIFFERENCE_STEP = 1e-5
_TOLERANCE = 1e-6
_MAX_QUADRATIC_STEP = 0.5

type ScaleEstimator = Callable[[Array, float, float], float]
"""From the parameters, the log-likelihood and the effective degrees of freedom to φ."""


@dataclass(frozen=True, eq=False, kw_only=True)
class QuadraticPenalty:
    matrix: Array
    rank: int

    def compute_neutral_smoothing(self, information: Array) -> float:
        """Return the log λ at which the penalty and the data have about equal weight."""
        eigenvalues = np.linalg.eigvalsh(self.matrix)[-self.rank :]
        mean_information = information.diagonal()[self.matrix.diagonal() > 0].mean()
        return float(np.log(max(mean_information, 1e-8)) - np.log(eigenvalues.clip(1e-300)).mean())


@dataclass(frozen=True, eq=False, kw_only=True)
class SmoothingSolution:
    theta: Array
    log_smoothing: Array


def sum_penalties(penalties: Sequence[QuadraticPenalty], log_smoothing: Array) -> Array:
    return np.tensordot(np.exp(log_smoothing), [penalty.matrix for penalty in penalties], 1)


def add_penalty(objective: Objective, matrix: Array) -> Objective:
    """Return `objective` less θ'Sθ / 2. Parameters beyond the size of `matrix` are unpenalised."""

    def evaluate_penalised(theta: Array) -> Evaluation:
        evaluation, padded = objective(theta), np.pad(matrix, (0, theta.shape[1] - len(matrix)))
        gradient = theta @ padded
        return Evaluation(
            value=evaluation.value - np.vecdot(gradient, theta) / 2,
            score=evaluation.score - gradient,
            information=evaluation.information + padded,
        )

    return evaluate_penalised


def maximise_reml(
    objective: Objective,
    penalties: Sequence[QuadraticPenalty],
    start: SmoothingSolution,
    estimate_scale: ScaleEstimator | None = None,
) -> SmoothingSolution:
    """Select the smoothing parameters, starting near a penalised maximum.

    Parameters beyond the size of the penalties, such as log(alpha), are outside the determinant,
    and minimise V as log λ does.
    """
    theta, log_smoothing, size = start.theta, start.log_smoothing, len(penalties[0].matrix)
    matrices = np.array([np.pad(penalty.matrix, (0, len(theta) - size)) for penalty in penalties])
    ranks, bounds, previous_edf = np.array([penalty.rank for penalty in penalties]), None, np.inf
    for iteration in range(_MAX_ITERATIONS):
        evaluation = objective(theta[None])
        information, penalty = evaluation.information[0], sum_penalties(penalties, log_smoothing)
        edf = compute_edf(information[:size, :size] + penalty, penalty)
        scale = estimate_scale(theta, evaluation.value[0], edf) if estimate_scale else 1.0
        problem = _build_quadratic_problem(
            objective, theta, evaluation, matrices, log_smoothing, ranks, size, scale
        )
        if bounds is None:
            neutral = np.array(
                [p.compute_neutral_smoothing(information[:size, :size]) for p in penalties]
            )
            bounds = optimize.Bounds(neutral - _LOG_SMOOTHING_RANGE, neutral + _LOG_SMOOTHING_RANGE)
            grid = neutral + np.arange(-9, 13, 3)[:, None]  # V can have several local minima
            log_smoothing = min(
                [log_smoothing, *grid], key=lambda point: problem.evaluate_criterion(point)[0]
            )
        options = {"ftol": 1e-15, "gtol": 1e-9}
        proposal = optimize.minimize(
            problem.evaluate_criterion,
            log_smoothing,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options=options,
        ).x
        damping = 1 if iteration < _UNDAMPED_ITERATIONS else 0.3
        log_smoothing = log_smoothing + damping * (proposal - log_smoothing)
        step = problem.solve_penalised(log_smoothing)[0] - theta
        if np.abs(step).max() > _MAX_QUADRATIC_STEP:
            penalised = add_penalty(objective, sum_penalties(penalties, log_smoothing))
            step = maximise_batch(penalised, theta[None]).estimate[0] - theta
        theta = theta + step
        if np.abs(step).max() < _TOLERANCE and abs(edf - previous_edf) < 100 * _TOLERANCE:
            return SmoothingSolution(theta=theta, log_smoothing=log_smoothing)
        previous_edf = edf
    raise FitError(
        f"the smoothing parameters did not converge in {_MAX_ITERATIONS} iterations",
        "use fewer knots, or no penalty",
        code="no_convergence",
    )


def compute_edf(penalised_information: Array, penalty: Array) -> float:
    """Return the effective degrees of freedom, tr((H + S)⁻¹ H)."""
    return float(len(penalty) - np.trace(np.linalg.solve(penalised_information, penalty)))


@dataclass(frozen=True, eq=False, kw_only=True)
class _QuadraticProblem:
    """The criterion V for a log-likelihood that is quadratic about `theta`."""

    theta: Array
    score: Array
    information: Array
    matrices: Array
    ranks: Array
    size: int
    scale: float
    determinant_gradient: Array
    """Of log|H + S| / 2 through H, along the directions in which λ moves θ."""

    def solve_penalised(self, log_smoothing: Array) -> tuple[Array, Array, Array]:
        """Return the penalised maximum, each λ_j S_j, and H + S."""
        weighted = np.exp(log_smoothing)[:, None, None] * self.matrices
        penalty = weighted.sum(axis=0)
        total = self.information + penalty
        return (
            self.theta + np.linalg.solve(total, self.score - penalty @ self.theta),
            weighted,
            total,
        )

    def evaluate_criterion(self, log_smoothing: Array) -> tuple[float, Array]:
        theta, weighted, total = self.solve_penalised(log_smoothing)
        step, pulls, inner = theta - self.theta, weighted @ theta, slice(self.size)
        loss = step @ (self.information @ step / 2 - self.score) + (pulls @ theta).sum() / 2
        log_determinant = np.linalg.slogdet(total[inner, inner])[1] - self.ranks @ log_smoothing
        traces = (np.linalg.inv(total[inner, inner]) * weighted[:, inner, inner]).sum(axis=(1, 2))
        value = loss / self.scale + log_determinant / 2 + self.determinant_gradient @ step
        gradient = (pulls @ theta / self.scale + traces - self.ranks) / 2
        return float(value), gradient - pulls @ np.linalg.solve(total, self.determinant_gradient)


def _build_quadratic_problem(
    objective: Objective,
    theta: Array,
    evaluation: Evaluation,
    matrices: Array,
    log_smoothing: Array,
    ranks: Array,
    size: int,
    scale: float,
) -> _QuadraticProblem:
    information, weighted = (
        evaluation.information[0],
        np.exp(log_smoothing)[:, None, None] * matrices,
    )
    total = information + weighted.sum(axis=0)
    inverse = np.linalg.inv(total[:size, :size])
    # How θ moves with each log λ, and then with each parameter outside the determinant.
    directions = np.zeros((len(ranks) + len(theta) - size, len(theta)))
    directions[:, :size] = -np.vstack([weighted @ theta, total[size:]])[:, :size] @ inverse
    directions[len(ranks) :, size:] = np.eye(len(theta) - size)
    lengths = np.abs(directions).max(axis=1).clip(1e-300)
    directions /= lengths[:, None]
    changes = (
        objective(theta[None] + _DIFFERENCE_STEP * d).information[0] - information
        for d in directions
    )
    slopes = np.array([(inverse * change[:size, :size]).sum() for change in changes]) / (
        2 * _DIFFERENCE_STEP
    )
    along, score = directions[: len(ranks)], evaluation.score[0].copy()
    score[size:] -= (slopes * lengths)[len(ranks) :]
    gradient = total @ along.T @ linalg.pinvh(along @ total @ along.T) @ slopes[: len(ranks)]
    return _QuadraticProblem(
        theta=theta,
        score=score,
        information=information,
        matrices=matrices,
        ranks=ranks,
        size=size,
        scale=scale,
        determinant_gradient=gradient,
    )
