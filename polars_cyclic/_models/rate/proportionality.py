"""Score tests that a coefficient is constant in time, and Schoenfeld residuals.

The score, information and score residuals of γ in β + γ g(t) are those of β with each event
counted g(t) times. The information of γ itself counts it g(t)² times.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero, search_sorted, sort_unique, sum_by_index
from polars_cyclic._errors import ArgumentError
from polars_cyclic._inference.tables import HypothesisTest, build_chi_squared_test
from polars_cyclic._models.rate.likelihood import (
    PartialLikelihood,
    ResidualTerms,
    compute_score_residuals,
)
from polars_cyclic._models.rate.model import RateModel
from polars_cyclic._models.rate.risk_block import RiskSetBlock, compute_event_columns
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset
from polars_cyclic._models.rate.risk_grid import merge_grid_points

type Transform = Literal["km", "identity", "rank"]
type TimeRestorer = Callable[[Array], Array]
"""Converts the positions in the blocks to ticks."""

_RANK_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False, kw_only=True)
class _EventWeights:
    """g(t) at each distinct event time. It is positive, which leaves the test unchanged."""

    times: Array
    values: Array
    restore_times: TimeRestorer


def run_proportionality_tests(
    model: RateModel,
    risk_data: RiskSetDataset,
    parameter_sets: Sequence[Array],
    transform: Transform,
    restore_times: TimeRestorer,
) -> list[HypothesisTest]:
    """Test γ = 0 for each set of free parameters, with the other γ fixed at 0."""
    is_robust = model.method != "model"
    if is_robust and risk_data.layout.key_count:
        raise ArgumentError(
            "test_proportionality needs one cluster variable, with each cluster in one partition",
            'fit with one `cluster` that is constant within a subject, or with variance="model"',
        )
    weights, beta = _build_event_weights(risk_data, transform, restore_times), model.beta[None]

    def build_likelihood(power: int) -> PartialLikelihood:
        blocks = risk_data.blocks.transform(_weight_events, weights, power, keep=True)
        return PartialLikelihood(blocks, risk_data.grids, model.spec.parameter_indices)

    likelihood = build_likelihood(1)
    _, (score,), (cross_information,) = likelihood(beta)
    regression = model.inverse_information @ cross_information
    (information,) = build_likelihood(2)(beta).information
    scale = np.sqrt(information.diagonal())
    covariances = {"model": (information - cross_information @ regression) * model.dispersion}
    if is_robust:
        terms = risk_data.compute_residual_terms(model.beta), likelihood.compute_residual_terms()
        covariances["robust"] = risk_data.blocks.sum(
            _sum_efficient_scores, *terms, weights, regression
        )
    tests = []
    for parameters in parameter_sets:
        # The statistic of a sandwich from no more clusters than parameters is a constant.
        is_singular = model.is_auto_variance and risk_data.cluster_count <= len(parameters)
        name = "robust" if is_robust and not is_singular else "model"
        covariance = (covariances[name] / np.outer(scale, scale))[np.ix_(parameters, parameters)]
        values, vectors = np.linalg.eigh(covariance)
        is_kept = values > _RANK_TOLERANCE
        statistic = ((score / scale)[parameters] @ vectors[:, is_kept]) ** 2 @ (1 / values[is_kept])
        test = HypothesisTest.without_result("score")
        if is_kept.any():
            test = build_chi_squared_test("score", statistic, int(is_kept.sum()))
        tests.append(test._replace(variance=name))
    return tests


def _build_event_weights(
    risk_data: RiskSetDataset, transform: Transform, restore_times: TimeRestorer
) -> _EventWeights:
    blocks = risk_data.blocks
    (times,) = merge_grid_points(blocks.map(_find_event_times, restore_times), blocks.spill)
    values = (times - times[0]).astype(float)
    if transform != "identity":
        events, changes = blocks.sum(_count_at_times, times, restore_times)[:, :-1]
        values = events.cumsum() - events / 2
        if transform == "km":
            survival = (1 - (events / changes.cumsum()).clip(0, 1)).cumprod()
            values = 1 - np.append(1, survival[:-1])
    values = 1 + divide_or_zero(values - values[0], np.ptp(values))
    return _EventWeights(times=times, values=values, restore_times=restore_times)


def _find_event_times(block: RiskSetBlock, restore_times: TimeRestorer) -> list[Array]:
    return [sort_unique(np.concatenate([restore_times(d.event_time) for d in block.event_types]))]


def _count_at_times(block: RiskSetBlock, times: Array, restore_times: TimeRestorer) -> Array:
    """Return the unweighted events at each time, and the change in the spells at risk."""
    sums, size = np.zeros((2, len(times) + 1)), len(times) + 1
    for data in block.event_types:
        index = search_sorted(times, restore_times(data.event_time), "left")
        sums[0] += sum_by_index(index, data.event_count, size)
        for ends, sign in ((data.start, 1), (data.stop, -1)):
            index = search_sorted(times, restore_times(ends), "right")
            sums[1] += sign * np.bincount(index, minlength=size)
    return sums


def _weight_events(block: RiskSetBlock, weights: _EventWeights, power: int) -> RiskSetBlock:
    event_types = []
    for data in block.event_types:
        index = search_sorted(weights.times, weights.restore_times(data.event_time), "left")
        event_types.append(
            replace(data, event_count=data.event_count * weights.values[index] ** power)
        )
    return replace(block, event_types=tuple(event_types))


def _sum_efficient_scores(
    block: RiskSetBlock,
    terms: ResidualTerms,
    weighted_terms: ResidualTerms,
    weights: _EventWeights,
    regression: Array,
) -> Array:
    scores = compute_score_residuals(_weight_events(block, weights, 1), weighted_terms)
    scores -= compute_score_residuals(block, terms) @ regression
    return np.asarray(scores.T @ scores)


def build_schoenfeld_rows(
    block: RiskSetBlock, terms: ResidualTerms, transform: Array, columns: Array
) -> pl.DataFrame:
    """Return `id`, `tick`, `type_index`, the coefficient's `index`, `weight` and `residual`.

    `columns` lists, by event type, the reported coefficients that apply to it.
    """
    tables = []
    for index, (data, grid) in enumerate(zip(block.event_types, block.grid_indices, strict=True)):
        parameters, reported = terms.parameter_indices[index], columns[index]
        residuals = compute_event_columns(data, grid, np.eye(len(parameters)))
        residuals -= terms.means[index].take(grid.event_slot, axis=1)
        counts = data.compute_weighted_counts()
        residuals *= counts
        values = residuals.T @ transform[np.ix_(parameters, reported)]
        table = {
            "id": block.ids.gather(data.subject[data.event_spell].repeat(len(reported))),
            "tick": data.event_time.repeat(len(reported)),
            "type_index": np.full(values.size, index),
            "index": np.tile(reported, len(values)),
            "weight": counts.repeat(len(reported)),
            "residual": pl.Series(values.ravel(), nan_to_null=True),
        }
        tables.append(pl.DataFrame(table))
    return pl.concat(tables)
