"""The conditional Poisson likelihood, in which each stratum's level is eliminated by its total.

Given the total Y of its stratum, a row has the mean Y exp(eta) / Σ exp(eta). The intercept is kept
as a parameter that is independent of the others, with a maximum at 0.
"""

from copy import replace
from dataclasses import dataclass

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._data.glm_rows import UniqueRows
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.solver import Evaluation
from polars_cyclic._models.glm.likelihood import (
    DesignBlock,
    compute_cross_product,
    get_batch_weights,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Strata:
    totals: Array
    """The weighted sum of the response in each stratum."""

    @property
    def informative_count(self) -> int:
        return int(np.count_nonzero(self.totals))

    @property
    def likelihood_constant(self) -> float:
        """The sum of log Y!, which completes the multinomial coefficients."""
        return float(special.gammaln(self.totals + 1).sum())

    def evaluate_likelihood(
        self, blocks: Blocks[DesignBlock], theta: Array, excluded_clusters: Array | None
    ) -> Evaluation:
        exclusions = (
            [None] * len(theta) if excluded_clusters is None else excluded_clusters[:, None]
        )
        fits = [self._evaluate_one(blocks, *pair) for pair in zip(theta, exclusions, strict=True)]
        value, score, information = map(np.array, zip(*fits, strict=True))
        return Evaluation(value=value, score=score, information=information)

    def centre_blocks(self, blocks: Blocks[DesignBlock], theta: Array) -> Blocks[DesignBlock]:
        """Return blocks whose ordinary Poisson likelihood has the same derivatives at `theta`."""
        totals, risk_sums, _, _ = blocks.sum(_sum_by_stratum, theta, None, len(self.totals))
        means = divide_or_zero(risk_sums, risk_sums[0])
        means[0] = 0
        levels = np.log(divide_or_zero(totals, risk_sums[0]).clip(1e-300)) + theta @ means
        return blocks.transform(_centre_block, means, levels, keep=True)

    def _evaluate_one(
        self, blocks: Blocks[DesignBlock], theta: Array, excluded_cluster: Array | None
    ) -> tuple[float, Array, Array]:
        totals, risk_sums, linear, response_products = blocks.sum(
            _sum_by_stratum, theta, excluded_cluster, len(self.totals)
        )
        factors, means = (
            divide_or_zero(totals, risk_sums[0]),
            divide_or_zero(risk_sums, risk_sums[0]),
        )
        information = blocks.sum(_sum_information, theta, excluded_cluster, factors, means)
        score, total = response_products - risk_sums @ factors, totals.sum()
        score[0], information[0, 0] = -total * theta[0], total
        value = linear - special.xlogy(totals, risk_sums[0]).sum() - total * theta[0] ** 2 / 2
        return value, score, information


def sum_stratum_totals(rows: UniqueRows, stratum_count: int) -> Array:
    assert rows.stratum is not None
    return sum_by_index(rows.stratum, rows.y * rows.total_weight, stratum_count)


def drop_empty_strata(rows: UniqueRows, totals: Array) -> UniqueRows:
    """Drop the rows of strata with a total of 0, whose conditional probability is 1."""
    return rows.select_rows(np.flatnonzero(totals[rows.stratum]))


def _sum_by_stratum(
    block: DesignBlock, theta: Array, excluded_cluster: Array | None, stratum_count: int
) -> tuple[Array, Array, float, Array]:
    """Return Σy and Σ exp(eta) x by stratum, then Σ y eta and Σ y x."""
    rows, weight = block.rows, get_batch_weights(block.rows, excluded_cluster).ravel()
    assert rows.stratum is not None
    eta, response = theta @ block.x + rows.offset, weight * rows.y
    risk = weight * np.exp(eta)
    risk_sums = np.array([sum_by_index(rows.stratum, risk * x, stratum_count) for x in block.x])
    totals = sum_by_index(rows.stratum, response, stratum_count)
    return totals, risk_sums, float(response @ eta), block.x @ response


def _sum_information(
    block: DesignBlock, theta: Array, excluded_cluster: Array | None, factors: Array, means: Array
) -> Array:
    information = np.zeros((len(theta), len(theta)))
    for rows, x in block.iter_chunks():
        weight = get_batch_weights(rows, excluded_cluster).ravel() * factors[rows.stratum]
        centred = x - means[:, rows.stratum]
        information += compute_cross_product(
            centred * (weight * np.exp(theta @ x + rows.offset)), centred
        )
    return information


def _centre_block(block: DesignBlock, means: Array, levels: Array) -> DesignBlock:
    stratum = block.rows.stratum
    rows = replace(block.rows, offset=block.rows.offset + levels[stratum])
    return replace(block, rows=rows, x=block.x - means[:, stratum])
