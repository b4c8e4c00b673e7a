"""The fitted model's expected events: by spell, and by time bin with no spells x bins table."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from polars_cyclic._arrays import Array, search_sorted, sort_unique, sum_by_index
from polars_cyclic._data.binned_totals import integrate_between
from polars_cyclic._data.event_blocks import EventTypeData
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.periodic_rule import PeriodicRule
from polars_cyclic._models.intensity.quadrature import QuadratureRule
from polars_cyclic._models.intensity.spec import IntensitySpec
from polars_cyclic._models.intensity.spell_batches import get_spell_intervals

# Differences of a cumulative integral that are below this fraction of it are rounding error.
_CANCELLATION_TOLERANCE = 1e-14


def compute_spell_risk(
    model: IntensityModel, event_type_index: int, spells: EventTypeData
) -> Array:
    """Return each spell's factor from its covariates and offset, without its weight."""
    return np.asarray(model.compute_risk(event_type_index, spells.z) * np.exp(spells.offset))


def count_spell_events(
    model: IntensityModel, event_type_index: int, spells: EventTypeData, mesh: Mesh | None
) -> tuple[Array, Array]:
    """Return each spell's observed and expected events, without weights."""
    observed = spells.count_events_by_spell()
    groups, intervals = model.spec.compute_curve_groups(spells.z), get_spell_intervals(spells)
    integral = model.integrate_time_effects(event_type_index, groups, intervals, mesh)
    return observed, compute_spell_risk(model, event_type_index, spells) * integral


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeBins:
    """The bins (edges[i], edges[i + 1]], with a mesh that integrates over each of them."""

    edges: Array
    mesh: Mesh
    panel_bin: Array | None
    """1 + each panel's bin, where 0 and len(edges) are outside; None for a periodic mesh."""

    @classmethod
    def from_edges(cls, spec: IntensitySpec, edges: Array, first: Any, last: Any) -> Self:
        """Prepare bins with sorted `edges`, for spells within the ticks (first, last]."""
        if Mesh.is_periodic(spec.time_terms, spec.baseline, first, last):
            mesh = Mesh.from_range(spec.time_terms, spec.baseline, first, last)
            if mesh.cycle_map is not None:
                return cls(edges=edges, mesh=mesh, panel_bin=None)
        panel_edges = spec.time_terms.compute_panel_edges(first, last)
        panel_edges = sort_unique(np.append(panel_edges, edges.clip(first, last)))
        mesh = Mesh.from_edges(spec.time_terms, spec.baseline, panel_edges)
        panel_bin = search_sorted(edges, panel_edges[1:], "left")[mesh.edge_index]
        return cls(edges=edges, mesh=mesh, panel_bin=panel_bin)

    def sum_integrals(
        self, intervals: TimeIntervals, coefficients: Array, multiplier: Array
    ) -> tuple[Array, Array]:
        """Return the integrals times `multiplier` by bin, (B, bins), and by interval, (n,).

        The second result is for the first of the B vectors in `coefficients`.
        """
        has_closed_form = not self.mesh.time_terms.column_count and not np.ptp(intervals.origin)
        if self.panel_bin is not None and not has_closed_form:
            rule = QuadratureRule.from_intervals(self.mesh, intervals)
            by_panel, integrals = rule.sum_by_panel(coefficients, multiplier)
            by_bin = sum_by_index(self.panel_bin, by_panel.clip(0), len(self.edges) + 1)[:, 1:-1]
            return by_bin, multiplier * integrals[0]
        first, last = intervals.start.min(), intervals.stop.max()
        ends = np.concatenate([intervals.start, intervals.stop, self.edges.clip(first, last)])
        origin = np.full_like(ends, intervals.origin[0])
        from_start = TimeIntervals.from_ticks(np.full_like(ends, first), ends, origin)
        cumulative = (
            self.mesh.baseline.build_age_intervals(from_start.age, from_start.length)
            if has_closed_form
            else PeriodicRule.from_intervals(self.mesh, from_start)
        ).compute_integral(coefficients)
        at_start, at_stop, at_edges = np.hsplit(cumulative, np.array([1, 2]) * len(multiplier))
        bounds = intervals.start, intervals.stop
        by_bin = np.array(
            [
                integrate_between(self.edges, bounds, multiplier, values)
                for values in zip(at_start, at_stop, at_edges, strict=True)
            ]
        )
        by_bin[np.diff(at_edges) <= _CANCELLATION_TOLERANCE * at_edges[:, 1:]] = 0
        return by_bin, multiplier * (at_stop[0] - at_start[0]).clip(0)


def tabulate_expected_events(
    model: IntensityModel,
    event_type_index: int,
    spells: EventTypeData,
    bins: TimeBins,
    multiplier: Array | float = 1.0,
) -> tuple[Array, Array]:
    """Return the expected events times `multiplier`: summed in each bin, and by spell.

    `multiplier` is a number or one per spell, such as the weights or subject effects.
    """
    risk = compute_spell_risk(model, event_type_index, spells) * multiplier
    intervals, groups = get_spell_intervals(spells), model.spec.compute_curve_groups(spells.z)
    by_bin, by_spell = np.zeros(len(bins.edges) - 1), np.zeros(len(risk))
    batches = model.iter_curve_batches(event_type_index, groups, np.flatnonzero(risk), bins.mesh)
    for rows, coefficients in batches:
        sums, by_spell[rows] = bins.sum_integrals(
            intervals.select_rows(rows), coefficients[None], risk[rows]
        )
        by_bin += sums[0]
    return by_bin, by_spell


def sum_by_bin(edges: Array, times: Array, counts: Array) -> Array:
    """Sum `counts` in the bins (edges[i], edges[i + 1]]. The outer bins are unbounded."""
    return sum_by_index(search_sorted(edges[1:-1], times, "left"), counts, len(edges) - 1)
