"""The contribution of each slot's events under Breslow's or Efron's method for ties.

Under Efron's method, the l-th of m tied spells has the denominator S0 - (l / m) T0, where T0 is
the total risk of the m spells. Several events of one spell at one time count once in m.
"""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, expand_counts, sum_by_index
from polars_cyclic._models.rate.risk_sums import RiskSums
from polars_cyclic._models.rate.segments import UNGROUPED, GroupSegments


@dataclass(frozen=True, eq=False, kw_only=True)
class EfronTerms:
    """What a tied spell is not exposed to: its share of the fields of `SlotTerms`."""

    hazard: Array
    variance: Array
    hazard_mean: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class SlotTerms:
    """Arrays of shape (batch, slots) or (batch, columns, slots), with d the weighted events."""

    log_risk: Array
    """The sum of d log S0 over the slots, with shape (batch,)."""
    outer: Array
    """The sum of d z̄ z̄' over the slots, with shape (batch, columns, columns)."""
    hazard: Array
    """d / S0."""
    variance: Array
    """d / S0²."""
    mean: Array
    """z̄ = S1 / S0."""
    efron_hazard_mean: Array | None = None
    tied: EfronTerms | None = None

    @property
    def hazard_mean(self) -> Array:
        """d S1 / S0²."""
        if self.efron_hazard_mean is None:
            return np.asarray(self.mean * self.hazard[:, None])
        return self.efron_hazard_mean


def compute_slot_terms(
    events: Array,
    risk_sums: RiskSums,
    event_type_index: int,
    chunk: slice,
    segments: GroupSegments = UNGROUPED,
) -> SlotTerms:
    """Return the terms of one event type's slots in `chunk`."""
    sums, segments = risk_sums.sums[event_type_index][..., chunk], segments.select_rows(chunk)
    if risk_sums.tied_sums is None:
        return _compute_breslow_terms(events[:, chunk], sums, segments)
    tied_sums = risk_sums.tied_sums[event_type_index][..., chunk]
    return _compute_efron_terms(events[:, chunk], sums, tied_sums, segments)


def _compute_breslow_terms(events: Array, sums: Array, segments: GroupSegments) -> SlotTerms:
    s0 = np.where(events > 0, sums[:, 0], 1)
    inverse_s0 = (events > 0) / s0
    hazard, mean = events * inverse_s0, sums[:, 1:] * inverse_s0[:, None]
    return SlotTerms(
        log_risk=segments.sum_products(events[:, None], np.log(s0)[:, None])[:, 0, 0],
        outer=segments.sum_weighted_products(mean, events),
        hazard=hazard,
        variance=hazard * inverse_s0,
        mean=mean,
    )


def _compute_efron_terms(
    events: Array, sums: Array, tied_sums: Array, segments: GroupSegments
) -> SlotTerms:
    tied_counts = np.rint(tied_sums[:, -1]).astype(np.intp).ravel()
    slot, rank = expand_counts(tied_counts)
    fraction = rank / tied_counts.take(slot)
    risk = sums[:, 0].ravel().take(slot) - fraction * tied_sums[:, 0].ravel().take(slot)
    weight = divide_or_zero(events.ravel(), tied_counts).take(slot)

    def sum_by_slot(values: Array) -> Array:
        return sum_by_index(slot, values, events.size).reshape(len(events), 1, -1)

    # hk and qk are the sums of weight * fraction ** k over the risk, and over its square.
    h0, h1 = sum_by_slot(weight / risk), sum_by_slot(weight * fraction / risk)
    q0, q1, q2 = (sum_by_slot(weight / risk**2 * factor) for factor in (1, fraction, fraction**2))
    s1, t1 = sums[:, 1:], tied_sums[:, 1:-1]
    hazard_mean, tied_hazard_mean = q0 * s1 - q1 * t1, q1 * s1 - q2 * t1
    log_risk = segments.sum_products(sum_by_slot(weight * np.log(risk)), np.ones_like(h0))
    return SlotTerms(
        log_risk=log_risk[:, 0, 0],
        outer=segments.sum_products(hazard_mean, s1) - segments.sum_products(tied_hazard_mean, t1),
        hazard=h0[:, 0],
        variance=q0[:, 0],
        mean=divide_or_zero(h0 * s1 - h1 * t1, events[:, None]),
        efron_hazard_mean=hazard_mean,
        tied=EfronTerms(hazard=h1[:, 0], variance=q1[:, 0], hazard_mean=tied_hazard_mean),
    )
