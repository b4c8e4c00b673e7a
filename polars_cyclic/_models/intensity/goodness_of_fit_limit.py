"""The large-sample null distribution of the Cramér-von Mises statistic with fitted parameters.

Let U be an event's rescaled time, f its columns and w its weight. The statistic is the mean square
over x of S(x) / √n, where S(x) = Σ (1[U ≤ x] − x) − G(x)'(θ̂ − θ) and G(x) = Σ (1[U ≤ x] − x) f.
S is asymptotically Gaussian, since θ̂ − θ is (Σ w f f')⁻¹ times the score. The statistic is then a
weighted sum of χ² variables, whose weights are the eigenvalues of the covariance of S.
"""

from collections.abc import Iterator

import numpy as np

from polars_cyclic._arrays import Array, iter_chunks, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._models.intensity.spell_batches import LikelihoodContext, get_spell_intervals

_GRID = (np.arange(96) + 0.5) / 96
_CHUNK_VALUES = 500_000


def draw_limit_statistics(
    block: EventBlock,
    estimate: Array,
    context: LikelihoodContext,
    events: list[tuple[Array, Array]],
    fractions: list[Array],
    replicates: int,
    rng: np.random.Generator,
) -> Array:
    """Draw (replicates, event types) statistics, given each event's spell, time and U."""
    size = context.spec.parameter_count
    information, score_covariance = np.zeros((2, size, size))
    # By event type: the sums of f and of w f over the events between successive grid points.
    binned = np.zeros((len(events), 2, size, len(_GRID) + 1))
    for index, (spells, (spell, time)) in enumerate(zip(block.event_types, events, strict=True)):
        for rows, indices, columns in _iter_event_columns(
            context, estimate, index, spells, spell, time
        ):
            weighted = columns * spells.weight.take(spell[rows])
            information[np.ix_(indices, indices)] += weighted @ columns.T
            score_covariance[np.ix_(indices, indices)] += weighted @ weighted.T
            bins = np.rint(fractions[index][rows] * len(_GRID)).astype(np.intp)
            binned[index][:, indices] += sum_by_index(
                bins, np.array([columns, weighted]), len(_GRID) + 1
            )
    inverse = np.linalg.pinv(information, hermitian=True)
    bridge = np.minimum.outer(_GRID, _GRID) - np.outer(_GRID, _GRID)
    statistics = np.full((replicates, len(events)), np.nan)
    for index, cumulative in enumerate(binned.cumsum(axis=3)):
        if count := len(fractions[index]):
            gradient, cross_covariance = cumulative[..., :-1] - cumulative[..., -1:] * _GRID
            effect = inverse @ gradient
            cross = effect.T @ cross_covariance
            covariance = bridge + (effect.T @ score_covariance @ effect - cross - cross.T) / count
            weights = np.linalg.eigvalsh(covariance).clip(0) / len(_GRID)
            for chunk in iter_chunks(replicates, _CHUNK_VALUES // len(_GRID)):
                shape = (chunk.stop - chunk.start, len(_GRID))
                statistics[chunk, index] = rng.standard_normal(shape) ** 2 @ weights
    return statistics


def _iter_event_columns(
    context: LikelihoodContext,
    estimate: Array,
    event_type_index: int,
    spells: EventTypeData,
    spell: Array,
    time: Array,
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield batches of events, with the indices and the columns of their free parameters."""
    spec, intervals = context.spec, get_spell_intervals(spells)
    groups = spec.compute_curve_groups(spells.z).take(spell, axis=1)
    for batch, indices in spec.iter_batches(event_type_index, groups, np.arange(len(spell)), None):
        for chunk in iter_chunks(len(batch), _CHUNK_VALUES // len(indices)):
            rows = batch[chunk]
            event_intervals, ends = intervals.select_rows(spell[rows]), time[rows]
            age, u = ends - event_intervals.origin, np.zeros((0, len(rows)))
            if context.integrates_event_days:
                slope = estimate[None, indices[[spec.constant_column_count]]]
                u, _ = context.build_day_intervals(age - 1).compute_moments(slope)
            elif spec.baseline.slope_count:
                u = spec.baseline.scale_age(age - spec.time_terms.axis.is_calendar / 2)
            columns = [
                spec.build_constant_columns(spells.z.take(spell[rows], axis=1)),
                u,
                spec.time_terms.build_event_columns(
                    ends, event_intervals.time_key, left_closed=context.left_closed
                ),
            ]
            yield rows, indices[indices >= 0], np.vstack(columns)[indices >= 0]
