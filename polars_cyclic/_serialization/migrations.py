"""Upgrading the contents of older files, as plain dictionaries."""

import base64
from typing import Any

import numpy as np

from polars_cyclic._serialization.values import decode_values

# Version 1 names, and their names in version 2. Fields also lose a leading underscore.
_RECORD_NAMES = {
    "Ageing": "ParametricBaseline",
    "Axis": "TimeAxis",
    "Balance": "SatterthwaiteInputs",
    "Baseline": "RateBaseline",
    "Calendar": "TimeTerms",
    "Candidate": "KnotCandidate",
    "Estimates": "CoefficientEstimates",
    "Fitted": "IntensityModel",
    "GLMFit": "FittedGLM",
    "GroupedFit": "FittedGroups",
    "Influence": "BaselineInfluence",
    "IntensityFit": "FittedIntensityModel",
    "Later": "IntensityFitCache",
    "Layout": "EventSchema",
    "Model": "IntensitySpec",
    "Noise": "VarianceComponents",
    "Parameters": "ParameterLayout",
    "Predictor": "CentredGLM",
    "Question": "SeasonalHypothesis",
    "RateFit": "FittedRateModel",
    "Roles": "GLMColumns",
    "Scaling": "ColumnScaling",
    "Spread": "CycleOverdispersion",
    "Summaries": "RateFitCache",
}
_FIELD_NAMES = {
    "Ageing": {"kind": "baseline_kind", "oldest": "max_age", "reach": "scale"},
    "Axis": {"kind": "time_kind", "zone": "time_zone"},
    "Balance": {"inverse": "inverse_information"},
    "Baseline": {
        "binned": "is_binned",
        "noise": "poisson_variance",
        "holes": "unobserved_ranges",
        "borrowed": "imputed_ranges",
        "profile": "exposure_profile",
    },
    "Calendar": {"fineness": "refinement"},
    "Estimates": {
        "kinds": "event_type_indices",
        "automatic": "is_automatic",
        "clusters": "cluster_count",
        "effective": "effective_cluster_count",
    },
    "Fitted": {"model": "spec"},
    "GLMEstimates": {
        "kinds": "event_type_indices",
        "automatic": "is_automatic",
        "clusters": "cluster_count",
        "effective": "effective_cluster_count",
    },
    "GLMFit": {
        "types": "event_types",
        "roles": "columns",
        "by_cycle": "clusters_are_cycles",
        "answers": "test_results",
    },
    "GroupedFit": {"fits": "models", "failed": "failures"},
    "IntensityFit": {
        "types": "event_types",
        "layout": "event_schema",
        "fitted": "model",
        "data": "likelihood_signature",
        "fixed_knots": "fixed_knots_fit",
        "later": "cache",
    },
    "Later": {"spreads": "overdispersions"},
    "Layout": {"kind": "input_format"},
    "Model": {
        "time": "time_column",
        "ageing": "baseline",
        "calendar": "time_terms",
        "live": "has_events",
    },
    "Noise": {"season": "cycle_term_index", "spread": "cycle_overdispersion"},
    "Parameters": {
        "kinds": "event_type_indices",
        "free": "free_mask",
        "barred": "zero_event_levels",
    },
    "PeriodicCS": {"placed": "knot_positions"},
    "PeriodicRCS": {"placed": "knot_positions"},
    "Predictor": {"noise": "variance_components"},
    "Question": {"groups": "compares_groups"},
    "RCS": {"placed": "knot_positions"},
    "RateFit": {"types": "event_types", "layout": "event_schema", "summaries": "cache"},
    "RateModel": {
        "inverse": "inverse_information",
        "automatic": "is_auto_variance",
        "extra": "variance_floor_rows",
    },
    "Scaling": {"reach": "scale"},
    "Spread": {
        "length": "cycle_length",
        "starts": "cycle_starts",
        "balance": "satterthwaite_inputs",
    },
    "Summaries": {"spreads": "overdispersions"},
    "Term": {"kind": "term_kind"},
    "Variable": {"reads": "input_columns", "row_wise": "is_row_wise"},
}


def migrate_model(content: Any, version: int) -> Any:
    """Decode a file's `model`, and return it in the current version's records."""
    return _upgrade_version_1(content) if version == 1 else decode_values(content)


def _upgrade_version_1(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(_upgrade_version_1, value))
        case {"record": name, "fields": fields}:
            return _upgrade_record(name, fields)
        case {"array": data, "dtype": "<f8" | "<i8" | "|b1" as dtype, "shape": shape}:
            return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
        case {"datetime": text, "zone": zone}:
            return decode_values({"$": "datetime", "value": text, "zone": zone})
        case {"float": text}:
            return float(text)
        case {"date": text}:
            return decode_values({"$": "date", "value": text})
        case {"microseconds": _}:
            return decode_values(value | {"$": "duration"})
        case dict():
            raise ValueError(f"unknown keys {sorted(value)}")
    return value


def _upgrade_record(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {"record": _RECORD_NAMES.get(name, name)}
    for field_name, value in fields.items():
        field_name = field_name.removeprefix("_")
        record[_FIELD_NAMES.get(name, {}).get(field_name, field_name)] = _upgrade_version_1(value)
    if name == "Baseline":  # an imputed range repeated the range just before it
        start, stop = record["imputed_ranges"].T
        record["imputed_ranges"] = np.column_stack([start, stop, 2 * start - stop])
    if name == "IntensityFit":  # the cache held one test, of all periodic terms
        bases = (term["basis"] for term in record["design"]["terms"])
        terms = tuple(basis["name"] for basis in bases if basis and basis["cycle"])
        record["cache"]["nested_statistics"] = tuple(
            {
                "record": "NestedStatistics",
                "terms": terms,
                "score": score,
                "likelihood_ratio": ratio,
            }
            for score, ratio in filter(None, [record["cache"].pop("flat")])
        )
    if name == "GroupedFit":
        record["failure_causes"] = tuple(("error", summary) for _, summary in record["failures"])
    return record
