"""Measures of predictive performance: error, concordance and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._data.glm_rows import UniqueRows
from polars_cyclic._design.design import Design
from polars_cyclic._design.knots import merge_key_sums, sum_by_key
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.solver import Evaluation, maximise_batch
from polars_cyclic._inference.tables import to_float_series
from polars_cyclic._models.glm.family import Binomial, Family, Gaussian
from polars_cyclic._models.glm.likelihood import iter_design_chunks
from polars_cyclic._models.glm.support import DesignSupport, build_support_error

# With more distinct rows, the c-index rounds log-odds to three decimals.
MAX_EXACT_RANK_ROW_COUNT = 5_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldCoefficients:
    """A row of `values` for each of `fit_indices`, for design columns less `centre`."""

    design: Design
    support: DesignSupport
    centre: Array
    fit_indices: Array
    values: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoredRows:
    """An entry for each fit and each row that it is tested on, sorted by `fit_index`."""

    fit_index: Array
    eta: Array
    y: Array
    trials: Array
    weight: Array

    def sum_by_fit(self, terms: Sequence[Array], fit_count: int) -> Array:
        return sum_by_index(self.fit_index, np.array(terms) * self.weight, fit_count)

    def drop_infinite_predictions(self) -> ScoredRows:
        is_finite = np.isfinite(self.eta)
        if is_finite.all():
            return self
        return ScoredRows(**{name: array[is_finite] for name, array in vars(self).items()})


def predict_held_out_rows(rows: UniqueRows, fits: Sequence[FoldCoefficients]) -> ScoredRows:
    held_out = rows.copies[None] if rows.held_out_copies is None else rows.held_out_copies
    eta = np.zeros(held_out.shape)
    for fit in fits:
        for chunk, matrix in iter_design_chunks(rows, fit.design):
            linear = fit.values[:, 1:] @ (matrix - fit.centre[:, None])
            eta[fit.fit_indices, chunk] = linear + fit.values[:, :1] + rows.offset[chunk]
        if fit.support.terms:
            eta[fit.fit_indices] += fit.support.compute_limits(fit.design, rows)
            if np.isnan(eta).any():
                raise build_support_error(fit.design)
    fit_index, row_index = np.nonzero(held_out)
    return ScoredRows(
        fit_index=fit_index,
        eta=eta[fit_index, row_index],
        y=rows.y[row_index],
        trials=rows.trials[row_index],
        weight=held_out[fit_index, row_index] * rows.weight[row_index],
    )


def compute_prediction_measures(
    scored: Blocks[ScoredRows], family: Family, fit_count: int, unique_row_count: int
) -> pl.DataFrame:
    """Return a row of measures for each fit. An undefined measure is null."""
    weight, trials, squared_error, deviance = scored.sum(_sum_errors, family, fit_count)
    nan_if_empty = np.where(weight > 0, 0, np.nan)
    mean_squared_error = divide_or_zero(squared_error, trials) + nan_if_empty
    measures = {"mean_squared_error": mean_squared_error}
    if isinstance(family, Binomial):
        digits = 9 if unique_row_count <= MAX_EXACT_RANK_ROW_COUNT else 3
        by_fit = zip(*scored.map(_count_outcomes_by_prediction, fit_count, digits), strict=True)
        concordance = [_compute_concordance(*merge_key_sums(list(parts))[1]) for parts in by_fit]
        measures = {"brier": mean_squared_error, "c_index": np.array(concordance)}
    measures |= _compute_calibration(scored, family, fit_count)
    measures["mean_deviance"] = divide_or_zero(deviance, weight) + nan_if_empty
    return pl.DataFrame({name: to_float_series(values) for name, values in measures.items()})


def _sum_errors(block: ScoredRows, family: Family, fit_count: int) -> Array:
    y, trials, mean = block.y, block.trials, family.compute_mean(block.eta)
    if isinstance(family, Binomial):
        squared_error = y * (1 - mean) ** 2 + (trials - y) * mean**2
    else:
        squared_error = (y - mean) ** 2
    deviance = family.compute_deviance(block.eta, y, trials)
    return block.sum_by_fit([np.ones(len(y)), trials, squared_error, deviance], fit_count)


def _compute_calibration(
    scored: Blocks[ScoredRows], family: Family, fit_count: int
) -> dict[str, Array]:
    weight, eta_sum, _ = scored.sum(_sum_moments, np.zeros(fit_count))
    mean = divide_or_zero(eta_sum, weight)
    scale = np.sqrt(divide_or_zero(scored.sum(_sum_moments, mean)[2], weight))
    scale[scale <= 1e-9 * np.abs(mean)] = 0
    inverse_scale = divide_or_zero(1, scale)

    def fit_calibration(parameter_count: int) -> Array:
        solution = maximise_batch(
            lambda theta: scored.sum(_evaluate_calibration, family, mean, inverse_scale, theta),
            np.zeros((fit_count, parameter_count)),
        )
        if isinstance(family, Gaussian):  # one Newton step is exact, at any scale of the response
            return np.where(solution.singular[:, None], np.nan, solution.first_step)
        is_valid = solution.converged & ~solution.singular
        return np.where(is_valid[:, None], solution.estimate, np.nan)

    centred_intercept, scaled_deviation = fit_calibration(2).T
    slope_deviation = scaled_deviation * inverse_scale
    return {
        "calibration_intercept": fit_calibration(1)[:, 0],
        "calibration_slope": 1 + slope_deviation,
        "calibration_intercept_joint": centred_intercept - slope_deviation * mean,
    }


def _sum_moments(block: ScoredRows, centre: Array) -> Array:
    block = block.drop_infinite_predictions()
    deviation = block.eta - centre[block.fit_index]
    return block.sum_by_fit([np.ones(len(deviation)), deviation, deviation**2], len(centre))


def _evaluate_calibration(
    block: ScoredRows, family: Family, mean: Array, inverse_scale: Array, theta: Array
) -> Evaluation:
    """Evaluate the regression on an intercept and optionally on standardised eta, offset by eta."""
    block, (fit_count, size) = block.drop_infinite_predictions(), theta.shape
    x = (block.eta - mean[block.fit_index]) * inverse_scale[block.fit_index]
    eta = block.eta + theta[block.fit_index, 0]
    if size == 2:
        eta += theta[block.fit_index, 1] * x
    value, score, information = family.compute_likelihood_terms(eta, block.y, block.trials)
    terms = [value, score, score * x, information, information * x, information * x * x]
    sums = block.sum_by_fit(terms, fit_count).T
    return Evaluation(
        value=sums[:, 0],
        score=sums[:, 1 : 1 + size],
        information=sums[:, [[3, 4], [4, 5]]][:, :size, :size],
    )


def _count_outcomes_by_prediction(
    block: ScoredRows, fit_count: int, digits: int
) -> list[tuple[Array, Array]]:
    """Return, for each fit, the successes and failures at each distinct rounded prediction."""
    edges = block.fit_index.searchsorted(np.arange(fit_count + 1))
    outcomes = np.array([block.y, block.trials - block.y]) * block.weight
    eta, slices = block.eta.round(digits), map(slice, edges[:-1], edges[1:], strict=True)
    return [sum_by_key(eta[rows], outcomes[:, rows]) for rows in slices]


def _compute_concordance(successes: Array, failures: Array) -> float:
    pair_count = successes.sum() * failures.sum()
    concordant = successes @ (failures.cumsum() - failures / 2)
    return float(concordant / pair_count) if pair_count else np.nan
