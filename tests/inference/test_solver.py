import numpy as np
import pytest
from numpy.testing import assert_allclose

import polars_cyclic as cy
from polars_cyclic._inference.solver import Evaluation, maximise_batch, maximise_likelihood


def build_poisson_objective(counts, calls):
    """Return independent Poisson log-likelihoods in the log means, infeasible above 12."""

    def evaluate_likelihood(theta):
        calls.append(theta.copy())
        mean = np.exp(theta)
        value = np.where((theta > 12).any(), -np.inf, (counts * theta - mean).sum(axis=1))
        return Evaluation(value=value, score=counts - mean, information=mean[..., None] * np.eye(2))

    return evaluate_likelihood


@pytest.mark.parametrize("counts", [[2.0, 0.5], [1e5, 1e-3], [1.0, 1.0]])
def test_single_fit_matches_newton_and_is_evaluated_last(counts):
    calls = []
    objective = build_poisson_objective(np.array(counts), calls)
    solution = maximise_likelihood(objective, np.zeros(2), ["a", "b"])
    assert_allclose(solution.estimate[0], np.log(counts), atol=1e-12)
    assert_allclose(calls[-1], solution.estimate, atol=1e-8)
    assert_allclose(
        maximise_batch(objective, np.zeros((1, 2))).estimate, solution.estimate, atol=1e-12
    )


def test_single_fit_names_the_diverging_parameter():
    objective = build_poisson_objective(np.array([3.0, 0.0]), [])
    with pytest.raises(cy.FitError, match="the coefficient of b is infinite"):
        maximise_likelihood(objective, np.zeros(2), ["a", "b"])
