"""The leave-one-cluster-out jackknife, by refitting."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, iter_chunks
from polars_cyclic._execution.progress import track_items
from polars_cyclic._inference.solver import Objective, find_dependent_columns, maximise_batch

_BATCH_CELLS = 400_000


@dataclass(frozen=True, kw_only=True, eq=False)
class JackknifeProblem:
    estimate: Array
    build_objective: Callable[[Array], Objective]
    """From cluster indices to the batch of objectives that each leave one of them out."""
    cells_per_refit: int
    """The approximate size of one refit's working arrays."""


def compute_jackknife_refits(
    problem: JackknifeProblem, information: Array, cluster_count: int
) -> tuple[Array, Array]:
    """Return the estimate without each cluster, and the parameters that some refit cannot identify.

    A refit that has no finite estimate stops after one Newton step.
    """
    size, reference_information = len(problem.estimate), information.diagonal()
    refits, unidentified_mask = np.tile(problem.estimate, (cluster_count, 1)), np.zeros(size, bool)
    batch_size = _BATCH_CELLS // max(problem.cells_per_refit, 1)
    batches = list(iter_chunks(cluster_count if size else 0, batch_size))
    for batch in track_items(batches, len(batches), "jackknife"):
        objective = problem.build_objective(np.arange(cluster_count)[batch])
        evaluation = objective(refits[batch])
        solution = maximise_batch(objective, refits[batch], evaluation, reference_information)
        refits[batch] = np.where(
            solution.converged[:, None], solution.estimate, solution.first_step
        )
        for singular_information in evaluation.information[solution.singular]:
            unidentified_mask |= find_dependent_columns(singular_information, reference_information)
    return refits, unidentified_mask


def compute_jackknife_influence(refits: Array) -> Array:
    """Return rows whose Gram matrix is the jackknife covariance, with the sign of influences."""
    return np.asarray((refits.mean(axis=0) - refits) * math.sqrt(1 - 1 / len(refits)))


def compute_variance_floor_rows(
    covariance: Array, model_covariance: Array, unidentified_mask: Array
) -> Array:
    """Return rows R such that `covariance + R.T @ R` has at least the model-based variance
    for each parameter in `unidentified_mask`.

    The jackknife underestimates the variance of a coefficient that only one cluster identifies.
    """
    deficit = np.maximum(model_covariance.diagonal() - covariance.diagonal(), 0)
    return np.asarray(np.diag(np.sqrt(deficit))[unidentified_mask])
