"""Centring, scaling and whitening of design columns, which conditions the solver's problem."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._design.basis import Cosinor
from polars_cyclic._design.design import Design
from polars_cyclic._errors import DataError


@dataclass(frozen=True, eq=False, kw_only=True)
class DesignMoments:
    """One block's summary of a design matrix."""

    row_count: int
    mean: Array
    minimum: Array
    maximum: Array
    products: list[Array]
    """Centred cross-products within each basis."""

    @staticmethod
    def from_matrix(design: Design, matrix: Array) -> DesignMoments:
        mean = matrix.sum(axis=1) / max(matrix.shape[1], 1)
        centred = (
            matrix[column_slice] - mean[column_slice, None]
            for column_slice in _list_curve_slices(design)
        )
        low, high = matrix.min(axis=1, initial=np.inf), matrix.max(axis=1, initial=-np.inf)
        return DesignMoments(
            row_count=matrix.shape[1],
            mean=mean,
            minimum=low,
            maximum=high,
            products=[part @ part.T for part in centred],
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnScaling:
    """Scaled columns are `transform @ (columns - centre)`, and lie within about [-1, 1]."""

    centre: Array
    scale: Array
    """Each column's maximum distance from its centre; infinite for a constant column."""
    whitening: tuple[tuple[int, Array], ...]
    """The first column of each basis, and a matrix that makes its columns uncorrelated."""

    @staticmethod
    def from_moments(design: Design, parts: Iterable[DesignMoments]) -> ColumnScaling:
        parts = [part for part in parts if part.row_count]
        row_count = sum(part.row_count for part in parts)
        # The annotations keep mypy from trying every combination of NumPy's overloads below.
        centre: Array = np.sum([part.mean * (part.row_count / row_count) for part in parts], axis=0)
        low: Array = np.min([part.minimum for part in parts], axis=0)
        high: Array = np.max([part.maximum for part in parts], axis=0)
        varies = high - low > np.maximum(1e-14 * abs(centre), _compute_rounding_range(design))
        scale = np.where(varies, np.maximum(high - centre, centre - low), np.inf)
        extreme = varies & ~((high - low > 1e-100) & (high - low < 1e100))
        if extreme.any():
            name = design.column_names[extreme.argmax()]
            raise DataError(f"the range of {name!r} is outside [1e-100, 1e100]", "rescale it")
        whitening = []
        for index, column_slice in enumerate(_list_curve_slices(design)):
            shifts = [(part.mean - centre)[column_slice] for part in parts]
            products = sum(
                part.products[index] + part.row_count * np.outer(shift, shift)
                for part, shift in zip(parts, shifts, strict=True)
            )
            values, vectors = np.linalg.eigh(
                products / np.outer(scale[column_slice], scale[column_slice]) / row_count
            )
            # Collinear columns are not whitened, so that the rank check can name them.
            if values[0] > 1e-14 * values[-1] > 0:
                whitening.append((column_slice.start, (vectors / np.sqrt(4 * values)) @ vectors.T))
        return ColumnScaling(centre=centre, scale=scale, whitening=tuple(whitening))

    @staticmethod
    def concatenate(scalings: Sequence[ColumnScaling]) -> ColumnScaling:
        offsets = np.cumsum([0, *(len(scaling.centre) for scaling in scalings)]).tolist()
        return ColumnScaling(
            centre=np.concatenate([np.zeros(0), *(scaling.centre for scaling in scalings)]),
            scale=np.concatenate([np.zeros(0), *(scaling.scale for scaling in scalings)]),
            whitening=tuple(
                (offset + first, matrix)
                for offset, scaling in zip(offsets, scalings, strict=False)
                for first, matrix in scaling.whitening
            ),
        )

    def select_columns(self, columns: Array) -> ColumnScaling:
        """Return the scaling of `columns`, which lists the columns of whole terms."""
        whitening = tuple(
            (index, matrix)
            for first, matrix in self.whitening
            for index in np.flatnonzero(columns == first).tolist()
        )
        return ColumnScaling(
            centre=self.centre[columns], scale=self.scale[columns], whitening=whitening
        )

    def scale_columns(self, matrix: Array) -> Array:
        scaled: Array = matrix - self.centre[:, None]
        scaled *= (1 / self.scale)[:, None]
        for first, whitening_matrix in self.whitening:
            column_slice = slice(first, first + len(whitening_matrix))
            scaled[column_slice] = whitening_matrix @ scaled[column_slice]
        return scaled

    @property
    def transform(self) -> Array:
        """Coefficients of the given columns are `transform.T @` those of the scaled ones."""
        transform = np.eye(len(self.centre))
        for first, whitening_matrix in self.whitening:
            column_slice = slice(first, first + len(whitening_matrix))
            transform[column_slice, column_slice] = whitening_matrix
        return np.asarray(transform / self.scale)


def _compute_rounding_range(design: Design) -> Array:
    """Return each column's range due to rounding, as for a harmonic sampled at its zeros."""
    waves = [isinstance(term.basis, Cosinor) for term in design.column_terms]
    return np.asarray(np.array(waves, float) * 1e-9)


def _list_curve_slices(design: Design) -> list[slice]:
    """Return the columns of each smooth curve; a basis has one for each level of its `by`.

    Indicators are not whitened, so that the coefficient of one level can be fixed.
    """
    return [
        slice(first, first + len(term.basis.labels))
        for term, column_slice in zip(design.terms, design.column_slices, strict=True)
        if term.basis and term.basis.labels and not term.basis.is_indicator
        for first in range(column_slice.start, column_slice.stop, len(term.basis.labels))
    ]
