"""`estimate_covariance` for many small fits at once, which common shocks cannot move."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._inference.cluster_covariance import ClusterCovariance
from polars_cyclic._inference.cluster_scores import ClusterScores, summarise_clusters
from polars_cyclic._inference.covariance import (
    CovarianceEstimate,
    VarianceMethod,
    build_corrected_estimate,
    extend_information,
)
from polars_cyclic._inference.matrices import Whitening
from polars_cyclic._inference.sandwich import correct_sandwich
from polars_cyclic._inference.uncertainty import CovarianceUncertainty


def estimate_batch_covariances(
    method: VarianceMethod,
    tables: Sequence[ClusterScores],
    cluster_problems: Array,
    *,
    information: Array,
    level_information: Array,
    report: Array,
) -> list[CovarianceEstimate]:
    """Return the estimate of each problem, under any `method` but the jackknife.

    `tables` hold the clusters of all problems, and `cluster_problems` is the problem of each, or
    -1 to leave it out. The other arrays are as in `CovarianceProblem`, the first two by problem.
    """
    estimates = [
        CovarianceEstimate(
            method=method,
            is_automatic=method == "corrected",
            covariance=inverse,
            inverse_information=inverse,
            dispersion=1.0,
        )
        for inverse in np.linalg.inv(information)
    ]
    if method == "model":
        return estimates
    size, information = information.shape[-1], extend_information(information, level_information)
    report = np.pad(report, ((0, 0), (0, level_information.shape[-1])))
    for problems, counts, padded in _iter_padded_tables(tables, cluster_problems, len(estimates)):
        whitening = Whitening.from_information(information[problems])
        inverse = whitening.matrix.mT @ whitening.matrix
        summary = summarise_clusters(padded, whitening.information, inverse)
        summary, plain = replace(summary, cluster_count=counts), inverse @ summary.meat @ inverse
        if method == "robust":
            for problem, covariance in zip(problems, plain[:, :size, :size], strict=True):
                estimates[problem] = replace(estimates[problem], covariance=covariance)
            continue
        sandwich = correct_sandwich(summary, whitening, report)
        corrected, inflation = (
            whitening.restore_covariance(sandwich.whitened),
            summary.within_inflation,
        )
        for row, problem in enumerate(problems):
            clusters = ClusterCovariance(
                covariance=corrected[row],
                uncertainty=CovarianceUncertainty(leverage=(sandwich.get_leverage_moments(row),)),
                coefficient_inverse_df=sandwich.coefficient_inverse_df[row],
                uncorrected=plain[row],
                within_inflation=float(inflation[row]),
                between_information=summary.between_information[row],
            )
            estimates[problem] = build_corrected_estimate(estimates[problem], clusters)
    return estimates


def _iter_padded_tables(
    tables: Sequence[ClusterScores], cluster_problems: Array, problem_count: int
) -> Iterator[tuple[Array, Array, list[ClusterScores]]]:
    """Yield problems of similar size, their cluster counts, and their tables padded with zeros."""
    order = np.flatnonzero(cluster_problems >= 0)
    order = order[cluster_problems[order].argsort(kind="stable")]
    counts = np.bincount(cluster_problems[order], minlength=problem_count)
    starts, size_classes = counts.cumsum() - counts, np.log2(counts).astype(int)
    for size_class in np.unique(size_classes):
        problems = np.flatnonzero(size_classes == size_class)
        offsets = np.arange(counts[problems].max())
        clusters = order.take(starts[problems, None] + offsets, mode="clip")
        is_present = (offsets < counts[problems, None])[:, None]
        padded = [
            replace(table, sums=table.sums[:, clusters].swapaxes(0, 1) * is_present)
            for table in tables
        ]
        yield problems, counts[problems], padded
