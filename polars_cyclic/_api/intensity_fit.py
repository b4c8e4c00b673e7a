"""The public `IntensityFit`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, overload

import polars as pl

from polars_cyclic._api.event_fit import EventFit
from polars_cyclic._data.history_spec import Closed, TimeBound
from polars_cyclic._frames import FrameLike
from polars_cyclic._models.intensity.baseline_parameters import BaselineForm
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel, RateTimes
from polars_cyclic._models.periodic_curves import SeasonTerm


@dataclass(frozen=True, eq=False, repr=False)
class IntensityFit(EventFit):
    """A Poisson process whose rate is a baseline in age, times terms of time, times covariates.

    Where the history has event types, each result starts with a `type` column.
    """

    _model: FittedIntensityModel

    def parameters(self, form: BaselineForm | None = None, *, level: float = 0.95) -> pl.DataFrame:
        """Return the baseline's parameters.

        They apply at covariates of 0, with each periodic term at its mean on the log scale. Ages
        and rates are in the fit's `unit`.

        Parameters
        ----------
        form : {"duane", "crow_amsaa", "constant", "log_linear"}, optional
            The parameterisation. A power law has `b * age**alpha` expected events by an age in
            the `"duane"` form (the default), and `(age / alpha)**beta` in the `"crow_amsaa"`
            form. A log-linear rate is `exp(alpha + beta * age)`. With `repair`, a last row has `q`.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame
            `term` and `role` (String), then `estimate`, `std_error`, `conf_low` and `conf_high`
            (Float64; null if the parameter is not estimable).

        Raises
        ------
        ArgumentError
            If `form` does not apply to the baseline, or `level` is not between 0 and 1.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(200, rate=5.0, shape=2.0).history().fit_intensity()
        >>> shape = fit.parameters().row(0, named=True)
        >>> shape["role"], round(shape["estimate"], 1)
        ('shape', 2.0)
        """
        return self._model.tabulate_parameters(form, level=level)

    def covariance(self, *, joint: bool = False, form: BaselineForm | None = None) -> pl.DataFrame:
        """Return the covariance matrix of the coefficients, optionally with the baseline's.

        Parameters
        ----------
        joint : bool, default False
            Put the rows of `parameters()` before those of `coefficients()`.
        form : str, optional
            As in `parameters`. It implies `joint=True`.

        Returns
        -------
        pl.DataFrame
            `term` (String), and one Float64 column for each row, in the same order.

        Raises
        ------
        ArgumentError
            If `form` does not apply to the baseline.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, effects={"x": 0.5}).history().fit_intensity("x")
        >>> fit.covariance(form="crow_amsaa").columns
        ['term', 'alpha', 'beta', 'x']
        """
        return self._model.tabulate_covariance(joint=joint, form=form)

    @overload
    def rate(
        self,
        frame: pl.LazyFrame,
        at: RateTimes | None = None,
        *,
        time_covariates: FrameLike = None,
        level: float = 0.95,
    ) -> pl.LazyFrame: ...

    @overload
    def rate(
        self,
        frame: FrameLike = None,
        at: RateTimes | None = None,
        *,
        time_covariates: FrameLike = None,
        level: float = 0.95,
    ) -> pl.DataFrame: ...

    def rate(
        self,
        frame: FrameLike = None,
        at: RateTimes | None = None,
        *,
        time_covariates: FrameLike = None,
        level: float = 0.95,
    ) -> Any:
        """Return the fitted events per `unit` at given times. On dates, it is the day's mean.

        Parameters
        ----------
        frame : DataFrame, LazyFrame, pandas or PyArrow table, optional
            Rows with the covariates, the origin and the time covariates' keys. A model that has
            none of these needs no frame.
        at : str, time or sequence of times, optional
            A column or one time; by default the history's time column. A sequence repeats each
            row for each time.
        time_covariates : DataFrame, LazyFrame, pandas or PyArrow table, optional
            As in `predict`.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame or pl.LazyFrame
            The frame's columns, then `estimate`, `std_error`, `conf_low` and `conf_high`
            (Float64), with one row per input row, time and event type. Lazy for a LazyFrame.

        Raises
        ------
        ArgumentError
            If `at` is omitted and the frame has no time column.
        DataError
            If a value is null, a time precedes its origin or is age 0 under a power law, or the
            time covariates do not cover a time.

        Examples
        --------
        >>> import polars as pl
        >>> log = pl.DataFrame({"t": [1.0, 4.0, 6.0, 9.0]})
        >>> fit = log.cyclic.events(time="t", stop=10).fit_intensity(baseline="constant")
        >>> fit.rate(at=[2.0, 12.0])["estimate"].round(6).to_list()
        [0.4, 0.4]
        """
        model = self._model.bind_time_covariates(time_covariates)
        return model.predict_rate(frame, at, level=level)

    def curve(
        self,
        term: SeasonTerm = None,
        *,
        points: int = 101,
        at: Iterable[Any] | None = None,
        reference: Any = None,
        level: float = 0.95,
    ) -> pl.DataFrame:
        """Return a periodic term over one cycle, as a multiple of its geometric mean.

        For an `RCS` term, the result is the rate ratio against `reference`, and the term's column
        replaces `gap`, `phase` and `when`.

        Parameters
        ----------
        term : str or Basis, optional
            The periodic or `RCS` term, its name or its column. Required if there are several.
        points : int, default 101
            The number of evenly spaced gaps.
        at : iterable of float or timedelta, optional
            The gaps to evaluate, in place of `points`.
            For an `RCS` term, `at` takes values of its column, and the default grid runs between
            its outer knots.
        reference : float, date, datetime or timedelta, optional
            For an `RCS` term, the value whose rate ratio is 1. Defaults to the median knot.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame
            The term's `by` column if any (String), `gap` (Float64 or Duration), `phase`
            (Float64), `when` (String), then `estimate`, `std_error`, `conf_low` and `conf_high`
            (Float64).

        Raises
        ------
        ArgumentError
            If `term` does not identify exactly one periodic term.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60).history().fit_intensity(cy.Cosinor("time", 1.0))
        >>> fit.curve(at=[0.25, 0.5])["phase"].to_list()
        [0.25, 0.5]
        """
        return self._model.estimate_curve(
            term, points=points, at=at, reference=reference, level=level
        )

    def peak_differences(self, term: SeasonTerm = None, *, level: float = 0.95) -> pl.DataFrame:
        """Compare each group's peak time, trough time and amplitude with the first group's.

        Parameters
        ----------
        term : str or Basis, optional
            A periodic term with `by=`, its name or its column. Required if there are several.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame
            The `by` column, `reference` and `quantity` (String); `estimate`, `std_error`,
            `conf_low` and `conf_high` (Float64); and the `unit` of times (String). A positive time
            is later, by at most half a cycle. Amplitudes are on the link scale.

        Raises
        ------
        ArgumentError
            If `term` does not identify one periodic term with `by=`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> history = cy.simulate(60, effects={"arm": 0.0}).history()
        >>> fit = history.fit_intensity(cy.Cosinor("time", 1.0, by="arm"))
        >>> fit.peak_differences()["quantity"].to_list()
        ['peak', 'trough', 'amplitude']
        """
        return self._model.estimate_peak_differences(term, level=level)

    def peaks(self, term: SeasonTerm = None, *, level: float = 0.95) -> pl.DataFrame:
        """Return the phases of a periodic term's peak and trough, and its amplitude in log rate.

        Parameters
        ----------
        term : str or Basis, optional
            As in `curve`.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame
            The term's `by` column if any and `quantity` (String); `estimate`, `std_error`,
            `conf_low` and `conf_high` (Float64), whose `unit` (String) is given for times. These
            also have `gap` (Float64 or Duration), and `when`, `when_low` and `when_high` (String).

        Raises
        ------
        ArgumentError
            If `term` does not identify exactly one periodic term.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60).history().fit_intensity(cy.Cosinor("time", 1.0))
        >>> fit.peaks()["quantity"].head(3).to_list()
        ['peak', 'trough', 'amplitude']
        """
        return self._model.estimate_peaks(term, level=level)

    def candidates(self) -> pl.DataFrame:
        """Return the knot counts that `knots="aic"` compared.

        Returns
        -------
        pl.DataFrame
            `term` (String), `knots` and the term's `parameters` (Int64), `aic` (Float64; null if
            the fit failed) and `chosen` (Boolean). Empty if no term has `knots="aic"`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60).history().fit_intensity(cy.PeriodicCS("time", 1.0, "aic"))
        >>> fit.candidates()["knots"].to_list()
        [3, 4, 5, 6, 7, 8, 9, 10]
        """
        return self._model.tabulate_candidates()

    def test_seasonality(
        self, *terms: SeasonTerm, method: Literal["score", "lrt", "wald"] | None = None
    ) -> pl.DataFrame:
        """Test that periodic terms are flat.

        Parameters
        ----------
        *terms : str or Basis
            The periodic terms; by default all.
        method : {"score", "lrt", "wald"}, optional
            The score and likelihood-ratio tests assume the Poisson variance. The default is
            `"score"` under `variance="model"`, and otherwise `"wald"`.

        Returns
        -------
        pl.DataFrame
            One row: `method` (String), `statistic` (Float64), `df` (Int64), `p_value` and
            `denominator_df` (Float64), and `variance` (String).

        Raises
        ------
        ArgumentError
            If the fit has no such periodic term.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> history = cy.simulate(60, season=lambda phase: 0.1 + phase).history()
        >>> fit = history.fit_intensity(cy.Cosinor("time", 1.0))
        >>> fit.test_seasonality()["p_value"].item() < 0.01
        True
        """
        return self._model.test_seasonality(*terms, method=method)

    def test_groups(self, term: SeasonTerm = None) -> pl.DataFrame:
        """Test that a periodic term with `by=` has the same shape in all groups, by Wald's test.

        Parameters
        ----------
        term : str or Basis, optional
            The periodic term; by default all that have `by=`.

        Returns
        -------
        pl.DataFrame
            One row, as in `test_seasonality`.

        Raises
        ------
        ArgumentError
            If no such term has `by=`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> history = cy.simulate(60, effects={"g": 0.4}).history()
        >>> history.fit_intensity(cy.Cosinor("time", 1.0, by="g")).test_groups()["df"].item()
        2
        """
        return self._model.test_groups(term)

    def test_ageing(self) -> pl.DataFrame:
        """Test that no event type's rate depends on age: a shape of 1, or a slope of 0.

        Returns
        -------
        pl.DataFrame
            One row, as in `test_seasonality`.

        Raises
        ------
        ArgumentError
            If the baseline is constant.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, shape=2.0).history().fit_intensity()
        >>> fit.test_ageing()["p_value"].item() < 0.01
        True
        """
        return self._model.test_ageing()

    def test_repair(self) -> pl.DataFrame:
        """Test for perfect repair (q = 0) and for minimal repair (q = 1), by likelihood ratios.

        Each ratio is divided by the variance of q over its model-based variance.

        Returns
        -------
        pl.DataFrame
            `hypothesis` (String: `"renewal"`, `"minimal_repair"`), and then the columns of
            `test_seasonality`.

        Raises
        ------
        ArgumentError
            If the fit has no `repair`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(30, shape=2.0).history().fit_intensity(repair="kijima1")
        >>> (fit.test_repair()["p_value"] < 0.01).to_list()
        [True, False]
        """
        return self._model.test_repair()

    def mtbf(self, *, level: float = 0.95) -> pl.DataFrame:
        """Return one system's current mean time between failures, with Crow's exact bounds.

        It is the reciprocal of the rate at the end of observation. The bounds assume a Poisson
        process, and are conservative unless the last failure ended the observation.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame
            One row, in the fit's `unit`: `age`, `estimate`, `conf_low` and `conf_high` (Float64).

        Raises
        ------
        ArgumentError
            Unless the fit is a power law without terms, for one system observed from age 0.

        Examples
        --------
        >>> import polars as pl
        >>> log = pl.DataFrame({"t": [1.0, 4.0, 6.0, 9.0]})
        >>> log.cyclic.events(time="t", stop=10).fit_intensity().mtbf()["estimate"].round(2).item()
        2.4
        """
        return self._model.estimate_mtbf(level)

    def residuals(self, kind: Literal["martingale", "rescaled"] = "martingale") -> pl.DataFrame:
        """Return residuals, sorted by event type, subject and time. This reads the data again.

        Parameters
        ----------
        kind : {"martingale", "rescaled"}, default "martingale"
            `"martingale"` is each subject's observed minus expected events. `"rescaled"` is, for
            each event, the expected events since the subject's previous one. These are
            approximately standard exponential under the model.

        Returns
        -------
        pl.DataFrame
            The history's id column, then `observed`, `expected` and `residual` (Float64). For
            `"rescaled"`: the id and time columns, and `residual` (Float64).

        Raises
        ------
        DataError
            If the source has changed, or `"rescaled"` is requested for inspection counts.
        CyclicError
            If the model was loaded from a file.

        Examples
        --------
        >>> import polars as pl
        >>> log = pl.DataFrame({"t": [1.0, 4.0, 6.0, 9.0]})
        >>> fit = log.cyclic.events(time="t", stop=10).fit_intensity(baseline="constant")
        >>> fit.residuals("rescaled")["residual"].round(6).to_list()
        [0.4, 1.2, 0.8, 1.2]
        """
        return self._model.compute_residuals(kind)

    def scan_residuals(
        self, kind: Literal["martingale", "rescaled"] = "martingale"
    ) -> pl.LazyFrame:
        """Return the residuals as a LazyFrame that streams, for data that exceed memory.

        Parameters
        ----------
        kind : {"martingale", "rescaled"}, default "martingale"
            As in `residuals`.

        Returns
        -------
        pl.LazyFrame
            The rows and columns of `residuals`, sorted within each block of subjects.

        Raises
        ------
        CyclicError
            If the fit was loaded from a file, or at `collect` if its source has changed.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, rate=3.0).history().fit_intensity()
        >>> fit.scan_residuals().collect().height
        60
        """
        return self._model.plan_residuals(kind).scan()

    def goodness_of_fit(
        self, replicates: int = 199, *, seed: int | None = 0, failure_truncated: bool | None = None
    ) -> pl.DataFrame:
        """Test the shape of each event type's rate over time, by the Cramér-von Mises statistic.

        The p-value is from a parametric bootstrap or, from 10,000 events, from draws of the
        statistic's large-sample distribution. The test has no power against an omitted covariate
        that is constant in time: use the martingale residuals for that.

        Parameters
        ----------
        replicates : int, default 199
            The number of bootstrap replicates. The smallest p-value is 1 / (replicates + 1).
        seed : int or None, default 0
            The seed of the bootstrap; None draws a new one.
        failure_truncated : bool, optional
            As in `EventHistory.trend_test`.

        Returns
        -------
        pl.DataFrame
            One row per event type with events: `method` (String), `statistic` (Float64), `df`
            (Int64, null), `p_value` and `denominator_df` (Float64), and `variance` (String).

        Raises
        ------
        DataError
            If the history has only inspection counts, or its source has changed.
        FitError
            If every event ends its subject's observation.
        LimitError
            Above 5 million events or 1 million replicates.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, shape=3.0).history().fit_intensity(baseline="constant")
        >>> fit.goodness_of_fit(19)["p_value"].item()
        0.05
        """
        return self._model.test_goodness_of_fit(
            replicates, seed=seed, failure_truncated=failure_truncated
        )

    def simulate(
        self,
        exposure: FrameLike = None,
        *,
        start: TimeBound | None = None,
        stop: TimeBound | None = None,
        closed: Closed | None = None,
        time_covariates: FrameLike = None,
        seed: int | None = 0,
    ) -> pl.DataFrame:
        """Draw an event log from the fitted process.

        Parameters
        ----------
        exposure : DataFrame, LazyFrame, pandas or PyArrow table, optional
            Rows as `predict` reads them.
        start, stop, closed, time_covariates
            As in `predict`.
        seed : int or None, default 0
            The random seed; None draws a new one.

        Returns
        -------
        pl.DataFrame
            The history's id, time and type columns, sorted by id and time. If `exposure` has no
            id column, the id is the row's index.

        Raises
        ------
        DataError
            If a row is invalid, as in `predict`.
        LimitError
            If the log would have more than 200 million events.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> log = cy.simulate(60)
        >>> log.history().fit_intensity().simulate(log.exposure, start=4, stop=5).columns
        ['id', 'time']
        """
        return self._model.bind_time_covariates(time_covariates).simulate_events(
            exposure, start=start, stop=stop, closed=closed, seed=seed
        )

    def mean_cumulative(self, points: int = 200) -> pl.DataFrame:
        """Return the observed and expected events per subject by age, as in a Duane plot.

        `expected` averages the terms of time over each spell, so that it shows ageing alone.
        This reads the data again.

        Parameters
        ----------
        points : int, default 200
            The maximum number of ages per event type, from 2 to 100,000.

        Returns
        -------
        pl.DataFrame
            `age` in the fit's `unit`, the mean number `at_risk` since the previous age, and the
            cumulative `observed` and `expected` events per subject at risk (all Float64).

        Raises
        ------
        ArgumentError
            If `points` is out of range.
        DataError
            If the source has changed.

        Examples
        --------
        >>> import polars as pl
        >>> log = pl.DataFrame({"t": [1.0, 4.0, 6.0, 9.0]})
        >>> fit = log.cyclic.events(time="t", stop=10).fit_intensity()
        >>> fit.mean_cumulative().select(pl.col("age", "observed").round(6)).row(-1)
        (10.0, 4.0)
        """
        return self._model.estimate_mean_cumulative(points)
