"""Merge equal rows, so that the cost of a fit depends on the number of distinct rows."""

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array

COPIES = "copies"

MIN_MERGED_ROW_COUNT = 2_000
SAMPLE_ROW_COUNT = 8_192


def merge_equal_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct rows in a fixed order with `copies`, or `frame` if few rows repeat."""
    if COPIES in frame.columns:
        return frame.sort(frame.columns)
    if frame.height < MIN_MERGED_ROW_COUNT:
        return frame
    sample_size = min(frame.height // 2, SAMPLE_ROW_COUNT)
    sample = frame[
        np.sort(np.random.default_rng(0).choice(frame.height, sample_size, replace=False))
    ]
    # The threshold is the expected number of repeats in the sample at four copies a row.
    if sample_size - sample.hash_rows().n_unique() < min(
        1.5 * sample_size**2 / frame.height, sample_size / 2
    ):
        return frame
    row_codes = _encode_rows(frame, sample)
    if row_codes is None:
        return frame.group_by(frame.columns).len(COPIES).sort(frame.columns)
    copies = np.bincount(row_codes)
    representative_indices = np.empty(len(copies), np.uint32)
    representative_indices[row_codes] = np.arange(frame.height, dtype=np.uint32)
    return frame[representative_indices[copies > 0]].with_columns(
        pl.Series(COPIES, copies[copies > 0])
    )


def _encode_rows(frame: pl.DataFrame, sample: pl.DataFrame) -> Array | None:
    """Return a small integer code per distinct row; this is several times faster than hashing."""
    row_codes, code_count = np.zeros(frame.height, np.int32), 1
    for series in frame:
        codes = _encode_column(series, sample[series.name])
        if codes is None:
            return None
        low, high = int(codes.min()), int(codes.max())
        code_count *= high - low + 1
        if code_count > min(2 * frame.height, 2**30) or max(-low, high) > 2**30:
            return None
        row_codes *= high - low + 1
        np.add(row_codes, codes, out=row_codes, casting="unsafe")
        if low:
            row_codes -= low
    return row_codes.astype(np.intp)


def _encode_column(series: pl.Series, sample: pl.Series) -> Array | None:
    """Return integer codes of the values, or None if a cast cannot provide them."""
    if series.null_count():
        return None
    if series.dtype == pl.String:
        series = series.cast(pl.Enum(sample.unique().sort()), strict=False)
    elif series.dtype.is_float():
        integers = series.cast(pl.Int32, strict=False)
        return integers.to_numpy() if integers.eq_missing(series).all() else None
    series = series.to_physical()
    is_integer = series.dtype.is_integer() or series.dtype == pl.Boolean
    is_128_bit = series.dtype in (pl.Int128, pl.UInt128)
    return series.to_numpy() if is_integer and not is_128_bit and not series.null_count() else None
