"""Aggregation of residuals to a size that a chart can hold.

The input has the columns `expected`, `residual` and `weight`, and optionally `type`.
"""

import polars as pl

from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import get_schema, translate_polars_errors

_GRID_SIZE, _MAX_BINS = 60, 1_000
_FIELDS = ("expected", "residual")


def collect_plan(plan: pl.LazyFrame) -> pl.DataFrame:
    with translate_polars_errors():
        return plan.collect()


def validate_bin_count(bins: int) -> None:
    if isinstance(bins, bool) or not isinstance(bins, int) or not 1 <= bins <= _MAX_BINS:
        raise ArgumentError(f"`bins` must be an integer from 1 to {_MAX_BINS:,}, not {bins!r}")


def build_weighted_means(*names: str) -> list[pl.Expr]:
    """Return aggregations for the weighted means of these columns, and the total `weight`."""
    weight = pl.col("weight")
    return [*((pl.col(name) * weight).sum() / weight.sum() for name in names), weight.sum()]


def merge_grid_cells(residuals: pl.LazyFrame) -> pl.DataFrame:
    """Merge the rows in each cell of an even grid, and add their `count`."""
    keys = _list_panel_keys(residuals)
    rows = residuals.drop_nulls(_FIELDS).with_columns(panel=pl.col("type") if keys else pl.lit(0))
    ranges = rows.group_by("panel").agg(
        pl.col(_FIELDS).min().name.suffix("_low"), pl.col(_FIELDS).max().name.suffix("_high")
    )
    cell_indices = {f"{name}_cell": _compute_cell_index(name) for name in _FIELDS}
    cells = (
        rows.join(collect_plan(ranges).lazy(), "panel")
        .with_columns(**cell_indices)
        .group_by("panel", *keys, *cell_indices)
        .agg(*build_weighted_means(*_FIELDS), count=pl.len())
    )
    return collect_plan(cells).sort("panel", *cell_indices).drop("panel", *cell_indices)


def compute_quantile_means(residuals: pl.LazyFrame, bins: int) -> pl.DataFrame:
    """Average within `bins` groups of about equal weight, ordered by `expected`."""
    validate_bin_count(bins)
    keys, weight = _list_panel_keys(residuals), pl.col("weight")
    # Rounding first bounds the size of the sort.
    cells = (
        residuals.drop_nulls(_FIELDS)
        .group_by(*keys, cell=pl.col("expected").round_sig_figs(4))
        .agg(*build_weighted_means(*_FIELDS), count=pl.len())
    )
    quantile = (weight.cum_sum() - weight / 2) / weight.sum()
    bin_index = ((quantile.over(keys) if keys else quantile) * bins).floor()
    return (
        collect_plan(cells)
        .sort(*keys, "cell")
        .group_by(*keys, bin=bin_index, maintain_order=True)
        .agg(*build_weighted_means(*_FIELDS), pl.col("count").sum())
        .drop("bin")
    )


def _list_panel_keys(residuals: pl.LazyFrame) -> list[str]:
    return ["type"] if "type" in get_schema(residuals) else []


def _compute_cell_index(name: str) -> pl.Expr:
    low, high = pl.col(f"{name}_low"), pl.col(f"{name}_high")
    # Values that differ only by rounding share a cell.
    width = pl.max_horizontal(high - low, 1e-6 * high.abs())
    return ((pl.col(name) - low) / width * _GRID_SIZE).fill_nan(0).round()
