"""The rate model's score residuals by cluster, with each event type's level as a parameter."""

from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.cluster_covariance import ScoreReducer
from polars_cyclic._inference.cluster_scores import ClusterScores
from polars_cyclic._inference.covariance import CovarianceProblem
from polars_cyclic._models.rate.likelihood import (
    PartialLikelihood,
    ResidualTerms,
    sum_centred_event_columns,
)
from polars_cyclic._models.rate.risk_block import RiskSetBlock, SpellRisks
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset


def tabulate_cluster_scores(block: RiskSetBlock, terms: ResidualTerms) -> list[ClusterScores]:
    """Return each event type's table. Its columns are z - z̄, and then 1 for the level."""
    tables = []
    for index, risks in enumerate(block.iter_risks(terms.betas)):
        data, integrals = risks.data, terms.hazards[index].integrate(risks.indices)
        expected, mean_sums = np.split(risks.compute_expected(integrals), [1])
        loadings = np.vstack([risks.compute_expected_columns(integrals[0]) - mean_sums, expected])
        observed = sum_centred_event_columns(risks, terms.means[index])
        tables.append(
            build_spell_table(
                risks,
                integrals[0],
                np.vstack([observed, data.weight * data.count_events_by_spell()]),
                loadings,
                parameter_indices=np.append(
                    terms.parameter_indices[index], terms.parameter_count + index
                ),
                cluster=data.cluster,
                cluster_count=block.cluster_count,
            )
        )
    return tables


def build_spell_table(
    risks: SpellRisks, integrals: Array, observed: Array, loadings: Array, **fields: Any
) -> ClusterScores:
    """Sum the spells' observed and expected values of the centred columns, and then of 1."""
    expected, scores = loadings[-1], observed - loadings
    squares = loadings * divide_or_zero(loadings, expected)
    if risks.indices.time_terms is not None:  # these columns also vary within a spell
        first, second = (risks.compute_expected_columns(integrals, power=k) for k in (1, 2))
        squares[:-1] += (second - divide_or_zero(first**2, expected)).clip(0)
    return ClusterScores.from_rows(
        scores=scores,
        loadings=loadings,
        squares=squares,
        information=expected,
        residuals=scores[-1],
        **fields,
    )


def build_cluster_problem(
    risk_data: RiskSetDataset, likelihood: PartialLikelihood, information: Array, report: Array
) -> CovarianceProblem:
    """Return the inputs of the sandwich, at the coefficients that `likelihood` last evaluated."""
    return CovarianceProblem(
        information=information,
        report=report,
        cluster_count=risk_data.cluster_count,
        layout=risk_data.layout,
        score_source=lambda reduce: risk_data.blocks.map(
            _reduce_cluster_scores, likelihood.compute_residual_terms(), reduce
        ),
        level_information=likelihood.event_totals,
    )


def _reduce_cluster_scores(block: RiskSetBlock, terms: ResidualTerms, reduce: ScoreReducer) -> Any:
    block, keys = block.regroup_by_keys()
    return reduce(tabulate_cluster_scores(block, terms), keys)
