"""The state and the results that all three models have."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._data.type_column import build_type_series, insert_type_column
from polars_cyclic._design.covariates import Interaction, get_covariate_name
from polars_cyclic._design.design import Covariate, Design
from polars_cyclic._design.term import Term
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import ArgumentError, CyclicError
from polars_cyclic._frames import FrameLike, convert_to_polars, make_unique_name
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._inference.matrices import compute_quadratic_forms
from polars_cyclic._inference.tables import (
    build_test_frame,
    compute_critical_value,
    compute_two_sided_p_value,
    compute_wald_interval,
    to_float_series,
)
from polars_cyclic._models.contrasts import build_contrast_rows, build_group_difference_rows


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedModel(ABC):
    """The state that a public fit wraps, and that `_serialization` saves."""

    design: Design
    estimates: CoefficientEstimates
    event_types: tuple[Any, ...] | None
    statistics: tuple[tuple[str, Any], ...]
    offset: Variable | None

    title: ClassVar[str]

    def tabulate_coefficients(self, *, level: float = 0.95) -> pl.DataFrame:
        return build_coefficient_table([self], level)

    def tabulate_covariance(self) -> pl.DataFrame:
        estimates, columns = self.estimates, self.build_coefficient_labels()
        matrix = np.where(
            np.outer(estimates.estimable, estimates.estimable), estimates.covariance, np.nan
        )
        for event_type_index, name, values in zip(
            estimates.event_type_indices, estimates.names, matrix, strict=True
        ):
            label = (
                name
                if self.event_types is None or event_type_index is None
                else f"{self.event_types[event_type_index]}:{name}"
            )
            columns[make_unique_name(label, columns)] = to_float_series(values)
        return pl.DataFrame(columns)

    def tabulate_statistics(self) -> pl.DataFrame:
        estimates = self.estimates
        df = float(estimates.compute_coefficient_df().min(initial=estimates.df))
        row = dict(self.statistics) | {
            "clusters": estimates.cluster_count,
            "variance": estimates.variance_name,
            "dispersion": estimates.dispersion,
            "variance_df": df if math.isfinite(df) else None,
        }
        null_dtypes = {name: pl.Float64 for name, value in row.items() if value is None}
        return pl.DataFrame([row], schema_overrides=null_dtypes)

    def test_terms(self, *terms: Covariate) -> pl.DataFrame:
        return build_test_frame(self.estimates.run_wald_test(self.build_contrasts(terms)))

    @abstractmethod
    def build_notes(self) -> list[str]:
        """Return the sentences that end the summary."""

    @abstractmethod
    def get_likelihood_signature(self) -> tuple[Any, ...]:
        """Return the kind of likelihood, then data totals. AICs compare only if all are equal."""

    def convert_prediction_rows(self, frame: FrameLike) -> pl.DataFrame | pl.LazyFrame:
        axes = [term.basis.axis for term in self.design.terms if term.basis and term.basis.axis]
        return convert_to_polars(frame, dates=any(axis.time_kind == "date" for axis in axes))

    def get_risk_set_totals(self) -> Array | None:
        """Return sums that identify the risk sets of a partial likelihood; otherwise None."""
        return None

    @property
    def forecast_model(self) -> FittedModel | None:
        """The model whose forecast state belongs to this fit, if that is an event model."""
        return self

    def complete_summaries(self) -> Self:
        """Compute every summary that needs the data, so that the source can then change."""
        return self.materialize_cache()

    def materialize_cache(self) -> Self:
        """Return this model with every lazily computed result that a saved file holds."""
        return self

    def build_coefficient_labels(self) -> dict[str, pl.Series]:
        return _stack_coefficient_labels([self])

    def build_type_column(
        self, event_type_indices: Sequence[int | None] | Array
    ) -> dict[str, pl.Series]:
        """Return the `type` column for these indices, or nothing if there are no event types."""
        if self.event_types is None:
            return {}
        return {
            "type": build_type_series(
                self.event_types, pl.Series(event_type_indices, dtype=pl.UInt32)
            )
        }

    def prepend_type_column(self, event_type_index: int, table: pl.DataFrame) -> pl.DataFrame:
        return insert_type_column(table, self.event_types, event_type_index)

    def select_coefficients(self, terms: Sequence[Covariate]) -> Array:
        """Return a mask of the coefficients of `terms`, or of all terms if it is empty."""
        estimates, design_terms = self.estimates, self.design.terms
        term_names, names = np.array(estimates.terms, str), np.array(estimates.names, str)
        if not terms:
            return np.isin(term_names, [term.name for term in design_terms])
        selected_mask = np.zeros(len(names), bool)
        for term in terms:
            if self._find_group_curves(term) is not None:
                continue  # no coefficient is zero if the curves are equal
            name = self._resolve_term_name(term)
            term_mask = (term_names == name) | (names == name)
            if not term_mask.any():  # the column that a basis is built on
                term_mask = np.isin(
                    term_names, [t.name for t in design_terms if t.variable.name == name]
                )
            if not term_mask.any():
                available_terms = ", ".join(map(repr, dict.fromkeys(estimates.terms)))
                raise ArgumentError(
                    f"the fit has no term {name!r}", f"its terms are {available_terms}"
                )
            selected_mask |= term_mask
        return selected_mask

    def build_contrasts(self, terms: Sequence[Covariate]) -> Array:
        selected_mask = self.select_coefficients(terms) & self.estimates.estimable
        parts = [np.eye(len(selected_mask))[selected_mask]]
        for term in filter(None, map(self._find_group_curves, terms)):
            # The differences are implied if all coefficients of the curves are tested.
            rows = build_group_difference_rows(term.name, len(term.levels), self.estimates)
            parts.append(rows[rows[:, ~selected_mask].any(axis=1)])
        return np.concatenate(parts)

    def tabulate_contrast(self, weights: Mapping[str, float], *, level: float) -> pl.DataFrame:
        estimates = self.estimates
        type_indices, rows = build_contrast_rows(weights, self.design, estimates, self.event_types)
        nan_mask = np.where(rows[:, ~estimates.estimable].any(axis=1), np.nan, 0)
        variances = compute_quadratic_forms(rows, estimates.covariance)
        df = estimates.compute_df(rows, variances)
        columns = _build_wald_columns(
            rows @ estimates.values + nan_mask, np.sqrt(variances) + nan_mask, df, level
        )
        return pl.DataFrame(self.build_type_column(type_indices) | columns)

    def _resolve_term_name(self, covariate: Covariate) -> str:
        """Return the covariate's name in the fit, where an interaction may be in another order."""
        components = set(covariate.term_names) if isinstance(covariate, Interaction) else None
        matches = (term.name for term in self.design.terms if set(term.components) == components)
        return next(matches, get_covariate_name(covariate))

    def _find_group_curves(self, covariate: Covariate) -> Term | None:
        """Return the basis with a curve per group that `covariate` names as an interaction."""
        name = get_covariate_name(covariate)
        for term in self.design.terms:
            by = term.basis and term.basis.by
            if by and name in (f"{term.name}:{by}", f"{by}:{term.name}"):
                return term
        return None


def build_coefficient_table(fits: Sequence[FittedModel], level: float) -> pl.DataFrame:
    """Return the concatenated coefficient tables of `fits`."""
    all_estimates = [fit.estimates for fit in fits]
    nan_unless_estimable = np.where(
        np.concatenate([estimates.estimable for estimates in all_estimates]), 1, np.nan
    )
    values = nan_unless_estimable * np.concatenate(
        [estimates.values for estimates in all_estimates]
    )
    std_error = nan_unless_estimable * np.sqrt(
        np.concatenate([estimates.covariance.diagonal() for estimates in all_estimates]).clip(0)
    )
    df = np.concatenate([estimates.compute_coefficient_df() for estimates in all_estimates])
    columns = _build_wald_columns(values, std_error, df, level)
    return pl.DataFrame(_stack_coefficient_labels(fits) | columns)


def _build_wald_columns(
    values: Array, std_error: Array, df: Array, level: float
) -> dict[str, pl.Series]:
    critical_value = compute_critical_value(level, df)
    statistic = np.where(std_error > 0, divide_or_zero(values, std_error), np.nan)
    half_width = critical_value * std_error
    with np.errstate(over="ignore"):
        ratios = np.exp([values, values - half_width, values + half_width])
    return {
        **compute_wald_interval(values, std_error, critical_value),
        "statistic": to_float_series(statistic),
        "p_value": to_float_series(compute_two_sided_p_value(statistic, df)),
        **dict(
            zip(("ratio", "ratio_low", "ratio_high"), map(to_float_series, ratios), strict=True)
        ),
    }


def _stack_coefficient_labels(fits: Sequence[FittedModel]) -> dict[str, pl.Series]:
    names = pl.Series([name for fit in fits for name in fit.estimates.names], dtype=pl.String)
    if fits[0].event_types is None:
        return {"term": names}
    types = [
        None if event_type_index is None else (fit.event_types or ())[event_type_index]
        for fit in fits
        for event_type_index in fit.estimates.event_type_indices
    ]
    return {"type": pl.Series(types, dtype=pl.Series(fits[0].event_types).dtype), "term": names}


def create_missing_data_error(call: str) -> CyclicError:
    return CyclicError(
        f"{call} needs the data, which a saved model does not hold",
        "refit the model",
        code="data_required",
    )
