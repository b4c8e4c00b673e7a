"""The log-likelihood as sums over blocks, in scaled coefficients; the first is the intercept."""

from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks
from polars_cyclic._data.glm_rows import UniqueRows
from polars_cyclic._design.design import Design
from polars_cyclic._design.scaling import ColumnScaling, DesignMoments
from polars_cyclic._inference.solver import Evaluation
from polars_cyclic._models.glm.family import Family, NegativeBinomial

# Chunks fit in the CPU cache, and are small enough for BLAS to use one thread: on a busy machine,
# waking its other threads costs more than these products.
CHUNK_ELEMENT_COUNT = 100_000
MAX_CHUNK_ROW_COUNT = 8_192
MAX_SINGLE_THREAD_PRODUCT = 250_000


@dataclass(frozen=True, eq=False, kw_only=True)
class DesignBlock:
    """Rows and their scaled design matrix. A Gaussian response is standardised, less its offset."""

    rows: UniqueRows
    x: Array
    """Shape (parameters, rows)."""
    column_sums: Array
    """Weighted sums of the intercept and of all unscaled design columns."""

    def iter_chunks(self, batch_size: int = 1) -> Iterator[tuple[UniqueRows, Array]]:
        chunk_size = _compute_chunk_size(len(self.x) * batch_size)
        if self.x.shape[1] <= chunk_size:
            yield self.rows, self.x
            return
        for chunk in iter_chunks(self.x.shape[1], chunk_size):
            yield self.rows.select_rows(chunk), self.x[:, chunk]


def _compute_chunk_size(elements_per_row: int) -> int:
    return min(max(CHUNK_ELEMENT_COUNT // max(elements_per_row, 1), 256), MAX_CHUNK_ROW_COUNT)


def compute_cross_product(left: Array, right: Array) -> Array:
    """Return `left @ right.T`, in single-threaded parts unless threads would be faster."""
    step = MAX_SINGLE_THREAD_PRODUCT // (len(left) * len(right))
    if not 100 <= step < left.shape[1]:
        return np.asarray(left @ right.T)
    return np.asarray(sum(left[:, k] @ right[:, k].T for k in iter_chunks(left.shape[1], step)))


def iter_design_chunks(rows: UniqueRows, design: Design) -> Iterator[tuple[slice, Array]]:
    """Yield row slices with their unscaled design matrix."""
    for chunk in iter_chunks(len(rows.y), _compute_chunk_size(len(design.column_names))):
        values = [array[chunk] for array in rows.values]
        yield chunk, design.build_matrix(values, chunk.stop - chunk.start)


def compute_column_moments(rows: UniqueRows, design: Design) -> list[DesignMoments]:
    matrices = (matrix for _, matrix in iter_design_chunks(rows, design))
    return [DesignMoments.from_matrix(design, matrix) for matrix in matrices]


def build_design_block(
    rows: UniqueRows,
    design: Design,
    scaling: ColumnScaling,
    free_columns: Array,
    standardization: tuple[float, float] | None,
) -> DesignBlock:
    x = np.empty((free_columns.sum() + 1, len(rows.y)))
    x[0], column_sums = 1, np.zeros(len(free_columns) + 1)
    selection = slice(None) if free_columns.all() else free_columns
    for chunk, matrix in iter_design_chunks(rows, design):
        x[1:, chunk] = scaling.scale_columns(matrix)[selection]
        weight = rows.weight[chunk] * rows.copies[chunk]
        column_sums += np.append(weight.sum(), matrix @ weight)
    if standardization is not None:
        shift, scale = standardization
        y = (rows.y - rows.offset - shift) / scale
        rows = replace(rows, y=y, offset=np.broadcast_to(0.0, len(y)))
    if rows.cycle is None:
        rows = replace(rows, values=[])
    return DesignBlock(rows=rows, x=x, column_sums=column_sums)


def get_batch_weights(rows: UniqueRows, excluded_clusters: Array | None) -> Array:
    """Return the rows' weights, with a leading axis of fits if these leave out different rows."""
    if excluded_clusters is None:
        return rows.total_weight
    return np.asarray(rows.total_weight * (rows.cluster != excluded_clusters[:, None]))


def evaluate_likelihood(
    block: DesignBlock, family: Family, theta: Array, excluded_clusters: Array | None = None
) -> Evaluation:
    """Evaluate a batch of fits; each omits its held-out rows or its `excluded_clusters` entry."""
    batch_size, parameter_count = theta.shape
    value, score = np.zeros(batch_size), np.zeros(theta.shape)
    information = np.zeros((batch_size, parameter_count, parameter_count))
    for rows, x in block.iter_chunks(batch_size):
        weight = get_batch_weights(rows, excluded_clusters)
        row_value, row_score, row_information = family.compute_likelihood_terms(
            theta @ x + rows.offset, rows.y, rows.trials
        )
        value += np.vecdot(row_value, weight)
        score += compute_cross_product(row_score * weight, x)
        curvature = row_information * weight
        # Both branches give X'WX; each is chosen where its intermediate array is smaller.
        if batch_size > parameter_count:
            left, right = curvature, (x[:, None] * x).reshape(parameter_count**2, -1)
        else:
            left, right = (x * curvature[:, None]).reshape(theta.size, -1), x
        information += compute_cross_product(left, right).reshape(information.shape)
    return Evaluation(value=value, score=score, information=information)


def evaluate_likelihood_with_alpha(block: DesignBlock, theta: Array) -> Evaluation:
    """Evaluate one negative binomial fit, whose last parameter is log(alpha)."""
    family = NegativeBinomial(np.exp(theta[0, -1]))
    fixed_alpha = evaluate_likelihood(block, family, theta[:, :-1])
    value, score = fixed_alpha.value, np.pad(fixed_alpha.score, ((0, 0), (0, 1)))
    information = np.pad(fixed_alpha.information, ((0, 0), (0, 1), (0, 1)))
    for rows, x in block.iter_chunks():
        row_value, row_score, row_information, cross_information = family.compute_alpha_terms(
            theta[0, :-1] @ x + rows.offset, rows.y
        )
        weight = rows.total_weight
        value += row_value @ weight
        score[0, -1] += row_score @ weight
        information[0, -1] += np.append(x @ (cross_information * weight), row_information @ weight)
    information[0, :, -1] = information[0, -1]
    return Evaluation(value=value, score=score, information=information)


def compute_overdispersion_score(block: DesignBlock, theta: Array) -> Array:
    """Return twice the score of alpha and twice its information, at a Poisson fit."""
    sums = np.zeros(2)
    for rows, x in block.iter_chunks():
        mean = np.exp(theta @ x + rows.offset)
        sums += np.array([(rows.y - mean) ** 2 - rows.y, mean**2]) @ rows.total_weight
    return sums


def compute_row_terms(block: DesignBlock, family: Family, theta: Array) -> tuple[Array, Array]:
    """Return the score and the expected information of one copy of each row's linear predictor."""
    rows, (scores, informations) = block.rows, np.empty((2, block.x.shape[1]))
    for chunk in iter_chunks(len(scores), MAX_CHUNK_ROW_COUNT):
        eta, weight = theta @ block.x[:, chunk] + rows.offset[chunk], rows.weight[chunk]
        _, score, observed = family.compute_likelihood_terms(eta, rows.y[chunk], rows.trials[chunk])
        np.multiply(score, weight, out=scores[chunk])
        np.multiply(family.compute_expected_information(eta, observed), weight, informations[chunk])
    return scores, informations


def compute_expected_information(block: DesignBlock, family: Family, theta: Array) -> Array:
    information = np.zeros((len(theta), len(theta)))
    for rows, x in block.iter_chunks():
        eta = theta @ x + rows.offset
        observed = family.compute_likelihood_terms(eta, rows.y, rows.trials)[2]
        weight = family.compute_expected_information(eta, observed) * rows.total_weight
        information += compute_cross_product(x * weight, x)
    return information


def sum_pearson_statistic(block: DesignBlock, family: Family, theta: Array) -> float:
    score, information = compute_row_terms(block, family, theta)
    return float((score * block.rows.copies) @ divide_or_zero(score, information))


def sum_likelihood_constant(block: DesignBlock, family: Family) -> float:
    return sum(
        float(family.compute_likelihood_constant(rows.y, rows.trials) @ rows.total_weight)
        for rows, _ in block.iter_chunks()
    )
