"""The public `EventHistory`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal, overload

import polars as pl

from polars_cyclic._api.completion import CompletingFitter
from polars_cyclic._api.rate_fit import RateFit
from polars_cyclic._data.clustering import IntoCluster, parse_cluster
from polars_cyclic._data.event_types import remove_type_column
from polars_cyclic._data.history_spec import EventHistorySpec, TimeBound
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.strata import IntoStrata, Stratification, TimeScaleName
from polars_cyclic._data.time_covariate_table import TimeCovariateTable
from polars_cyclic._design.design import Covariates, Design
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._frames import FrameLike, IntoColumn, convert_to_polars, normalize_names
from polars_cyclic._inference.covariance import Variance, validate_variance
from polars_cyclic._models.frailty.estimate import Frailty
from polars_cyclic._models.rate.estimate import fit_rate
from polars_cyclic._models.rate.specification import (
    Estimand,
    IntoCycles,
    RateOptions,
    RiskSets,
    Ties,
)
from polars_cyclic._time.cycle import IntoCycle
lazy from polars_cyclic._api.backtest import backtest_history
lazy from polars_cyclic._api.grouped import GroupedFit
lazy from polars_cyclic._api.intensity_fit import IntensityFit
lazy from polars_cyclic._api.plots.history_plots import HistoryPlots
lazy from polars_cyclic._api.stratified_rate_fit import StratifiedRateFit
lazy from polars_cyclic._data.intervals import build_intervals
lazy from polars_cyclic._data.issue_table import list_issues
lazy from polars_cyclic._inference.rate_table import build_rate_table
lazy from polars_cyclic._inference.trend_tests import run_trend_tests
lazy from polars_cyclic._models.fitted_groups import fit_history_groups
lazy from polars_cyclic._models.intensity.estimate import fit_intensity
lazy from polars_cyclic._models.intensity.parametric_baseline import BaselineKind
lazy from polars_cyclic._models.intensity.repair.estimate import fit_imperfect_repair
lazy from polars_cyclic._models.intensity.repair.virtual_age import RepairKind
lazy from polars_cyclic._models.mean_function.group_test import run_group_test
lazy from polars_cyclic._models.mean_function.table import tabulate_mean_cumulative
lazy from polars_cyclic._models.period_search import find_period
lazy from polars_cyclic._models.rate.batched_groups import fit_groups_in_batch
lazy from polars_cyclic._models.rate.risk_set_table import IntoBeta, build_risk_set_table
lazy from polars_cyclic._models.rate.stratified_model import fit_stratified_rate
lazy from polars_cyclic._models.rate_ratio_tests import replace_ratio_tests
lazy from polars_cyclic._prediction.backtest.driver import BacktestOptions
lazy from polars_cyclic._prediction.backtest.windows import Origins

type Span = str | float | timedelta


@dataclass(frozen=True, eq=False, repr=False)
class EventHistory:
    """Events and the exposure in which they occurred, from `events`, `intervals` or `counts`.

    A history is immutable, and reads its frames only when a method needs them.
    """

    _spec: EventHistorySpec

    def with_time_covariates(
        self,
        table: FrameLike,
        *,
        time: str,
        on: str | Sequence[str] | None = None,
        max_gap: Span | None = None,
    ) -> EventHistory:
        """Attach a table of covariates that change over time, such as hourly weather.

        A row holds from its `time` until the next row with the same key. A fit can then list the
        table's columns as covariates. The exposure rows are not split.

        Parameters
        ----------
        table : DataFrame, LazyFrame, pandas or PyArrow table
            One row per time and key, in any order.
        time : str
            The table's time column.
        on : str or sequence of str, optional
            Key columns that the table and the exposure share. Without them, the table applies to
            all subjects.
        max_gap : str, float or timedelta, optional
            The longest time for which a row holds. By default, in a regularly spaced table, a row
            holds for at most seven steps and the last row for one.

        Returns
        -------
        EventHistory
            A copy with the table. A fit reads it, and raises `DataError` if it has duplicate
            times, lacks a key, or has a gap or a null value at a time with exposure.

        Raises
        ------
        ArgumentError
            If the history already has time covariates.

        Examples
        --------
        >>> import polars as pl
        >>> log = pl.DataFrame({"t": [2.0, 6.0, 7.0, 9.0]}).cyclic.events(time="t", stop=10)
        >>> table = pl.DataFrame({"since": [0.0, 5.0], "wet": [False, True]})
        >>> history = log.with_time_covariates(table, time="since")
        >>> fit = history.fit_intensity("wet", baseline="constant")
        >>> fit.coefficients()["ratio"].round(6).item()
        3.0
        """
        if self._spec.time_covariates is not None:
            raise ArgumentError(
                "the history already has time covariates",
                "combine the tables into one first, for example with join_asof",
            )
        covariates = TimeCovariateTable(
            frame=convert_to_polars(table, dates=True).clone(),
            time=time,
            on=tuple(normalize_names(on)),
            max_gap=max_gap,
        )
        return EventHistory(replace(self._spec, time_covariates=covariates))

    @overload
    def fit_rate(
        self,
        covariates: Covariates = (),
        *,
        cycle: IntoCycles,
        shared: Covariates = (),
        ties: Ties = "breslow",
        risk_sets: RiskSets = "auto",
        strata: IntoStrata = None,
        time_scale: TimeScaleName = "calendar",
        frailty: Frailty = None,
        estimand: Estimand = "survivors",
        censoring_by: str | Sequence[str] | None = None,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
        variance: Variance = "auto",
        resolution: Span | None = None,
        by: None = None,
    ) -> RateFit: ...
    @overload
    def fit_rate(
        self,
        covariates: Covariates = (),
        *,
        cycle: IntoCycles,
        shared: Covariates = (),
        ties: Ties = "breslow",
        risk_sets: RiskSets = "auto",
        strata: IntoStrata = None,
        time_scale: TimeScaleName = "calendar",
        frailty: Frailty = None,
        estimand: Estimand = "survivors",
        censoring_by: str | Sequence[str] | None = None,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
        variance: Variance = "auto",
        resolution: Span | None = None,
        by: str | Sequence[str],
    ) -> GroupedFit[RateFit]: ...
    def fit_rate(
        self,
        covariates: Covariates = (),
        *,
        cycle: IntoCycles,
        shared: Covariates = (),
        ties: Ties = "breslow",
        risk_sets: RiskSets = "auto",
        strata: IntoStrata = None,
        time_scale: TimeScaleName = "calendar",
        frailty: Frailty = None,
        estimand: Estimand = "survivors",
        censoring_by: str | Sequence[str] | None = None,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
        variance: Variance = "auto",
        resolution: Span | None = None,
        by: str | Sequence[str] | None = None,
    ) -> Any:
        """Fit Su and Lin's rate model, exp(β'z) times a nonparametric periodic baseline.

        Parameters
        ----------
        covariates : str, Expr, basis or a list of them
            Terms with one coefficient per event type. Terms of time change within a row:
            `Holidays`, bases on the time column, and columns of `with_time_covariates`.
        cycle : Cycle, period, dict or None
            The cycle of the baseline, or a dict of cycles by event type. None gives a baseline in
            calendar time (Cai and Schaubel).
        shared : str, Expr, basis or a list of them
            Terms with one coefficient for all event types.
        ties : {"breslow", "efron"}, default "breslow"
            Approximation for events at the same time.
        risk_sets : {"auto", "calendar", "pooled"}, default "auto"
            "calendar" compares subjects at the same time. "pooled" compares them at the same gap
            of any cycle, which identifies covariates common to all subjects, such as weather.
            "auto" is "pooled" if the model has a cycle and a term of time, else "calendar".
        strata : str, Expr, EventNumber or a list of them, optional
            Exposure rows with equal values share risk sets and a baseline. All strata share the
            coefficients.
        time_scale : {"calendar", "since_entry", "since_event"}, default "calendar"
            The time of the risk sets and the baseline: as given, since the subject's first start,
            or since its last event. The last two need `cycle=None`.
        frailty : {"gamma"}, optional
            Multiply each subject's rate of each event type by an unobserved gamma variable of
            mean 1. The fit's `frailty` reports its variance, and `subject_effects` its posterior.
        estimand : {"survivors", "marginal"}, default "survivors"
            With terminal events, model the rate of the subjects who remain, or the mean count of
            all who entered (Ghosh and Lin). "marginal" needs `cycle=None`.
        censoring_by : str or list of str, optional
            For "marginal": columns of the exposure whose groups have their own censoring curves.
        cluster : str, Expr, list of two of them, or Spatial, optional
            Cluster identifier of each exposure row. Defaults to `id`, and may change within a
            subject. Two identifiers give two-way clusters.
        weights : str or Expr, optional
            Non-negative case weight of each exposure row.
        offset : str or Expr, optional
            Added to the log rate.
        variance : {"auto", "robust", "model", "jackknife"}, default "auto"
            Covariance estimator. "auto" is the leverage-corrected cluster sandwich, plus a term
            for shocks that are common to all subjects. The others are the plain sandwich, the
            inverse information, and the leave-one-cluster-out jackknife.
        resolution : str, float or timedelta, optional
            Store the baseline only at multiples of this gap, where it remains exact.
        by : str or list of str, optional
            Columns of the exposure. Each group is fitted separately.

        Returns
        -------
        RateFit or GroupedFit
            A `GroupedFit` if `by` is given.

        Raises
        ------
        DataError
            If a row is invalid, there are no events, or the history is from `counts`.
        FitError
            If terms are collinear, a coefficient is infinite, or the solver does not converge.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> history = cy.simulate(400, effects={"x": 0.5}).history()
        >>> history.fit_rate(["x"], cycle=1).coefficients()["estimate"].round(1).item()
        0.5
        """
        model_columns = _build_model_columns(covariates, shared, cluster, weights, offset)
        options = RateOptions(
            cycle=cycle,
            ties=ties,
            risk_sets=risk_sets,
            variance=variance,
            resolution=resolution,
            frailty=frailty,
            estimand=estimand,
        )
        options.validate_model(self._spec, model_columns.design)
        if censoring_names := tuple(normalize_names(censoring_by)):
            model_columns = replace(model_columns, passthrough_columns=censoring_names)
        stratification = Stratification.from_arguments(strata, time_scale)
        options.validate_estimand(self._spec, model_columns, stratification)
        if stratification:
            fit_strata = CompletingFitter(
                partial(
                    fit_stratified_rate,
                    model_columns=model_columns,
                    options=options,
                    stratification=stratification,
                )
            )
            if by is None:
                return StratifiedRateFit(fit_strata(self._spec))
            return GroupedFit(fit_history_groups(fit_strata, self._spec, by), StratifiedRateFit)
        fit = CompletingFitter(partial(fit_rate, model_columns=model_columns, options=options))
        if by is None:
            return RateFit(fit(self._spec))
        fit_batch = partial(fit_groups_in_batch, model_columns=model_columns, options=options)
        return GroupedFit(fit_history_groups(fit, self._spec, by, fit_batch), RateFit)

    @overload
    def fit_intensity(
        self,
        covariates: Covariates = (),
        *,
        baseline: BaselineKind = "power_law",
        shared: Covariates = (),
        origin: TimeBound | None = None,
        unit: Span | None = None,
        frailty: Frailty = None,
        repair: RepairKind | None = None,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
        variance: Variance = "auto",
        by: None = None,
    ) -> IntensityFit: ...
    @overload
    def fit_intensity(
        self,
        covariates: Covariates = (),
        *,
        baseline: BaselineKind = "power_law",
        shared: Covariates = (),
        origin: TimeBound | None = None,
        unit: Span | None = None,
        frailty: Frailty = None,
        repair: RepairKind | None = None,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
        variance: Variance = "auto",
        by: str | Sequence[str],
    ) -> GroupedFit[IntensityFit]: ...
    def fit_intensity(
        self,
        covariates: Covariates = (),
        *,
        baseline: BaselineKind = "power_law",
        shared: Covariates = (),
        origin: TimeBound | None = None,
        unit: Span | None = None,
        frailty: Frailty = None,
        repair: RepairKind | None = None,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
        variance: Variance = "auto",
        by: str | Sequence[str] | None = None,
    ) -> Any:
        """Fit a Poisson process by maximum likelihood: a baseline in age × seasons × exp(β'z).

        Parameters
        ----------
        covariates : str, Expr, basis or a list of them
            Terms with one coefficient per event type. A basis of the history's time column is a
            season.
        baseline : {"power_law", "log_linear", "constant"}, default "power_law"
            The rate as a function of age.
        shared : str, Expr, basis or a list of them
            Terms with one coefficient for all event types.
        origin : str or time value, optional
            The column or the time at which age is 0. Defaults to 0 for numeric times. Calendar
            times require it unless the baseline is constant.
        unit : str, float or timedelta, optional
            The unit of ages and rates. Defaults to one day, or 1 for numeric times.
        frailty : {"gamma"}, optional
            Multiply each subject's rate of each event type by an unobserved gamma variable of
            mean 1. The fit's `frailty` reports its variance, and `subject_effects` its posterior.
        repair : {"kijima1", "kijima2"}, optional
            Imperfect repair, with a fitted factor q. A repair multiplies by q the age gained since
            the previous one (type I), or the whole virtual age (type II). By default, q is 1.
        cluster : str, Expr, list of two of them, or Spatial, optional
            Cluster identifier of each exposure row. Defaults to `id`, and may change within a
            subject. Two identifiers give two-way clusters.
        weights : str or Expr, optional
            Non-negative case weight of each exposure row.
        offset : str or Expr, optional
            Added to the log rate.
        variance : {"auto", "robust", "model", "jackknife"}, default "auto"
            Covariance estimator. "auto" is the leverage-corrected cluster sandwich, plus a term
            for shocks that are common to all subjects. The others are the plain sandwich, the
            inverse information, and the leave-one-cluster-out jackknife.
        by : str or list of str, optional
            Columns of the exposure. Each group is fitted separately.

        Returns
        -------
        IntensityFit or GroupedFit
            A `GroupedFit` if `by` is given.

        Raises
        ------
        DataError
            If a row is invalid or there are no events.
        FitError
            If terms are collinear, a coefficient is infinite, or the solver does not converge.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(400, shape=2.0).history().fit_intensity()
        >>> fit.parameters().filter(role="shape")["estimate"].round(1).item()
        2.0
        """
        if repair is not None and frailty is not None:
            raise ArgumentError(
                "`repair` and `frailty` cannot be combined", "fit each, and use cy.compare"
            )
        model_columns = replace(
            _build_model_columns(covariates, shared, cluster, weights, offset), origin=origin
        )
        fit = CompletingFitter(
            partial(
                partial(fit_intensity, frailty=frailty)
                if repair is None
                else partial(fit_imperfect_repair, repair=repair),
                columns=model_columns,
                baseline=baseline,
                unit=unit,
                variance=variance,
            )
        )
        if by is None:
            return IntensityFit(fit(self._spec))
        return GroupedFit(fit_history_groups(fit, self._spec, by), IntensityFit)

    def risk_sets(
        self,
        covariates: Covariates = (),
        beta: IntoBeta = None,
        cycle: IntoCycle | None = None,
        *,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
    ) -> pl.LazyFrame:
        """Plan the risk-set sums at each event time, as group-bys and running sums.

        The plan starts from the spells that a fit would use. A history in memory is validated at
        once. A lazy one is read at `collect`, except for its levels and default knots.

        Parameters
        ----------
        covariates : str, Expr, basis or a list of them
            The terms that form the design vector z.
        beta : sequence of float, optional
            One coefficient per design column, for all event types or for each type in turn.
            Defaults to 0.
        cycle : Cycle or period, optional
            Pool the risk sets of all cycles by gap.
        weights : str or Expr, optional
            Non-negative case weight w of each exposure row. Rows with weight 0 are excluded.
        offset : str or Expr, optional
            A term of the linear predictor with coefficient 1.

        Returns
        -------
        LazyFrame
            `type` if there are event types; `time`, or `gap` with a cycle; `events` (Int64);
            with `weights`, `weighted_events` (Float64); `at_risk` (Int64); and, with
            r = w exp(β'z + offset), `s0` = Σ r (Float64), `s1` = Σ r z (List) and `s2` = Σ r z z'
            (List of List).

        Raises
        ------
        ArgumentError
            If `beta` has the wrong length.

        Examples
        --------
        >>> import polars as pl
        >>> rows = pl.DataFrame({"stop": [1, 2, 3], "failed": [True, False, True]})
        >>> history = rows.with_row_index("id").cyclic.intervals(id="id", start=0, event="failed")
        >>> history.risk_sets().collect()["at_risk"].to_list()
        [3, 1]
        """
        model_columns = ModelColumns(
            design=Design.from_covariates(covariates),
            weights=Variable.from_optional_source(weights),
            offset=Variable.from_optional_source(offset),
        )
        return build_risk_set_table(self._spec, model_columns, beta, cycle)

    def rate_table(
        self,
        by: str | Sequence[str] | None = None,
        *,
        per: Span | None = None,
        level: float = 0.95,
        variance: Variance = "auto",
    ) -> pl.DataFrame:
        """Tabulate crude rates with exact Poisson intervals.

        Parameters
        ----------
        by : str or list of str, optional
            Columns of the exposure whose levels form the rows.
        per : str, float or timedelta, optional
            The exposure that `rate` refers to, such as `"1y"`. Defaults to one day, or 1 for
            numeric times.
        level : float, default 0.95
            Confidence level of the intervals.
        variance : {"auto", "robust", "model", "jackknife"}, default "auto"
            Covariance estimator of the tests, as in `fit_intensity`. Only `"model"`, the Poisson
            variance, tests more than 100 levels; the others then leave the tests null.

        Returns
        -------
        DataFrame
            `type` if there are event types; the `by` columns; `events` (Int64); the Float64
            columns `exposure` (in days for calendar times), `rate`, `std_error`, `conf_low`,
            `conf_high` and `ratio`, relative to the first level; and the Wald test of that
            ratio in `method`, `statistic`, `df`, `p_value`, `denominator_df` and `variance`.

        Raises
        ------
        DataError
            If a row is invalid.

        Examples
        --------
        >>> import polars as pl
        >>> history = pl.DataFrame({"t": [2, 6, 7]}).cyclic.events(time="t", since=0, until=10)
        >>> history.rate_table(per=100).select("events", "exposure", "rate").row(0)
        (3, 10.0, 30.0)
        """
        validate_variance(variance)
        table = build_rate_table(self._spec, by, per, level)
        return replace_ratio_tests(table, self._spec, remove_type_column(self._spec, by), variance)

    def mean_cumulative(
        self,
        by: str | Sequence[str] | None = None,
        at: TimeBound | Iterable[TimeBound] | None = None,
        *,
        origin: TimeBound | None = None,
        level: float = 0.95,
    ) -> pl.DataFrame:
        """Estimate the mean number of events per subject up to each time, without a model.

        This is the Nelson-Aalen estimator with the robust errors of Lawless and Nadeau. If the
        history has `terminal`, it is the marginal mean of Ghosh and Lin, to which a subject adds
        no events after its terminal event.

        Parameters
        ----------
        by : str or sequence of str, optional
            Columns of the exposure. Each group gets its own curve.
        at : time value or iterable of them, optional
            The times to report; ages if `origin` is given. Defaults to every event time.
        origin : str or time value, optional
            The column or time from which ages are measured, such as the installation date.
            Without it, subjects are compared at the same calendar time.
        level : float, default 0.95
            The level of the pointwise intervals, which are formed on the log scale.

        Returns
        -------
        DataFrame
            `type` if there are event types; the `by` columns; `time` (the history's dtype, or a
            Duration for ages); `at_risk` and the cumulative `events` (Int64); and `estimate`,
            `std_error`, `conf_low` and `conf_high` (Float64). Estimates are null after a group's
            last observation, and errors are null for a group of one subject.

        Raises
        ------
        DataError
            If the history has invalid rows, no events, or only counts.
        LimitError
            If there are more than 1,000 groups.

        Examples
        --------
        >>> import polars as pl
        >>> log = pl.DataFrame({"pump": ["a", "a", "b"], "at": [2, 7, 3]})
        >>> pumps = pl.DataFrame({"pump": ["a", "b"], "start": 0, "stop": [10, 5]})
        >>> history = log.cyclic.events(id="pump", time="at", exposure=pumps)
        >>> history.mean_cumulative()["estimate"].to_list()
        [0.5, 1.0, 2.0]
        """
        return tabulate_mean_cumulative(self._spec, by, at, origin, level)

    def test_groups(
        self, by: str | Sequence[str], *, origin: TimeBound | None = None
    ) -> pl.DataFrame:
        """Test whether groups have the same `mean_cumulative`, with a robust pseudo-score test.

        Parameters
        ----------
        by : str or sequence of str
            The columns of the exposure that define the groups.
        origin : str or time value, optional
            As in `mean_cumulative`.

        Returns
        -------
        DataFrame
            One row per event type: `type` if there are types, `method` (String), the chi-squared
            `statistic` (Float64), `df` (Int64) and `p_value` (Float64). `method` is "pseudo_score",
            or "pooled_pseudo_score" if a group has fewer than 40 subjects: the variance then
            comes from residuals about the common curve. `denominator_df` is null and `variance`
            is "robust".

        Raises
        ------
        DataError
            If the history has invalid rows, no events, only counts, or only one group.
        LimitError
            If there are more than 50 groups.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> log = cy.simulate(100, effects={"x": 1.0})
        >>> exposure = log.exposure.with_columns(is_high=pl.col("x") > 0)
        >>> history = log.events.cyclic.events(id="id", time="time", exposure=exposure)
        >>> history.test_groups("is_high")["p_value"].item() < 0.01
        True
        """
        return run_group_test(self._spec, by, origin)

    def to_intervals(self) -> pl.LazyFrame:
        """Convert the history to (start, stop] rows that end at each event time.

        Returns
        -------
        LazyFrame
            The id; `type` if there are event types; `start` and `stop`; `event` (Int64), the number
            of events at `stop`; the `terminal` flag, if any; and the other columns of the exposure.
            Read them back with `intervals(count="event")`.

        Examples
        --------
        >>> import polars as pl
        >>> history = pl.DataFrame({"t": [2, 2, 7]}).cyclic.events(time="t", since=0, until=10)
        >>> history.to_intervals().collect().rows()
        [(0.0, 2.0, 2), (2.0, 7.0, 1), (7.0, 10.0, 0)]
        """
        return build_intervals(self._spec)

    def check(
        self,
        covariates: Covariates = (),
        *,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
    ) -> pl.DataFrame:
        """List every row that a fit with these arguments would reject, and likely feed faults.

        Parameters
        ----------
        covariates, cluster, weights, offset
            As in `fit_rate`.

        Returns
        -------
        DataFrame
            One row per problem: `table` (String), `row` (Int64, from 0), `id`, `problem`,
            `hint` and `severity` (String). A fit refuses an "error". A "warning" is a stretch
            without events in a busy log, or a period or subject that was loaded more than once.
            A problem of a whole column or period has a null `row`.

        Raises
        ------
        ArgumentError
            If an argument is not a column name, an expression or a basis.

        Examples
        --------
        >>> import polars as pl
        >>> history = pl.DataFrame({"t": [2, 16, 7]}).cyclic.events(time="t", since=0, until=10)
        >>> history.check()["row"].to_list()
        [1]
        """
        model_columns = _build_model_columns(covariates, (), cluster, weights, offset)
        return list_issues(self._spec, replace(model_columns, report_all_issues=True))

    def trend_test(self, *, failure_truncated: bool | None = None) -> pl.DataFrame:
        """Run the Laplace and MIL-HDBK-189C tests for a monotonic trend in the rate.

        Parameters
        ----------
        failure_truncated : bool, optional
            Whether a subject's observation was stopped by its last event. By default, it was if it
            ends at an event time.

        Returns
        -------
        DataFrame
            Two rows per event type: `type` if there are types, `method` (String), `statistic`
            (Float64), `df` (Int64), the two-sided `p_value` and the one-sided `p_increasing` and
            `p_decreasing` (Float64), and the number of `events` used (Int64).

        Raises
        ------
        DataError
            If a row is invalid, or the history is from `counts`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> tests = cy.simulate(100, shape=2.0).history().trend_test()
        >>> (tests["p_increasing"] < 0.001).to_list()
        [True, True]
        """
        return run_trend_tests(self._spec, failure_truncated=failure_truncated)

    def find_period(self, candidates: Iterable[IntoCycle]) -> pl.DataFrame:
        """Rank candidate cycles by their support, adjusting for exposure and a log-linear trend.

        Parameters
        ----------
        candidates : list of Cycle or period
            For example, `["1d", "1w", "1y"]`.

        Returns
        -------
        DataFrame
            One row per event type and candidate, best first: `type` if there are types, `cycle`
            (String), the best number of `harmonics` (Int64), `evidence` (Float64), which is the
            gain in BIC over no cycle, and a score test in `method`, `statistic`, `df`,
            `p_value`, `denominator_df` and `variance`.

        Raises
        ------
        DataError
            If a row is invalid, there are no events, or the history is from `counts`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> history = cy.simulate(200, cycle=7, season=lambda phase: 2 * phase).history()
        >>> history.find_period([5, 7, 11])["cycle"][0]
        '7'
        """
        return find_period(self._spec, candidates)

    def backtest(
        self,
        covariates: Covariates = (),
        *,
        cycle: IntoCycle,
        last: int = 3,
        origins: Origins | None = None,
        horizon: Span | Sequence[Span] | None = None,
        every: IntoCycle | None = None,
        by: str | Sequence[str] | None = None,
        score_by: str | Sequence[str] | None = None,
        model: Literal["rate", "intensity"] = "rate",
        method: Literal["forecast", "model"] = "forecast",
        drift: bool = False,
        detail: bool = False,
        level: float = 0.95,
        **options: Any,
    ) -> pl.DataFrame:
        """Refit at past origins, and score the forecasts beside two reference forecasts.

        The references are `no_season`, a constant rate with the same covariates, and `last_cycle`,
        the seasonal naive forecast. Time covariates take their actual values.

        Parameters
        ----------
        covariates : str, pl.Expr, Basis or a list of them
            As in `fit_rate` or `fit_intensity`.
        cycle : Cycle, str, float or timedelta
            The cycle of the rate model, of the default origins and of `last_cycle`.
        last : int, default 3
            Without `origins`, forecast each of this many latest cycles from its start.
        origins : time or list of times, optional
            The times at which forecasts start. Each fit uses only the data before its origin.
        horizon : str, float, timedelta or a list of them, optional
            How far to forecast; one cycle by default. A list gives scores for each length.
        every : str, float, timedelta or Cycle, optional
            The periods whose totals are scored: by default months of a year, days of a week,
            hours of a day, and otherwise twelfths of the cycle.
        by : str or list of str, optional
            Columns of the exposure. Each group is fitted and scored separately.
        score_by : str or list of str, optional
            Columns of the exposure. Each group is scored separately, from the same fit.
        model : {"rate", "intensity"}, default "rate"
            Whether to use `fit_rate` or `fit_intensity`.
        method, drift, level
            As in `predict`.
        detail : bool, default False
            Return every forecast and outcome instead of the scores.
        **options
            Other arguments of the fit.

        Returns
        -------
        DataFrame
            The columns of `by` and `score_by`, any `type`, `horizon` if it is a list (String),
            and `forecast` (String). Then `periods` (Int64), `bias`, `mse`, `deviance`,
            `interval_score`, `coverage`, `width` (Float64) and `fallbacks` (Int64), which counts
            the periods in which a new level or group needed a simpler fit. With `detail`, instead
            of the scores: `cycle`, `period` (times), `observed`, `estimate`, `pred_low`,
            `pred_high` (Float64), `forecast_origin` (a time), `step` (Int64) and `fallback`
            (Boolean).

        Raises
        ------
        ArgumentError
            If an origin is outside the observed span.
        DataError
            If the history holds counts, or without `origins` spans no more than one cycle.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> history = cy.simulate(100, cycle=1, cycles=4).history()
        >>> history.backtest(cycle=1, last=2).select("forecast", "periods").rows()
        [('model', 24), ('no_season', 24), ('last_cycle', 24)]
        """

        def fit_rate_to(spec: EventHistorySpec, terms: Covariates, **arguments: Any) -> Any:
            return EventHistory(spec).fit_rate(terms, cycle=cycle, **arguments)

        def fit_intensity_to(spec: EventHistorySpec, terms: Covariates, **arguments: Any) -> Any:
            return EventHistory(spec).fit_intensity(terms, **arguments)

        require_choice("model", model, ("rate", "intensity"))
        return backtest_history(
            self._spec,
            covariates,
            BacktestOptions(
                cycle=cycle,
                last=last,
                origins=origins,
                horizon=horizon,
                every=every,
                by=by,
                score_by=score_by,
                detail=detail,
                level=level,
            ),
            fit=fit_rate_to if model == "rate" else fit_intensity_to,
            fit_intensity=fit_intensity_to,
            fit_options=options,
            predict_options={"method": method, "drift": drift},
        )

    @property
    def plot(self) -> HistoryPlots:
        """Altair charts of the events. Requires the `plot` extra."""
        return HistoryPlots(self._spec)

    def __repr__(self) -> str:
        event_schema = self._spec.event_schema
        columns = f"id={event_schema.id!r}, time={event_schema.time!r}, type={event_schema.type!r}"
        return f"EventHistory({event_schema.input_format}, {columns})"


def _build_model_columns(
    covariates: Covariates,
    shared: Covariates,
    cluster: IntoCluster,
    weights: IntoColumn | None,
    offset: IntoColumn | None,
) -> ModelColumns:
    optional = Variable.from_optional_source
    design = Design.from_covariates(covariates, shared)
    for term in design.terms:
        if term.basis and term.basis.is_penalised:
            raise ArgumentError(
                f"{term.name} has a penalty, which only fit_glm supports",
                'give it fewer knots instead or, in fit_intensity, knots="aic"',
            )
    return ModelColumns(
        design=design,
        weights=optional(weights),
        offset=optional(offset),
        **parse_cluster(cluster),
    )
