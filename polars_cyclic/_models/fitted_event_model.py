"""The state and the results that the rate and intensity models share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from polars_cyclic._arrays import divide_or_zero
from polars_cyclic._data.history_spec import EventSchema, TimeBound
from polars_cyclic._data.prediction_rows import PredictionSchema
from polars_cyclic._data.source import Dataset, DataSource
from polars_cyclic._data.time_covariate_reader import read_time_covariates
from polars_cyclic._data.time_covariate_table import select_time_covariate_terms
from polars_cyclic._data.time_covariates import TimeCovariates, TimeCovariateSchema
from polars_cyclic._design.design import Design
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import ArgumentError, DataError, FitError
from polars_cyclic._frames import FrameLike, convert_to_polars
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._inference.tables import to_float_series, validate_level
from polars_cyclic._models.base_rate import BaseRate
from polars_cyclic._models.fitted_model import FittedModel, create_missing_data_error
from polars_cyclic._models.frailty.estimate import FrailtyEstimate, require_frailty
from polars_cyclic._models.frailty.likelihood import FrailtyLikelihood
from polars_cyclic._models.observed import ExposureSplitter, build_observed_table, keep_spells
from polars_cyclic._models.predictor import Predictor, Windows
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle
from polars_cyclic._time.resolved_cycle import ResolvedCycle


@dataclass(eq=False, kw_only=True)
class ForecastCache:
    """Each event type's forecast state, which `_prediction` estimates on first use."""

    states: tuple[Any, ...] | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedEventModel(FittedModel):
    """A fitted model of an event history."""

    event_schema: EventSchema
    axis: TimeAxis
    cluster: Variable | None
    time_covariate_schema: TimeCovariateSchema | None = None
    time_covariates: TimeCovariates | None = None
    """The table that predictions use: the fitted one unless it was replaced. It is not saved."""
    periods_use_origins: bool = True
    """False for a version 1 file, whose `every=` periods ignore the origins of its cycles."""
    frailty: FrailtyEstimate | None = None
    forecast_cache: ForecastCache = field(default_factory=ForecastCache)
    source: DataSource | None = None

    has_forecast_states: ClassVar[bool] = True
    """False for a model that forecasts by simulation."""

    def tabulate_frailty(self, *, level: float = 0.95) -> pl.DataFrame:
        validate_level(level)
        self.ensure_frailty_profiles()
        return require_frailty(self.frailty).tabulate_variances(level)

    def ensure_frailty_profiles(self) -> None:
        if self.frailty is not None and self.frailty.profiles is None:
            with self.open_dataset("frailty") as dataset:
                self.frailty.fill_profiles(self.build_frailty_likelihood(dataset))

    @abstractmethod
    def build_frailty_likelihood(self, dataset: Dataset) -> FrailtyLikelihood:
        """Return the likelihood that a fit with a frailty maximised."""

    def reject_frailty(self, call: str, hint: str) -> None:
        if self.frailty is not None:
            raise ArgumentError(f"{call} is not available for a fit with a frailty", hint)

    @property
    def is_marginal(self) -> bool:
        """Whether the mean function counts subjects after their terminal events."""
        return False

    def reject_marginal(self, call: str) -> None:
        if self.is_marginal:
            raise ArgumentError(
                f'{call} is not available with estimand="marginal"', 'fit with estimand="survivors"'
            )

    def get_type_overdispersion(self, event_type_index: int) -> CycleOverdispersion:
        """Return one of `get_overdispersions`, with the fitted frailty variance if there is one."""
        overdispersion = self.get_overdispersions()[event_type_index]
        if self.frailty is None:
            return overdispersion
        return replace(overdispersion, frailty=self.frailty.get_variance(event_type_index))

    def tabulate_cycles(self) -> pl.DataFrame:
        overdispersions = self.get_overdispersions()
        event_type_indices = np.repeat(
            np.arange(len(overdispersions)),
            [len(overdispersion.cycle_starts) for overdispersion in overdispersions],
        )
        starts, observed, expected = (
            np.concatenate([getattr(overdispersion, name) for overdispersion in overdispersions])
            for name in ("cycle_starts", "observed", "expected")
        )
        ratio = to_float_series(np.where(expected > 0, divide_or_zero(observed, expected), np.nan))
        table = {"cycle": self.axis.to_times(starts), "observed": observed, "expected": expected}
        return pl.DataFrame({**self.build_type_column(event_type_indices), **table, "ratio": ratio})

    def tabulate_observed(self, bins: int = 24) -> pl.DataFrame:
        if not isinstance(bins, int) or bins < 1:
            raise ArgumentError(f"`bins` must be a positive integer, not {bins!r}")
        estimates, event_type_indices = self.estimates, range(len(self.event_types or (None,)))
        cycles = {
            event_type_index: cycle
            for event_type_index in event_type_indices
            if (cycle := self.get_cycle(event_type_index))
        }
        if not cycles:
            raise FitError("observed() needs a cycle, and this fit has none")
        coefficients = dict(
            zip(
                zip(estimates.event_type_indices, estimates.names, strict=True),
                estimates.values,
                strict=True,
            )
        )
        with self.open_dataset("observed") as dataset:
            names, tables = dataset.read_plan.model_columns.design.column_names, []
            for event_type_index, cycle in cycles.items():
                beta = np.array(
                    [
                        coefficients.get(
                            (event_type_index, name), coefficients.get((None, name), 0.0)
                        )
                        for name in names
                    ]
                )
                tables.append(
                    self.prepend_type_column(
                        event_type_index,
                        build_observed_table(
                            dataset,
                            event_type_index,
                            cycle,
                            beta,
                            bins,
                            self.build_exposure_splitter(event_type_index, dataset),
                        ),
                    )
                )
        return pl.concat(tables)

    def get_cycle(self, event_type_index: int) -> ResolvedCycle | None:
        return self.build_forecaster(event_type_index).resolved_cycle

    def list_cycles(self) -> list[Cycle]:
        """Return the cycles whose origins `every=` uses: the baselines', and then the terms'."""
        if not self.periods_use_origins:
            return []
        baselines = map(self.get_cycle, range(len(self.event_types or (None,))))
        terms = (term.basis.cycle for term in self.design.terms if term.basis)
        return [*(resolved.cycle for resolved in baselines if resolved), *filter(None, terms)]

    def get_age_origin(self) -> TimeBound | None:
        """Return the column or value from which ages are measured, if the model has ageing."""
        return None

    def bind_time_covariates(self, table: FrameLike) -> Self:
        """Return a copy that predicts with another table of time covariates; itself for None."""
        if table is None:
            return self
        if self.time_covariate_schema is None:
            raise ArgumentError(
                "`time_covariates` was given, but the fit has no time covariates",
                "fit to history.with_time_covariates(...), and list its columns as covariates",
            )
        frame = convert_to_polars(table, dates=self.axis.time_kind == "date")
        terms = select_time_covariate_terms(self.design)
        covariates = read_time_covariates(
            frame, self.time_covariate_schema, terms, self.axis, new=True
        )
        return replace(self, time_covariates=covariates)

    def build_prediction_schema(self) -> PredictionSchema:
        if self.time_covariate_schema is not None and self.time_covariates is None:
            raise DataError(
                "the model has time covariates, and a saved model does not hold their table",
                "pass a table that covers the windows as time_covariates=",
                code="data_required",
            )
        design = self.get_row_design()
        return PredictionSchema(
            event_schema=self.event_schema,
            axis=self.axis,
            design=design,
            types=self.event_types,
            offset=self.offset,
            cluster=self.cluster,
            time_covariates=self.time_covariates,
        )

    def convert_prediction_rows(self, frame: FrameLike) -> pl.DataFrame | pl.LazyFrame:
        return self.build_prediction_schema().convert_frame(frame)

    def require_observed_windows(self, event_type_index: int, windows: Windows) -> None:
        """Raise a `DataError` if a window includes a phase that the data do not determine."""

    def build_exposure_splitter(self, event_type_index: int, dataset: Dataset) -> ExposureSplitter:
        """Return the function that applies, in `observed`, effects that vary within a spell."""
        return keep_spells

    def get_row_design(self) -> Design:
        """Return the terms that are read from prediction rows."""
        return self.design

    @abstractmethod
    def build_forecaster(self, event_type_index: int) -> Predictor:
        """Return one event type's mean function, for `method="model"`."""

    @abstractmethod
    def build_base_rate(
        self, event_type_index: int, time_covariates: TimeCovariates | None
    ) -> BaseRate:
        """Return one type's rate without the level, for `method="forecast"`."""

    @abstractmethod
    def get_overdispersions(self) -> Sequence[CycleOverdispersion]:
        """Return each event type's observed and expected counts by cycle."""

    @contextmanager
    def open_dataset(self, call: str) -> Iterator[Dataset]:
        if self.source is None:
            raise create_missing_data_error(call)
        # Users join residuals to the source by id, so those need it to be unchanged.
        with self.source.reopen_dataset(call, use_retained=call != "residuals") as dataset:
            yield dataset

    def build_notes(self) -> list[str]:
        try:
            overdispersions = self.get_overdispersions()
        except DataError:
            return ["The source has changed since the fit, so the cycles were not compared."]
        notes = []
        for event_type_index, overdispersion in enumerate(overdispersions):
            drift = overdispersion.fit_trend()
            if drift is None:
                continue
            type_label = (
                "" if self.event_types is None else f" of {self.event_types[event_type_index]!r}"
            )
            # With few cycles the trend test has little power, so weaker evidence is reported too.
            is_significant = drift.p_value < 0.05 and drift.poisson_p_value < 0.01
            if is_significant or (
                drift.p_value < 0.25 and drift.poisson_p_value < 1e-4 and drift.df < 4
            ):
                notes.append(
                    f"The level{type_label} {'drifts' if is_significant else 'may drift'} by "
                    f"{np.expm1(drift.slope * overdispersion.cycle_length):+.2%} a cycle "
                    f"(p = {drift.p_value:.2g}): see cycles(). "
                    "predict() follows the current level, and drift=True forces this trend."
                )
        if any(len(overdispersion.cycle_starts) == 1 for overdispersion in overdispersions):
            notes.append("With one cycle, intervals cannot allow for variation between cycles.")
        return notes
