"""The expressions that read the rows of a regression, and the checks on its response."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.clustering import KEY_ROLES
from polars_cyclic._data.glm_timeline import Timeline, get_time_key, list_time_terms
from polars_cyclic._data.model_columns import GLMColumns
from polars_cyclic._data.row_order import count_elapsed_cycles
from polars_cyclic._data.validation import RowValidator, ValidationReport, raise_first_issue
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.covariates import Covariate, Covariates, list_covariates
from polars_cyclic._design.design import Design, Term
from polars_cyclic._frames import get_schema, make_unique_name, translate_polars_errors
from polars_cyclic._time.midnights import count_midnights
from polars_cyclic._time.resolved_cycle import ResolvedCycle
from polars_cyclic._time.text import read_time_column

# exp(offset) and its square must stay finite.
MAX_OFFSET = 150.0


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMReadPlan:
    """Rows are deduplicated on `raw_columns`, so that only distinct times are folded."""

    columns: GLMColumns
    design: Design
    """The design, bound to the dtypes of the frame."""
    raw_columns: dict[str, pl.Expr]
    derived_columns: dict[str, pl.Expr]
    """Functions of the raw columns: floats, positions and, under `get_cycle_key`, cycle starts."""
    required_column: str | None
    """A column that is null in a blank line of the input."""
    has_whole_clusters: bool = False
    """Whether the rows are partitioned by cluster."""

    def derive_columns(self, raw: pl.DataFrame) -> tuple[pl.DataFrame, ValidationReport]:
        """Return `raw` with the derived columns, and a report of its invalid rows."""
        with translate_polars_errors():
            frame = raw.lazy().with_columns(**self.derived_columns).collect(engine="in-memory")
        report = ValidationReport()
        validator = RowValidator(frame, None, report, raw)
        validator.validate_variables(self.columns.variables)
        if not report.issues and self.columns.family != "gaussian":
            _validate_support(validator, self.columns)
        return frame, report

    def require_valid(self, reports: Iterable[ValidationReport]) -> None:
        raise_first_issue(reports, self._restore_user_columns)

    def _restore_user_columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        display_columns: dict[str, pl.Series] = {}
        for key, variable in self.columns.variables.items():
            if key in rows.columns:
                display_columns[make_unique_name(variable.name, display_columns)] = rows[key]
        return pl.DataFrame(display_columns)


def _validate_support(validator: RowValidator, columns: GLMColumns) -> None:
    """Reject the offsets, trials and responses that the family does not admit."""
    frame, family, variables = validator.frame, columns.family, columns.role_variables
    y, trials, offset = (
        frame[key].to_numpy() if key in frame.columns else None
        for key in ("response", "trials", "offset")
    )

    def reject_rows(role: str, is_invalid: Array, description: str, hint: str) -> None:
        validator.reject_rows(is_invalid, f"{variables[role].name!r} {description}", hint)

    if offset is not None:
        hint = "`offset` is on the link scale: pass the logarithm of the exposure"
        reject_rows("offset", abs(offset) > MAX_OFFSET, "is too large for an offset", hint)
    if trials is not None:
        hint = "`trials` are non-negative integers"
        reject_rows("trials", _is_not_count(trials), "is not a number of trials", hint)
    if y is None:
        return
    if family == "binomial" and trials is None:
        hint = 'pass trials= for counts of successes, or use family="poisson" or "gaussian"'
        reject_rows("response", (y != 0) & (y != 1), "must be 0 or 1 in the binomial family", hint)
        return
    if family == "quasipoisson":
        reject_rows("response", y < 0, "is negative", 'use family="gaussian"')
        return
    hint = 'pass the exposure as an offset, or use family="quasipoisson" or "gaussian"'
    reject_rows("response", _is_not_count(y), f"must be a count in the {family} family", hint)
    if trials is not None:
        reject_rows(
            "response", y > trials, "exceeds its trials", "`trials` is successes plus failures"
        )


def _is_not_count(values: Array) -> Array:
    return np.asarray((values < 0) | (values != np.floor(values)))


def get_cycle_key(term_index: int) -> str:
    return f"cycle{term_index}"


def bind_date_bases(covariates: Covariates, frame: pl.DataFrame | pl.LazyFrame) -> list[Covariate]:
    """Return the covariates, with the bases whose datetimes are all midnights bound to dates.

    This precedes a split by group, so that every group has the same time axis.
    """
    terms, schema = list_covariates(covariates), get_schema(frame)
    bases = {index: term for index, term in enumerate(terms) if isinstance(term, Basis)}
    for name in {basis.column for basis in bases.values() if basis.axis is None}:
        if schema.get(name) in (pl.Datetime, pl.String) and count_midnights(
            frame, *read_time_column(frame, name, schema[name], strict=False)
        ):
            for index, basis in bases.items():
                if basis.column == name and basis.axis is None:
                    terms[index] = basis.bind_dtype(pl.Date())
    return terms


def build_glm_read_plan(
    columns: GLMColumns,
    frame: pl.DataFrame | pl.LazyFrame,
    schema: pl.Schema,
    roles: Iterable[str] | None = None,
    *,
    new: bool = False,
    reads_times: bool = False,
    wrapped: Timeline | None = None,
) -> GLMReadPlan:
    """Plan to read the design and `roles` (default: all). With `new`, the design is a fit's.

    `reads_times` adds the columns of `get_time_key`. `wrapped` is a column of phases whose cycles
    are counted along the rows.
    """
    design, _ = columns.design.bind_frame(frame, schema, new=new)
    raw = columns.build_role_expressions(schema, roles=roles, new=new)
    if "cluster" in raw and columns.radius is not None:
        coordinates = columns.build_role_expressions(schema, roles=KEY_ROLES, new=new)
        raw["cluster"] = pl.struct(values.alias(role) for role, values in coordinates.items())
    derived = {
        role: pl.col(role).cast(pl.Float64) for role in raw if role not in columns.identifier_roles
    }
    time_terms = list_time_terms(design) if reads_times else []
    if wrapped and wrapped.row_order:
        raw["wraps"] = count_elapsed_cycles(wrapped.name, wrapped.row_order)
    for term_index, (key, term) in enumerate(zip(design.keys, design.terms, strict=True)):
        if term.basis is None:
            raw[key] = term.variable.build_expression(schema, new=new)
            if term.term_kind == "number":
                derived[key] = pl.col(key).cast(pl.Float64)
            continue
        raw[key], dtype = term.basis.read_times(frame, schema)
        derived[key] = term.basis.compute_position(pl.col(key), dtype)
        assert term.basis.axis is not None
        ticks = term.basis.axis.to_ticks(pl.col(key), dtype)
        if wrapped and wrapped.name == term.basis.column:
            ticks += pl.col("wraps") * wrapped.cycle_lengths[-1]
        if term_index in time_terms:
            derived[get_time_key(term_index)] = ticks.cast(pl.Float64)
        if term.basis.cycle and columns.has_count_response:
            derived[get_cycle_key(term_index)] = _build_cycle_start(term, ticks, derived[key])
    input_names = (
        name
        for key, variable in columns.variables.items()
        for name in variable.input_columns
        if key in raw and name in schema
    )
    return GLMReadPlan(
        columns=columns,
        design=design,
        raw_columns=raw,
        derived_columns=derived,
        required_column=next(input_names, None),
    )


def resolve_term_cycle(term: Term) -> ResolvedCycle:
    """Return the cycle of a periodic term that is bound to a time axis."""
    assert term.basis is not None
    return term.basis.resolved_cycle


def _build_cycle_start(term: Term, ticks: pl.Expr, position: pl.Expr) -> pl.Expr:
    """Return the start of each time's cycle, in cycles: adding `position` gives the time."""
    cycle = resolve_term_cycle(term)
    if cycle.axis.time_kind == "number" and cycle.listed_renewals is None:
        # Adding 0.0 turns -0.0 into 0.0, which would otherwise be a distinct cycle.
        start = ((ticks - cycle.origin) / cycle.length - position).round() + 0.0
    else:
        start = cycle.fold_ticks(ticks).struct.field("renewal") / cycle.length
    return cast(pl.Expr, start)
