"""Collect and encode the event types of a history."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from polars_cyclic import _limits
from polars_cyclic._data.history_spec import LOG_TABLE, EventHistorySpec
from polars_cyclic._design.levels import collect_levels, validate_text_levels
from polars_cyclic._design.variable import is_text_dtype
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._execution.session import collect_query
from polars_cyclic._frames import get_schema, normalize_names, require_columns, select_column


def get_type_column(history_spec: EventHistorySpec) -> tuple[pl.Expr, pl.DataType] | None:
    """Return the expression and dtype of the event type, or None for a history without types."""
    schema = get_schema(history_spec.events)
    if history_spec.count_is_flag and history_spec.count is not None:
        values = history_spec.count.build_expression(schema, LOG_TABLE)
        if is_text_dtype(dtype := history_spec.count.get_dtype(schema, values)):
            if history_spec.event_schema.type is not None:
                raise ArgumentError("`event` is a label, which gives the type", "omit `type`")
            return values, dtype
    if history_spec.event_schema.type is None:
        return None
    require_columns(schema, [history_spec.event_schema.type], LOG_TABLE)
    dtype = schema[history_spec.event_schema.type]
    if not (is_text_dtype(dtype) or dtype.is_integer() or dtype == pl.Boolean):
        raise DataError(
            f"{history_spec.event_schema.type!r} is {dtype}",
            "event types are text or integers",
        )
    return select_column(history_spec.event_schema.type), dtype


def remove_type_column(history_spec: EventHistorySpec, by: str | Sequence[str] | None) -> list[str]:
    """Return the distinct names in `by` except the type column, by which results always split."""
    type_name = history_spec.event_schema.type
    return [name for name in dict.fromkeys(normalize_names(by)) if name != type_name]


def collect_event_types(
    history_spec: EventHistorySpec,
    tables: list[pl.DataFrame | pl.LazyFrame],
    report_all_issues: bool,
) -> tuple[Any, ...] | None:
    type_column = get_type_column(history_spec)
    if type_column is None:
        return None
    key = "label" if history_spec.event_schema.type is None else "type"
    name = history_spec.event_schema.type or (
        history_spec.count.name if history_spec.count else key
    )
    parts = [table for table in tables if key in table.collect_schema()]
    if len(parts) > 1:
        dtype = pl.String if is_text_dtype(type_column[1]) else type_column[1]
        both = pl.concat([part.lazy().select(key).cast(dtype) for part in parts])
        parts = [both if isinstance(parts[0], pl.LazyFrame) else collect_query(both, parts[0])]
    declared = list(type_column[1].categories) if isinstance(type_column[1], pl.Enum) else []
    observed_types = collect_levels(parts[0], key, name, _limits.TYPES, None)
    if not report_all_issues:
        validate_text_levels(
            observed_types, type_column[1], name, "label" if key == "label" else "type"
        )
    types = (*declared, *(value for value in observed_types if value not in declared))
    _limits.TYPES.check_count(len(types), "merge rare types")
    return types


def match_fitted_types(
    types: tuple[Any, ...] | None, fitted_types: tuple[Any, ...] | None
) -> tuple[Any, ...] | None:
    """Return `fitted_types`, after checking that a new log has no other `types`."""
    if (types is None) != (fitted_types is None):
        raise DataError(
            f"the fit has {'no ' * (fitted_types is None)}event types, "
            f"and the history {'has none' if types is None else 'has them'}",
            "describe the new log with the same `type` as the fitted one",
        )
    if unknown := [value for value in types or () if value not in (fitted_types or ())]:
        raise DataError(
            f"the history has the event type {unknown[0]!r}, and the fit has only {fitted_types}",
            "filter it out, or fit again",
        )
    return fitted_types


def encode_event_types(
    table: pl.DataFrame | pl.LazyFrame, types: tuple[Any, ...]
) -> pl.DataFrame | pl.LazyFrame:
    schema = table.collect_schema()
    key = "label" if "label" in schema else "type"
    if key not in schema:
        return table
    values = pl.col(key)
    if (
        schema[key] == pl.String and 1 < len(types) <= 4 and isinstance(types[0], str)
    ):  # comparing beats hashing
        first, *rest = (
            (values == event_type).cast(pl.UInt16) * i for i, event_type in enumerate(types) if i
        )
        return table.with_columns(sum(rest, first))
    if not types:
        codes = pl.lit(None)
    elif isinstance(types[0], str):
        codes = (values if is_text_dtype(schema[key]) else values.cast(pl.String)).cast(
            pl.Enum(types)
        )
        codes = codes.to_physical()
    else:
        values = values.cast(pl.Series(types).dtype)
        codes = values.replace_strict(list(types), range(len(types)), default=None)
    return table.with_columns(codes.cast(pl.UInt16).alias(key))
