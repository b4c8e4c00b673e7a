"""Cast ids to a dtype that is comparable across tables, and encode them as indices."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._design.variable import is_text_dtype
from polars_cyclic._errors import DataError
from polars_cyclic._frames import select_column


def cast_ids_to_common_dtype(name: str, dtypes: Sequence[pl.DataType]) -> Iterator[pl.Expr]:
    """Yield the id column of each table, whose dtypes are `dtypes`, in a common dtype."""
    if any(dtype.is_nested() or dtype == pl.Object for dtype in dtypes):
        raise DataError(f"{name!r} is {dtypes[0]}", "ids are text or numbers")
    for dtype in dtypes:
        ids = select_column(name).fill_nan(None) if dtype.is_float() else select_column(name)
        if dtypes[0] == dtypes[-1] and not is_text_dtype(dtype):
            yield ids
        elif pl.UInt128 in dtypes and all(other.is_integer() for other in dtypes):
            yield ids.cast(pl.UInt128, strict=False)  # a negative id is reported as null
        elif all(other.is_integer() for other in dtypes):
            yield ids.cast(pl.Int128 if {pl.UInt64, pl.Int128} & set(dtypes) else pl.Int64)
        else:
            ids = ids.cast(pl.String)
            yield ids.str.replace(r"\.0+$", "") if dtype.is_numeric() else ids


def encode_ids(known: pl.Series, others: pl.Series | None = None) -> tuple[pl.Series, Array, Array]:
    """Return the sorted distinct ids of `known`, then the index of each id, or -1 if absent."""
    others = known.clear() if others is None else others
    if known.dtype.is_integer() and known.dtype not in (pl.Int128, pl.UInt64, pl.UInt128):
        encoded = _encode_with_lookup_table(known, others)
        if encoded is not None:
            return encoded
    ids = known.drop_nulls().unique().sort()
    indexed_ids = ids.to_frame("id").lazy().with_row_index("index")

    def find_indices(values: pl.Series) -> Array:
        joined = values.to_frame("id").lazy().join(indexed_ids, "id", "left", maintain_order="left")
        indices = joined.select(pl.col("index").cast(pl.Int64).fill_null(-1))
        return indices.collect(engine="in-memory").to_series().to_numpy()

    return ids, find_indices(known), find_indices(others) if len(others) else np.zeros(0, np.intp)


def align_ids(first: pl.Series, second: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return both in a common dtype, named `id`."""
    casts = cast_ids_to_common_dtype("id", [first.dtype, second.dtype])
    first, second = (
        ids.alias("id")
        if first.dtype == second.dtype
        else ids.to_frame("id").select(cast).to_series()
        for ids, cast in zip((first, second), casts, strict=True)
    )
    return first, second


def find_ids(distinct: pl.Series, ids: pl.Series) -> Array:
    """Return the index in `distinct` of each of `ids`, or -1 if it is absent."""
    if distinct.is_empty() or ids.is_empty():
        return np.full(len(ids), -1)
    distinct, ids = align_ids(distinct, ids)
    if len(distinct) == len(ids) and distinct.equals(ids):
        return np.arange(len(ids))
    _, ranks, id_ranks = encode_ids(distinct, ids)
    indices = np.full(len(distinct) + 1, -1)
    indices[ranks] = np.arange(len(distinct))
    return np.asarray(indices[id_ranks])


def _encode_with_lookup_table(
    known: pl.Series, others: pl.Series
) -> tuple[pl.Series, Array, Array] | None:
    """Encode integers in a narrow range by table lookup, which is far faster than a join."""
    if known.null_count() or others.null_count() or known.is_empty():
        return None
    values, other_values = (ids.to_numpy().astype(np.int64, copy=False) for ids in (known, others))
    low, high = int(values.min()), int(values.max())
    low, high = int(other_values.min(initial=low)), int(other_values.max(initial=high))
    if high - low > 4 * (len(values) + len(other_values)) + 10_000:
        return None
    values, other_values = values - low, other_values - low
    present = np.zeros(high - low + 1, bool)
    present[values] = True
    offsets = np.flatnonzero(present)
    table = np.full(len(present), -1)
    table[offsets] = np.arange(len(offsets))
    return pl.Series(offsets + low).cast(known.dtype), table.take(values), table.take(other_values)
