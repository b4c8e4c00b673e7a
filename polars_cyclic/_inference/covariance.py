"""The one covariance policy: `estimate_covariance` is the only code that acts on `variance`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._errors import ArgumentError, FitError, require_choice
from polars_cyclic._inference.cluster_covariance import (
    ClusterCovariance,
    ScoreSource,
    estimate_corrected_sandwich,
    estimate_plain_sandwich,
)
from polars_cyclic._inference.cluster_layout import ClusterLayout
from polars_cyclic._inference.common_shocks import (
    ResidualSeries,
    ShockCovariance,
    estimate_shock_covariance,
)
from polars_cyclic._inference.jackknife import (
    JackknifeProblem,
    compute_jackknife_influence,
    compute_jackknife_refits,
    compute_variance_floor_rows,
)
from polars_cyclic._inference.matrices import Whitening, compute_matrix_maximum, map_eigenvalues
from polars_cyclic._inference.uncertainty import CovarianceUncertainty

type Variance = Literal["auto", "robust", "model", "jackknife"]
type VarianceMethod = Literal["corrected", "robust", "model", "jackknife"]

_MIN_SANDWICH_CLUSTERS = 5


def validate_variance(variance: Variance) -> None:
    require_choice("variance", variance, ("auto", "robust", "model", "jackknife"))


def select_variance_method(variance: Variance, cluster_count: int) -> VarianceMethod:
    """Return the estimator of the variance between clusters."""
    if variance == "auto":
        return "corrected" if cluster_count > 1 else "model"
    if variance != "model" and cluster_count < 2:
        raise FitError(
            f"variance={variance!r} needs two or more clusters, and there is one",
            'use variance="auto" or "model"',
        )
    if variance == "jackknife":
        _limits.JACKKNIFE_CLUSTERS.check_count(cluster_count, 'use variance="auto" or "robust"')
    return variance


@dataclass(frozen=True, kw_only=True, eq=False)
class CovarianceProblem:
    """What a model supplies at its estimate. Each function is called only if it is needed."""

    information: Array
    report: Array
    """(coefficients, parameters): maps the solver's parameters to the reported coefficients."""
    cluster_count: int
    """0 if every row is a cluster of its own. With two variables, the smaller count."""
    score_source: ScoreSource
    layout: ClusterLayout = field(default_factory=ClusterLayout)
    build_jackknife: Callable[[], JackknifeProblem] | None = None
    tabulate_series: Callable[[], Sequence[ResidualSeries]] | None = None
    """None if shocks common to all clusters cannot move the estimate."""
    shock_information: Array | None = None
    """The information that converts the series' loadings to effects, if it is not `information`."""
    level_information: Array = field(default_factory=lambda: np.zeros(0))
    """For levels that a partial likelihood profiles out. In the scores they follow the rest."""
    compute_row_meat: Callable[[], Array] | None = None
    """Σ u u' over rows. Needed if `cluster_count` is 0."""
    scale: float = 1.0
    """The model-based covariance over the inverse information: a Gaussian's residual variance."""
    dispersion: float = 1.0
    """The rows' overdispersion, which `"auto"` applies to the model-based covariance."""
    residual_df: float = math.inf
    """The degrees of freedom of `scale`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CovarianceEstimate:
    """Matrices are of the solver's parameters."""

    method: VarianceMethod
    is_automatic: bool
    covariance: Array
    inverse_information: Array
    dispersion: float
    """The model-based covariance is this times `inverse_information`."""
    uncertainty: CovarianceUncertainty | None = None
    """None unless `is_automatic`."""
    clusters: ClusterCovariance | None = None
    """The part from the clusters under `"corrected"`, with the profiled levels."""
    refits: Array | None = None
    """The jackknife's estimates."""
    floor_rows: Array | None = None
    """See `compute_variance_floor_rows`."""

    def report_uncertainty(self, report: Array) -> CovarianceUncertainty | None:
        """Return the uncertainty of the coefficients, if `report` is `CovarianceProblem.report`."""
        if self.uncertainty is None:
            return None
        inverse_df = self.clusters.coefficient_inverse_df if self.clusters else None
        return replace(self.uncertainty.transform(report), coefficient_inverse_df=inverse_df)


def estimate_covariance(problem: CovarianceProblem, variance: Variance) -> CovarianceEstimate:
    """Return the covariance that `variance` selects. docs/methods.md gives the formulas."""
    has_row_clusters = not problem.cluster_count and variance == "robust"
    method = select_variance_method(variance, 2 if has_row_clusters else problem.cluster_count)
    dispersion = problem.scale * (problem.dispersion if variance == "auto" else 1)
    estimate = build_model_estimate(problem.information, dispersion)
    estimate = replace(estimate, method=method, is_automatic=variance == "auto")
    inverse, size = estimate.inverse_information, len(problem.information)
    if variance == "auto":
        return _add_shocks(problem, _estimate_automatic_base(problem, estimate))
    if variance == "jackknife":
        return _estimate_jackknife(problem, estimate)
    if has_row_clusters:
        assert problem.compute_row_meat is not None
        return replace(estimate, covariance=inverse @ problem.compute_row_meat() @ inverse)
    if variance == "robust":
        information = extend_information(problem.information, problem.level_information)
        sandwich = estimate_plain_sandwich(problem.score_source, problem.layout, information)
        return replace(estimate, covariance=sandwich[:size, :size])
    return estimate


def build_model_estimate(information: Array, dispersion: float = 1.0) -> CovarianceEstimate:
    inverse = np.linalg.inv(information)
    return CovarianceEstimate(
        method="model",
        is_automatic=False,
        covariance=inverse * dispersion,
        inverse_information=inverse,
        dispersion=dispersion,
    )


def build_corrected_estimate(
    estimate: CovarianceEstimate, clusters: ClusterCovariance
) -> CovarianceEstimate:
    """Return `estimate` with the covariance of `clusters`, less its profiled levels."""
    size = len(estimate.covariance)
    return replace(
        estimate,
        covariance=clusters.covariance[:size, :size],
        uncertainty=clusters.uncertainty.transform(np.eye(size, len(clusters.covariance))),
        clusters=clusters,
    )


def extend_information(information: Array, level_information: Array) -> Array:
    """Append the profiled levels. A level without events gets unit information, and no scores."""
    size, count = information.shape[-1], level_information.shape[-1]
    extended = np.zeros((*information.shape[:-2], size + count, size + count))
    extended[..., :size, :size] = information
    levels = np.arange(size, size + count)
    extended[..., levels, levels] = np.where(level_information > 0, level_information, 1)
    return extended


def _estimate_automatic_base(
    problem: CovarianceProblem, estimate: CovarianceEstimate
) -> CovarianceEstimate:
    if estimate.method == "model":
        return replace(estimate, uncertainty=CovarianceUncertainty(residual_df=problem.residual_df))
    clusters = estimate_corrected_sandwich(
        problem.score_source,
        problem.layout,
        extend_information(problem.information, problem.level_information),
        np.hstack(
            [problem.report, np.zeros((len(problem.report), len(problem.level_information)))]
        ),
        scale=problem.scale,
        dispersion=problem.dispersion,
    )
    return build_corrected_estimate(estimate, clusters)


def _add_shocks(problem: CovarianceProblem, estimate: CovarianceEstimate) -> CovarianceEstimate:
    if not (series := problem.tabulate_series() if problem.tabulate_series else ()):
        return estimate
    assert estimate.uncertainty is not None
    base, inverse = estimate.covariance, estimate.inverse_information
    information = problem.shock_information
    shocks = estimate_shock_covariance(
        series, inverse if information is None else np.linalg.inv(information)
    )
    noise = float(np.mean([type_series.noise_dispersion for type_series in series]))
    overlaps = (type_series.cluster_overlap for type_series in series)
    if shocks and estimate.method == "model":
        # The rows' dispersion included the shocks, which now have a term of their own.
        excess = shocks.weight * max(estimate.dispersion - noise, 0)
        base = inverse * (estimate.dispersion - excess)
    elif shocks and (overlap := max(problem.layout.time_overlap, *overlaps)):
        shocks = _remove_overlap(shocks, base, problem.information, noise, overlap)
    if estimate.clusters is not None and problem.cluster_count < _MIN_SANDWICH_CLUSTERS:
        base, by_time = _shrink_within_contrasts(problem, estimate.clusters, noise)
        shocks = shocks or ShockCovariance(covariance=0 * base, uncertainty=0 * base, weight=0)
        shocks = replace(shocks, covariance=shocks.covariance + by_time)
    if shocks is None:
        return estimate
    uncertainty = replace(estimate.uncertainty, shocks=shocks)
    return replace(estimate, covariance=base + shocks.covariance, uncertainty=uncertainty)


def _shrink_within_contrasts(
    problem: CovarianceProblem, clusters: ClusterCovariance, noise: float
) -> tuple[Array, Array]:
    """Return the shrunk sandwich, and the variance from the series that replaces the rest.

    One cluster has only its variation over time. A few clusters still rely on it for contrasts
    within them, such as seasons, or splitting one log in two would leave 1 degree of freedom.
    """
    size, whitening = len(problem.information), Whitening.from_information(problem.information)
    retained = math.sqrt((problem.cluster_count - 1) / (_MIN_SANDWICH_CLUSTERS - 1))
    between = whitening.whiten_meat(clusters.between_information[:size, :size])
    shrinkage = map_eigenvalues(between, lambda share: retained + (1 - retained) * share.clip(0, 1))
    sandwich = (
        shrinkage @ whitening.whiten_covariance(clusters.covariance[:size, :size]) @ shrinkage
    )
    by_time = noise * (np.eye(size) - shrinkage @ shrinkage)
    return whitening.restore_covariance(sandwich), whitening.restore_covariance(by_time)


def _remove_overlap(
    shocks: ShockCovariance, base: Array, information: Array, noise: float, overlap: float
) -> ShockCovariance:
    """Clusters that follow one another in time include their shocks: keep only the excess."""
    whitening = Whitening.from_information(information)
    base, shock_part = map(whitening.whiten_covariance, (base, shocks.covariance))
    by_time = shock_part + shocks.weight * noise * np.eye(len(base))
    excess = whitening.restore_covariance(compute_matrix_maximum(base, by_time) - base)
    return replace(shocks, covariance=(1 - overlap) * shocks.covariance + overlap * excess)


def _estimate_jackknife(
    problem: CovarianceProblem, estimate: CovarianceEstimate
) -> CovarianceEstimate:
    if problem.layout.key_count or problem.build_jackknife is None:
        raise ArgumentError(
            'variance="jackknife" needs one cluster variable, with each cluster in one partition',
            'use variance="auto" or "robust" for two-way and spatial clusters, and for clusters '
            "that change within a subject when the data do not fit in memory",
        )
    refits, unidentified_mask = compute_jackknife_refits(
        problem.build_jackknife(), problem.information, problem.cluster_count
    )
    rows = compute_jackknife_influence(refits)
    floor_rows = compute_variance_floor_rows(rows.T @ rows, estimate.covariance, unidentified_mask)
    covariance = rows.T @ rows + floor_rows.T @ floor_rows
    return replace(estimate, covariance=covariance, refits=refits, floor_rows=floor_rows)
