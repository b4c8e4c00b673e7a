"""The part of the baseline's error that comes from estimating the frailties.

The baseline is Breslow's at the posterior means û, so its error is the error at fixed û plus a term
ξ through û. Each anchor value of ξ is one linear system.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, search_sorted, sum_by_index
from polars_cyclic._inference.matrices import clip_negative_eigenvalues
from polars_cyclic._models.frailty.estimate import FrailtyEstimate
from polars_cyclic._models.frailty.likelihood import (
    FrailtySolution,
    JointInverse,
    compute_cluster_influence,
)
from polars_cyclic._models.rate.anchored_errors import AnchoredBaselineEstimator
from polars_cyclic._models.rate.frailty_block import RateFrailtyBlock
from polars_cyclic._models.rate.frailty_likelihood import RateFrailtyLikelihood
from polars_cyclic._models.rate.model import RateModel
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset


@dataclass(frozen=True, eq=False, kw_only=True)
class _AnchorRequest:
    baseline_index: int
    beta: Array
    hazard_per_event: Array
    poisson_variance: Array
    grid_indices: Array


class FrailtyBaselineEstimator(AnchoredBaselineEstimator):
    """A `BaselineEstimator` whose blocks have the offsets log û."""

    def __init__(
        self, model: RateModel, risk_data: RiskSetDataset, frailty: FrailtyEstimate
    ) -> None:
        assert frailty.parameters is not None
        self._likelihood = likelihood = RateFrailtyLikelihood(risk_data, frailty.type_indices)
        self._solution = FrailtySolution(
            parameters=frailty.parameters,
            variances=frailty.variances,
            value=0.0,
            totals=likelihood.evaluate(frailty.parameters)[1],
            iterations=0,
        )
        likelihood.linearise(frailty.parameters, frailty.variances)
        risk_data.blocks = likelihood.blocks
        super().__init__(model, risk_data, influence=False)

    @cached_property
    def _inverse(self) -> JointInverse:
        return JointInverse.from_solution(self._likelihood, self._solution)

    def solve_anchors(self, anchors: Mapping[int, Array]) -> Array | None:
        likelihood, size, betas = (
            self._likelihood,
            len(self.model.beta),
            self.model.split_coefficients(),
        )
        likelihood.blocks = self.blocks
        requests = [
            _AnchorRequest(
                baseline_index=index,
                beta=betas[index],
                hazard_per_event=self.grid_terms[index].hazard_per_event,
                poisson_variance=self.grid_terms[index].poisson_variance,
                grid_indices=self.grid_terms[index].value_indices[values],
            )
            for index, values in anchors.items()
        ]
        variance_part, missing = self.blocks.sum(_sum_anchor_products, requests)
        own = likelihood.collect_gradients(self.blocks.map(_sum_anchor_gradients, requests))
        inverse, gradient = self._inverse, np.hstack([own, variance_part])
        if self.model.method != "model":
            directions = np.vstack([inverse.coefficient_rows, inverse.solve(gradient)])
            self.blocks = self.blocks.transform(
                _store_influence, *inverse.split_directions(directions)
            )
            return None
        # With q the values' gradient, and t their covariance with the scores at known frailties:
        # Cov(values) = Poisson's − missing + q J⁻¹ t' + t J⁻¹ q' − q J⁻¹ q'.
        slopes, events, first = np.zeros((len(own), size)), np.zeros(gradient.shape), 0
        for request, sums in zip(
            requests, self.blocks.sum(_sum_anchor_events, requests), strict=True
        ):
            index, rows = request.baseline_index, slice(first, first := first + len(sums))
            slope = self.grid_terms[index].slope[:, anchors[index]]
            slopes[rows, self.model.get_parameter_indices(index)] = slope.T
            events[rows, likelihood.spans[index]] = sums[:, likelihood.slots[index]]
        gradient[:, :size] -= slopes
        solved, cross = inverse.solve(gradient), inverse.coefficient_rows @ events.T
        products, own = solved @ (events - gradient / 2).T, inverse.coefficient_rows[:, :size]
        explained = cross.T @ np.linalg.solve(own, cross)
        # Under calendar risk sets with a cycle, noise can make the remainder indefinite.
        remainder = clip_negative_eigenvalues(products + products.T - missing - explained)
        covariance = np.block([[own, cross], [cross.T, explained + remainder]])
        transform = np.eye(len(covariance))
        transform[size:, :size] = slopes
        return np.asarray(transform @ covariance @ transform.T)


def _compute_anchor_shares(block: RateFrailtyBlock, requests: Sequence[_AnchorRequest]) -> Array:
    """Return −∂ value / ∂ log û, with shape (anchors, event types, subjects)."""
    parts = []
    for request in requests:
        risks, g = (
            block.compute_risks(request.baseline_index, request.beta),
            request.poisson_variance,
        )
        truncated = np.minimum(g, g[request.grid_indices, None])
        by_spell = risks.compute_expected(risks.indices.integrate(truncated[None]))
        shares = np.zeros((len(by_spell), *block.units.weight.shape))
        index = block.type_indices[request.baseline_index]
        shares[:, index] = sum_by_index(risks.data.subject, by_spell, len(block.ids))
        parts.append(shares)
    return np.concatenate(parts)


def _sum_anchor_products(
    block: RateFrailtyBlock, requests: Sequence[_AnchorRequest]
) -> tuple[Array, Array]:
    """Return the values' gradient in θ, and the variance that the unknown frailties remove."""
    shares, units = _compute_anchor_shares(block, requests), block.units
    missing = np.tensordot(shares * units.coupling, shares, ((1, 2), (1, 2)))
    return -np.vecdot(shares, units.sensitivity), missing


def _sum_anchor_gradients(block: RateFrailtyBlock, requests: Sequence[_AnchorRequest]) -> Any:
    return block.sum_gradients(_compute_anchor_shares(block, requests) * block.units.coupling)


def _sum_anchor_events(
    block: RateFrailtyBlock, requests: Sequence[_AnchorRequest]
) -> tuple[Array, ...]:
    """Return the part of each anchor's value that comes from each slot of the likelihood."""
    results = []
    for request in requests:
        index, count = request.baseline_index, len(request.grid_indices) + 1
        data, slot = block.event_types[index], block.grid_indices[index].event_slot
        own = block.unconditional.grid_indices[index]
        jumps = data.compute_weighted_counts() * request.hazard_per_event[slot]
        cell = search_sorted(request.grid_indices, slot, "right") * own.size + own.event_slot
        results.append(
            sum_by_index(cell, jumps, count * own.size).reshape(count, -1)[:-1].cumsum(axis=0)
        )
    return tuple(results)


def _store_influence(
    block: RateFrailtyBlock, directions: Any, variance_rows: Array
) -> RateFrailtyBlock:
    return replace(block, influence=compute_cluster_influence(block, directions, variance_rows).T)
