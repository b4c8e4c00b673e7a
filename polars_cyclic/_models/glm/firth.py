"""Firth's penalty, log|X'WX| / 2, under which every coefficient is finite."""

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.solver import Evaluation
from polars_cyclic._models.glm.family import Binomial, Family
from polars_cyclic._models.glm.likelihood import (
    DesignBlock,
    compute_cross_product,
    evaluate_likelihood,
    get_batch_weights,
)


def evaluate_firth_likelihood(
    blocks: Blocks[DesignBlock], family: Family, theta: Array, excluded_clusters: Array | None
) -> Evaluation:
    """The information includes the main part of the penalty's curvature, for the solver's steps."""
    plain = blocks.sum(evaluate_likelihood, family, theta, excluded_clusters)
    information = np.nan_to_num(plain.information, posinf=0, neginf=0)
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    # A fold can leave a coefficient without rows; its direction is then not penalised.
    eigenvalues = np.maximum(eigenvalues, 1e-13 * eigenvalues[:, -1:] + 1e-300)
    roots = eigenvectors.mT / np.sqrt(eigenvalues)[:, :, None]
    score, curvature = blocks.sum(_sum_penalty_terms, family, theta, excluded_clusters, roots)
    return Evaluation(
        value=plain.value + np.log(eigenvalues).sum(axis=1) / 2,
        score=plain.score + score,
        information=plain.information + curvature,
    )


def _sum_penalty_terms(
    block: DesignBlock, family: Family, theta: Array, excluded_clusters: Array | None, roots: Array
) -> tuple[Array, Array]:
    """With h the leverages, the score is Σ h (1/2 − p) x for a binomial, and else Σ h x / 2."""
    score, curvature = np.zeros(theta.shape), np.zeros(roots.shape)
    for rows, x in block.iter_chunks(len(theta)):
        eta = theta @ x + rows.offset
        slope = family.compute_mean_derivative(eta)
        weight = get_batch_weights(rows, excluded_clusters) * rows.trials * slope
        leverage = weight * ((roots @ x) ** 2).sum(axis=1)
        if isinstance(family, Binomial):
            score += compute_cross_product(leverage * (0.5 - family.compute_mean(eta)), x)
            curvature += (x * (leverage * slope)[:, None]) @ x.T
        else:
            score += compute_cross_product(leverage / 2, x)
    return score, curvature
