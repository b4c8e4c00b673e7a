"""Validation of an intensity model's terms, and the choice of knots for row terms."""

from collections.abc import Callable
from dataclasses import replace

from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.time_columns import read_time_columns
from polars_cyclic._design.design import Design
from polars_cyclic._design.positions import count_positions
from polars_cyclic._design.selection import (
    find_aic_terms,
    replace_basis,
    select_knots,
    set_fixed_knot_counts,
)
from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import get_schema
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel
from polars_cyclic._models.intensity.parametric_baseline import BaselineKind


def choose_row_knots(
    history_spec: EventHistorySpec,
    columns: ModelColumns,
    refit: Callable[[ModelColumns], FittedIntensityModel],
) -> FittedIntensityModel:
    """Resolve `knots="aic"` on row terms. Each count changes the rows, so reads the data again."""
    design, position_tallies = set_fixed_knot_counts(columns.design), {}
    rows, searched_terms = history_spec.exposure_rows, find_aic_terms(columns.design)
    for term_index in searched_terms:
        term = design.terms[term_index]
        if term.basis and not term.depends_on_time(history_spec.event_schema.time):
            basis, position = term.basis.bind_frame(rows, get_schema(rows))
            position_tallies[term_index] = count_positions(rows, position)
            design = replace_basis(design, term_index, basis)

    def compute_aic(candidate: Design) -> float:
        return float(dict(refit(replace(columns, design=candidate)).statistics)["aic"])

    fixed_knots_fit = refit(replace(columns, design=design))
    selection = select_knots(design, position_tallies, compute_aic)
    design = selection.design
    for term_index in set(searched_terms) - set(position_tallies):
        design = replace_basis(design, term_index, columns.design.terms[term_index].basis)
    fit = refit(replace(columns, design=design))
    candidates = (*selection.candidates, *fit.candidates)
    return replace(fit, candidates=candidates, fixed_knots_fit=fixed_knots_fit)


def validate_row_terms(
    history_spec: EventHistorySpec, columns: ModelColumns, baseline_kind: BaselineKind
) -> None:
    time_column = history_spec.event_schema.time
    lacks_origin = baseline_kind != "constant" and columns.origin is None
    if lacks_origin and read_time_columns(history_spec).axis.is_calendar:
        raise ArgumentError(
            f"baseline={baseline_kind!r} is a function of age, so on a calendar it needs `origin`",
            'give the time of age 0, as in origin="installed", or use baseline="constant"',
        )
    if history_spec.event_schema.input_format == "intervals":
        for term in columns.design.terms:
            if time_column in term.variable.input_columns:
                raise ArgumentError(
                    f"{term.name} depends on {time_column!r}, which is the time of a row's event",
                    f"use a basis such as cy.RCS({time_column!r}), which varies within the row",
                )
