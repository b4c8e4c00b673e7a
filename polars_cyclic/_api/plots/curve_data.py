"""Each model's seasonal curves and observed points, as the panels that `_plot.curves` draws."""

from functools import cache
from typing import Any

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._api.plots.residual_data import build_row_residuals
from polars_cyclic._arrays import Array
from polars_cyclic._data.glm_plan import resolve_term_cycle
from polars_cyclic._design.design import Term
from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import get_schema, select_column
from polars_cyclic._models.fitted_model import FittedModel
from polars_cyclic._models.glm.fitted_model import FittedGLM
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel
from polars_cyclic._models.periodic_curves import (
    SeasonTerm,
    select_periodic_term,
)
from polars_cyclic._models.rate.fitted_model import FittedRateModel
from polars_cyclic._plot.binning import build_weighted_means, collect_plan, validate_bin_count
from polars_cyclic._plot.canvas import filter_event_types, filter_panel_type, split_panels
from polars_cyclic._plot.curves import CURVE_FIELDS, CurvePanel
from polars_cyclic._plot.phase_axis import PhaseAxis

_CURVE_POINTS = 337  # includes every half hour of a week
_PHASE_CELLS = 3_360
_RESPONSE_TITLES = {"binomial": "probability of", "gaussian": "mean", "quasipoisson": "mean"}


def build_curve_panels(
    model: FittedModel,
    term: SeasonTerm,
    *,
    bins: int | None,
    bandwidth: float | None,
    types: Any,
    level: float,
) -> tuple[list[CurvePanel], str]:
    """Return the panels, and a note on how the curve or the points are adjusted."""
    if bins is not None:
        validate_bin_count(bins)
    if isinstance(model, FittedRateModel):
        if term is not None:
            raise ArgumentError("the rate model has one curve per event type", "omit `term`")
        curves = model.estimate_curve(points=_CURVE_POINTS, bandwidth=bandwidth, level=level)
        return _build_rate_panels(model, filter_event_types(curves, types), bins)
    assert isinstance(model, FittedIntensityModel | FittedGLM)
    if bandwidth is not None:
        raise ArgumentError("`bandwidth` applies to charts of models from fit_rate", "omit it")
    periodic_term = select_periodic_term(model.design, term)
    curves = model.estimate_curve(periodic_term.name, points=_CURVE_POINTS, level=level)
    curves, axis = filter_event_types(curves, types), PhaseAxis(resolve_term_cycle(periodic_term))
    bins = bins or axis.default_bin_count
    if isinstance(model, FittedGLM):
        return _build_glm_panels(model, periodic_term, axis, curves, bins)
    return _build_intensity_panels(model, periodic_term, axis, curves, bins)


def get_phase_axis(model: FittedRateModel, panel_rows: pl.DataFrame) -> PhaseAxis | None:
    """Return the axis of the cycle of a panel's event type, or None if it has no cycle."""
    types = model.event_types
    cycle = model.get_cycle(types.index(panel_rows["type"][0]) if types else 0)
    return None if cycle is None else PhaseAxis(cycle)


def _split_curves(curves: pl.DataFrame) -> list[tuple[str, pl.DataFrame]]:
    """Split by the columns before `gap`. A term shared by all event types has a null type."""
    keys = curves.columns[: curves.columns.index("gap")]
    return split_panels(curves, [key for key in keys if curves[key].is_not_null().any()])


def _interpolate_curve(curve: pl.DataFrame, phases: pl.Series) -> Array:
    observed_part = curve.drop_nulls("estimate")
    if observed_part.is_empty():
        return np.full(len(phases), np.nan)
    return np.asarray(np.interp(phases, observed_part["phase"], observed_part["estimate"]))


def _pool_crude_rates(observed: pl.DataFrame, axis: PhaseAxis) -> pl.DataFrame:
    """Pool each bin over the cycles. A date has the phase of the start of its day."""
    midpoint = (pl.col("phase_from") + pl.col("phase_to") - axis.resolution) / 2
    pooled = observed.group_by(phase=midpoint.clip(0)).agg(pl.col("events", "exposure").sum())
    return pooled.with_columns(observed=pl.col("events") / pl.col("exposure")).sort("phase")


def _build_rate_panels(
    model: FittedRateModel, curves: pl.DataFrame, bins: int | None
) -> tuple[list[CurvePanel], str]:
    panels, tabulate_observed = [], cache(model.tabulate_observed)
    for name, curve in _split_curves(curves):
        axis, points = get_phase_axis(model, curve), None
        assert axis is not None
        unit = axis.rate_unit
        if model.source is not None:
            observed = tabulate_observed(bins or axis.default_bin_count)
            points = _pool_crude_rates(filter_panel_type(observed, curve), axis)
            points = points.with_columns(pl.col("observed") / unit.units_per_day)
        scaled = curve.with_columns(pl.col(CURVE_FIELDS) / unit.units_per_day)
        panels.append(
            CurvePanel(name=name, axis=axis, y_title=unit.title, curve=scaled, points=points)
        )
    return panels, "at covariates of 0" if model.get_row_design().terms else ""


def _build_intensity_panels(
    model: FittedIntensityModel, term: Term, axis: PhaseAxis, curves: pl.DataFrame, bins: int
) -> tuple[list[CurvePanel], str]:
    spec, event_schema = model.model.spec, model.event_schema
    longest_cycle = spec.time_terms.longest_cycle
    # `tabulate_observed` bins event times by the longest cycle, and pools the term's groups.
    has_points = (
        model.source is not None
        and longest_cycle is not None
        and longest_cycle.cycle == axis.cycle.cycle
        and not term.levels
        and term.variable.name == event_schema.time
        and event_schema.input_format != "counts"
    )
    observed = model.tabulate_observed(bins) if has_points else None
    panels, y_title = [], "rate / geometric mean rate"
    for name, curve in _split_curves(curves):
        points = None
        if observed is not None:
            rows = observed if term.shared else filter_panel_type(observed, curve)
            points = _pool_crude_rates(rows, axis)
            shape = _interpolate_curve(curve, points["phase"])
            mean_rate = pl.col("events").sum() / (pl.col("exposure") * shape).sum()
            points = points.with_columns(pl.col("observed") / mean_rate)
        panels.append(CurvePanel(name=name, axis=axis, y_title=y_title, curve=curve, points=points))
    has_ageing = has_points and spec.baseline.slope_count > 0
    return panels, "points are not adjusted for ageing" if has_ageing else ""


def _build_glm_panels(
    model: FittedGLM, term: Term, axis: PhaseAxis, curves: pl.DataFrame, bins: int
) -> tuple[list[CurvePanel], str]:
    family = model.columns.family
    y_title = f"{_RESPONSE_TITLES.get(family, 'mean count of')} {model.columns.response.name}"
    cells = None if model.source is None else _aggregate_glm_residuals(model, term)
    panels = [
        CurvePanel(
            name=name,
            axis=axis,
            y_title=y_title,
            curve=curve,
            points=None
            if cells is None
            else _compute_glm_points(cells.filter(group=group), curve, family, axis, bins),
            from_zero=family != "gaussian",
        )
        for group, (name, curve) in zip(term.levels or ("",), _split_curves(curves), strict=True)
    ]
    notes = []
    if len(model.design.terms) > 1 + bool(term.levels):
        notes.append("other terms at their means")
    if model.offset is not None:
        notes.append("offset 0")
    return panels, ", ".join(notes)


def _aggregate_glm_residuals(model: FittedGLM, term: Term) -> pl.DataFrame:
    """Average the expected response and the residual by `group` and rounded `phase`."""
    assert term.basis is not None
    frame, by = model.require_source("this chart").reader.frame, term.basis.by
    _, phase = term.basis.bind_frame(frame, get_schema(frame))
    rows = build_row_residuals(
        model,
        "response",
        None,
        phase=(phase * _PHASE_CELLS).round() / _PHASE_CELLS,
        group=pl.lit("") if by is None else select_column(by).cast(pl.String),
    )
    means = build_weighted_means("expected", "residual")
    return collect_plan(rows.group_by("group", "phase").agg(means))


def _compute_glm_points(
    cells: pl.DataFrame, curve: pl.DataFrame, family: str, axis: PhaseAxis, bins: int
) -> pl.DataFrame:
    """Return each bin's mean response, less the effect of the other terms on the link scale."""
    if axis.time_kind == "number":  # bins are closed on the right, as numeric cycles are
        bin_index = (pl.col("phase") * bins - 0.01).ceil()
    else:
        bin_index = (pl.col("phase") * bins + 0.01).floor().clip(0, bins)
    means = (
        cells.with_columns(curve=_interpolate_curve(curve, cells["phase"]))
        .group_by(bin=bin_index)
        .agg(build_weighted_means("phase", "curve", "expected", "residual"))
        .sort("bin")
    )
    curve_mean, expected, residual = means.select("curve", "expected", "residual").to_numpy().T
    if family == "gaussian":
        return means.select("phase", observed=curve_mean + residual)
    with np.errstate(divide="ignore", invalid="ignore"):  # a bin without events may expect 0
        if family == "binomial":
            shift = special.logit(curve_mean) - special.logit(expected)
            adjusted = special.expit(special.logit((expected + residual).clip(0, 1)) + shift)
        else:
            adjusted = curve_mean * (expected + residual) / expected
    is_exact = residual == 0
    return means.select("phase", observed=np.where(is_exact, curve_mean, adjusted))
