"""Inverse-probability-of-censoring weights, for Ghosh and Lin's marginal mean regression.

A subject with a terminal event at D stays in the risk sets with the weight G(t−) / G(D−), where G
is the Kaplan-Meier curve of censoring. It gets a second spell whose offset holds 1 / G(D−), and
G(t−) is the weight of the time cells of that spell's key.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, mark_run_starts, search_sorted, sort_unique, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.spell_groups import collect_groups, encode_groups
from polars_cyclic._data.stratified_spells import take_spell_fields
from polars_cyclic._errors import build_row_error
from polars_cyclic._models.rate.spell_parts import TimeCells


@dataclass(frozen=True, eq=False, kw_only=True)
class CensoringCurve:
    """One censoring stratum. At a tied time, terminal events precede censorings."""

    times: Array
    at_risk: Array
    hazard: Array

    @staticmethod
    def from_exits(stop: Array, is_terminal: Array, weight: Array) -> CensoringCurve:
        times = sort_unique(stop[~is_terminal])
        end = search_sorted(times, stop, "left") + ~is_terminal
        at_risk = sum_by_index(end, weight, len(times) + 1)[:0:-1].cumsum()[::-1]
        censored = sum_by_index(end, weight * ~is_terminal, len(times) + 1)[1:]
        return CensoringCurve(times=times, at_risk=at_risk, hazard=censored / at_risk)

    @cached_property
    def survival(self) -> Array:
        """G after each number of `times`, from none."""
        return np.append(1.0, np.cumprod((1 - self.hazard).clip(0)))

    def sum_tails(self, cumulative: Array) -> Array:
        """Return ∫ G(t−) dF after each time, from rows of F at `times` and at the end."""
        increments = np.diff(cumulative) * self.survival[1:]
        return np.asarray(increments[:, ::-1].cumsum(axis=1)[:, ::-1])

    def tabulate_integrals(self, integrand: Array) -> Array:
        """Return ∫ `integrand` dM / Y for the censoring residual M of each `locate_exits`."""
        jumps = integrand / self.at_risk
        compensator = (jumps * self.hazard).cumsum(axis=1)
        return np.hstack([np.zeros((len(jumps), 1)), -compensator, jumps - compensator])

    def locate_exits(self, stop: Array, is_terminal: Array) -> Array:
        offsets = ~is_terminal * (len(self.times) + 1)
        return np.asarray(search_sorted(self.times, stop, "left") + offsets)


@dataclass(frozen=True, eq=False, kw_only=True)
class CensoringWeights:
    """One baseline's curves. Stratum s has the time keys 2 s while alive, and then 2 s + 1."""

    curves: tuple[CensoringCurve, ...]
    first_tick: Any
    last_tick: Any

    def build_cells(self) -> TimeCells:
        starts, weights = [], []
        for curve in self.curves:
            starts += [np.array([self.first_tick]), np.append(self.first_tick, curve.times)]
            weights += [np.ones(1), curve.survival]
        start = np.concatenate(starts)
        return TimeCells(
            key_offsets=np.cumsum([0, *map(len, starts)]),
            start=start,
            z=np.zeros((0, len(start))),
            weight=np.concatenate(weights),
        )

    def extend_spells(self, data: EventTypeData) -> EventTypeData:
        """Follow each spell that ends in a terminal event by one to the end of the history."""
        assert data.is_terminal is not None
        counts = 1 + (data.is_terminal & (data.stop < self.last_tick))
        first = counts.cumsum() - counts
        fields = take_spell_fields(data, np.arange(len(counts)).repeat(counts))
        added = first[counts > 1] + 1
        fields["start"][added], fields["stop"][added] = fields["stop"][added], self.last_tick
        for stratum, curve in enumerate(self.curves):
            rows = added[fields["time_key"][added] == 2 * stratum]
            survival = curve.survival[search_sorted(curve.times, fields["start"][rows], "left")]
            fields["offset"][rows] -= np.log(survival)
        fields["time_key"][added] += 1
        return replace(data, **fields, event_spell=first.take(data.event_spell))


def add_censoring_weights(dataset: Dataset) -> tuple[Dataset, list[CensoringWeights]]:
    """Consume the blocks of `dataset`, whose passthrough columns are the censoring strata."""
    groups, first_tick = collect_groups(dataset), dataset.summary.first_tick
    blocks, weights = dataset.blocks.transform(_merge_spells, groups, first_tick), []
    for parts in zip(*blocks.map(_list_exits), strict=True):
        key, stop, is_terminal, weight = map(np.concatenate, zip(*parts, strict=True))
        masks = (key == 2 * stratum for stratum in range(max(groups.height, 1)))
        curves = tuple(CensoringCurve.from_exits(stop[m], is_terminal[m], weight[m]) for m in masks)
        weights.append(
            CensoringWeights(
                curves=curves, first_tick=first_tick, last_tick=stop.max(initial=first_tick)
            )
        )
    return replace(dataset, blocks=blocks.transform(_extend_block, weights)), weights


def _merge_spells(block: EventBlock, groups: pl.DataFrame, first_tick: Any) -> EventBlock:
    """Return the block with one spell for each subject, keyed by its censoring stratum."""
    event_types = []
    for data in block.event_types:
        data = replace(data, time_key=(time_key := 2 * encode_groups(block, data, groups)))
        is_first = mark_run_starts(data.subject)
        _reject_subjects(
            block.ids,
            data.subject[data.start != np.where(is_first, first_tick, np.roll(data.stop, 1))],
            "late entry or holes in the exposure",
            'if subjects enter at different times, use time_scale="since_entry"',
        )
        keys = () if data.cluster_keys is None else data.cluster_keys
        columns = *data.z, *keys, data.weight, data.offset, data.cluster, time_key
        _reject_subjects(
            block.ids,
            data.subject[mark_run_starts(*columns) & ~is_first],
            "columns that change within a subject",
            "they have no value after a terminal event: use each subject's values at entry",
        )
        fields = take_spell_fields(data, np.flatnonzero(np.roll(is_first, -1)))
        fields["start"], spell = data.start[is_first], is_first.cumsum() - 1
        event_types.append(replace(data, **fields, event_spell=spell.take(data.event_spell)))
    return replace(block, event_types=tuple(event_types))


def _reject_subjects(ids: pl.Series, subjects: Array, problem: str, hint: str) -> None:
    if len(subjects):
        rows = ids.gather(sort_unique(subjects)).to_frame("id")
        raise build_row_error(f'estimand="marginal" does not allow {problem}', rows, hint)


def _list_exits(block: EventBlock) -> list[tuple[Any, ...]]:
    return [(data.time_key, data.stop, data.is_terminal, data.weight) for data in block.event_types]


def _extend_block(block: EventBlock, weights: Sequence[CensoringWeights]) -> EventBlock:
    event_types = map(CensoringWeights.extend_spells, weights, block.event_types, strict=True)
    return replace(block, event_types=tuple(event_types))
