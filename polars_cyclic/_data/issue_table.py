"""List the rows of a history that a fit would refuse, and the likely faults of its feed."""

from collections.abc import Iterator
from itertools import chain

import polars as pl

from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.event_types import get_type_column
from polars_cyclic._data.history_spec import LOG_TABLE, EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.repeated_rows import find_repeated_partitions
from polars_cyclic._data.source import EventReader, find_empty_stretches
from polars_cyclic._data.time_design import bind_time_terms
from polars_cyclic._design.levels import CategoryRole, iter_text_issues
from polars_cyclic._design.variable import Variable, is_text_dtype
from polars_cyclic._execution.progress import track_progress
from polars_cyclic._execution.session import ROW_NUMBER, collect_query, drop_empty_rows, open_blocks
from polars_cyclic._frames import get_schema, select_column

_SCHEMA = {
    "table": pl.String,
    "row": pl.Int64,
    "id": pl.String,
    "problem": pl.String,
    "hint": pl.String,
    "severity": pl.String,
}
_REPEATED_HINT = "if a file or a partition was loaded more than once, remove the extra copies"


def list_issues(history_spec: EventHistorySpec, model_columns: ModelColumns) -> pl.DataFrame:
    reader, event_schema = EventReader(history_spec=history_spec), history_spec.event_schema
    parts = [pl.DataFrame(schema=_SCHEMA)]
    with track_progress("check"):
        _, model_columns = bind_time_terms(history_spec, model_columns)
        read_plan, partition_plan = reader.plan_tables(model_columns)
        with open_blocks(partition_plan) as tables:
            # In the other formats, a repeated row is an overlap.
            if event_schema.input_format == "events":
                repetitions = find_repeated_partitions(
                    tables, read_plan.axis, event_schema.id is not None
                )
                parts += [
                    _describe_fault(subject, description, _REPEATED_HINT, "warning")
                    for subject, description in repetitions
                ]
            dataset = reader.read_blocks(tables, read_plan)
            parts += chain.from_iterable(dataset.blocks.map(_find_block_issues, read_plan))
            for stretch in find_empty_stretches(dataset, errors_only=False):
                description = stretch.format_description(read_plan.axis)
                severity = "error" if stretch.is_error else "warning"
                parts.append(_describe_fault(None, description, stretch.hint, severity))
        parts += _find_text_issues(history_spec, model_columns)
    return pl.concat(parts).sort("severity", "table", "row", "problem", "id")


def _describe_fault(
    subject: str | None, description: str, hint: str, severity: str
) -> pl.DataFrame:
    rows = pl.DataFrame({"row": [None], "id": [subject]})
    return _describe_rows(rows, LOG_TABLE, description, hint, severity)


def _describe_rows(
    rows: pl.DataFrame, table: str, description: str, hint: str, severity: str = "error"
) -> pl.DataFrame:
    texts = {
        "table": table.removeprefix("the "),
        "problem": description,
        "hint": hint,
        "severity": severity,
    }
    described = rows.with_columns(**{name: pl.lit(text) for name, text in texts.items()})
    return described.select(pl.col(name).cast(dtype) for name, dtype in _SCHEMA.items())


def _find_block_issues(block: EventBlock, read_plan: EventReadPlan) -> list[pl.DataFrame]:
    subject = pl.col("id") if read_plan.event_schema.id else pl.lit(None)
    return [
        _describe_rows(
            issue.rows.select("row", id=subject),
            issue.table or LOG_TABLE,
            issue.description,
            issue.hint,
        )
        for issue in block.report.issues
    ]


def _find_text_issues(
    history_spec: EventHistorySpec, model_columns: ModelColumns
) -> Iterator[pl.DataFrame]:
    """Yield text issues. The rarer spelling is reported; a column-level issue has no row."""
    event_schema = history_spec.event_schema
    columns: list[tuple[str, Variable, CategoryRole]] = [
        (event_schema.exposure_table_name, term.variable, "covariate")
        for term in model_columns.design.terms
        if term.basis is None
    ]
    if event_schema.type is not None:
        sides = (
            {LOG_TABLE, event_schema.exposure_table_name}
            if event_schema.type in get_schema(history_spec.exposure_rows)
            else {LOG_TABLE}
        )
        columns += [(table, Variable.from_source(event_schema.type), "type") for table in sides]
    elif get_type_column(history_spec) is not None and history_spec.count is not None:
        columns.append((LOG_TABLE, history_spec.count, "label"))
    subject = select_column(event_schema.id) if event_schema.id else pl.lit(None)
    for table, variable, role in columns:
        source = history_spec.events if table == LOG_TABLE else history_spec.exposure_rows
        schema = get_schema(source)
        values = variable.build_expression(schema, table)
        if not is_text_dtype(dtype := variable.get_dtype(schema, values)):
            continue
        numbered = source.lazy().with_row_index(ROW_NUMBER)
        rows = drop_empty_rows(numbered, schema, event_schema.id)[0].select(
            row=ROW_NUMBER, id=subject, value=values.cast(pl.String)
        )
        if role == "label":  # a blank label means no event
            rows = rows.filter(pl.col("value").str.strip_chars() != "")
        counts = rows.drop_nulls("value").group_by("value").len()
        levels = collect_query(counts.sort("len", "value", descending=True), source)["value"]
        for fault in iter_text_issues(levels, dtype, variable.name, role):
            invalid_rows = pl.DataFrame({"row": [None], "id": [None]})
            if fault.levels:
                invalid_rows = collect_query(
                    rows.filter(pl.col("value").is_in(fault.levels)), source
                )
            yield _describe_rows(invalid_rows, table, fault.message, fault.hint)
