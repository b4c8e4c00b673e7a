"""The public `EventFit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import polars as pl

from polars_cyclic._api.fit import Fit
from polars_cyclic._api.history_argument import HistoryLike, get_history_spec
from polars_cyclic._data.history_spec import Closed, TimeBound
from polars_cyclic._frames import FrameLike
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._time.cycle import IntoCycle
lazy from polars_cyclic._prediction.anomalies import control_false_discoveries, detect_anomalies
lazy from polars_cyclic._prediction.driver import Prediction, PredictOptions
lazy from polars_cyclic._prediction.methods import Method, get_states
lazy from polars_cyclic._prediction.subject_table import tabulate_subject_effects


@dataclass(frozen=True, eq=False, repr=False)
class EventFit(Fit):
    """A fitted model of an event history."""

    _model: FittedEventModel

    @overload
    def predict(
        self,
        frame: pl.LazyFrame,
        by: str | Sequence[str] | None = None,
        *,
        start: TimeBound | None = None,
        stop: TimeBound | None = None,
        closed: Closed | None = None,
        every: IntoCycle | None = None,
        method: Method = "forecast",
        history: HistoryLike | None = None,
        time_covariates: FrameLike = None,
        drift: bool = False,
        assume_survival: bool = False,
        total: bool = False,
        level: float = 0.95,
    ) -> pl.LazyFrame: ...

    @overload
    def predict(
        self,
        frame: FrameLike = None,
        by: str | Sequence[str] | None = None,
        *,
        start: TimeBound | None = None,
        stop: TimeBound | None = None,
        closed: Closed | None = None,
        every: IntoCycle | None = None,
        method: Method = "forecast",
        history: HistoryLike | None = None,
        time_covariates: FrameLike = None,
        drift: bool = False,
        assume_survival: bool = False,
        total: bool = False,
        level: float = 0.95,
    ) -> pl.DataFrame: ...

    def predict(
        self,
        frame: FrameLike = None,
        by: str | Sequence[str] | None = None,
        *,
        start: TimeBound | None = None,
        stop: TimeBound | None = None,
        closed: Closed | None = None,
        every: IntoCycle | None = None,
        method: Method = "forecast",
        history: HistoryLike | None = None,
        time_covariates: FrameLike = None,
        drift: bool = False,
        assume_survival: bool = False,
        total: bool = False,
        level: float = 0.95,
    ) -> Any:
        """Forecast the events in each row's window, for each event type.

        Parameters
        ----------
        frame : DataFrame or LazyFrame, optional
            Rows with the covariates, and the history's start and stop columns. A row whose id is
            in the fit gets that subject's effect. A model without covariates needs no frame.
        by : str or list of str, optional
            Columns to sum the rows by. `[]` gives one total for each event type.
        start, stop : column name or time, optional
            The window, in place of the history's columns.
        closed : {"left", "right", "both", "none"}, optional
            The ends that belong to the window. Defaults to the history's.
        every : Cycle or period, optional
            Split the windows into periods, such as `"1mo"`.
        method : {"forecast", "model"}, default "forecast"
            `"forecast"` is covariates × seasonal shape × current level × subject effect.
            `"model"` is the fitted mean function, for new subjects in an average past cycle.
        history : EventHistory, optional
            A newer log, which updates the level and the subject effects without refitting.
        time_covariates : DataFrame or LazyFrame, optional
            A table like the one given to `with_time_covariates`, which replaces it. It is needed
            beyond that table's end, and by a loaded model.
        drift : bool, default False
            Force a log-linear trend in the level, and continue it without damping.
        assume_survival : bool, default False
            For a history with `terminal`: take each window as exposure that is certain, as
            `"model"` always does. By default a subject may die or retire before it ends.
        total : bool, default False
            Also sum over the event types, with joint bounds.
        level : float, default 0.95
            Probability of both intervals.

        Returns
        -------
        DataFrame or LazyFrame
            Lazy for a LazyFrame. The columns of `frame`, or of `by`; `type`, if the history has
            types; `period` (the time dtype), with `every`; and, as Float64, `estimate`,
            `std_error`, `conf_low` and `conf_high`, which bound the mean, and `pred_low` and
            `pred_high`, which bound the count. `every` adds the same six for the running total,
            as `cumulative_*`. A forecast by row adds `subject_effect`, null for a new subject.

        Raises
        ------
        ArgumentError
            An argument is invalid, or the window is missing.
        DataError
            A row is invalid, the fit or the time covariates do not cover a window, or `history`
            has other columns, event types or levels than the fit.
        FitError
            `drift=True`, and the log is too short to show a trend.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> log = cy.simulate(200, effects={"coastal": 0.5})
        >>> fit = log.history().fit_rate(["coastal"], cycle=1.0)
        >>> fit.predict(log.exposure, by="coastal", start=4, stop=5, every=0.25).height
        8
        """
        options = PredictOptions(
            by=by,
            start=start,
            stop=stop,
            closed=closed,
            every=every,
            method=method,
            history=None if history is None else get_history_spec(history),
            drift=drift,
            assume_survival=assume_survival,
            total=total,
            level=level,
        )
        model = self._model.bind_time_covariates(time_covariates)
        return Prediction.from_frame(model, frame, options).compute_result()

    def frailty(self, *, level: float = 0.95) -> pl.DataFrame:
        """Return the variance of the gamma frailty, and the test that it is 0.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level of the profile-likelihood interval.

        Returns
        -------
        DataFrame
            `type`, if the history has types; and, as Float64, the variance's `estimate`,
            `std_error` (null at an estimate of 0), `conf_low` and `conf_high`, and the
            likelihood-ratio `statistic` with its `p_value`, which allows for the boundary.

        Raises
        ------
        ArgumentError
            If the model was fitted without `frailty`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(400, frailty=0.5).history().fit_rate(cycle=1, frailty="gamma")
        >>> low, high = fit.frailty().select("conf_low", "conf_high").row(0)
        >>> low < 0.5 < high
        True
        """
        return self._model.tabulate_frailty(level=level)

    def subject_effects(
        self, *, history: HistoryLike | None = None, level: float = 0.95
    ) -> pl.DataFrame:
        """Return each subject's current multiple of the rate that its covariates give it.

        Parameters
        ----------
        history : EventHistory, optional
            A newer log to update the effects from. A loaded model needs one, unless it was saved
            with `include_subjects=True`.
        level : float, default 0.95
            Probability of the posterior interval.

        Returns
        -------
        DataFrame
            The id column; `type`, if the history has types; and, as Float64, the `observed` and
            `expected` events and the multiplier's `estimate`, `std_error`, `conf_low` and
            `conf_high`.

        Raises
        ------
        DataError
            The history has no `id`, or a loaded model has no subjects.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(100, frailty=0.5).history().fit_rate(cycle=1.0)
        >>> fit.subject_effects().columns
        ['id', 'observed', 'expected', 'estimate', 'std_error', 'conf_low', 'conf_high']
        """
        model = self._model
        model.reject_marginal("subject_effects")
        states = get_states(model, None if history is None else get_history_spec(history))
        count = 0 if model.frailty is None else 1 + len(model.get_row_design().column_names)
        return tabulate_subject_effects(
            states, model.event_schema.id, model.event_types, level, count
        )

    def detect_anomalies(
        self,
        history: HistoryLike,
        every: IntoCycle | None = "1d",
        by: str | Sequence[str] | None = None,
        *,
        fdr: float = 0.05,
        level: float = 0.95,
    ) -> pl.DataFrame:
        """Test each period of a log for too many or too few events.

        The counts are compared with the forecast from the fit's own history, less its outbreaks
        and outages. The new log does not move that forecast.

        Parameters
        ----------
        history : EventHistory
            The log to test, described as the fitted one was.
        every : Cycle or period or None, default "1d"
            The periods. None tests each group's whole exposure.
        by : str or list of str, optional
            Columns of the exposure, such as the id, to test separately. By default, the total.
        fdr : float, default 0.05
            The expected share of false alarms among the rows that are flagged.
        level : float, default 0.95
            Probability of the prediction interval.

        Returns
        -------
        DataFrame
            The `by` columns; `type`, if the history has types; `period` (the time dtype); as
            Float64, `observed`, `estimate`, `pred_low`, `pred_high`, the two-sided `p_value` and
            Benjamini and Hochberg's `q_value`; and `is_anomaly` (Boolean).

        Raises
        ------
        ArgumentError
            An argument is invalid.
        DataError
            `history` is invalid, or has other columns, event types or levels than the fit.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> log = cy.simulate(100)
        >>> fit = log.history().fit_rate(cycle=1.0)
        >>> burst = pl.DataFrame({"id": range(100), "time": 4.6})
        >>> new = cy.Cyclic(burst).events(
        ...     id="id", time="time", exposure=log.exposure, start=4.5, stop=4.75
        ... )
        >>> fit.detect_anomalies(new, every=0.25)["is_anomaly"].to_list()
        [True]
        """
        table = detect_anomalies(self._model, get_history_spec(history), every, by, level)
        return control_false_discoveries(table, fdr)

    def cycles(self) -> pl.DataFrame:
        """Compare the events of each past cycle with those that the model expects.

        Returns
        -------
        DataFrame
            `type`, if the history has types; `cycle`, its start in the time dtype; and, as
            Float64, `observed`, `expected` and their `ratio`.

        Raises
        ------
        DataError
            The source has changed since the fit.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> cy.simulate(100).history().fit_rate(cycle=1.0).cycles()["cycle"].to_list()
        [0.0, 1.0, 2.0, 3.0]
        """
        return self._model.tabulate_cycles()

    def observed(self, bins: int = 24) -> pl.DataFrame:
        """Return the events and the exposure in each part of each past cycle.

        A subject's exposure is multiplied by its fitted covariate effect, so that events over
        exposure is a crude rate at covariates of 0: per day on a calendar.

        Parameters
        ----------
        bins : int, default 24
            The number of equal parts of a cycle.

        Returns
        -------
        DataFrame
            `type`, if the history has types; `cycle`, its start in the time dtype; and, as
            Float64, `phase_from`, `phase_to`, `events` and `exposure`.

        Raises
        ------
        FitError
            The fit has no cycle.
        CyclicError
            The model was loaded, or its source has changed.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> cy.simulate(100).history().fit_rate(cycle=1.0).observed(bins=4).height
        16
        """
        return self._model.tabulate_observed(bins)
