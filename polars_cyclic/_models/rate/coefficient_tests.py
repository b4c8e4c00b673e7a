"""Score and likelihood-ratio tests of the rate model's coefficients, from a restricted fit."""

import math

import numpy as np
from scipy import linalg

from polars_cyclic._arrays import Array
from polars_cyclic._errors import ArgumentError, FitError
from polars_cyclic._inference.covariance import Variance, estimate_covariance
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._inference.joint_tests import JointCovariance
from polars_cyclic._inference.restricted import maximise_in_subspace
from polars_cyclic._inference.tables import HypothesisTest, build_chi_squared_test
from polars_cyclic._inference.uncertainty import format_variance_name
from polars_cyclic._models.rate.cluster_scores import build_cluster_problem
from polars_cyclic._models.rate.model import RateModel
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset


def validate_restricted_test(estimates: CoefficientEstimates, size: int, method: str) -> None:
    if not size:
        raise FitError("none of these coefficients can be estimated, so none can be tested")
    if method == "lrt" and (estimates.method != "model" or estimates.is_automatic):
        raise ArgumentError(
            'method="lrt" assumes a Poisson process, so it needs a fit with variance="model"',
            'use method="score" or "wald", which allow for dependence between events',
        )
    if estimates.method != "model" and estimates.cluster_count <= size:
        raise FitError(
            f"a robust score test of {size} coefficients needs more than "
            f"{estimates.cluster_count} clusters",
            'use method="wald" on a fit with variance="auto"',
        )


def run_restricted_test(
    model: RateModel,
    estimates: CoefficientEstimates,
    risk_data: RiskSetDataset,
    contrasts: Array,
    method: str,
) -> HypothesisTest:
    """Test that `contrasts @` the reported coefficients is 0."""
    report = model.spec.parameters.build_unscaling_matrix(model.spec.scaling.transform)
    restrictions, likelihood = contrasts @ report, risk_data.build_likelihood()
    subspace = linalg.null_space(restrictions / np.linalg.norm(restrictions, axis=1)[:, None])
    null_beta, _ = maximise_in_subspace(likelihood, np.zeros(len(model.beta)), subspace)
    if method == "lrt":
        values = [likelihood(beta[None]).value[0] for beta in (model.beta, null_beta)]
        return build_chi_squared_test("lrt", 2 * (values[0] - values[1]), len(contrasts))
    null = likelihood(null_beta[None])
    # Scores at the null hypothesis include the effect, and need no small-sample correction.
    variance: Variance = "model" if model.method == "model" else "robust"
    problem = build_cluster_problem(risk_data, likelihood, null.information[0], report)
    covariance = estimate_covariance(problem, variance)
    shocks = estimates.uncertainty and estimates.uncertainty.shocks
    shocks = shocks.transform(contrasts) if shocks and shocks.weight else None
    test = JointCovariance.from_matrices(
        restrictions @ covariance.covariance @ restrictions.T,
        restrictions @ covariance.inverse_information @ restrictions.T,
        shocks,
        base_df=math.inf,
        is_sandwich=False,
    ).run_wald_test(restrictions @ covariance.inverse_information @ null.score[0], "score")
    return test._replace(variance=format_variance_name(variance, shocks))
