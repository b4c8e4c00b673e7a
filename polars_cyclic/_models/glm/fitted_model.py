"""The state and the results of a fitted GLM."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, Literal, cast

import numpy as np
import polars as pl

from polars_cyclic._data.glm_dataset import GLMSource, open_glm_dataset
from polars_cyclic._data.glm_plan import resolve_term_cycle
from polars_cyclic._data.model_columns import GLMColumns
from polars_cyclic._design.basis import Basis, require_count
from polars_cyclic._design.design import Covariate
from polars_cyclic._design.selection import FIXED_KNOTS, KnotCandidate, build_candidate_frame
from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._execution.progress import track_items
from polars_cyclic._frames import (
    FrameLike,
    make_unique_name,
    normalize_names,
    translate_polars_errors,
)
from polars_cyclic._inference.covariance import Variance
from polars_cyclic._inference.tables import build_test_frame, compute_wald_interval
from polars_cyclic._models.fitted_model import FittedModel, create_missing_data_error
from polars_cyclic._models.glm import cross_validation, curves, scoring
from polars_cyclic._models.glm.family import LOG_LINK_FAMILIES, Family, create_family
from polars_cyclic._models.glm.hypotheses import (
    SeasonalHypothesis,
    TestMethod,
    TestResults,
    get_model_dispersion,
)
from polars_cyclic._models.glm.inference import CentredGLM
from polars_cyclic._models.glm.intervals import compute_response_interval
from polars_cyclic._models.glm.predict import (
    compute_conditional_residuals,
    compute_residuals,
    predict_rows,
)
from polars_cyclic._models.glm.prediction_batches import GLMPredictionInput
from polars_cyclic._models.glm.row_times import RowPeriods, RowTimes
from polars_cyclic._models.glm.tester import GLMTester
from polars_cyclic._models.glm.totals import predict_totals
from polars_cyclic._models.peak_differences import build_peak_differences
from polars_cyclic._models.periodic_curves import (
    SeasonTerm,
    select_periodic_term,
    select_periodic_terms,
)
from polars_cyclic._models.spline_curves import build_spline_table, find_spline_term
from polars_cyclic._time.cycle import IntoCycle
from polars_cyclic._time.phase_format import PhaseFormatter
from polars_cyclic._time.resolved_cycle import FoldClosure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedGLM(FittedModel):
    """The state of a `GLMFit`."""

    columns: GLMColumns
    predictor: CentredGLM
    candidates: tuple[KnotCandidate, ...]
    clusters_are_cycles: bool = False
    """True only for models from version 1 files."""
    totals: tuple[float, ...]
    """Sums of the weights, responses and trials, by which `compare` identifies the data."""
    test_results: tuple[tuple[SeasonalHypothesis, TestResults], ...] = ()
    """The seasonal tests that need the data, computed when the fit is saved."""
    source: GLMSource | None = None

    title: ClassVar[str] = "Periodic regression"

    @property
    def bases(self) -> dict[str, Basis]:
        return {term.name: term.basis for term in self.design.terms if term.basis}

    def tabulate_coefficients(self, *, level: float = 0.95) -> pl.DataFrame:
        table = super().tabulate_coefficients(level=level)
        return table.drop("^ratio.*$") if self.columns.family == "gaussian" else table

    def tabulate_candidates(self) -> pl.DataFrame:
        return build_candidate_frame(self.candidates)

    def test_terms(self, *terms: Covariate, method: TestMethod = "wald") -> pl.DataFrame:
        return build_test_frame(self._tester.test_covariates(terms, method))

    def test_seasonality(
        self, *terms: SeasonTerm, method: TestMethod | None = None
    ) -> pl.DataFrame:
        names = tuple(term.name for term in select_periodic_terms(self.design, terms))
        return build_test_frame(self._tester.test_season(SeasonalHypothesis(terms=names), method))

    def test_groups(
        self, term: SeasonTerm = None, *, method: TestMethod | None = None
    ) -> pl.DataFrame:
        names = tuple(t.name for t in select_periodic_terms(self.design, [term]) if t.levels)
        if not names:
            raise ArgumentError(
                "no selected term has a curve per group", 'give the term by="group"'
            )
        hypothesis = SeasonalHypothesis(terms=names, compares_groups=True)
        return build_test_frame(self._tester.test_season(hypothesis, method))

    def estimate_curve(
        self,
        term: SeasonTerm = None,
        *,
        at: Iterable[float | timedelta] | None = None,
        points: int = 101,
        scale: Literal["response", "link"] = "response",
        level: float = 0.95,
    ) -> pl.DataFrame:
        require_choice("scale", scale, ("response", "link"))
        build_columns = (
            compute_wald_interval
            if scale == "link"
            else partial(compute_response_interval, self.family)
        )
        periodic_curves = curves.build_glm_curves(self.predictor)
        if spline := find_spline_term(self.design, term):
            build_rows = partial(curves.build_spline_rows, self.predictor)
            return build_spline_table(
                periodic_curves,
                spline,
                build_rows,
                build_columns,
                points=points,
                at=at,
                level=level,
            )
        return periodic_curves.build_curve_table(
            term, build_columns, points=points, at=at, level=level
        )

    def tabulate_contrast(self, weights: Mapping[str, float], *, level: float) -> pl.DataFrame:
        table = super().tabulate_contrast(weights, level=level)
        return table.drop("^ratio.*$") if self.columns.family == "gaussian" else table

    def estimate_peak_differences(self, term: SeasonTerm, *, level: float) -> pl.DataFrame:
        return build_peak_differences(curves.build_glm_curves(self.predictor), term, level)

    def estimate_peaks(self, term: SeasonTerm = None, *, level: float = 0.95) -> pl.DataFrame:
        return curves.build_glm_curves(self.predictor).build_peaks_table(term, level=level)

    def predict(
        self,
        frame: FrameLike,
        by: str | Sequence[str] | None = None,
        *,
        every: IntoCycle | None = None,
        time: str | None = None,
        closed: FoldClosure = None,
        level: float = 0.95,
    ) -> Any:
        self._require_intercept("predict()")
        source, periods = self._bind_rows(frame), None
        if every is not None:
            times = RowTimes.from_frame(source.data, self.design, time)
            periods = RowPeriods.from_times(times, self.design, every, closed)
        elif time is not None or closed is not None:
            raise ArgumentError("`time` and `closed` apply only with `every`")
        elif by is None:
            return predict_rows(source, level)
        return predict_totals(source, list(dict.fromkeys(normalize_names(by))), level, periods)

    def compute_residuals(
        self, kind: Literal["deviance", "pearson", "response"] = "deviance", frame: FrameLike = None
    ) -> Any:
        if frame is not None:
            self._require_intercept("residuals(frame=)")
            return compute_residuals(self._bind_rows(frame), kind)
        with translate_polars_errors():
            return self.scan_fitted_residuals(kind, "residuals()").collect()

    def scan_fitted_residuals(self, kind: str, call: str) -> pl.LazyFrame:
        source = replace(self._bind_rows(self.get_fitted_frame(call).lazy()), is_new_data=False)
        if self.columns.strata is not None:
            return compute_conditional_residuals(source, kind)
        residuals: pl.LazyFrame = compute_residuals(source, kind)
        return residuals

    def score_predictions(self, frame: FrameLike) -> pl.DataFrame:
        self._require_intercept("score()")
        model, data = self.predictor, self.convert_prediction_rows(frame)
        coefficients = scoring.FoldCoefficients(
            design=model.design,
            support=model.support,
            centre=model.centre,
            fit_indices=np.zeros(1, int),
            values=model.estimates.values[None],
        )
        with open_glm_dataset(data, self.columns, model.design, None, "score") as dataset:
            scored = dataset.blocks.transform(scoring.predict_held_out_rows, [coefficients])
            row_count = dataset.totals.unique_row_count
            return scoring.compute_prediction_measures(scored, self.family, 1, row_count)

    def cross_validate(
        self, folds: int = 10, repeats: int = 10, *, seed: int = 0, by_fold: bool = False
    ) -> pl.DataFrame:
        self._require_intercept("cross_validate()")
        with self.require_source("cross_validate()").reopen_dataset("cross_validate") as dataset:
            table = cross_validation.cross_validate(
                dataset, self.design, self.family, folds, repeats, seed
            )
        if by_fold:
            return table
        return table.select(
            pl.exclude("repeat", "fold", "stable").mean(),
            folds=pl.len().cast(pl.Int64),
            unstable_folds=(~pl.col("stable")).sum().cast(pl.Int64),
        )

    def compute_origin_sensitivity(
        self, term: SeasonTerm = None, *, origins: int = 12, points: int = 101, level: float = 0.95
    ) -> pl.DataFrame:
        periodic_term = select_periodic_term(self.design, term)
        source = self.require_source("origin_sensitivity()")
        origin_phases = np.arange(require_count("origins", origins, 2)) / origins
        fitted_curve = self.estimate_curve(periodic_term.name, points=points, level=level)
        refits = []
        with source.reopen_dataset("origin_sensitivity") as dataset:
            for origin_phase in track_items(origin_phases.tolist(), origins, "origins"):
                model = curves.refit_at_origin(
                    dataset,
                    self.design,
                    self.design.get_term_index(periodic_term.name),
                    origin_phase=origin_phase,
                    candidates=self.candidates,
                    variance=cast(Variance, source.reader.variance),
                )
                table = curves.build_glm_curves(model).build_curve_table(
                    periodic_term.name,
                    partial(compute_response_interval, self.family),
                    points=points,
                    at=None,
                    level=level,
                    origin_phase=origin_phase,
                )
                refits.append(table)
        table, names = pl.concat(refits), fitted_curve.columns
        formatter = PhaseFormatter(resolve_term_cycle(periodic_term))
        origin = formatter.to_gaps(np.repeat(origin_phases, fitted_curve.height))
        difference = table["estimate"] - pl.concat([fitted_curve["estimate"]] * origins)
        table.insert_column(0, origin.alias(make_unique_name("origin", names)))
        return table.with_columns(difference.alias(make_unique_name("difference", names)))

    @property
    def family(self) -> Family:
        return create_family(self.columns.family, self.predictor.alpha)

    def require_source(self, call: str) -> GLMSource:
        if self.source is None:
            raise create_missing_data_error(call)
        return self.source

    def get_fitted_frame(self, call: str) -> pl.DataFrame | pl.LazyFrame:
        source = self.require_source(call)
        # Even a DataFrame can change, if it shares the memory of a NumPy array.
        with source.reopen_dataset(call):
            return source.reader.frame

    def _bind_rows(self, frame: FrameLike) -> GLMPredictionInput:
        data = self.convert_prediction_rows(frame)
        return GLMPredictionInput(columns=self.columns, model=self.predictor, data=data)

    @property
    def _tester(self) -> GLMTester:
        return GLMTester(
            model=self,
            support=self.predictor.support,
            source=self.source,
            saved_results=dict(self.test_results),
            has_selected_knots=bool(self.candidates),
            is_firth=self.columns.penalty == "firth",
        )

    def _require_intercept(self, call: str) -> None:
        if self.columns.strata is not None:
            raise ArgumentError(
                f"{call} needs the levels of the strata, which a conditional fit does not estimate",
                "give the stratum as a covariate instead of strata=",
            )

    def get_likelihood_signature(self) -> tuple[Any, ...]:
        family = self.columns.family
        if family == "quasipoisson":
            raise ArgumentError(
                "a quasipoisson fit has no likelihood, and so no AIC",
                "compare nested fits with test(), and others with cross_validate()",
            )
        if self.columns.strata is not None:
            return "conditional likelihood", *self.totals, dict(self.statistics)["strata"]
        likelihood_kind = "count" if family in LOG_LINK_FAMILIES else family
        return f"{likelihood_kind} likelihood", *self.totals

    def materialize_cache(self) -> FittedGLM:
        if self.test_results:
            return self
        return replace(self, test_results=self._tester.run_seasonal_tests())

    def build_notes(self) -> list[str]:
        notes = [
            f"AIC chose {row.knots} knots for {row.term}; test_seasonality() uses {FIXED_KNOTS}."
            for row in self.candidates
            if row.chosen
        ]
        notes += [
            f"{name} is penalised; its tests use {FIXED_KNOTS} knots without a penalty."
            for name, basis in self.bases.items()
            if basis.is_penalised
        ]
        if self.columns.penalty:
            notes.append('The estimates have Firth\'s correction; prefer test(method="lrt").')
        for name in self.predictor.support.terms:
            notes.append(
                f"{name} has levels or phases without rows, which have no estimate, or without "
                "variation, whose mean is 0 (or a probability of 1)."
            )
        if self.estimates.variance_name.endswith("shocks"):
            notes.append("The variance allows for shocks that rows close in time share.")
        elif self.clusters_are_cycles:
            notes.append(
                "Each cycle is a cluster, since counts close in time are seldom independent."
            )
        if self.columns.has_count_response and get_model_dispersion(self.estimates) > 1:
            notes.append("The variance is scaled by the overdispersion.")
        return notes
