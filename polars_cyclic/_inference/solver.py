"""Maximum likelihood: SciPy's trust-region method for a fit, and Newton's method for a batch.

A batch is the refits of a jackknife, a bootstrap or a cross-validation, or many small groups.
Parameters must be scaled so that a change of 1 is a large one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from polars_cyclic._arrays import Array
from polars_cyclic._errors import FitError
from polars_cyclic._inference.trust_region import run_trust_region

MAX_ITERATIONS = 60
_INITIAL_MAX_STEP = 3.0
_MAX_HALVINGS = 30
_STEP_TOLERANCE = 1e-9
# Below this step the gain in log-likelihood nears its rounding error, which stops a trust region.
_TRUST_REGION_TOLERANCE = 1e-5
_COLLINEARITY_TOLERANCE = 1e-10
# Information that has decreased by this factor belongs to a diverging coefficient.
_SINGULARITY_TOLERANCE = 1e-9


class Evaluation(NamedTuple):
    """Log-likelihoods (B,), scores (B, p) and information (B, p, p). Blocks sum it as a tuple."""

    value: Array
    score: Array
    information: Array


type Objective = Callable[[Array], Evaluation]
"""Takes parameters (B, p). Those outside the domain may give a value of -inf or NaN."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution:
    estimate: Array
    evaluation: Evaluation
    """The last evaluation, within the tolerance of `estimate`."""
    converged: Array
    infinite_mask: Array
    """(B, p): the parameters that diverge."""
    singular: Array
    """The problems that had a direction without information from the start."""
    first_step: Array
    """The estimate after one Newton step."""
    iteration_counts: Array
    """The iterations of each problem."""

    @property
    def iterations(self) -> int:
        return int(self.iteration_counts.max(initial=0))


def maximise_batch(
    objective: Objective,
    start: Array,
    evaluation: Evaluation | None = None,
    reference_information: Array | None = None,
    *,
    use_trust_region: bool = False,
) -> Solution:
    """Maximise each problem from `start` (B, p), where `evaluation` is the objective if known.

    Parameters in the null space of the information matrix keep their initial values.
    `reference_information` (p,) is the diagonal of the full-data information. It scales the
    singularity test, so that rounding error is not treated as information. With
    `use_trust_region`, for a batch of one, Newton steps only refine SciPy's solution.
    """
    estimate = start.astype(float)
    with np.errstate(all="ignore"):
        evaluation = evaluation or objective(estimate)
        initial_information = np.abs(evaluation.information.diagonal(axis1=1, axis2=2))
        initial_information = (
            initial_information
            if reference_information is None
            else np.maximum(initial_information, reference_information)
        )
        scale = np.sqrt(np.where(initial_information > 0, initial_information, 1))
        infinite_mask = np.zeros(estimate.shape, bool)
        active = np.isfinite(evaluation.value)
        converged = np.zeros(len(estimate), bool)
        max_step = np.full(len(estimate), _INITIAL_MAX_STEP)
        iteration, iteration_counts = 0, np.zeros(len(estimate), int)
        step, initial_null_space_weight = _compute_newton_step(evaluation, scale)
        first_step = estimate + step

        def is_finished(current: Evaluation) -> bool:
            step, null_space_weight = _compute_newton_step(current, scale)
            return bool(null_space_weight.any() or (np.abs(step) < _TRUST_REGION_TOLERANCE).all())

        if use_trust_region and active.all() and not is_finished(evaluation):
            estimate, evaluation, iteration = run_trust_region(
                objective, estimate, evaluation, is_finished, max_step=_INITIAL_MAX_STEP
            )
            iteration_counts += iteration
        while iteration < MAX_ITERATIONS:
            if iteration:
                step, null_space_weight = _compute_newton_step(evaluation, scale)
                # A collinear direction is singular at the start, and a diverging one only later.
                diverged = active & (
                    (null_space_weight - initial_null_space_weight).max(axis=1, initial=0) > 1e-3
                )
                infinite_mask[diverged] = (null_space_weight - initial_null_space_weight)[
                    diverged
                ] > 1e-3
                active &= ~diverged
            step_size = np.abs(step).max(axis=1, initial=0)
            done = active & (step_size < _STEP_TOLERANCE)
            estimate[done] += step[done]
            converged |= done
            active &= ~done
            if not active.any():
                break
            iteration, iteration_counts = iteration + 1, iteration_counts + active
            step *= np.minimum(1, max_step / step_size)[:, None]
            step[~active] = 0
            max_step[step_size > max_step] *= 2
            for _ in range(_MAX_HALVINGS):
                trial = objective(estimate + step)
                value_tolerance = 1e-11 * (np.abs(evaluation.value) + 1)
                is_finite = np.isfinite(trial.value + trial.information.sum(axis=(1, 2)))
                rejected = active & ~(
                    is_finite & (trial.value >= evaluation.value - value_tolerance)
                )
                if not rejected.any():
                    break
                step[rejected] /= 2
                max_step[rejected] = _INITIAL_MAX_STEP
            else:
                active &= ~rejected
                step[rejected] = 0
                trial = objective(estimate + step)
            # Rounding error keeps the smallest steps from decreasing further.
            directional_derivative = (step * evaluation.score).sum(axis=1)
            stalled = (
                active
                & (step_size < 1e-6)
                & ((step * trial.score).sum(axis=1) ** 2 > directional_derivative**2 / 100)
            )
            estimate, evaluation = estimate + step, trial
            converged |= stalled
            active &= ~stalled
    return Solution(
        estimate=estimate,
        evaluation=evaluation,
        converged=converged,
        infinite_mask=infinite_mask,
        singular=np.asarray(initial_null_space_weight.any(axis=1)),
        first_step=first_step,
        iteration_counts=iteration_counts,
    )


def _compute_newton_step(evaluation: Evaluation, scale: Array) -> tuple[Array, Array]:
    """Return the step, and each parameter's weight in the null space of the information."""
    matrix = evaluation.information / (scale[:, :, None] * scale[:, None, :])
    score = (evaluation.score / scale)[:, :, None]
    try:
        pivots = np.linalg.cholesky(matrix).diagonal(axis1=1, axis2=2)
        if pivots.min(initial=1) ** 2 > 1e-6:
            return np.linalg.solve(matrix, score)[:, :, 0] / scale, np.zeros(scale.shape)
    except np.linalg.LinAlgError:
        pass
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(matrix, posinf=0, neginf=0))
    null_mask = np.abs(eigenvalues) < _SINGULARITY_TOLERANCE
    # Absolute eigenvalues give an ascent direction where the likelihood is not concave.
    coordinates = np.where(
        null_mask[:, :, None], 0, eigenvectors.mT @ score / np.abs(eigenvalues)[:, :, None]
    )
    return (eigenvectors @ coordinates)[:, :, 0] / scale, (
        eigenvectors**2 * null_mask[:, None, :]
    ).sum(axis=2)


def maximise_likelihood(
    objective: Objective, start: Array, names: Sequence[str], evaluation: Evaluation | None = None
) -> Solution:
    """Maximise one problem from `start` (p,), or raise a `FitError` that names the cause."""
    solution = maximise_batch(objective, start[None], evaluation, use_trust_region=True)
    if solution.infinite_mask.any():
        raise FitError(
            f"the coefficient of {format_names(names, solution.infinite_mask[0])} is infinite: "
            "the likelihood keeps rising as it grows",
            "the term separates rows with events from rows without; drop it or merge its levels",
            code="infinite_coefficient",
        )
    if not solution.converged[0]:
        displacement = np.abs(solution.estimate[0] - start)
        raise FitError(
            f"the fit did not converge in {solution.iterations} iterations; "
            f"{format_names(names, displacement >= displacement.max() / 2)} moved furthest",
            "if a type or level has very few events, merge it or move terms to shared=; else look "
            "for extreme covariates, weights or offsets, and for terms that nearly coincide",
            code="no_convergence",
        )
    return solution


def find_dependent_columns(information: Array, reference_information: Array | None = None) -> Array:
    """Return which parameters have weight in the null space of `information`.

    `reference_information` is the diagonal before any cancellation; by default its own.
    """
    diagonal = information.diagonal() if reference_information is None else reference_information
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    matrix = information / np.outer(scale, scale)
    if not len(matrix):
        return np.zeros(0, bool)
    factor, failed = lapack.dpotrf(matrix)
    if not failed and factor.diagonal().min() ** 2 > 1e-6:
        return np.zeros(len(matrix), bool)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return np.asarray(
        (eigenvectors[:, eigenvalues < _COLLINEARITY_TOLERANCE] ** 2).sum(axis=1) > 1e-6
    )


def require_independent(
    information: Array, names: Sequence[str], reference_information: Array | None = None
) -> None:
    dependent = find_dependent_columns(information, reference_information)
    if dependent.any():
        raise FitError(
            f"collinear terms: {format_names(names, dependent)} "
            f"{'is constant' if dependent.sum() == 1 else 'cannot be told apart'}",
            "drop a term that is constant or is a combination of the others",
            code="collinear",
        )


def format_names(names: Sequence[str], mask: Array) -> str:
    selected_names = [names[index] for index in np.flatnonzero(mask).tolist()]
    return ", ".join(selected_names[:8]) + (
        f" and {len(selected_names) - 8} more" if len(selected_names) > 8 else ""
    )
