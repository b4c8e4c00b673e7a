"""The tables of `RateFit.baseline` and `RateFit.baseline_covariance`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from polars_cyclic._arrays import Array
from polars_cyclic._inference.tables import compute_critical_value, compute_log_interval
from polars_cyclic._models.rate.baseline_correction import AutomaticVariance
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.grid_covariance import find_used_values
from polars_cyclic._models.rate.influence import compute_influence_factor
from polars_cyclic._models.rate.reference_baseline import ReferenceBaseline


def tabulate_jumps(reference: ReferenceBaseline, variances: Array, level: float) -> pl.DataFrame:
    """Tabulate the baseline at every jump. `variances` is from `compute_reference_variance`."""
    baseline, variances = reference.forecaster.baseline, variances[1:].clip(0)
    columns = compute_log_interval(
        baseline.mean[1:] * reference.risk,
        np.sqrt(variances) * reference.risk,
        compute_critical_value(level, reference.compute_jump_df(variances)),
    )
    return pl.DataFrame(reference.build_labels(baseline.gaps) | columns)


def tabulate_gaps(reference: ReferenceBaseline, gaps: Sequence[Any], level: float) -> pl.DataFrame:
    positions = reference.parse_positions(gaps)
    columns = reference.estimate_cumulative(positions, level)
    return pl.DataFrame(reference.build_labels(positions) | columns)


def compute_joint_covariance(
    estimator: BaselineEstimator,
    automatic: AutomaticVariance | None,
    gradients: Sequence[sparse.csr_array],
) -> Array:
    """Return the covariance of the rows of all event types' `gradients`."""
    model = estimator.model
    indices, offset, rows = model.spec.parameter_indices, len(model.beta), []
    used = [find_used_values(g, len(i)) for g, i in zip(gradients, indices, strict=True)]
    factor = compute_influence_factor(
        estimator, automatic, dict(enumerate(used)), np.arange(offset)
    )
    for gradient, parameters, values in zip(gradients, indices, used, strict=True):
        gradient_columns = np.append(np.arange(len(parameters)), len(parameters) + values)
        factor_columns = np.append(parameters, offset + np.arange(len(values)))
        rows.append(gradient[:, gradient_columns] @ factor[:, factor_columns].T)
        offset += len(values)
    influence = np.concatenate(rows)
    return np.asarray(influence @ influence.T)
