"""A rate model with strata, or on a time scale other than the calendar."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import DataSource
from polars_cyclic._data.strata import Stratification
from polars_cyclic._data.time_design import bind_time_terms
from polars_cyclic._design.design import Covariate
from polars_cyclic._errors import ArgumentError, DataError, FitError, format_count
from polars_cyclic._frames import FrameLike, convert_to_polars, make_unique_name
from polars_cyclic._models.fitted_model import FittedModel, create_missing_data_error
from polars_cyclic._models.frailty.estimate import FrailtyEstimate, require_frailty
from polars_cyclic._models.rate.estimate import fit_rate_dataset
from polars_cyclic._models.rate.fitted_model import MARGINAL_NOTE, FittedRateModel
from polars_cyclic._models.rate.proportionality import Transform
from polars_cyclic._models.rate.residuals import ResidualKind
from polars_cyclic._models.rate.specification import RateOptions
from polars_cyclic._models.rate.stratified_reader import MAX_BASELINES, StratifiedReader
from polars_cyclic._models.residual_table import ResidualTable

STRATUM_COLUMN = "polars_cyclic stratum"
MIN_SAVED_SUBJECTS = 5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedStratifiedModel(FittedModel):
    stratification: Stratification
    inner: FittedRateModel | None
    """The model of the reader's blocks. None in a file that holds no baselines."""
    labels: pl.DataFrame | None
    """The `type` and strata of each of `inner.event_types`. None if the strata are stacked."""
    has_small_strata: bool
    """Whether a baseline describes so few subjects that it must not be saved."""
    has_cycle: bool
    type_column: str | None
    likelihood_kind: str
    totals: tuple[float, ...]
    risk_set_totals: Array
    description: str
    frailty: FrailtyEstimate | None = None

    title: ClassVar[str] = "Stratified rate model"

    def get_baseline_model(self, call: str) -> FittedRateModel:
        """Return `inner`, whose event types are the baselines, or raise if there are none."""
        if self.labels is not None and self.inner is not None:
            return self.inner
        if self.has_small_strata and self.inner is None:
            raise DataError(
                f"{call} needs the baselines, which are not saved if a stratum has fewer than "
                f"{MIN_SAVED_SUBJECTS} subjects",
                "merge small strata, for example with cy.EventNumber(maximum=), and fit again",
                code="data_required",
            )
        raise FitError(
            f"{call} needs the baselines, which are estimated for at most {MAX_BASELINES} pairs of "
            f"event type and stratum; this fit has {dict(self.statistics)['strata']:,}",
            "merge strata, or use only the coefficients, their tests and the residuals",
        )

    def label_strata(self, table: pl.DataFrame) -> pl.DataFrame:
        """Replace the `type` and `other_type` columns of a table of `inner` by `labels`."""
        if self.labels is None or self.inner is None:
            return table
        columns, baselines = {}, list(self.inner.event_types or ())
        for values in table.iter_columns():
            if values.name not in ("type", "other_type"):
                columns[values.name] = values
                continue
            indices = values.cast(pl.String).cast(pl.Enum(baselines)).to_physical()
            for label in self.labels.iter_columns():
                name = values.name.removesuffix("type") + label.name
                is_type = label.name == "type" and self.event_types is not None
                columns[name if is_type else make_unique_name(name, table.columns)] = label[indices]
        return pl.DataFrame(columns)

    def compute_residuals(self, kind: ResidualKind = "martingale") -> pl.DataFrame:
        return self.plan_residuals(kind).collect()

    def plan_residuals(self, kind: ResidualKind) -> ResidualTable:
        inner = self.get_data_model("residuals")
        if kind == "martingale" and self.has_cycle:
            inner = self.get_baseline_model("residuals('martingale') with a cycle")
        plan = inner.plan_residuals(kind, self.build_coefficient_labels())
        return replace(plan, format_rows=partial(self._format_residuals, kind, plan.format_rows))

    def _format_residuals(
        self,
        kind: ResidualKind,
        format_inner: Callable[[pl.DataFrame], pl.DataFrame],
        rows: pl.DataFrame,
    ) -> pl.DataFrame:
        table = format_inner(rows)
        if kind != "martingale" or self.labels is None:
            return self.label_strata(table) if kind == "schoenfeld" else table
        # A subject may pass through several strata.
        sums = ["observed", "expected", "residual"]
        keys = [name for name in table.columns if name not in (*sums, "type")]
        keys += ["type"] * (self.event_types is not None)
        table = self.label_strata(table)
        return (
            table.group_by(keys, maintain_order=True).agg(pl.sum(*sums))
            if keys
            else table.select(pl.sum(*sums))
        )

    def test_terms(
        self, *terms: Covariate, method: Literal["wald", "score", "lrt"] = "wald"
    ) -> pl.DataFrame:
        if method == "wald":
            return super().test_terms(*terms)
        return self.get_data_model("test").test_terms(*terms, method=method)

    def test_proportionality(self, *terms: Covariate, transform: Transform = "km") -> pl.DataFrame:
        return self.get_data_model("test_proportionality").test_proportionality(
            *terms, transform=transform
        )

    def convert_prediction_rows(self, frame: FrameLike) -> pl.DataFrame | pl.LazyFrame:
        return convert_to_polars(
            frame, dates=self.get_baseline_model("predict").axis.time_kind == "date"
        )

    def build_notes(self) -> list[str]:
        return [self.description, *(self.frailty.build_notes() if self.frailty else ())]

    def tabulate_frailty(self, *, level: float = 0.95) -> pl.DataFrame:
        if self.inner is None:
            return require_frailty(self.frailty).tabulate_variances(level)
        return self.inner.tabulate_frailty(level=level)

    def get_likelihood_signature(self) -> tuple[Any, ...]:
        counts = dict(self.statistics)
        return self.likelihood_kind, counts["subjects"], counts["events"], *self.totals

    def get_risk_set_totals(self) -> Array | None:
        return self.risk_set_totals

    def complete_summaries(self) -> Self:
        if self.inner is not None:
            self.inner.ensure_frailty_profiles()
        if self.labels is not None and self.inner is not None:
            self.inner.complete_summaries()
        return self

    def materialize_cache(self) -> Self:
        """Return the model to save, which has baselines only if they reveal no subject."""
        if self.inner is not None:
            self.inner.ensure_frailty_profiles()
        if self.labels is None or self.inner is None or self.has_small_strata:
            is_withheld = self.has_small_strata and (self.labels is not None or self.inner is None)
            return replace(self, inner=None, labels=None, has_small_strata=is_withheld)
        return replace(self, inner=self.inner.materialize_cache())

    @property
    def forecast_model(self) -> FittedRateModel | None:
        """The model that predicts, unless a row's stratum or time depends on future events."""
        stratification = self.stratification
        is_fixed = stratification.event_number is None and stratification.time_scale == "calendar"
        return self.inner if is_fixed and self.labels is not None else None

    def get_data_model(self, call: str) -> FittedRateModel:
        if self.inner is None:
            raise create_missing_data_error(call)
        return self.inner


def fit_stratified_rate(
    history_spec: EventHistorySpec,
    model_columns: ModelColumns,
    options: RateOptions,
    stratification: Stratification,
) -> FittedStratifiedModel:
    design, row_columns = bind_time_terms(history_spec, model_columns)
    has_time_terms = len(row_columns.design.terms) < len(design.terms)
    if stratification.time_scale != "calendar" and (options.cycle is not None or has_time_terms):
        raise ArgumentError(
            f"time_scale={stratification.time_scale!r} has no calendar, so it takes no cycle and "
            "no terms of time",
            "pass cycle=None, and give calendar effects as columns of the exposure",
        )
    levels = None
    if stratification.variables:
        table = history_spec.event_schema.exposure_table_name
        levels = stratification.collect_levels(history_spec.exposure_rows, table)
    reader = StratifiedReader(
        history_spec=history_spec, stratification=stratification, levels=levels
    )
    source: DataSource[StratifiedReader] = DataSource(reader=reader)
    with source.open_dataset(row_columns, "fit_rate") as dataset:
        layout = dataset.source.reader.layout
        inner_options = options
        if layout is not None and layout.stacked_axis is not None:
            if has_time_terms or options.risk_sets == "pooled":
                raise ArgumentError(
                    f"terms of time and pooled risk sets need at most {MAX_BASELINES} pairs of "
                    f"event type and stratum, and there are {len(layout.type_indices):,}",
                    "merge strata, or split the rows and give the terms as columns of the exposure",
                )
            inner_options = replace(options, cycle=None, resolution=None)
        inner = fit_rate_dataset(dataset, design, inner_options)
    labels, totals = layout.labels, layout.totals
    if layout.types is not None:
        types = pl.Series("type", layout.types)[layout.type_indices]
        strata = (c.alias(make_unique_name(c.name, ["type"])) for c in labels.iter_columns())
        labels = pl.DataFrame([types, *strata])
    statistics = dict(inner.statistics)
    statistics = {"subjects": statistics["subjects"], "strata": len(totals)} | statistics
    return FittedStratifiedModel(
        design=inner.design,
        estimates=inner.estimates,
        event_types=layout.types,
        statistics=tuple(statistics.items()),
        offset=inner.offset,
        stratification=stratification,
        frailty=inner.frailty,
        inner=replace(inner, event_schema=replace(inner.event_schema, type=STRATUM_COLUMN)),
        labels=labels if layout.stacked_axis is None else None,
        has_small_strata=bool(levels is not None or stratification.event_number)
        and bool(totals[:, 3].min() < MIN_SAVED_SUBJECTS),
        type_column=inner.event_schema.type,
        has_cycle=options.cycle is not None,
        likelihood_kind=inner.get_likelihood_signature()[0],
        totals=tuple(totals[:, :2].sum(axis=0).tolist()),
        risk_set_totals=np.array([totals[:, :3].sum(axis=0), (totals[:, :3] ** 2).sum(axis=0)]),
        description=_describe_model(inner, stratification, len(totals)),
    )


def _describe_model(inner: FittedRateModel, stratification: Stratification, count: int) -> str:
    spec, names = inner.model.spec, ", ".join(stratification.names)
    strata = f"{format_count(count, 'baseline')} by {names}" if names else "No strata"
    scale = stratification.time_scale.replace("_", " ")
    risk_sets = f"{spec.risk_sets} risk sets" if scale == "calendar" else f"time {scale}"
    return (
        f"{strata}; {risk_sets}; {spec.ties.capitalize()} ties."
        + f" {MARGINAL_NOTE}" * inner.is_marginal
    )
