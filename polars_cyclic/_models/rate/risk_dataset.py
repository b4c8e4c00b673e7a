"""A history indexed on the grids on which the coefficients are estimated."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, sort_unique
from polars_cyclic._data.cycle_scales import validate_cycles
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._design.design import Design
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.jackknife import JackknifeProblem
from polars_cyclic._models.cluster_keys import find_cluster_layout
from polars_cyclic._models.rate.likelihood import PartialLikelihood, ResidualTerms
from polars_cyclic._models.rate.model import RateSpec
from polars_cyclic._models.rate.risk_block import RiskSetBlock
from polars_cyclic._models.rate.risk_grid import (
    RiskGrid,
    find_event_points,
    find_spell_points,
    fold_positions,
    merge_grid_points,
)
from polars_cyclic._models.rate.spell_parts import TimeCells
from polars_cyclic._models.rate.time_terms import RateTimeTerms


class RiskSetDataset:
    """Consumes the blocks of `dataset`."""

    def __init__(self, spec: RateSpec, design: Design, dataset: Dataset) -> None:
        self.spec, self.summary, self._spill = spec, dataset.summary, dataset.blocks.spill
        self.layout, self.cluster_count = find_cluster_layout(dataset)
        self._dataset = dataset
        time_terms, first, last = (
            RateTimeTerms.from_dataset(design, dataset),
            self.summary.first_tick,
            self.summary.last_tick,
        )
        self._time_cells = None if time_terms is None else time_terms.build_cells(first, last)
        is_pooled, use_efron = spec.risk_sets == "pooled", spec.ties == "efron"
        if is_pooled:
            time_scales = self.time_scales = spec.build_time_scales(dataset)
        else:
            validate_cycles(dataset, spec.cycles)
            time_scales = [TimeScale()] * len(spec.cycles)
        block_points = dataset.blocks.map(_find_block_points, time_scales, use_efron)
        self.grids = self.build_grids(time_scales, block_points, has_tie_groups=use_efron)
        self.totals: Array = dataset.blocks.sum(_sum_type_totals)
        self.blocks: Blocks[RiskSetBlock] = dataset.blocks.transform(
            index_block, self.grids, spec, dataset.summary.cluster_offsets, time_terms
        )

    @cached_property
    def time_scales(self) -> list[TimeScale]:
        """The time scale of each baseline. Aligning by date reads the blocks, so it is deferred."""
        blocks: Blocks[Any] = self.blocks  # a RiskSetBlock has the event types of an EventBlock
        return self.spec.build_time_scales(replace(self._dataset, blocks=blocks))

    def fix_time_parameters(self, mask: Array) -> None:
        """Fix the parameters in `mask`, which belong to terms of time, at 0."""
        self.spec = replace(self.spec, parameters=self.spec.parameters.fix_parameters(mask))
        self.grids = [
            replace(grid, time_cells=self.build_cells(index, grid.time_scale))
            for index, grid in enumerate(self.grids)
        ]
        self.blocks = self.blocks.transform(RiskSetBlock.index_on, self.grids)

    def build_grids(
        self,
        time_scales: Sequence[TimeScale],
        points: Iterable[list[Array]],
        *,
        has_tie_groups: bool,
    ) -> list[RiskGrid]:
        """Return each event type's grid of all `points`, and of the steps of the terms of time."""
        type_cells = [self.build_cells(*pair) for pair in enumerate(time_scales)]
        cell_points = [
            sort_unique(fold_positions(time_scale, cells.start))
            for time_scale, cells in zip(time_scales, type_cells, strict=True)
            if cells is not None
        ]
        merged = merge_grid_points(chain(points, [cell_points] if cell_points else []), self._spill)
        return [
            RiskGrid(
                time_scale=time_scale,
                points=type_points,
                has_tie_groups=has_tie_groups,
                time_cells=cells,
            )
            for time_scale, type_points, cells in zip(time_scales, merged, type_cells, strict=True)
        ]

    def build_likelihood(self, excluded_clusters: Array | None = None) -> PartialLikelihood:
        indices = self.spec.parameter_indices
        return PartialLikelihood(self.blocks, self.grids, indices, excluded_clusters)

    def compute_residual_terms(self, beta: Array) -> ResidualTerms:
        likelihood = self.build_likelihood()
        likelihood.update_risk_sums(beta[None])
        return likelihood.compute_residual_terms()

    def build_jackknife(self, beta: Array) -> JackknifeProblem:
        summary, column_count = self.summary, len(self.spec.scaling.centre)
        part_count = summary.spell_count + sum(
            len(g.time_cells.start) for g in self.grids if g.time_cells
        )
        cell_count = part_count * (2 + column_count) + int(summary.event_counts.sum())
        cell_count *= 1 + (self.spec.ties == "efron") * column_count
        return JackknifeProblem(
            estimate=beta, build_objective=self.build_likelihood, cells_per_refit=cell_count
        )

    def build_cells(self, event_type_index: int, time_scale: TimeScale) -> TimeCells | None:
        if self._time_cells is None:
            return None
        cells = self.spec.scale_cells(event_type_index, self._time_cells)
        return cells.convert_to_positions(time_scale.folding)


def index_block(
    block: EventBlock,
    grids: Sequence[RiskGrid],
    spec: RateSpec,
    cluster_offsets: dict[int, int],
    time_terms: RateTimeTerms | None = None,
) -> RiskSetBlock:
    """Scale the block's columns, keep the free ones, and index its spells on `grids`."""
    event_types, columns, unscaled, scaled, key = [], spec.row_subset, None, np.zeros((0, 0)), None
    for event_type_index, data in enumerate(block.event_types):
        if data.z is not unscaled:  # Event types often share their spells.
            unscaled, scaled = data.z, columns.scaling.scale_columns(data.z)
            key = None if time_terms is None else time_terms.compute_keys(data.time_key, data.z)
        weight, z = data.weight, columns.select_free_columns(event_type_index, scaled)
        if spec.parameters.zero_event_levels[event_type_index]:
            weight = weight * ~columns.mark_zero_event_rows(event_type_index, data.z)
        offset = data.offset - spec.offset_centre if spec.offset_centre else data.offset
        time_key = data.time_key if time_terms is None else key
        event_types.append(replace(data, z=z, weight=weight, offset=offset, time_key=time_key))
    return RiskSetBlock(
        event_types=tuple(event_types),
        ids=block.ids,
        cluster_count=block.cluster_count,
        first_cluster=cluster_offsets[block.fingerprint],
    ).index_on(grids)


def _sum_type_totals(block: EventBlock) -> Array:
    totals = np.zeros((len(block.event_types), 3))
    for row, data in zip(totals, block.event_types, strict=True):
        counts = data.compute_weighted_counts()
        row[:] = counts.sum(), data.weight @ (data.stop - data.start), counts @ data.event_time
    return totals


def _find_block_points(
    block: EventBlock, time_scales: Sequence[TimeScale], at_events: bool
) -> list[Array]:
    return (find_event_points if at_events else find_spell_points)(block.event_types, time_scales)
