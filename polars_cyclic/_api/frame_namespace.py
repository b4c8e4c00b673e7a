"""`.cyclic` on frames. Its lazy imports keep NumPy and SciPy out of `import polars_cyclic`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, overload

import polars as pl

from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._frames import (
    FrameLike,
    IntoColumn,
    collect_if_eager,
    convert_to_polars,
)
lazy from polars_cyclic._api.backtest import backtest_glm
lazy from polars_cyclic._api.completion import CompletingFitter
lazy from polars_cyclic._api.event_history import EventHistory
lazy from polars_cyclic._api.glm_fit import GLMFit
lazy from polars_cyclic._api.grouped import GroupedFit
lazy from polars_cyclic._data.clustering import IntoCluster
lazy from polars_cyclic._data.glm_plan import bind_date_bases
lazy from polars_cyclic._data.history_spec import (
    CLOSURES,
    Closed,
    EventHistorySpec,
    EventSchema,
    TimeBound,
)
lazy from polars_cyclic._data.model_columns import FamilyName
lazy from polars_cyclic._design.basis import Basis
lazy from polars_cyclic._design.design import Covariates
lazy from polars_cyclic._design.expressions import add_basis_columns, fold_frame
lazy from polars_cyclic._design.variable import Variable
lazy from polars_cyclic._inference.covariance import Variance
lazy from polars_cyclic._models.fitted_groups import fit_frame_groups
lazy from polars_cyclic._models.glm.estimate import build_glm_columns, fit_glm
lazy from polars_cyclic._models.glm.fitted_model import FittedGLM
lazy from polars_cyclic._prediction.backtest.driver import BacktestOptions
lazy from polars_cyclic._prediction.backtest.windows import Origins, Span
lazy from polars_cyclic._time.cycle import IntoCycle


class Cyclic[Frame: (pl.DataFrame, pl.LazyFrame)]:
    """The `.cyclic` namespace of a frame. Type checkers see `cy.Cyclic(frame)`, not `frame.cyclic`.

    Parameters
    ----------
    frame : DataFrame, LazyFrame, pandas DataFrame, or PyArrow table or dataset
    """

    @overload
    def __init__(self: Cyclic[pl.LazyFrame], frame: pl.LazyFrame) -> None: ...
    @overload
    def __init__(self: Cyclic[pl.DataFrame], frame: pl.DataFrame) -> None: ...
    @overload
    def __init__(self: Cyclic[Any], frame: FrameLike) -> None: ...
    def __init__(self, frame: FrameLike) -> None:
        self._frame = convert_to_polars(frame)

    def fold(
        self, time: str, cycle: IntoCycle, *, closed: Literal["left", "right"] | None = None
    ) -> Frame:
        """Locate each time within its cycle.

        Parameters
        ----------
        time : str
            The time column.
        cycle : Cycle or period
            For example, `"1y"` or `24`.
        closed : {"left", "right"}, optional
            Whether a time on a renewal starts the next cycle ("left", the default for dates and
            datetimes) or ends the previous one ("right", the default for numbers and durations).

        Returns
        -------
        DataFrame or LazyFrame
            The frame with `cycle` (the renewal time), `gap` (the time since then; Duration for
            calendar times) and `phase` (Float64, from 0 to 1).

        Raises
        ------
        ArgumentError
            If `cycle` does not apply to the dtype of `time`.

        Examples
        --------
        >>> import polars as pl
        >>> pl.DataFrame({"hour": [30.0]}).cyclic.fold("hour", 24).row(0)
        (30.0, 24.0, 6.0, 0.25)
        """
        result: Frame = collect_if_eager(fold_frame(self._frame, time, cycle, closed), self._frame)
        return result

    def with_basis(self, *terms: Basis) -> Frame:
        """Add the columns of bases, computed by native expressions.

        Parameters
        ----------
        *terms : basis
            For example, `cy.Cosinor("time", "1y")`. A spline without listed knots learns them from
            the frame.

        Returns
        -------
        DataFrame or LazyFrame
            The frame with the Float64 columns of each term.

        Raises
        ------
        DataError
            If a term's column is missing or has an unsupported dtype.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> pl.DataFrame({"hour": [6]}).cyclic.with_basis(cy.Cosinor("hour", 24)).columns
        ['hour', 'hour_cosinor_24_cos1', 'hour_cosinor_24_sin1']
        """
        result: Frame = collect_if_eager(add_basis_columns(self._frame, terms), self._frame)
        return result

    def events(
        self,
        *,
        time: str,
        id: str | None = None,
        type: str | None = None,
        count: IntoColumn | None = None,
        exposure: FrameLike = None,
        start: TimeBound = "start",
        stop: TimeBound = "stop",
        since: TimeBound | None = None,
        until: TimeBound | None = None,
        closed: Closed | None = None,
        outside: Literal["error", "drop"] = "error",
        terminal: IntoColumn | None = None,
    ) -> EventHistory:
        """Create a history from a log with one row per event.

        Parameters
        ----------
        time : str
            The column of event times.
        id : str, optional
            The subject column of the log and of `exposure`. Omit it for a single system.
        type : str, optional
            The column of event types. If `exposure` has it too, each row applies to that type only.
        count : str or Expr, optional
            The number of events that each row stands for.
        exposure : frame, optional
            The observation windows and covariates of all subjects, including those without events.
            Several rows for a subject leave gaps or change covariates. Omit it for a single system.
        start, stop : str or time value
            Columns of `exposure`, or times that apply to every row.
        since, until : time value, optional
            The span of the log. They clip every window, replace null bounds, and confirm a long
            stretch without events at that end.
        closed : {"left", "right", "both"}, optional
            The bounds that a window includes. Defaults to "right" for numbers, "both" for dates and
            "left" for datetimes.
        outside : {"error", "drop"}, default "error"
            Whether an event outside all windows is an error, or is dropped and counted.
        terminal : str or Expr, optional
            A flag of `exposure`: true if the row's `stop` is a terminal event, such as a death.

        Returns
        -------
        EventHistory
            Its methods validate the rows.

        Raises
        ------
        ArgumentError
            If `id` is given without `exposure`.

        Examples
        --------
        >>> import polars as pl
        >>> log = pl.DataFrame({"pump": ["a", "a"], "at": [2, 7]})
        >>> pumps = pl.DataFrame({"pump": ["a", "b"], "start": [0, 5], "stop": [10, 10]})
        >>> history = log.cyclic.events(id="pump", time="at", exposure=pumps)
        >>> history.rate_table().select("events", "exposure").row(0)
        (2, 15.0)
        """
        require_choice("closed", closed, CLOSURES)
        require_choice("outside", outside, ("error", "drop"))
        if exposure is None and id is not None:
            raise ArgumentError(
                "`id` needs `exposure`: a log cannot show the subjects that had no event",
                "give a frame with a row for every subject that was observed",
            )
        is_single_system = exposure is None
        start_bound, stop_bound = (
            (since if is_single_system and start == "start" else start),
            (until if is_single_system and stop == "stop" else stop),
        )
        event_schema = EventSchema(
            input_format="events",
            id=id,
            time=time,
            type=type,
            start=start_bound,
            stop=stop_bound,
            closed=closed,
        )
        return EventHistory(
            EventHistorySpec(
                event_schema=event_schema,
                events=self._frame.clone(),
                exposure=None if is_single_system else convert_to_polars(exposure).clone(),
                count=Variable.from_optional_source(count),
                since=since,
                until=until,
                outside=outside,
                terminal=Variable.from_optional_source(terminal),
            )
        )

    def intervals(
        self,
        *,
        event: IntoColumn | None = None,
        count: IntoColumn | None = None,
        id: str | None = None,
        start: TimeBound = "start",
        stop: str = "stop",
        type: str | None = None,
        since: TimeBound | None = None,
        until: TimeBound | None = None,
        closed: Literal["right", "both"] | None = None,
        outside: Literal["error", "drop"] = "error",
        terminal: IntoColumn | None = None,
    ) -> EventHistory:
        """Create a history from (start, stop] rows, as in R's `Surv(start, stop, event)`.

        Parameters
        ----------
        event : str or Expr, optional
            The outcome at `stop`: a 0/1 or Boolean flag, or the text label of an event type (null
            for none). For status codes, pass a comparison such as `pl.col("status") == 2`.
        count : str or Expr, optional
            The number of events at `stop`, in place of `event`.
        id : str, optional
            The subject column. Omit it for a single system.
        start : str or time value
            The start column, or a time that applies to every row.
        stop : str
            The stop column.
        type : str, optional
            A column of event types. Each row then applies to its type only.
        since, until, outside
            As in `events`.
        closed : {"right", "both"}, optional
            "both" is for rows that run from their first to their last day. The default is "right",
            but it refuses rows that look like those.
        terminal : str or Expr, optional
            A flag that is true if `stop` is a terminal event, such as a death.

        Returns
        -------
        EventHistory
            Its methods validate the rows.

        Raises
        ------
        ArgumentError
            Unless exactly one of `event` and `count` is given.

        Examples
        --------
        >>> import polars as pl
        >>> rows = pl.DataFrame({"start": [0, 4], "stop": [4, 10], "failed": [True, False]})
        >>> rows.cyclic.intervals(event="failed").rate_table()["rate"].item()
        0.1
        """
        require_choice("closed", closed, (None, "right", "both"))
        if (event is None) == (count is None):
            raise ArgumentError(
                "intervals() needs exactly one of `event` and `count`",
                "`event` is a flag or a label, and `count` is a number of events",
            )
        return self._build_interval_history(
            EventSchema(
                input_format="intervals",
                id=id,
                time=stop,
                type=type,
                start=start,
                stop=stop,
                closed=closed,
            ),
            since=since,
            until=until,
            outside=outside,
            count=Variable.from_optional_source(count if event is None else event),
            count_is_flag=event is not None,
            terminal=Variable.from_optional_source(terminal),
        )

    def counts(
        self,
        *,
        count: IntoColumn,
        id: str | None = None,
        start: TimeBound = "start",
        stop: str = "stop",
        type: str | None = None,
        since: TimeBound | None = None,
        until: TimeBound | None = None,
        closed: Closed | None = None,
        outside: Literal["error", "drop"] = "error",
    ) -> EventHistory:
        """Create a history from counts of events at unknown times in (start, stop].

        Parameters
        ----------
        count : str or Expr
            The number of events in each row's window.
        id, start, stop, type, since, until, outside
            As in `intervals`.
        closed : {"left", "right", "both", "none"}, optional
            The bounds that a window includes: "both" for rows from the first to the last day of
            a month. The default is "right", but it refuses rows that look like those.

        Returns
        -------
        EventHistory
            A history for `fit_intensity`. Its methods validate the rows.

        Raises
        ------
        ArgumentError
            If `count` is not a column name or an expression.

        Examples
        --------
        >>> import polars as pl
        >>> rows = pl.DataFrame({"start": [0, 4], "stop": [4, 10], "cracks": [2, 3]})
        >>> rows.cyclic.counts(count="cracks").rate_table()["rate"].item()
        0.5
        """
        require_choice("closed", closed, CLOSURES)
        return self._build_interval_history(
            EventSchema(
                input_format="counts",
                id=id,
                time=stop,
                type=type,
                start=start,
                stop=stop,
                closed=closed,
            ),
            since=since,
            until=until,
            outside=outside,
            count=Variable.from_source(count),
        )

    def _build_interval_history(self, event_schema: EventSchema, **fields: Any) -> EventHistory:
        require_choice("outside", fields["outside"], ("error", "drop"))
        return EventHistory(
            EventHistorySpec(
                event_schema=replace(event_schema, closed=event_schema.closed or "right"),
                events=self._frame.clone(),
                has_default_closure=event_schema.closed is None,
                **fields,
            )
        )

    @overload
    def fit_glm(
        self,
        response: IntoColumn,
        covariates: Covariates = (),
        *,
        family: FamilyName = "binomial",
        trials: IntoColumn | None = None,
        strata: IntoColumn | None = None,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
        penalty: Literal["firth"] | None = None,
        variance: Variance = "auto",
        by: None = None,
    ) -> GLMFit: ...
    @overload
    def fit_glm(
        self,
        response: IntoColumn,
        covariates: Covariates = (),
        *,
        family: FamilyName = "binomial",
        trials: IntoColumn | None = None,
        strata: IntoColumn | None = None,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
        penalty: Literal["firth"] | None = None,
        variance: Variance = "auto",
        by: str | Sequence[str],
    ) -> GroupedFit[GLMFit]: ...
    def fit_glm(
        self,
        response: IntoColumn,
        covariates: Covariates = (),
        *,
        family: FamilyName = "binomial",
        trials: IntoColumn | None = None,
        strata: IntoColumn | None = None,
        cluster: IntoCluster = None,
        weights: IntoColumn | None = None,
        offset: IntoColumn | None = None,
        penalty: Literal["firth"] | None = None,
        variance: Variance = "auto",
        by: str | Sequence[str] | None = None,
    ) -> Any:
        """Fit a generalised linear model with covariates and periodic terms.

        Parameters
        ----------
        response : str or Expr
            0/1, Boolean or, with `trials`, counts for "binomial"; counts for "poisson" and
            "negative_binomial"; non-negative numbers for "quasipoisson"; any for "gaussian".
        covariates : str, Expr, basis or a list of them
            The terms. An intercept is added.
        family : {"binomial", "poisson", "quasipoisson", "negative_binomial", "gaussian"}
            Defaults to "binomial". The link is logit for "binomial", identity for "gaussian", and
            otherwise log.
        trials : str or Expr, optional
            The number of binomial trials in each row.
        strata : str or Expr, optional
            Matched sets, each with its own level. The conditional Poisson likelihood eliminates
            the levels and the intercept, so there is no limit on their number.
        cluster : str, Expr, a list of two, or Spatial, optional
            Identifies rows that may be correlated. Two columns give two-way clusters, of which
            prediction intervals and cross-validation use the first.
        weights : str or Expr, optional
            Non-negative frequency weight of each row.
        offset : str or Expr, optional
            Added to the linear predictor, for example the logarithm of exposure.
        penalty : {"firth"}, optional
            Firth's bias correction, for the binomial and Poisson families. It gives finite
            estimates under separation.
        variance : {"auto", "robust", "model", "jackknife"}, default "auto"
            Covariance estimator. "auto" is the leverage-corrected cluster sandwich, or without
            `cluster` the model's covariance, plus a term for shocks over time. The others are the
            plain sandwich, the inverse information, and the leave-one-cluster-out jackknife.
        by : str or list of str, optional
            Columns whose groups are fitted separately.

        Returns
        -------
        GLMFit or GroupedFit
            A `GroupedFit` if `by` is given.

        Raises
        ------
        DataError
            If a row has a null value, or a response outside the family's range; or if
            overdispersed counts by week or month number are neither in time order nor clustered.
        FitError
            If terms are collinear, a coefficient is infinite, or the solver does not converge.

        Examples
        --------
        >>> import polars as pl
        >>> rows = pl.DataFrame({"calls": [1, 3, 5, 7], "open": [False, False, True, True]})
        >>> fit = rows.cyclic.fit_glm("calls", ["open"], family="poisson")
        >>> fit.coefficients()["ratio"].round(6).to_list()
        [2.0, 3.0]
        """
        columns = build_glm_columns(
            response,
            bind_date_bases(covariates, self._frame),
            family=family,
            trials=trials,
            strata=strata,
            cluster=cluster,
            weights=weights,
            offset=offset,
            penalty=penalty,
        )

        def fit_frame(frame: pl.DataFrame | pl.LazyFrame) -> FittedGLM:
            return fit_glm(frame, columns, variance)

        fit = CompletingFitter(fit_frame)
        if by is None:
            return GLMFit(fit(self._frame.clone()))
        return GroupedFit(fit_frame_groups(fit, self._frame, by), GLMFit)

    def backtest(
        self,
        response: IntoColumn,
        covariates: Covariates = (),
        *,
        cycle: IntoCycle,
        time: str | None = None,
        last: int = 3,
        origins: Origins | None = None,
        horizon: Span | Sequence[Span] | None = None,
        every: IntoCycle | None = None,
        by: str | Sequence[str] | None = None,
        score_by: str | Sequence[str] | None = None,
        detail: bool = False,
        level: float = 0.95,
        **options: Any,
    ) -> pl.DataFrame:
        """Run `fit_glm` at past origins, and score its forecasts beside two reference forecasts.

        The references are `no_season`, the model without its periodic terms, and `last_cycle`,
        the seasonal naive forecast. Covariates take their actual values.

        Parameters
        ----------
        response, covariates
            As in `fit_glm`.
        cycle : Cycle, str, float or timedelta
            The cycle of the default origins and of `last_cycle`.
        time : str, optional
            The time column. By default, the one that the periodic terms share.
        last, origins, horizon, every, by, score_by, detail, level
            As in `EventHistory.backtest`.
        **options
            Other arguments of `fit_glm`, except `weights`.

        Returns
        -------
        DataFrame
            The columns of `EventHistory.backtest`, for the sum of the response in each period.
            For a Gaussian response, `deviance` and the interval of `last_cycle` are null.

        Raises
        ------
        ArgumentError
            If `time` is needed, `weights` is given, or an origin is outside the data.
        DataError
            If a row is invalid, or without `origins` the data span no more than one cycle.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"t": range(1, 49), "y": [2, 5, 9, 12, 8, 3] * 8})
        >>> scores = rows.cyclic.backtest("y", [cy.Cosinor("t", 6)], cycle=6, family="poisson")
        >>> scores.select("forecast", pl.col("mse").round()).rows()
        [('model', 0.0), ('no_season', 12.0), ('last_cycle', 0.0)]
        """
        backtest_options = BacktestOptions(
            cycle=cycle,
            last=last,
            origins=origins,
            horizon=horizon,
            every=every,
            by=by,
            score_by=score_by,
            detail=detail,
            level=level,
        )
        return backtest_glm(
            self._frame,
            response,
            bind_date_bases(covariates, self._frame),
            backtest_options,
            time=time,
            fit=lambda rows, terms, **arguments: Cyclic(rows).fit_glm(response, terms, **arguments),
            fit_options=options,
        )


pl.api.register_lazyframe_namespace("cyclic")(Cyclic)
pl.api.register_dataframe_namespace("cyclic")(Cyclic)
