"""Satterthwaite's degrees of freedom from moments of the clusters, for saved models."""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.degrees_of_freedom import SatterthwaiteInputs


@dataclass(frozen=True, eq=False, kw_only=True)
class SatterthwaiteMoments:
    """Approximates `SatterthwaiteInputs` without a row for each cluster.

    Cluster i has the columns x = (1, centred covariates), e expected events, and the count
    variance u = e + frailty e². Fourth moments take the covariates as independent.
    """

    centre: Array
    inverse_information: Array
    second_moments: Array
    """Σ e xx', Σ u xx' and Σ u² xx'."""
    cumulants: Array
    """The third and fourth cumulant of each covariate, weighted by u²."""
    concentration: float
    """Σ e² / (Σ e)²."""
    constant_df: float | None
    """The clusters' smallest df, where they are so few that moments would identify them."""

    @staticmethod
    def from_inputs(inputs: SatterthwaiteInputs, frailty: float) -> SatterthwaiteMoments:
        expected, (cluster_count, column_count) = inputs.expected, inputs.columns.shape
        variance = expected + frailty * expected**2
        rows = np.column_stack([np.ones(cluster_count), inputs.columns])
        weights = variance**2 / (variance**2).sum()
        centred = inputs.columns - weights @ inputs.columns
        fourth = weights @ centred**4 - 3 * (weights @ centred**2) ** 2
        cumulants = np.array([weights @ centred**3, fourth])
        moments = np.array([rows.T * factor @ rows for factor in (expected, variance, variance**2)])
        concentration, constant_df = float((expected**2).sum() / expected.sum() ** 2), None
        if cluster_count < 3 * (column_count + 2):
            dfs = inputs.compute_df(inputs.columns + inputs.centre, frailty, np.inf)
            moments, cumulants, concentration = np.zeros(0), np.zeros(0), 0.0
            constant_df = round(float(dfs.min()), 2)
        return SatterthwaiteMoments(
            centre=inputs.centre,
            inverse_information=inputs.inverse_information,
            second_moments=moments,
            cumulants=cumulants,
            concentration=concentration,
            constant_df=constant_df,
        )

    def compute_df(self, z: Array, frailty: float, max_df: float) -> Array:
        """Return the degrees of freedom of the log rate at each row of `z`."""
        if self.constant_df is not None:
            return np.full(len(z), min(self.constant_df, max_df))
        centred = z - self.centre
        projection = centred @ self.inverse_information
        expected_total, _, weight_total = self.second_moments[:, 0, 0]
        # Cluster i has the weight w = `linear` x in the estimate.
        linear = np.column_stack([np.full(len(z), 1 / expected_total), projection])
        poisson, between, weighted = np.vecdot(linear @ self.second_moments, linear)
        within = (1 / expected_total + np.vecdot(projection, centred) - poisson).clip(0)
        mean, square = linear @ self.second_moments[2, 0] / weight_total, weighted / weight_total
        third, fourth = projection**3 @ self.cumulants[0], projection**4 @ self.cumulants[1]
        fourth_moment = np.maximum(
            3 * square**2 - 2 * mean**4 + 4 * mean * third + fourth, square**2
        )
        squares = weight_total * fourth_moment + self.concentration * within * (
            2 * between + within
        )
        df = divide_or_zero((between + within) ** 2, squares)
        return np.asarray(np.minimum(np.maximum(df, 2), max_df))
