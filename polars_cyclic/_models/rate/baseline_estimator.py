"""The baseline of each event type: equation (4) on the folded history, or (6) without a cycle."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, search_sorted, sort_unique
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._execution.blocks import LocalBlocks
from polars_cyclic._execution.spill import SpillDirectory
from polars_cyclic._inference.jackknife import compute_jackknife_refits
from polars_cyclic._models.rate.baseline import RateBaseline
from polars_cyclic._models.rate.empty_ranges import classify_empty_ranges
from polars_cyclic._models.rate.likelihood import (
    CumulativeHazard,
    ResidualTerms,
    compute_score_residuals,
)
from polars_cyclic._models.rate.model import RateModel
from polars_cyclic._models.rate.risk_block import RiskSetBlock
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset
from polars_cyclic._models.rate.risk_grid import (
    RiskGrid,
    SignedSums,
    accumulate_in_place,
    find_event_points,
    find_spell_points,
    iter_grid_chunks,
)
from polars_cyclic._models.rate.risk_sums import RiskSums, compute_risk_sums, sum_events_by_slot
from polars_cyclic._models.rate.ties import compute_slot_terms
from polars_cyclic._time.folding import FoldTable

MAX_JUMPS = 1_000_000
DEFAULT_BINS = 100_000
_PROFILE_POINTS = 385


@dataclass(frozen=True, eq=False, kw_only=True)
class BaselineGridTerms:
    """One event type's sums on a grid of all folded spell ends and all gaps of the baseline."""

    hazard: CumulativeHazard
    hazard_per_event: Array
    """1 / S0 by slot."""
    poisson_variance: Array
    """The cumulative sum of d / S0², by index."""
    tied_variance: Array | None
    """`EfronTerms.variance` by slot."""
    value_indices: Array
    """The grid index of each baseline value."""
    slope: Array
    """Theorem 2's c(u), the cumulative sum of z̄ dμ, with shape (columns, baseline values)."""


class BaselineEstimator:
    """Consumes the blocks of `risk_data`, and indexes them on the baseline grids.

    With `influence`, it keeps each cluster's influence on the coefficients. With `use_efron`, the
    increments at tied gaps are Efron's.
    """

    def __init__(
        self,
        model: RateModel,
        risk_data: RiskSetDataset,
        *,
        influence: bool,
        use_efron: bool = False,
    ) -> None:
        self.model, self.time_scales, self.summary = model, risk_data.time_scales, risk_data.summary
        self.layout, blocks, terms = risk_data.layout, risk_data.blocks, None
        self.refits, self.use_efron = model.beta[None], use_efron
        if influence and model.method in ("robust", "corrected"):
            terms = risk_data.compute_residual_terms(model.beta)
        elif influence and model.method == "jackknife":
            cluster_offsets, self.refits = model.jackknife_refits or (None, self.refits)
            if cluster_offsets != self.summary.cluster_offsets:
                self.refits, _ = compute_jackknife_refits(
                    risk_data.build_jackknife(model.beta),
                    np.linalg.inv(model.inverse_information),
                    self.summary.cluster_count,
                )

        gaps, is_binned = zip(*self._find_baseline_gaps(risk_data), strict=True)
        points = blocks.map(_find_points, self.time_scales, use_efron and any(is_binned))
        self.grids = risk_data.build_grids(
            self.time_scales, chain([list(gaps)], points), has_tie_groups=use_efron
        )
        self.blocks = blocks.transform(_fold_block, self.grids, terms, model.inverse_information)
        events = sum_events_by_slot(self.blocks, self.grids, None)
        sums = compute_risk_sums(
            self.blocks, events, model.split_coefficients(), use_efron=use_efron
        )
        estimates = [
            self._build_baseline(index, gaps[index], is_binned[index], events[index], sums, counts)
            for index, counts in enumerate(self._count_at_risk())
        ]
        self.baselines: tuple[RateBaseline, ...] = tuple(baseline for baseline, _ in estimates)
        self.grid_terms = [type_terms for _, type_terms in estimates]

    def bind_spill(self, spill: SpillDirectory) -> Self:
        """Return a copy for a later call. The only block must be in memory."""
        estimator = copy.copy(self)
        estimator.blocks = LocalBlocks([self.blocks.get_resident_block()], spill)
        return estimator

    def _find_baseline_gaps(self, risk_data: RiskSetDataset) -> list[tuple[Array, bool]]:
        """Return each event type's distinct event gaps or bin edges, and whether it is binned."""
        step = self.model.spec.resolution
        jumps: dict[int, Array] = {}
        block_jumps = risk_data.blocks.map(_find_jumps, self.time_scales) if step is None else ()
        for block_index, parts in enumerate(block_jumps):
            if block_index:
                jumps = {i: sort_unique(np.append(gaps, parts[i])) for i, gaps in jumps.items()}
            else:
                jumps = dict(enumerate(parts))
            jumps = {index: gaps for index, gaps in jumps.items() if len(gaps) <= MAX_JUMPS}
            if not jumps:
                break
        return [
            (jumps[index], False)
            if index in jumps
            else (self._build_bin_edges(time_scale.folding, step), True)
            for index, time_scale in enumerate(self.time_scales)
        ]

    def _build_bin_edges(self, folding: FoldTable | None, step: float | None) -> Array:
        low, high, scale = self.summary.first_tick, self.summary.last_tick, 1.0
        if folding is not None:
            (low, high), scale = folding.anchor_gaps[[0, -1]], folding.resolved_cycle.steps_per_tick
        width = (high - low) / DEFAULT_BINS if step is None else step * scale
        offsets = np.arange(math.ceil((high - low) / width - 1e-9)) * width
        if not isinstance(low, np.floating):
            offsets = np.rint(offsets).astype(np.int64)
        edges = np.append(low + offsets, high)
        if folding is not None and folding.resolved_cycle.alignment is not None:
            # The leap day follows the template, and must not share a bin with its last days.
            edges = np.append(edges, min(folding.resolved_cycle.gap_length, high))
        return sort_unique(edges)

    def _count_at_risk(self) -> list[Array]:
        """Return each event type's number of parts at risk, by slot."""
        counts = [self.blocks.spill.allocate_zeros((grid.size,)) for grid in self.grids]
        for block_changes in self.blocks.map(_count_entries_and_exits):
            for total, changes in zip(counts, block_changes, strict=True):
                for binned, sign in changes:
                    binned.add_to(total, sign)
        return list(map(accumulate_in_place, counts))

    def _build_baseline(
        self,
        event_type_index: int,
        gaps: Array,
        is_binned: bool,
        events: Array,
        risk_sums: RiskSums,
        at_risk_counts: Array,
    ) -> tuple[RateBaseline, BaselineGridTerms]:
        grid, spill = self.grids[event_type_index], self.blocks.spill
        points, sums, size = grid.points, risk_sums.sums[event_type_index][0], len(grid.points)
        # The rows are the mean, its Poisson variance, the exposure, and then c(u).
        cumulative = spill.allocate_zeros((len(sums) + 2, size + 1))
        hazard_per_event, empty_slots = spill.allocate_zeros((size,)), []
        tied = spill.allocate_zeros((2, size)) if grid.has_tie_groups else None
        for chunk in iter_grid_chunks(size):
            terms = compute_slot_terms(events, risk_sums, event_type_index, chunk)
            increments, stops = cumulative[:, 1:][:, chunk], points[chunk]
            starts = np.append(points[max(chunk.start - 1, 0)], stops[:-1])
            is_empty = at_risk_counts[chunk] < 0.5
            increments[0], increments[1] = terms.hazard[0], terms.variance[0]
            increments[2] = np.where(is_empty, 0, np.maximum(sums[0, chunk], 0)) * (stops - starts)
            increments[3:] = terms.hazard_mean[0]
            hazard_per_event[chunk] = divide_or_zero(terms.hazard[0], events[0, chunk])
            if tied is not None and terms.tied is not None:
                tied[:, chunk] = terms.tied.hazard[0], terms.tied.variance[0]
            empty_slots.append(np.array([starts[is_empty], stops[is_empty]]))
        accumulate_in_place(cumulative)
        value_indices = np.append(0, search_sorted(points, gaps, "right"))
        unobserved, imputed = classify_empty_ranges(points, empty_slots, grid.time_scale.folding)
        baseline = RateBaseline(
            gaps=np.array(gaps),
            is_binned=is_binned,
            mean=cumulative[0].take(value_indices),
            poisson_variance=cumulative[1].take(value_indices),
            unobserved_ranges=unobserved,
            imputed_ranges=imputed,
            month_end_days=self.time_scales[event_type_index].month_end_days,
            exposure_profile=_sample_exposure(points, cumulative[2, 1:]),
        )
        return baseline, BaselineGridTerms(
            hazard=CumulativeHazard(
                cumulative=cumulative[None, :1], tied_hazard=None if tied is None else tied[:1]
            ),
            hazard_per_event=hazard_per_event,
            poisson_variance=cumulative[1],
            tied_variance=None if tied is None else tied[1],
            value_indices=value_indices,
            slope=cumulative[3:].take(value_indices, axis=1),
        )


def _sample_exposure(points: Array, cumulative_exposure: Array) -> Array:
    """Return `RateBaseline.exposure_profile`: the grid points around evenly spaced gaps."""
    if not len(points):
        return np.zeros((2, 1))
    targets = np.linspace(points[0], points[-1], _PROFILE_POINTS).astype(points.dtype)
    indices = search_sorted(points, targets, "left").clip(0, len(points) - 1)
    indices = sort_unique(np.append(indices, np.maximum(indices - 1, 0)))
    return np.array([points[indices], cumulative_exposure[indices]], float)


def _find_jumps(block: RiskSetBlock, time_scales: Sequence[TimeScale]) -> list[Array]:
    return [points[: MAX_JUMPS + 1] for points in find_event_points(block.event_types, time_scales)]


def _find_points(
    block: RiskSetBlock, time_scales: Sequence[TimeScale], with_events: bool
) -> list[Array]:
    points = find_spell_points(block.event_types, time_scales)
    if with_events:
        event_points = find_event_points(block.event_types, time_scales)
        points = [sort_unique(np.append(*pair)) for pair in zip(points, event_points, strict=True)]
    return points


def _fold_block(
    block: RiskSetBlock,
    grids: Sequence[RiskGrid],
    terms: ResidualTerms | None,
    inverse_information: Array,
) -> RiskSetBlock:
    if terms is not None:
        block = replace(
            block,
            influence=compute_score_residuals(block.regroup_by_keys()[0], terms)
            @ inverse_information,
        )
    return block.index_on(grids)


def _count_entries_and_exits(block: RiskSetBlock) -> list[SignedSums]:
    return [indices.compute_changes(np.ones(len(indices.entry))) for indices in block.grid_indices]
