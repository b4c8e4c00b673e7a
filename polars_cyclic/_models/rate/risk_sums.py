"""The risk-set sums S0 and S1, and event counts, by grid slot for a batch of coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from polars_cyclic._arrays import Array, sort_unique
from polars_cyclic._execution.blocks import BinnedSums, Blocks
from polars_cyclic._execution.spill import SpillDirectory
from polars_cyclic._models.rate.risk_block import RiskSetBlock, SpellRisks
from polars_cyclic._models.rate.risk_grid import (
    RiskGrid,
    SignedSums,
    accumulate_in_place,
    iter_grid_chunks,
)

# S0 is a cumulative sum of entries less exits. Below this fraction of the total risk it has lost
# too many digits, and is summed again in bands of similar risk; an empty band adds exactly 0.
CANCELLATION_TOLERANCE = 1e-7
LOG_BAND_WIDTH = 6.0


@dataclass(frozen=True, eq=False, kw_only=True)
class RiskSums:
    sums: list[Array]
    """For each event type, S0 and S1 with shape (batch, 1 + columns, slots)."""
    tied_sums: list[Array] | None
    """For Efron's method: the tied spells' T0, T1 and count, as (batch, 2 + columns, slots)."""
    is_banded: bool


def sum_events_by_slot(
    blocks: Blocks[RiskSetBlock], grids: Sequence[RiskGrid], excluded_clusters: Array | None
) -> list[Array]:
    """Return each event type's weighted event counts, with shape (batch, slots)."""
    batch_size = 1 if excluded_clusters is None else len(excluded_clusters)
    totals = [blocks.spill.allocate_zeros((batch_size, grid.size)) for grid in grids]
    for block_sums in blocks.map(_count_events, excluded_clusters):
        for total, binned in zip(totals, block_sums, strict=True):
            binned.add_to(total)
    return totals


def _count_events(block: RiskSetBlock, excluded_clusters: Array | None) -> list[BinnedSums]:
    sums = []
    for data, indices in zip(block.event_types, block.grid_indices, strict=True):
        weights = block.compute_weights(data, excluded_clusters).take(data.event_spell, axis=1)
        counts = weights * data.event_count
        sums.append(BinnedSums.from_values(indices.event_slot, counts, indices.size))
    return sums


def compute_risk_sums(
    blocks: Blocks[RiskSetBlock],
    events: Sequence[Array],
    betas: Sequence[Array],
    excluded_clusters: Array | None = None,
    *,
    use_efron: bool = False,
    with_s1: bool = True,
) -> RiskSums:
    """Sum the risk sets. `events` is the result of `sum_events_by_slot`."""

    def allocate_sums(extra_rows: int) -> list[Array]:
        return [
            blocks.spill.allocate_zeros((len(e), beta.shape[1] * with_s1 + extra_rows, e.shape[1]))
            for beta, e in zip(betas, events, strict=True)
        ]

    def sum_band(band: float | None, tied_sums: list[Array] | None) -> tuple[list[Array], Array]:
        sums, totals = allocate_sums(1 + (band is not None)), np.zeros((len(betas), len(events[0])))
        for results in blocks.map(_sum_risk_sets, betas, excluded_clusters, with_s1, band):
            for event_type_index, (changes, tied, total) in enumerate(results):
                totals[event_type_index] += total
                for binned, sign in changes:
                    binned.add_to(sums[event_type_index], sign)
                if tied_sums is not None and tied is not None:
                    tied.add_to(tied_sums[event_type_index])
        return list(map(accumulate_in_place, sums)), totals

    tied_sums = allocate_sums(2) if use_efron else None
    sums, totals = sum_band(None, tied_sums)
    if not np.isfinite(totals).all() or not any(
        map(_has_cancellation, sums, events, totals, strict=True)
    ):
        return RiskSums(sums=sums, tied_sums=tied_sums, is_banded=False)
    for type_sums in sums:
        type_sums.fill(0)
    block_bands = list(blocks.map(_find_bands, betas, excluded_clusters))
    for band in sort_unique(np.concatenate(block_bands)):
        for type_sums, band_sums in zip(sums, sum_band(band, None)[0], strict=True):
            for chunk in iter_grid_chunks(type_sums.shape[-1]):
                type_sums[..., chunk] += band_sums[:, :-1, chunk] * (band_sums[:, -1:, chunk] > 0.5)
    return RiskSums(sums=sums, tied_sums=tied_sums, is_banded=True)


def _has_cancellation(sums: Array, events: Array, total_risk: Array) -> bool:
    threshold = CANCELLATION_TOLERANCE * total_risk[:, None]
    return any(
        ((sums[:, 0, chunk] < threshold) & (events[:, chunk] > 0)).any()
        for chunk in iter_grid_chunks(events.shape[1])
    )


def _compute_band_indices(values: Array) -> Array:
    return np.asarray(np.log(np.maximum(values, 1e-300)) // LOG_BAND_WIDTH)


def _find_bands(
    block: RiskSetBlock, betas: Sequence[Array], excluded_clusters: Array | None
) -> Array:
    risks = [risks.risk.ravel() for risks in block.iter_risks(betas, excluded_clusters)]
    return sort_unique(np.concatenate([_compute_band_indices(risk[risk > 0]) for risk in risks]))


def _sum_risk_sets(
    block: RiskSetBlock,
    betas: Sequence[Array],
    excluded_clusters: Array | None,
    with_s1: bool,
    band: float | None,
) -> list[tuple[SignedSums, BinnedSums | None, Array]]:
    """Return for each event type the changes of the sums, the tied sums and the total risk.

    With a `band`, only its spells are summed, and a last row counts them.
    """

    def compute_values(risks: SpellRisks) -> Array:
        return risks.compute_part_moments() if with_s1 else risks.compute_part_risks()[:, None]

    results = []
    for risks in block.iter_risks(betas, excluded_clusters):
        indices, tied = risks.indices, None
        if band is not None:
            in_band = (_compute_band_indices(risks.risk) == band) & (risks.risk > 0)
            values = compute_values(replace(risks, risk=risks.risk * in_band))
            values = np.concatenate([values, risks.sum_by_part(in_band * 1.0)[:, None]], axis=1)
        else:
            values = compute_values(risks)
            if len(indices.tied_part):
                moments = values.take(indices.tied_part, axis=-1)
                moments = np.concatenate([moments, moments[:, :1] > 0], axis=1)
                tied = BinnedSums.from_values(indices.tied_slot, moments, indices.size)
        results.append((indices.compute_changes(values), tied, risks.risk.sum(axis=1)))
    return results


def accumulate_by_band(increments: Array, s0: Array | None, spill: SpillDirectory) -> Array:
    """Return cumulative sums for `GridIndices.integrate`. Slot k is `increments[..., k + 1]`.

    With `s0`, slots are summed in bands of similar S0, so that large increments do not absorb
    small ones. Without it, `increments` is overwritten.
    """
    if s0 is None:
        return accumulate_in_place(increments)[None]
    chunks = list(iter_grid_chunks(increments.shape[-1] - 1))
    chunk_bands = [sort_unique(_compute_band_indices(s0[..., chunk]).ravel()) for chunk in chunks]
    bands = sort_unique(np.concatenate(chunk_bands))
    sums = spill.allocate_zeros((len(bands), *increments.shape))
    for band, band_sums in zip(bands, sums, strict=True):
        for chunk in chunks:
            in_band = _compute_band_indices(s0[..., chunk]) == band
            band_sums[..., 1:][..., chunk] = increments[..., 1:][..., chunk] * in_band
    return accumulate_in_place(sums)
