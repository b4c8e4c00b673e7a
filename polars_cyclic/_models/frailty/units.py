"""One block's frailties. Each pair of event type and subject is a unit, which has one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._errors import build_row_error
from polars_cyclic._inference.cluster_scores import ClusterScores
from polars_cyclic._inference.gamma_frailty import compute_posterior_mean, compute_variance_terms


@dataclass(frozen=True, eq=False, kw_only=True)
class UnitSpells:
    """Some spells of one event type, as arrays by spell."""

    event_type_index: int
    subject: Array
    cluster: Array
    weight: Array
    event_count: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class FrailtyUnits:
    """Arrays have shape (event types, subjects). A unit without exposure has weight 0."""

    ids: pl.Series
    weight: Array
    observed: Array
    expected: Array
    """H, the count at a frailty of 1. Like `observed`, it is not weighted."""
    variances: Array
    """θ, with shape (event types, 1)."""
    cluster: Array
    cluster_count: int
    cluster_keys: Array | None

    @staticmethod
    def from_spells(
        parts: Iterable[UnitSpells],
        type_count: int,
        ids: pl.Series,
        cluster_count: int,
        cluster_keys: Array | None,
    ) -> FrailtyUnits:
        weight, observed = np.zeros((2, type_count, len(ids)))
        cluster, masked = np.zeros(weight.shape, np.intp), []
        for part in parts:
            mask, index = part.weight > 0, part.event_type_index
            units = index, part.subject[mask]
            weight[units], cluster[units] = part.weight[mask], part.cluster[mask]
            observed[index] += sum_by_index(part.subject, part.event_count, len(ids))
            masked.append((units, part.weight[mask], part.cluster[mask]))
        for units, spell_weight, spell_cluster in masked:
            _require_constant("weights", ids, units[1][weight[units] != spell_weight])
            _require_constant("cluster", ids, units[1][cluster[units] != spell_cluster])
        return FrailtyUnits(
            ids=ids,
            weight=weight,
            observed=observed,
            expected=np.zeros(weight.shape),
            variances=np.zeros((type_count, 1)),
            cluster=cluster,
            cluster_count=cluster_count,
            cluster_keys=cluster_keys,
        )

    def update_posteriors(self, weighted_expected: Array, variances: Array) -> FrailtyUnits:
        expected = divide_or_zero(weighted_expected, self.weight)
        return replace(self, expected=expected, variances=variances[:, None])

    @cached_property
    def multiplier(self) -> Array:
        """The posterior mean û."""
        return np.asarray(compute_posterior_mean(self.variances, self.observed, self.expected))

    @cached_property
    def coupling(self) -> Array:
        """With E = w û H, the frailty removes `coupling` ∇E ∇E' from the information."""
        return divide_or_zero(self.variances / (1 + self.variances * self.observed), self.weight)

    @cached_property
    def retained_fraction(self) -> Array:
        """The fraction of the information in the subject's total that the frailty leaves."""
        return np.asarray(1 / (1 + self.variances * self.expected))

    @cached_property
    def sensitivity(self) -> Array:
        """∂ log û / ∂θ."""
        residual = (self.observed - self.expected) * self.retained_fraction
        return np.asarray(residual / (1 + self.variances * self.observed))

    def sum_variance_scores(self) -> Array:
        """Return the scores of θ, with shape (event types, clusters)."""
        rows = zip(self.observed, self.expected, self.variances[:, 0], strict=True)
        scores = self.weight * [compute_variance_terms(*row)[1] for row in rows]
        pairs = zip(self.cluster, scores, strict=True)
        return np.array([sum_by_index(*pair, self.cluster_count) for pair in pairs])

    def merge_subjects(
        self, tables: Sequence[ClusterScores], type_indices: Iterable[int], variance_rows: Array
    ) -> list[ClusterScores]:
        """Convert tables by subject, at frailties fixed at û, to the model's tables by cluster.

        `variance_rows` (parameters, event types) are the shares of θ's scores in the others.
        """
        variance_scores, merged = self.sum_variance_scores(), []
        for table, index in zip(tables, type_indices, strict=True):
            size, fraction = len(table.parameter_indices), self.retained_fraction[index]
            sums = table.sums.copy()
            sums[2 * size : 3 * size] -= (1 - fraction) * table.compute_between_factor() ** 2
            sums[size : 2 * size] *= fraction
            sums[-2] *= fraction
            sums = sum_by_index(self.cluster[index], sums, self.cluster_count)
            sums[:size] += np.outer(
                variance_rows[table.parameter_indices, index], variance_scores[index]
            )
            variance_scores[index] = 0  # The strata of an event type share its units.
            merged.append(replace(table, sums=sums))
        return merged

    def tabulate_subjects(self) -> list[pl.DataFrame]:
        """Return each event type's `id`, `observed` and `expected`."""
        return [
            pl.DataFrame({"id": self.ids, "observed": observed, "expected": expected})
            for observed, expected in zip(self.observed, self.expected, strict=True)
        ]


def _require_constant(name: str, ids: pl.Series, invalid_subjects: Array) -> None:
    if len(invalid_subjects):
        raise build_row_error(
            f"with a frailty, `{name}` must have one value for each subject, and it changes",
            ids.gather(np.unique(invalid_subjects)).to_frame("id"),
            f"a subject's rows share one frailty: give them one value of `{name}`",
        )
