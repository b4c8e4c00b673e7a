"""Maximum likelihood under linear restrictions, for score and likelihood-ratio tests."""

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._errors import FitError
from polars_cyclic._inference.solver import Evaluation, Objective, maximise_batch


def maximise_in_subspace(
    objective: Objective,
    start: Array,
    subspace: Array,
    failure: str = "the fit without the tested terms did not converge",
    hint: str = 'use method="wald"',
) -> tuple[Array, int]:
    """Return the maximum over `start` plus the column space of `subspace`, and the iterations."""

    def evaluate_restricted(coordinates: Array) -> Evaluation:
        full = objective(start + coordinates @ subspace.T)
        information = subspace.T @ full.information @ subspace
        return Evaluation(value=full.value, score=full.score @ subspace, information=information)

    solution = maximise_batch(evaluate_restricted, np.zeros((1, subspace.shape[1])))
    if not solution.converged[0]:
        raise FitError(failure, hint, code="no_convergence")
    return start + subspace @ solution.estimate[0], solution.iterations
