"""Folded times and basis columns as native expressions, for frames and for the Expr namespace."""

from collections.abc import Callable, Iterable, Sequence

import polars as pl

from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Design
from polars_cyclic._design.holidays import Holidays
from polars_cyclic._design.splines import Spline
from polars_cyclic._design.steps import Steps
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._execution.session import collect_query
from polars_cyclic._frames import (
    get_schema,
    make_unique_name,
    require_columns,
    select_column,
    select_per_row,
)
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import IntoCycle, to_cycle
from polars_cyclic._time.resolved_cycle import FoldClosure, resolve_cycle
from polars_cyclic._time.text import read_time_column

_FOLD_COLUMNS = ("cycle", "gap", "phase")


def fold_frame(
    frame: pl.DataFrame | pl.LazyFrame, time: str, cycle: IntoCycle, closed: FoldClosure
) -> pl.LazyFrame:
    schema = get_schema(frame)
    require_columns(schema, [time])
    _require_unused_names(
        schema,
        _FOLD_COLUMNS,
        f"rename those columns, or get a struct from pl.col({time!r}).cyclic.fold(...)",
    )
    times, dtype = read_time_column(frame, time, schema[time])
    struct_name = make_unique_name("polars_cyclic folded", schema)
    folded = frame.lazy().with_columns(
        _build_fold_expression(times, dtype, time, cycle, closed).alias(struct_name)
    )
    return folded.with_columns(map(pl.col(struct_name).struct.field, _FOLD_COLUMNS)).drop(
        struct_name
    )


def build_fold_struct(times: pl.Expr, cycle: IntoCycle, closed: FoldClosure) -> pl.Expr:
    parsed_cycle = to_cycle(cycle)

    def build_struct(name: str, dtype: pl.DataType) -> pl.Expr:
        folded = _build_fold_expression(times, dtype, name, parsed_cycle, closed)
        return pl.struct(map(folded.struct.field, _FOLD_COLUMNS))

    return _defer_until_typed(times, build_struct)


def _build_fold_expression(
    times: pl.Expr, dtype: pl.DataType, name: str, cycle: IntoCycle, closed: FoldClosure
) -> pl.Expr:
    axis = TimeAxis.from_dtype(dtype, name)
    ticks = axis.to_ticks(times, dtype)
    if axis.time_kind == "number":  # NaN and infinity lie in no cycle
        ticks = pl.when(ticks.is_finite()).then(ticks)
    return resolve_cycle(to_cycle(cycle), axis).build_fold_columns(ticks, closed)


def add_basis_columns(frame: pl.DataFrame | pl.LazyFrame, terms: Sequence[Basis]) -> pl.LazyFrame:
    for basis in terms:
        if not isinstance(basis, Basis):
            raise ArgumentError(f"with_basis takes terms such as cy.Cosinor(...), not {basis!r}")
    schema = get_schema(frame)
    # Only a fit drops unobserved holidays: here every frame must get the same columns.
    terms = [basis.keep_all_levels() if isinstance(basis, Holidays) else basis for basis in terms]
    design, inputs = Design.from_covariates(terms).bind_frame(frame, schema)
    if any(term.basis is None or term.basis.needs_data for term in design.terms):
        plan = select_per_row(frame.lazy(), inputs)
        is_lazy = isinstance(frame, pl.LazyFrame)
        design = design.fit_encoding(plan if is_lazy else collect_query(plan, frame))
    else:
        design = design.fit_encoding(pl.DataFrame())
    positions: dict[str, pl.Expr] = {}
    new_columns: dict[str, pl.Expr] = {}
    for key, term in zip(design.keys, design.terms[: len(terms)], strict=False):
        assert term.basis is not None
        # A temporary column evaluates the position once, and not once for each basis column.
        name = make_unique_name(f"polars_cyclic {key}", schema)
        positions[name] = _mask_non_finite(inputs[key])
        columns = term.basis.build_columns(pl.col(name))
        if term.basis.by:
            group = select_column(term.basis.by).cast(pl.String)
            columns = [column * (group == level) for level in term.levels for column in columns]
        new_columns |= dict(zip(term.column_names, columns, strict=True))
    _require_unused_names(schema, new_columns, "drop those columns, or give the term another name=")
    return frame.lazy().with_columns(**positions).with_columns(**new_columns).drop(*positions)


def build_basis_struct(times: pl.Expr, create_basis: Callable[[str], Basis]) -> pl.Expr:
    """Return, as one struct, the columns of the basis that `create_basis(column name)` returns."""
    basis = create_basis(_get_output_name(times))
    if isinstance(basis, Spline) and not isinstance(basis.knots, tuple):
        raise ArgumentError(
            "an expression has no access to the data, so `knots` cannot be a count",
            "list the knots, or use frame.cyclic.with_basis(term)",
        )

    def build_struct(_: str, dtype: pl.DataType) -> pl.Expr:
        bound = basis.bind_dtype(dtype)
        names = [f"{bound.name}_{label}" for label in bound.labels]
        position = _mask_non_finite(bound.compute_position(times, dtype))
        # The position is evaluated once, in the field that the first column then overwrites.
        field = pl.field(names[0])
        struct = pl.struct(position.alias(names[0])).struct
        if isinstance(bound, Steps):
            step_indices = bound.compute_step_indices(bound.apply_default_closure(field))
            struct = struct.with_fields(step_indices.alias(names[0])).struct
            columns = bound.build_indicators(field)
        else:
            columns = bound.build_columns(field)
        return struct.with_fields(**dict(zip(names, columns, strict=True)))

    return _defer_until_typed(times, build_struct)


def _defer_until_typed(
    times: pl.Expr, build_struct: Callable[[str, pl.DataType], pl.Expr]
) -> pl.Expr:
    """Return a struct that is built when the query is planned and the dtype is known."""
    name = _get_output_name(times)
    return times.pipe_with_dtype(lambda _, dtype: build_struct(name, dtype)).alias(name)


def _get_output_name(times: pl.Expr) -> str:
    name = times.meta.output_name(raise_if_undetermined=False)
    if name is None or times.meta.has_multiple_outputs():
        raise ArgumentError(f"{times} may select several columns", "select one column")
    return name


def _mask_non_finite(position: pl.Expr) -> pl.Expr:
    return pl.when(position.is_finite()).then(position)


def _require_unused_names(schema: pl.Schema, names: Iterable[str], hint: str) -> None:
    if used_names := [name for name in names if name in schema]:
        raise DataError(f"the frame already has {', '.join(map(repr, used_names[:5]))}", hint)
