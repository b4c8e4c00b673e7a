"""The likelihood as a function of the repair factor q, with derivatives in log q by differences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._inference.cluster_covariance import ScoreReducer
from polars_cyclic._inference.cluster_scores import ClusterScores
from polars_cyclic._inference.solver import Evaluation
from polars_cyclic._models.intensity.cluster_scores import reduce_cluster_scores
from polars_cyclic._models.intensity.likelihood import evaluate_log_likelihood
from polars_cyclic._models.intensity.repair.virtual_age import RepairKind, apply_virtual_ages
from polars_cyclic._models.intensity.spec import select_local_coefficients
from polars_cyclic._models.intensity.spell_batches import (
    IntensityBlock,
    LikelihoodContext,
    prepare_block,
)

# Central differences of orders 2 and 4: the points, and the weights of both derivatives.
_STENCILS = {
    False: (np.array([-1, 0, 1]) / 20, np.array([-1, 0, 1]) * 10, np.array([1, -2, 1]) * 400),
    True: (
        np.arange(-2, 3),
        np.array([1, -8, 0, 8, -1]) / 12,
        np.array([-1, 16, -30, 16, -1]) / 12,
    ),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class RepairLikelihood:
    """Its methods take a split block. Joint parameters are the usual ones, followed by log q."""

    context: LikelihoodContext
    kind: RepairKind
    log_step: float
    """The step in log q of the precise differences."""

    def prepare_block(self, block: EventBlock, q: float, cache_bytes: float = 0) -> IntensityBlock:
        with np.errstate(all="ignore"):
            virtual = apply_virtual_ages(block, self.kind, q)
            return prepare_block(virtual, self.context, {block.fingerprint: 0}, cache_bytes)

    def iter_stencil(
        self, block: EventBlock, log_q: float, is_precise: bool
    ) -> Iterator[IntensityBlock]:
        for point in _STENCILS[is_precise][0]:
            yield self.prepare_block(block, np.exp(log_q + point * self.log_step))


def evaluate_at_factor(
    block: EventBlock, likelihood: RepairLikelihood, q: float, estimate: Array
) -> Evaluation:
    return evaluate_log_likelihood(likelihood.prepare_block(block, q), estimate)


def evaluate_jointly(
    block: EventBlock, likelihood: RepairLikelihood, estimate: Array, is_precise: bool
) -> Evaluation:
    """Evaluate one vector of joint parameters, with shape (1, parameters)."""
    evaluations = [
        evaluate_log_likelihood(prepared, estimate[:, :-1])
        for prepared in likelihood.iter_stencil(block, estimate[0, -1], is_precise)
    ]
    centre, (_, first, second), step = (
        evaluations[len(evaluations) // 2],
        _STENCILS[is_precise],
        likelihood.log_step,
    )
    information = np.pad(centre.information, ((0, 0), (0, 1), (0, 1)))
    with np.errstate(invalid="ignore"):
        values = np.concatenate([evaluation.value - centre.value for evaluation in evaluations])
        scores = np.concatenate([evaluation.score for evaluation in evaluations])
        information[:, -1, :-1] = information[:, :-1, -1] = -first @ scores / step
        information[:, -1, -1] = -second @ values / step**2
        score = np.append(centre.score, first @ values / step)[None]
    return Evaluation(value=centre.value, score=score, information=information)


def reduce_joint_scores(
    block: EventBlock,
    likelihood: RepairLikelihood,
    estimate: Array,
    column_variances: Array,
    reduce: ScoreReducer,
) -> Any:
    """Apply `reduce` to the clusters' scores of the joint parameters."""
    below, at, above = likelihood.iter_stencil(block, estimate[-1], is_precise=False)
    (table,) = reduce_cluster_scores(at, estimate[:-1], column_variances, lambda tables, _: tables)
    terms = [_compute_spell_terms(prepared, estimate[:-1]) for prepared in (below, above)]
    (event_slope, loadings), expected = (
        (terms[1] - terms[0]) * _STENCILS[False][1][-1] / likelihood.log_step,
        (terms[0] + terms[1])[1] / 2,
    )
    scores = event_slope - loadings
    repair = ClusterScores.from_rows(
        cluster=np.concatenate([np.zeros(0, np.intp), *(batch.cluster for batch in at.batches)]),
        cluster_count=at.cluster_count,
        parameter_indices=np.array([len(estimate) - 1]),
        scores=scores[None],
        loadings=loadings[None],
        information=expected,
        residuals=scores,
    )
    size = len(table.parameter_indices)
    joint = ClusterScores(
        parameter_indices=np.append(table.parameter_indices, repair.parameter_indices),
        sums=np.insert(table.sums, size * np.arange(1, 4), repair.sums[:3], axis=0),
    )
    return reduce([joint], at.cluster_keys)


def _compute_spell_terms(block: IntensityBlock, estimate: Array) -> Array:
    """Return each spell's weighted θ Σu over its events, and its weighted expected events."""
    terms = [np.zeros((2, 0))]
    for batch in block.batches:
        coefficients = select_local_coefficients(estimate[None], batch.parameter_indices)
        constant, varying = np.hsplit(coefficients, [len(batch.z)])
        integral = block.context.get_rule(batch).compute_integral(varying)
        expected = integral * np.exp(constant @ batch.z + batch.offset)
        ageing = varying[:, :1] * batch.events.sums[:1]
        terms.append(np.vstack([ageing, expected]) * batch.weighted_events.weight)
    return np.hstack(terms)
