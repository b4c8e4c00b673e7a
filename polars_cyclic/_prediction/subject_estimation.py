"""Subjects' multipliers, own shapes and own variances, from the tables of a history."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks, sum_by_index
from polars_cyclic._data.subject_ids import find_ids
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._prediction.dispersion import (
    compute_between_block_squares,
    estimate_variance_ratios,
    fit_variance_function,
)
from polars_cyclic._prediction.exposure import ExposureGrid
from polars_cyclic._prediction.history_tables import GridBlock, sum_nodes, sum_panel
from polars_cyclic._prediction.level import merge_blocks
from polars_cyclic._prediction.shape import ShapeComponent, ShapeFit, fit_subject_shapes
from polars_cyclic._prediction.state import SubjectState
from polars_cyclic._prediction.subject_effects import (
    Innovations,
    SubjectPosterior,
    SubjectPrior,
    calibrate_prior,
    estimate_prior,
    filter_subjects,
)

_NODE_COUNT, _FEW_SUBJECTS_NODE_COUNT, _FEW_SUBJECTS = 24, 40, 100
_MAX_NOISE_BLOCKS = 120
_SAMPLE_SIZE = 4_000
_MAX_PANEL_SUBJECTS, _MAX_PANEL_CELLS, _MIN_PANEL_EVENTS = 500, 1 << 19, 50
_FILTER_SUBJECTS = 1 << 18


@dataclass(frozen=True, kw_only=True, eq=False)
class Panel:
    """The busiest subjects' counts, with shape (subjects, bins)."""

    ids: pl.Series
    observed: Array
    expected: Array
    """Each subject's share of the events that occurred in the bin, under the common shape."""
    multipliers: Array
    """The subjects' mean multipliers, which `expected` includes."""
    shape: ShapeFit

    @cached_property
    def own_expected(self) -> Array:
        return np.asarray(self.expected * self.shape.held_out)


def sample_subjects(subject_count: int) -> Array:
    """Return the indices of a fixed random sample, which is the same for any partitioning."""
    if subject_count <= _SAMPLE_SIZE:
        return np.arange(subject_count)
    return np.sort(np.random.default_rng(0).choice(subject_count, _SAMPLE_SIZE, replace=False))


@dataclass(frozen=True, kw_only=True, eq=False)
class SubjectEstimator:
    blocks: Blocks[GridBlock]
    exposure_grid: ExposureGrid
    rates: Array
    """Observed over exposure in each bin, for all subjects together."""
    totals: pl.DataFrame
    """`id`, `observed` and `expected`, sorted by id."""
    block_edges: Array
    """The positions of the edges of the level's blocks."""

    @cached_property
    def node_edges(self) -> Array:
        count = _NODE_COUNT if self.totals.height > _FEW_SUBJECTS else _FEW_SUBJECTS_NODE_COUNT
        starts = merge_blocks(len(self.block_edges) - 1, count)
        return np.append(self.block_edges[starts], self.block_edges[-1])

    @property
    def node_times(self) -> Array:
        edges = self.node_edges
        return np.asarray((edges - edges[-1]) / self.exposure_grid.grid.block_bins)

    def fit_panel(self, common: tuple[ShapeComponent, ...], multipliers: Array) -> Panel | None:
        observed, exposure_grid = self.totals["observed"].to_numpy(), self.exposure_grid
        candidates = np.flatnonzero(
            (observed >= _MIN_PANEL_EVENTS) & (self.totals["expected"].to_numpy() > 0)
        )
        size = min(_MAX_PANEL_SUBJECTS, _MAX_PANEL_CELLS // exposure_grid.bin_count)
        indices = np.sort(candidates[np.argsort(-observed[candidates], kind="stable")[:size]])
        if not len(indices):
            return None
        ids = self.totals["id"].gather(indices)
        counts, exposure = self.blocks.sum(sum_panel, exposure_grid, ids)
        expected = exposure * self.rates * multipliers[indices, None]
        shape = fit_subject_shapes(common, exposure_grid.grid, exposure_grid.bins, counts, expected)
        return Panel(
            ids=ids,
            observed=counts,
            expected=expected,
            multipliers=multipliers[indices],
            shape=shape,
        )

    def tabulate_nodes(self, ids: pl.Series, panel: Panel | None) -> tuple[Array, Array]:
        """Return observed and expected events with shape (nodes, subjects)."""
        indices = np.full(len(ids), -1) if panel is None else find_ids(panel.ids, ids)
        observed, expected = np.zeros((2, len(self.node_edges) - 1, len(ids)))
        if (indices < 0).any():
            observed, expected = self.blocks.sum(
                sum_nodes, self.exposure_grid, self.rates, self.node_edges, ids
            )
        if panel is not None:
            nodes = self.node_edges[1:-1].searchsorted(np.arange(len(self.rates)) + 0.5)
            own_expected = panel.own_expected / panel.multipliers[:, None]
            for table, values in ((observed, panel.shape.cleaned), (expected, own_expected)):
                table[:, indices >= 0] = sum_by_index(nodes, values, len(table))[
                    indices[indices >= 0]
                ].T
        return observed, expected

    def estimate_prior(self, panel: Panel | None, concentration: float) -> SubjectPrior:
        """`concentration` is the sum of the subjects' squared shares of the events."""
        ids = self.totals["id"].gather(sample_subjects(self.totals.height))
        observed, expected = self.tabulate_nodes(ids, panel)
        if panel is not None and 2 * len(panel.ids) > len(ids):
            starts, block_count = self.block_edges[:-1].astype(np.intp)[-_MAX_NOISE_BLOCKS:], 1.0
            tables = [
                np.add.reduceat(v, starts, axis=1)
                for v in (panel.shape.cleaned, panel.own_expected)
            ]
        else:
            lengths = np.diff(self.node_times)
            recent = slice(max(np.count_nonzero(lengths > 2.5) - 1, 0), None)
            tables, block_count = (
                [observed[recent].T, expected[recent].T],
                max(lengths[recent].mean(), 1),
            )
        squares, means, _ = compute_between_block_squares(*tables)
        squares /= max(1 - concentration, 0.2)
        dispersion, shock_variance = fit_variance_function(squares, means)
        noises = [(dispersion, shock_variance * block_count)]
        # Differences between neighbouring blocks hold some of the drift as well as the noise.
        if shock_variance * means.mean() > 0.2 * dispersion if len(means) else False:
            noises.append((dispersion, 0.3 * shock_variance * block_count))
        if dispersion > 2:
            noises.append((1.0, 0.7 * fit_variance_function(squares, means, 1.0)[1] * block_count))
        prior, grid = (
            estimate_prior(self.node_times, observed, expected, noises),
            self.exposure_grid.grid,
        )
        return calibrate_prior(
            prior, self.node_times, observed, expected, grid.cycle_bins / grid.block_bins
        )

    def estimate_variance_ratios(
        self, prior: SubjectPrior, panel: Panel | None, within_blocks: Array | None
    ) -> Array:
        """Return each panel subject's multiple of the count's and of the effect's variance."""
        if panel is None:
            return np.ones((2, 0))
        innovations = Innovations()
        times, initial = self.node_times, SubjectPosterior.from_prior(prior, len(panel.ids))
        filter_subjects(
            prior,
            initial,
            times,
            *self.tabulate_nodes(panel.ids, panel),
            start_times=times[0],
            innovations=innovations,
        )
        counts, means, variance_ratios = np.array(innovations).transpose(1, 0, 2)[:, 1:]
        nodes, series = np.nonzero(means > 0)
        squares = ((counts - means) ** 2)[nodes, series] / (means * variance_ratios)[nodes, series]
        ratios = estimate_variance_ratios(squares, series, len(panel.ids))
        return np.array([ratios if within_blocks is None else within_blocks, ratios])

    def filter_history(
        self,
        prior: SubjectPrior,
        panel: Panel | None,
        previous: SubjectState | None,
        known_until: float,
    ) -> SubjectPosterior:
        """Return every subject's posterior. Those in `previous` continue from `known_until`."""
        ids, times = self.totals["id"], self.node_times
        initial = SubjectPosterior.from_prior(prior, len(ids))
        if previous is not None:
            indices = find_ids(previous.ids, ids)
            known = previous.posterior.raise_to_power(1 / prior.calibration)
            initial = SubjectPosterior(
                **{
                    f.name: np.where(
                        indices >= 0,
                        getattr(known, f.name)[indices],
                        getattr(initial, f.name),
                    )
                    for f in fields(initial)
                }
            )
            start_times = np.where(
                indices >= 0,
                (known_until - self.node_edges[-1]) / self.exposure_grid.grid.block_bins,
                times[0],
            )
        else:
            start_times = np.full(len(ids), times[0])
        parts, is_static = [], prior.is_static and len(ids) > _SAMPLE_SIZE
        for chunk in iter_chunks(len(ids), len(ids) if is_static else _FILTER_SUBJECTS):
            if is_static:
                edges, tables = (
                    times[[0, -1]],
                    tuple(self.totals[name].to_numpy()[None] for name in ("observed", "expected")),
                )
            else:
                edges, tables = times, self.tabulate_nodes(ids[chunk], panel)
            part = SubjectPosterior(
                **{f.name: getattr(initial, f.name)[chunk] for f in fields(initial)}
            )
            parts.append(
                filter_subjects(prior, part, edges, *tables, start_times=start_times[chunk])
            )
        return SubjectPosterior(
            **{f.name: np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(initial)}
        ).raise_to_power(prior.calibration)

    def compute_recent_exposure(self) -> Array:
        """Return each subject's expected events in the last nodes."""
        edges = np.array(
            [0, self.node_edges[max(len(self.node_edges) - 4, 0)], self.node_edges[-1]]
        )
        return np.asarray(
            self.blocks.sum(sum_nodes, self.exposure_grid, self.rates, edges, self.totals["id"])[1][
                1
            ]
        )


def normalize_posterior(
    posterior: SubjectPosterior, multipliers: Array, weights: Array
) -> SubjectPosterior:
    """Rescale the multipliers to the weighted mean of those with which the level was estimated."""
    now, far = (
        np.log(ratio)
        if (ratio := float(divide_or_zero(weights @ multipliers, weights @ values))) > 0
        else 0.0
        for values in (posterior.multiplier, np.exp(posterior.permanent))
    )
    return replace(
        posterior, permanent=posterior.permanent + far, drifting=posterior.drifting + now - far
    )
