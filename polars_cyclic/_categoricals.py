"""Conversion of pandas and Arrow tables that keeps their categorical columns categorical.

Polars alone decodes numeric categories to numbers, ignores the order of text categories, and
cannot read the intervals of `pd.cut`.
"""

from typing import Any

import polars as pl
lazy import pyarrow as pa


def convert_pandas_frame(source: Any) -> pl.DataFrame:
    # Polars would share the frame's buffers, which the user can edit in place.
    frame, enums = source.copy(), {}
    for index, dtype in enumerate(frame.dtypes):
        if dtype.name == "category":
            column = pa.array(frame.iloc[:, index])
            if (enum := _convert_dictionary(column, is_ordered=True)) is not None:
                enums[index] = enum
                frame.isetitem(index, 0)
    return _replace_columns(pl.DataFrame(frame), enums)


def convert_arrow_table(source: Any) -> pl.DataFrame:
    table, enums = pa.table(source), {}
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            column = table.column(index).unify_dictionaries().combine_chunks()
            if (enum := _convert_dictionary(column, is_ordered=field.type.ordered)) is not None:
                enums[index] = enum
                table = table.set_column(index, field.name, column.indices)
    return _replace_columns(pl.DataFrame(table), enums)


def _convert_dictionary(column: Any, *, is_ordered: bool) -> pl.Series | None:
    """Return an Arrow dictionary array as an Enum, or None if Polars converts it correctly."""
    if isinstance(column.dictionary.type, pa.ExtensionType):
        labels = pl.Series([str(value) for value in column.dictionary.to_pandas()], dtype=pl.String)
    else:
        labels = pl.Series(column.dictionary)
        has_custom_order = labels.dtype == pl.String and is_ordered and not labels.is_sorted()
        if not (labels.dtype.is_numeric() or has_custom_order):
            return None
        labels = labels.cast(pl.String)
    return labels.cast(pl.Enum(labels)).gather(pl.Series(column.indices))


def _replace_columns(frame: pl.DataFrame, columns: dict[int, pl.Series]) -> pl.DataFrame:
    names = frame.columns
    return frame.with_columns(values.alias(names[index]) for index, values in columns.items())
