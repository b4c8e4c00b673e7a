"""Periodic curves with the other terms at their means, and refits at other origins."""

from copy import replace
from functools import partial

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.glm_dataset import GLMDataset
from polars_cyclic._data.glm_rows import UniqueRows
from polars_cyclic._design.design import Design
from polars_cyclic._design.selection import KnotCandidate, set_knot_count
from polars_cyclic._design.splines import Spline
from polars_cyclic._design.support import COMPLETE_SUPPORT, compute_cycle_mean
from polars_cyclic._inference.covariance import Variance
from polars_cyclic._models.glm.inference import CentredGLM, compute_glm_inference
from polars_cyclic._models.glm.objective_setup import open_glm_objective, release_blocks
from polars_cyclic._models.periodic_curves import (
    PeriodicCurve,
    PeriodicCurves,
    shift_phases,
)


def build_glm_curves(model: CentredGLM) -> PeriodicCurves:
    return PeriodicCurves(
        design=model.design,
        estimates=model.estimates,
        build_type_column=lambda _: {},
        build_mean_row=partial(_build_reference_row, model) if model.has_intercept else None,
        get_support=lambda curve: model.support.get_support(curve.basis.name, curve.group_index),
    )


def build_spline_rows(model: CentredGLM, curve: PeriodicCurve, columns: Array) -> Array:
    """Return the centred design rows at which a term has these columns, and others their means."""
    centre, rows = model.centre, np.zeros((len(columns), len(model.estimates.values)))
    if model.has_intercept:
        centre, rows[:] = np.append(1, centre), _build_reference_row(model, curve)
    rows[:, curve.parameter_indices] = columns - centre[curve.parameter_indices]
    return rows


def _build_reference_row(model: CentredGLM, curve: PeriodicCurve) -> Array:
    """Return the centred design row at which `curve` is drawn.

    The curve's `by` column is at its group, periodic terms are at their means over the estimated
    phases, and other columns are at their means over the data.
    """
    design, columns = model.design, model.centre.copy()

    def get_level_shares(name: str) -> Array:
        term_index = design.get_term_index(name)
        means = model.centre[design.column_slices[term_index]]
        if name == curve.basis.by:
            return np.asarray(np.arange(len(means) + 1) == curve.group_index)
        return np.insert(means, design.terms[term_index].reference, 1 - means.sum())

    for term, column_slice in zip(design.terms, design.column_slices, strict=True):
        basis = term.basis
        if basis is None:
            if term.name == curve.basis.by:
                columns[column_slice] = np.delete(get_level_shares(term.name), term.reference)
        elif basis.cycle or basis.by:
            shares = get_level_shares(basis.by) if basis.by else np.ones(1)
            means = model.centre[column_slice].reshape(len(shares), -1).sum(axis=0)
            if basis.cycle:
                supports = model.support.terms.get(term.name, [COMPLETE_SUPPORT])
                means = np.array([compute_cycle_mean(basis, support) for support in supports])
            columns[column_slice] = (shares[:, None] * means).ravel()
    return np.append(1, columns - model.centre)


def refit_at_origin(
    dataset: GLMDataset,
    design: Design,
    term_index: int,
    *,
    origin_phase: float,
    candidates: tuple[KnotCandidate, ...],
    variance: Variance,
) -> CentredGLM:
    """Fit the model again, with the cycle of one term starting at `origin_phase`."""
    blocks = dataset.blocks.transform(_shift_positions, term_index, origin_phase, keep=True)
    dataset = replace(dataset, blocks=blocks)
    requested, term = dataset.design.terms[term_index].basis, design.terms[term_index]
    if isinstance(requested, Spline) and requested.needs_data:
        selected = (row.knots for row in candidates if row.chosen and row.term == term.name)
        knot_count = requested.knots if isinstance(requested.knots, int) else next(selected)
        design = set_knot_count(design, term_index, knot_count, dataset.count_positions(term_index))
    elif isinstance(requested, Spline):  # listed knots keep their times
        knots = np.unique(shift_phases(np.array(requested.knot_positions), origin_phase))
        shifted_term = replace(term, basis=requested.replace(knot_positions=tuple(knots)))
        design = replace(
            design, terms=tuple(shifted_term if t is term else t for t in design.terms)
        )
    with open_glm_objective(dataset, design) as objective:
        model = compute_glm_inference(objective, objective.maximize(), variance).model
    release_blocks(blocks)
    return model


def _shift_positions(rows: UniqueRows, term_index: int, origin_phase: float) -> UniqueRows:
    values = list(rows.values)
    values[term_index] = shift_phases(values[term_index], origin_phase)
    return replace(rows, values=values)
