"""Satterthwaite's degrees of freedom for the jackknife of version 1 files.

The rate of a subgroup depends on fewer clusters than the fit has. With 3 of 6 clusters in it,
bounds on t(5) cover 90%, and bounds on t(3) cover 95%.
"""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero


@dataclass(frozen=True, eq=False, kw_only=True)
class SatterthwaiteInputs:
    expected: Array
    """Each cluster's expected events."""
    centre: Array
    columns: Array
    """(clusters, columns): each cluster's mean minus `centre`."""
    inverse_information: Array
    """The inverse information of those columns' coefficients."""

    def compute_df(self, z: Array, frailty: float, max_df: float) -> Array:
        """Return the degrees of freedom of the log rate at each row of `z`."""
        centred_columns, expected = z - self.centre, self.expected
        projection = centred_columns @ self.inverse_information
        weights = 1 / expected.sum() + projection @ self.columns.T
        # The remaining variance is within clusters, and is divided by their expected events.
        within_variance = (
            1 / expected.sum() + np.vecdot(projection, centred_columns) - weights**2 @ expected
        ).clip(0)
        cluster_variances = (
            weights**2 * (expected + frailty * expected**2)
            + within_variance[:, None] * expected / expected.sum()
        )
        effective_clusters = divide_or_zero(
            cluster_variances.sum(axis=1) ** 2, (cluster_variances**2).sum(axis=1)
        )
        return np.asarray(np.minimum(np.maximum(effective_clusters, 2), max_df))
