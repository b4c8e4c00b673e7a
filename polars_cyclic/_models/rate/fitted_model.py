"""The result tables of a fitted rate model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._design.design import Covariate
from polars_cyclic._design.holidays import Holidays
from polars_cyclic._errors import ArgumentError, FitError, require_choice
from polars_cyclic._frames import make_unique_name
from polars_cyclic._inference.peaks import build_peaks_frame
from polars_cyclic._inference.tables import (
    HypothesisTest,
    build_test_frame,
)
from polars_cyclic._models.rate.baseline_tables import (
    compute_joint_covariance,
    tabulate_gaps,
    tabulate_jumps,
)
from polars_cyclic._models.rate.coefficient_tests import (
    run_restricted_test,
    validate_restricted_test,
)
from polars_cyclic._models.rate.proportionality import (
    TimeRestorer,
    Transform,
    build_schoenfeld_rows,
    run_proportionality_tests,
)
from polars_cyclic._models.rate.residuals import (
    ResidualKind,
    build_martingale_rows,
    build_score_rows,
    build_score_transform,
)
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset
from polars_cyclic._models.rate.state import MAX_EAGER_INFLUENCE_CLUSTERS, RateFitState
from polars_cyclic._models.rate.stratified_reader import get_strata_layout
from polars_cyclic._models.residual_table import MARTINGALE_DTYPES, ResidualTable
from polars_cyclic._random import create_generator
from polars_cyclic._time.phase_format import PhaseFormatter
from polars_cyclic._time.resolved_cycle import ResolvedCycle

MARGINAL_NOTE = "Ghosh and Lin's regression: the means count subjects after a terminal event too."
_PLAIN_FIT_HINT = "use a fit with frailty=None, whose default variance allows for any frailty"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedRateModel(RateFitState):
    """Su and Lin's cyclic rate model, from `EventHistory.fit_rate`."""

    title: ClassVar[str] = "Cyclic rate model"

    def estimate_baseline(
        self,
        at: Iterable[Any] | Any = None,
        *,
        band: bool = False,
        level: float = 0.95,
        seed: int = 0,
    ) -> pl.DataFrame:
        model, tables = self.select_reported_baseline(), []
        has_few_clusters = self.estimates.cluster_count <= MAX_EAGER_INFLUENCE_CLUSTERS
        needs_influences = band or (at is not None and has_few_clusters)
        model.ensure_cached(variances=at is None, influences=needs_influences)
        gaps = None if at is None else _convert_to_list(at)
        for event_type_index in self.event_type_indices:
            reference = model.build_reference_baseline(event_type_index)
            if gaps is None:
                assert model.cache.variances is not None
                table = tabulate_jumps(reference, model.cache.variances[event_type_index], level)
            else:
                table = tabulate_gaps(reference, gaps, level)
            if band:
                estimate, error = table["estimate"].to_numpy(), table["std_error"].to_numpy()
                bounds = reference.compute_band(estimate, error, level, create_generator(seed))
                table = table.with_columns(**bounds)
            tables.append(self.prepend_type_column(event_type_index, table))
        return pl.concat(tables, how="diagonal")

    def estimate_baseline_covariance(self, at: Iterable[Any] | Any) -> pl.DataFrame:
        model, gaps, labels, gradients = (
            self.select_reported_baseline(),
            _convert_to_list(at),
            [],
            [],
        )
        _limits.COEFFICIENTS.check_count(
            len(gaps) * len(self.event_type_indices), "ask for fewer gaps at once"
        )
        with model.open_estimator("baseline_covariance", influence=True) as estimator:
            for event_type_index in self.event_type_indices:
                reference = model.build_reference_baseline(event_type_index)
                positions = reference.parse_positions(gaps)
                gradients.append(reference.integrate_from_start(positions).gradient)
                table = pl.DataFrame(reference.build_labels(positions))
                labels.append(self.prepend_type_column(event_type_index, table))
            covariance = compute_joint_covariance(estimator, model.cache.automatic, gradients)
        first = pl.concat(labels, how="diagonal")
        second = first.select(pl.all().name.prefix("other_"))
        pairs = first.join(second, how="cross", maintain_order="left_right")
        return pairs.with_columns(covariance=covariance.ravel())

    def estimate_curve(
        self,
        *,
        points: int = 101,
        at: Iterable[float | timedelta] | None = None,
        bandwidth: float | None = None,
        level: float = 0.95,
    ) -> pl.DataFrame:
        tables, cycles_by_type = [], self.require_cycles("curve", bandwidth)
        self.ensure_cached(influences=True)
        for event_type_index, resolved_cycle in cycles_by_type:
            formatter = PhaseFormatter(resolved_cycle)
            phases = formatter.build_phase_grid(points, at)
            reference = self.build_reference_baseline(event_type_index)
            columns = formatter.build_phase_columns(phases)
            columns |= reference.estimate_curve(phases, bandwidth, level)
            tables.append(self.prepend_type_column(event_type_index, pl.DataFrame(columns)))
        return pl.concat(tables)

    def estimate_peaks(
        self, *, bandwidth: float | None = None, level: float = 0.95
    ) -> pl.DataFrame:
        tables, cycles_by_type = [], self.require_cycles("peaks", bandwidth)
        self.ensure_cached(influences=True)
        for event_type_index, resolved_cycle in cycles_by_type:
            peaks = self.build_reference_baseline(event_type_index).estimate_peaks(bandwidth, level)
            table = build_peaks_frame(peaks, resolved_cycle)
            tables.append(self.prepend_type_column(event_type_index, table))
        return pl.concat(tables)

    def tabulate_cycles(self) -> pl.DataFrame:
        self.require_cycles("cycles")
        return super().tabulate_cycles()

    def test_terms(
        self, *terms: Covariate, method: Literal["wald", "score", "lrt"] = "wald"
    ) -> pl.DataFrame:
        require_choice("method", method, ("wald", "score", "lrt"))
        if method == "wald":
            return super().test_terms(*terms)
        self.reject_marginal(f"test(method={method!r})")
        self.reject_frailty(f"test(method={method!r})", 'use method="wald", or cy.compare')
        contrasts = self.build_contrasts(terms)
        validate_restricted_test(self.estimates, len(contrasts), method)
        with self.open_dataset("test") as dataset:
            risk_data = RiskSetDataset(self.model.spec, self.design, dataset)
            test = run_restricted_test(self.model, self.estimates, risk_data, contrasts, method)
        return build_test_frame(test)

    def test_seasonality(
        self, method: Literal["multiplier", "wald", "score"] | None = None, *, seed: int = 0
    ) -> pl.DataFrame:
        require_choice("method", method, (None, "multiplier", "wald", "score"))
        self.require_cycles("test_seasonality")
        self.reject_frailty("test_seasonality", _PLAIN_FIT_HINT)
        if not self.cache.seasonality_tests:
            with self.open_estimator("test_seasonality") as estimator:
                self.cache.fill_seasonality_tests(estimator)
        method, tests = method or "multiplier", self.cache.seasonality_tests.items()
        return self._tabulate_tests({i: t.run(method, create_generator(seed)) for i, t in tests})

    def test_periodicity(self, *, seed: int = 0) -> pl.DataFrame:
        self.require_cycles("test_periodicity")
        self.reject_frailty("test_periodicity", _PLAIN_FIT_HINT)
        if not self.cache.periodicity_tests:
            with self.open_estimator("test_periodicity") as estimator:
                self.cache.fill_periodicity_tests(estimator)
        tests = self.cache.periodicity_tests.items()
        return self._tabulate_tests({i: test.run(create_generator(seed)) for i, test in tests})

    def _tabulate_tests(self, tests: dict[int, HypothesisTest]) -> pl.DataFrame:
        return pl.concat(self.prepend_type_column(i, build_test_frame(t)) for i, t in tests.items())

    def test_constant(self, *terms: Covariate, seed: int = 0) -> pl.DataFrame:
        self.require_cycles("test_constant")
        self.reject_frailty("test_constant", _PLAIN_FIT_HINT)
        spec, tables = self.model.spec, []
        is_selected = self.select_coefficients(terms) & self.estimates.estimable
        inverse_transform = np.linalg.pinv(spec.scaling.transform)
        with self.open_estimator("test_constant") as estimator:
            for event_type_index, tester in self.cache.build_shape_testers(estimator).items():
                columns = np.flatnonzero(is_selected[spec.parameters.index[event_type_index]])
                contrasts = inverse_transform[columns][:, spec.free_columns[event_type_index]]
                contrasts /= np.linalg.norm(contrasts, axis=1, keepdims=True)
                generator = create_generator(seed)
                tests = [t.run(generator) for t in tester.build_constant_effect_tests(contrasts)]
                names = pl.Series("term", self.design.column_names, pl.String).gather(columns)
                table = build_test_frame(*tests).insert_column(0, names)
                tables.append(self.prepend_type_column(event_type_index, table))
        return pl.concat(tables)

    def test_proportionality(self, *terms: Covariate, transform: Transform = "km") -> pl.DataFrame:
        require_choice("transform", transform, ("km", "identity", "rank"))
        self.reject_marginal("test_proportionality")
        self.reject_frailty("test_proportionality", _PLAIN_FIT_HINT)
        model, estimates = self.model, self.estimates
        if model.spec.risk_sets == "pooled":
            raise ArgumentError(
                "test_proportionality compares times, and pooled risk sets mix them",
                'use test_constant, or fit with risk_sets="calendar"',
            )
        is_selected = self.select_coefficients(terms)[model.spec.parameters.free_mask]
        if not is_selected.any():
            raise FitError("the fit has no estimated coefficient to test", "add covariates")
        owners = np.array(estimates.terms)[model.spec.parameters.free_mask]
        names = list(dict.fromkeys(owners[is_selected].tolist()))
        masks = [*(is_selected & (owners == name) for name in names), is_selected]
        with self.open_dataset("test_proportionality") as dataset:
            tests = run_proportionality_tests(
                model,
                RiskSetDataset(model.spec, self.design, dataset),
                list(map(np.flatnonzero, masks)),
                transform,
                _get_time_restorer(dataset),
            )
        return build_test_frame(*tests).insert_column(0, pl.Series("term", [*names, "GLOBAL"]))

    def compute_residuals(self, kind: ResidualKind = "martingale") -> pl.DataFrame:
        return self.plan_residuals(kind).collect()

    def plan_residuals(
        self, kind: ResidualKind, coefficient_labels: dict[str, pl.Series] | None = None
    ) -> ResidualTable:
        require_choice("kind", kind, ("martingale", "score", "dfbeta", "schoenfeld"))
        labels = coefficient_labels or self.build_coefficient_labels()
        dtypes: dict[str, pl.DataType] = {"index": pl.Int64(), "residual": pl.Float64()}
        if kind == "martingale":
            labels = self.build_type_column(list(self.event_type_indices))
            iter_rows, dtypes = (
                self._iter_martingale_rows,
                {"index": pl.Int64(), **MARTINGALE_DTYPES},
            )
        elif kind == "schoenfeld":
            self._require_plain_scores("a Schoenfeld residual")
            iter_rows = partial(self._iter_schoenfeld_rows, "residuals", as_dfbeta=False)
            dtypes |= dict.fromkeys(["tick", "type_index"], pl.Int64())
        else:
            self._require_plain_scores(f"residuals({kind!r})")
            iter_rows = partial(self._iter_score_rows, as_dfbeta=kind == "dfbeta")
        return ResidualTable(
            source=self.source,
            iter_rows=iter_rows,
            dtypes=dtypes,
            format_rows=partial(self._format_residuals, kind, labels),
        )

    def _require_plain_scores(self, call: str) -> None:
        self.reject_marginal(call)
        self.reject_frailty(call, _PLAIN_FIT_HINT)

    def _iter_martingale_rows(self) -> Iterator[pl.DataFrame]:
        with self.select_reported_baseline().open_estimator("residuals") as estimator:
            hazards = [terms.hazard for terms in estimator.grid_terms]
            betas = self.model.split_coefficients()
            yield from estimator.blocks.map(build_martingale_rows, hazards, betas)

    def _iter_score_rows(self, *, as_dfbeta: bool) -> Iterator[pl.DataFrame]:
        transform = build_score_transform(self.model, as_dfbeta=as_dfbeta)
        with self.open_dataset("residuals") as dataset:
            risk_data = RiskSetDataset(self.model.spec, self.design, dataset)
            terms = risk_data.compute_residual_terms(self.model.beta)
            yield from risk_data.blocks.map(build_score_rows, terms, transform)

    def _format_residuals(
        self, kind: ResidualKind, labels: dict[str, pl.Series], rows: pl.DataFrame
    ) -> pl.DataFrame:
        if kind == "schoenfeld":
            rows = rows.sort("tick", "id", "type_index", "index")
            columns = self.build_type_column(rows["type_index"].to_numpy())
            columns["time"] = self.axis.to_times(rows["tick"].to_numpy())
            columns["term"] = labels["term"].gather(rows["index"])
            rows, labels = rows.select("id", "index", **columns, residual="residual"), {}
        else:
            rows = rows.sort("id", "index")
        columns = {name: values.gather(rows["index"]) for name, values in labels.items()}
        table = pl.DataFrame(columns | rows.drop("id", "index").to_dict())
        if (name := self.event_schema.id) is None:
            return table
        return table.insert_column(0, rows["id"].alias(make_unique_name(name, table.columns)))

    def tabulate_schoenfeld(self, call: str, *, as_dfbeta: bool) -> pl.DataFrame:
        """Return the rows of `build_schoenfeld_rows`, with `tick` at the start of each event."""
        self._require_plain_scores("a Schoenfeld residual")
        return pl.concat(self._iter_schoenfeld_rows(call, as_dfbeta=as_dfbeta))

    def _iter_schoenfeld_rows(self, call: str, *, as_dfbeta: bool) -> Iterator[pl.DataFrame]:
        model, transform = self.model, build_score_transform(self.model, as_dfbeta=as_dfbeta)
        with self.open_dataset(call) as dataset:
            risk_data = RiskSetDataset(model.spec, self.design, dataset)
            terms, columns = (
                risk_data.compute_residual_terms(model.beta),
                model.spec.parameters.index,
            )
            shift = -1 if self.axis.is_calendar else -dataset.read_plan.shifts.event
            for rows in risk_data.blocks.map(build_schoenfeld_rows, terms, transform, columns):
                ticks = _get_time_restorer(dataset)(rows["tick"].to_numpy())
                yield rows.with_columns(tick=np.array(shift_ticks(ticks, shift)))

    def require_cycles(
        self, method_name: str, bandwidth: float | None = None
    ) -> list[tuple[int, ResolvedCycle]]:
        if bandwidth is not None and not 1e-4 <= bandwidth <= 1:
            raise ArgumentError(f"`bandwidth` must be from 0.0001 to 1 cycle, not {bandwidth!r}")
        cycles_by_type = [
            (event_type_index, resolved_cycle)
            for event_type_index in self.event_type_indices
            if (resolved_cycle := self.get_cycle(event_type_index))
        ]
        if not cycles_by_type:
            raise FitError(
                f"{method_name}() needs a cycle, and this fit has none", "fit with cycle="
            )
        return cycles_by_type

    def get_likelihood_signature(self) -> tuple[Any, ...]:
        spec, counts = self.model.spec, dict(self.statistics)
        sets = "calendar risk sets" if spec.risk_sets == "calendar" else f"pooled by {spec.cycles}"
        kind = f"partial likelihood ({spec.ties} ties, {sets})"
        return kind, counts["subjects"], counts["events"], *self.model.totals

    def get_risk_set_totals(self) -> Array | None:
        totals = self.model.type_totals
        return None if totals is None else totals[np.lexsort(totals.T)]

    def build_notes(self) -> list[str]:
        spec = self.model.spec
        cycles = ", ".join(
            dict.fromkeys("No cycle" if cycle is None else repr(cycle) for cycle in spec.cycles)
        )
        description = f"{cycles}; {spec.risk_sets} risk sets; {spec.ties.capitalize()} ties."
        notes, parameters = [description], spec.parameters
        notes += self.frailty.build_notes() if self.frailty else []
        notes += [MARGINAL_NOTE] * self.is_marginal
        is_absorbed = [
            isinstance(self.design.column_terms[column].basis, Holidays)
            and not is_free
            and not any(
                (column, column + 1, 1) in levels for levels in parameters.zero_event_levels
            )
            for column, is_free in zip(parameters.columns, parameters.free_mask, strict=True)
        ]
        if any(is_absorbed):
            notes.append(
                "A holiday on a fixed date of the cycle is null: the baseline includes it."
            )
        return [*notes, *(super().build_notes() if any(spec.cycles) else ())]


def _get_time_restorer(dataset: Dataset) -> TimeRestorer:
    strata = get_strata_layout(dataset.source)
    if strata and strata.stacked_axis:
        return strata.stacked_axis.restore_times
    return np.asarray


def _convert_to_list(at: Any) -> list[Any]:
    return list(at) if isinstance(at, Iterable) and not isinstance(at, str) else [at]
