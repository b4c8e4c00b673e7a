"""The baseline's parameters in their textbook forms, with their gradients."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._design.support import compute_cycle_mean
from polars_cyclic._errors import require_choice
from polars_cyclic._models.intensity.model import IntensityModel

type BaselineForm = Literal["duane", "crow_amsaa", "constant", "log_linear"]

# For each baseline and form: the parameters' names and roles. The first form is the default.
_FORMS: dict[str, dict[str, tuple[tuple[str, str], ...]]] = {
    "constant": {"constant": (("rate", "rate"),)},
    "log_linear": {"log_linear": (("alpha", "log_rate"), ("beta", "slope"))},
    "power_law": {
        "duane": (("alpha", "shape"), ("b", "level")),
        "crow_amsaa": (("alpha", "scale"), ("beta", "shape")),
    },
}


@dataclass(frozen=True, eq=False, kw_only=True)
class BaselineParameters:
    """One entry per event type and parameter."""

    event_type_indices: tuple[int, ...]
    names: tuple[str, ...]
    roles: tuple[str, ...]
    values: Array
    """NaN where a parameter is not estimable."""
    gradient: Array


def compute_baseline_parameters(
    model: IntensityModel, form: BaselineForm | None
) -> BaselineParameters:
    """Evaluate them at covariates of 0, with each periodic term at its mean on the log scale."""
    spec, entries = model.spec, []
    forms = _FORMS[spec.baseline.baseline_kind]
    require_choice("form", form, (None, *forms))
    default_form = next(iter(forms))
    for event_type_index, has_events in enumerate(spec.has_events):
        by_role = _compute_parameters_by_role(model, event_type_index) if has_events else {}
        reference = spec.parameters.build_reference_row(event_type_index)
        has_zero_rate = spec.parameters.mark_zero_event_rows(event_type_index, reference)[0]
        for name, role in forms[form or default_form]:
            value, gradient = math.nan, np.zeros(spec.parameter_count)
            if has_events and (not has_zero_rate or role in ("shape", "slope")):
                value, gradient = by_role[role]
            entries.append((event_type_index, name, role, value, gradient))
    event_type_indices, names, roles, values, gradients = zip(*entries, strict=True)
    return BaselineParameters(
        event_type_indices=event_type_indices,
        names=names,
        roles=roles,
        values=np.array(values),
        gradient=np.array(gradients),
    )


def _compute_parameters_by_role(
    model: IntensityModel, event_type_index: int
) -> dict[str, tuple[float, Array]]:
    spec, baseline, unit, estimate = model.spec, model.spec.baseline, model.unit, model.estimate
    coefficients, levels = spec.unscaling
    # The log level and the slope are linear in the parameters, with these gradients.
    level = levels[event_type_index].copy()
    for basis, columns in zip(spec.time_terms.bases, spec.curve_columns, strict=True):
        rows = coefficients[spec.parameters.index[event_type_index, columns[0]]]
        if basis.cycle:
            level += (
                compute_cycle_mean(basis, spec.get_support(basis.name, event_type_index, 0)) @ rows
            )
        elif not basis.is_indicator:
            level += np.ravel(basis.build_columns(basis.breakpoints[:1])) @ rows
    if baseline.baseline_kind == "constant":
        return {"rate": _exponentiate_estimate(level @ estimate + math.log(unit), level)}
    slope = np.zeros(spec.parameter_count)
    slope[spec.get_level_index(event_type_index) + 1] = 1 / baseline.scale
    if baseline.baseline_kind == "log_linear":
        level -= slope * baseline.max_age
        return {
            "log_rate": (level @ estimate + math.log(unit), level),
            "slope": (slope @ estimate * unit, slope * unit),
        }
    # Λ(age) = exp(level) max_age / shape (age / max_age)^shape, and b = Λ(unit).
    shape, log_unit_ratio = 1 + slope @ estimate, math.log(unit / baseline.max_age)
    log_b = level @ estimate + math.log(baseline.max_age / shape) + shape * log_unit_ratio
    log_b_gradient = level + slope * (log_unit_ratio - 1 / shape)
    return {
        "shape": (shape, slope),
        "level": _exponentiate_estimate(log_b, log_b_gradient),
        "scale": _exponentiate_estimate(
            -log_b / shape, (slope * log_b / shape - log_b_gradient) / shape
        ),
    }


def _exponentiate_estimate(log_value: float, log_gradient: Array) -> tuple[float, Array]:
    """Return exp(log_value) and its gradient; NaN if it is outside the range of floats."""
    value = math.exp(log_value) if abs(log_value) < 700 else math.nan
    return value, np.nan_to_num(value) * log_gradient
