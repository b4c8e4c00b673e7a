"""Repeated cross-validation. All folds of several repeats are fitted as one batch."""

from collections.abc import Callable, Mapping
from copy import replace
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, iter_chunks
from polars_cyclic._data.glm_dataset import GLMDataset
from polars_cyclic._data.glm_rows import UniqueRows
from polars_cyclic._design.design import Design
from polars_cyclic._design.selection import list_knot_counts, set_knot_count
from polars_cyclic._errors import ArgumentError, DataError, FitError
from polars_cyclic._execution.progress import track_items
from polars_cyclic._inference.solver import maximise_batch
from polars_cyclic._models.glm.family import Family
from polars_cyclic._models.glm.objective_setup import open_glm_objective, release_blocks
from polars_cyclic._models.glm.scoring import (
    FoldCoefficients,
    compute_prediction_measures,
    predict_held_out_rows,
)

BATCH_ELEMENT_COUNT = 400_000
MAX_HYPERGEOMETRIC_TOTAL = 10**9  # NumPy's limit


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldFits:
    """One design, fitted to the training rows of some folds."""

    coefficients: FoldCoefficients
    aic: Array
    """Up to a constant for each fold; infinite where there is no finite estimate."""

    def select_fits(self, mask: Array) -> FoldFits:
        fit_indices, values = self.coefficients.fit_indices[mask], self.coefficients.values[mask]
        coefficients = replace(self.coefficients, fit_indices=fit_indices, values=values)
        return FoldFits(coefficients=coefficients, aic=self.aic[mask])


def cross_validate(
    dataset: GLMDataset, design: Design, family: Family, folds: int, repeats: int, seed: int
) -> pl.DataFrame:
    """Return the prediction measures of each fold of each repeat."""
    for name, value, minimum in (("folds", folds, 2), ("repeats", repeats, 1), ("seed", seed, 0)):
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
            raise ArgumentError(f"`{name}` must be an integer of {minimum} or more, not {value!r}")
    unit_count = dataset.cluster_count or dataset.totals.row_count
    if unit_count < 2:
        raise FitError("cross-validation needs two or more clusters, and there is one")
    if folds >= unit_count:  # leave-one-out: every repeat would have the same folds
        folds, repeats = unit_count, 1
    _limits.FOLDS.check_count(folds, "use folds=10 with several repeats")
    _limits.FOLD_FITS.check_count(folds * repeats, "use fewer repeats")
    shared_cluster_count = None if dataset.encoding.cluster_ids is None else dataset.cluster_count
    log_smoothing = None
    if any(term.basis and term.basis.is_penalised for term in design.terms):
        with open_glm_objective(dataset, design) as objective:
            log_smoothing = objective.smoothing.log_smoothing if objective.smoothing else None
    fit_folds = partial(_fit_folds, family=family, log_smoothing=log_smoothing)
    positions, tables = dataset.count_knot_selection_positions(), []
    unique_row_count = dataset.totals.unique_row_count
    elements_per_repeat = folds * (unique_row_count + len(design.column_names) ** 2)
    batches = list(iter_chunks(repeats, BATCH_ELEMENT_COUNT // elements_per_repeat))
    for batch in track_items(batches, len(batches), "repeats"):
        repeat_indices = range(batch.start, batch.stop)
        fit_count = folds * len(repeat_indices)
        blocks = dataset.blocks.transform(
            _assign_folds, folds, repeat_indices, seed, shared_cluster_count, keep=True
        )
        selected_fits = _select_fold_knots(
            replace(dataset, blocks=blocks), design, positions, fit_folds, fit_count
        )
        scored = blocks.transform(predict_held_out_rows, [f.coefficients for f in selected_fits])
        coefficient_counts, is_stable = np.zeros(fit_count, np.int64), np.zeros(fit_count, bool)
        for fits in selected_fits:
            coefficient_counts[fits.coefficients.fit_indices] = fits.coefficients.values.shape[1]
            is_stable[fits.coefficients.fit_indices] = np.isfinite(fits.aic)
        columns = {
            "repeat": np.repeat(repeat_indices, folds),
            "fold": np.arange(fit_count) % folds,
            **compute_prediction_measures(scored, family, fit_count, unique_row_count).to_dict(),
            "coefficients": coefficient_counts,
            "stable": is_stable,
        }
        tables.append(pl.DataFrame(columns))
        release_blocks(scored)
    return pl.concat(tables)


def _assign_folds(
    rows: UniqueRows, folds: int, repeats: range, seed: int, shared_cluster_count: int | None
) -> UniqueRows:
    """Split the clusters, or without clusters the rows, into folds of equal size.

    `shared_cluster_count` is given if clusters span blocks, which must then draw the same folds.
    """
    held_out, copies = [], rows.copies.astype(np.int64)
    row_indices = np.arange(len(copies))
    block_seed = (
        [] if shared_cluster_count else [len(copies), abs(hash(float(rows.y @ row_indices)))]
    )
    for repeat in repeats:
        generator = np.random.default_rng([seed, repeat, *block_seed])
        labels = generator.permutation(folds)
        if rows.cluster is None and copies.max(initial=1) > 1:
            held_out.append(_split_copies(copies, labels, generator))
            continue
        unit = row_indices if rows.cluster is None else rows.cluster
        unit_count = shared_cluster_count or int(unit.max(initial=0)) + 1
        unit_folds = labels[generator.permutation(unit_count) % folds]
        held_out.append((unit_folds[unit] == np.arange(folds)[:, None]) * copies)
    dtype = np.min_scalar_type(copies.max(initial=1))
    return replace(rows, held_out_copies=np.concatenate(held_out).astype(dtype))


def _split_copies(copies: Array, labels: Array, generator: np.random.Generator) -> Array:
    """Return how many copies of each merged row each fold holds out."""
    remaining, held_out = copies.copy(), np.empty((len(labels), len(copies)), np.int64)
    for index, label in enumerate(labels):
        total, remaining_folds = remaining.sum(), len(labels) - index
        if total < MAX_HYPERGEOMETRIC_TOTAL:
            sample = generator.multivariate_hypergeometric(remaining, total // remaining_folds)
        else:
            sample = generator.binomial(remaining, 1 / remaining_folds)
        held_out[label] = sample
        remaining -= sample
    return held_out


def _select_fold_knots(
    dataset: GLMDataset,
    design: Design,
    positions: Mapping[int, tuple[Array, Array]],
    fit_folds: Callable[[GLMDataset, Design, int], FoldFits],
    fit_count: int,
) -> list[FoldFits]:
    """Return the folds' fits, grouped by the design that each fold selects by AIC."""
    if not positions:
        return [fit_folds(dataset, design, fit_count)]
    groups = [(dataset.fit_default_knots(), np.arange(fit_count))]
    for term_index, position_counts in positions.items():
        selected_fits = []
        for initial_design, fit_indices in groups:
            candidates = []
            for knots in list_knot_counts(initial_design.terms[term_index]):
                try:
                    candidate = set_knot_count(initial_design, term_index, knots, position_counts)
                except DataError:  # too few distinct times for this knot count
                    continue
                fits = fit_folds(dataset, candidate, fit_count)
                candidates.append(fits.select_fits(fit_indices))
            best = np.array([fits.aic for fits in candidates]).round(6).argmin(axis=0)
            selected_fits += [candidates[i].select_fits(best == i) for i in np.unique(best)]
        groups = [(f.coefficients.design, f.coefficients.fit_indices) for f in selected_fits]
    return selected_fits


def _fit_folds(
    dataset: GLMDataset,
    design: Design,
    fit_count: int,
    *,
    family: Family,
    log_smoothing: Mapping[str, float] | None,
) -> FoldFits:
    with open_glm_objective(dataset, design, log_smoothing=log_smoothing) as objective:
        # Starting from the full fit would leak coefficients that only the test rows determine.
        start = np.tile(objective.intercept_only_start, (fit_count, 1))
        solution = maximise_batch(objective.create_evaluator(family), start)
        value = solution.evaluation.value
        if objective.is_gaussian:
            total_weight = solution.evaluation.information[:, 0, 0]
            value = -total_weight / 2 * np.log(objective.compute_residual_variance(value, 1))
        is_valid = solution.converged & ~solution.singular
        matrix, vector = objective.build_unscaling(objective.scaling.centre)
        coefficients = FoldCoefficients(
            design=objective.design,
            support=objective.support,
            centre=objective.scaling.centre,
            fit_indices=np.arange(fit_count),
            values=solution.estimate @ matrix.T + vector,
        )
        aic = np.where(is_valid, 2 * objective.parameter_count - 2 * value, np.inf)
        return FoldFits(coefficients=coefficients, aic=aic)
