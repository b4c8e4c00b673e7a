"""The public `RateFit`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from polars_cyclic._api.event_fit import EventFit
from polars_cyclic._design.design import Covariate
from polars_cyclic._errors import ArgumentError
from polars_cyclic._models.periodic_curves import PeriodicCurves, SeasonTerm
from polars_cyclic._models.rate.fitted_model import FittedRateModel
from polars_cyclic._models.rate.proportionality import Transform
from polars_cyclic._models.rate.residuals import ResidualKind
from polars_cyclic._models.spline_curves import build_term_curve, reject_reference


@dataclass(frozen=True, eq=False, repr=False)
class RateFit(EventFit):
    """Su and Lin's cyclic rate model, from `EventHistory.fit_rate`.

    Every table has a leading `type` column if the history has event types. With `strata`, the
    tables of baselines also have the columns of the strata.
    """

    _model: FittedRateModel

    def baseline(
        self,
        at: Iterable[Any] | Any = None,
        *,
        band: bool = False,
        level: float = 0.95,
        seed: int = 0,
    ) -> pl.DataFrame:
        """Estimate the cumulative baseline: the expected events up to each gap at covariates 0.

        With `ties="efron"` the increments at tied gaps are Efron's, as in R's `basehaz`.

        Parameters
        ----------
        at : scalar or iterable, optional
            Gaps: numbers, or timedeltas on a calendar. Without a cycle, times. Defaults to every
            jump. An event is included once its own day, or tick of the time unit, has ended.
        band : bool, default False
            Whether to add a confidence band that holds at all gaps simultaneously.
        level : float, default 0.95
            Confidence level of the bounds.
        seed : int, default 0
            Seed of the multiplier draws.

        Returns
        -------
        pl.DataFrame
            `gap` (Float64, or Duration on a calendar) or, without a cycle, `time` (the time dtype);
            `estimate`, `std_error`, `conf_low`, `conf_high` and, with `band`, `band_low` and
            `band_high` (Float64).

        Raises
        ------
        ArgumentError
            If a value of `at` is negative or does not suit the time dtype.
        DataError
            If no subject was at risk in a part of the requested range.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, rate=3.0, effects={"x": 0.5}).history().fit_rate("x", cycle=1.0)
        >>> fit.baseline([0.5, 1.0])["estimate"].round(1).to_list()
        [1.5, 3.2]
        """
        return self._model.estimate_baseline(at, band=band, level=level, seed=seed)

    def baseline_covariance(self, at: Iterable[Any] | Any) -> pl.DataFrame:
        """Estimate the joint covariance of `baseline(at)` by Su and Lin's Theorem 2.

        Parameters
        ----------
        at : scalar or iterable
            Gaps or times, as for `baseline`.

        Returns
        -------
        pl.DataFrame
            One row per ordered pair of rows of `baseline(at)`: the first row's `type` and `gap`
            (or `time`), the second row's with the prefix `other_`, and `covariance` (Float64).

        Raises
        ------
        DataError
            If the fit was loaded from a file, or its source has changed.
        LimitError
            If the number of gaps times the number of event types exceeds the coefficient limit.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, rate=3.0, effects={"x": 0.5}).history().fit_rate("x", cycle=1.0)
        >>> fit.baseline_covariance([0.5, 1.0]).shape
        (4, 3)
        """
        return self._model.estimate_baseline_covariance(at)

    def curve(
        self,
        term: SeasonTerm = None,
        *,
        points: int = 101,
        at: Iterable[Any] | None = None,
        reference: Any = None,
        bandwidth: float | None = None,
        level: float = 0.95,
    ) -> pl.DataFrame:
        """Estimate the smoothed rate over one cycle at covariates 0.

        The rate is in events per day on a calendar, and otherwise per unit of time.

        For an `RCS` term, the result is the rate ratio against `reference`, and the term's column
        replaces `gap`, `phase` and `when`.

        Parameters
        ----------
        term : str or Basis, optional
            An `RCS` term or a periodic term of another cycle, its name or its column. Defaults to
            the baseline. A periodic term is given as a multiple of its geometric mean.
        points : int, default 101
            Number of evenly spaced phases.
        at : iterable of float or timedelta, optional
            Gaps at which to evaluate the curve, in place of `points`.
            For an `RCS` term, `at` takes values of its column, and the default grid runs between
            its outer knots.
        reference : float, date, datetime or timedelta, optional
            For an `RCS` term, the value whose rate ratio is 1. Defaults to the median knot.
        bandwidth : float, optional
            Standard deviation of the kernel as a fraction of the cycle, from 0.0001 to 1. By
            default it is selected from the data.
        level : float, default 0.95
            Confidence level of the bounds.

        Returns
        -------
        pl.DataFrame
            `gap` (Float64 or Duration), `phase` (Float64), `when` (String), and `estimate`,
            `std_error`, `conf_low`, `conf_high` and `bandwidth` (Float64). The estimate and its
            bounds are null at gaps at which no subject was at risk.

        Raises
        ------
        ArgumentError
            If `bandwidth` is out of range.
        FitError
            If the fit has no cycle.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> log = cy.simulate(60, rate=3.0, season=lambda phase: 1 + 2 * (abs(phase - 0.3) < 0.1))
        >>> fit = log.history().fit_rate(cycle=1.0)
        >>> high, low = fit.curve(at=[0.3, 0.8])["estimate"]
        >>> high > 2 * low
        True
        """
        if term is not None:
            if bandwidth is not None:
                raise ArgumentError("`bandwidth` applies only to the baseline, not to a `term`")
            model = self._model
            curves = PeriodicCurves(
                design=model.design,
                estimates=model.estimates,
                build_type_column=model.build_type_column,
            )
            return build_term_curve(
                curves, term, points=points, at=at, reference=reference, level=level
            )
        reject_reference(reference)
        return self._model.estimate_curve(points=points, at=at, bandwidth=bandwidth, level=level)

    def peaks(self, *, bandwidth: float | None = None, level: float = 0.95) -> pl.DataFrame:
        """Estimate the peak and trough of `curve()`, and its amplitude: half of its range.

        Parameters
        ----------
        bandwidth : float, optional
            Standard deviation of the kernel as a fraction of the cycle, from 0.0001 to 1. By
            default it is selected from the data.
        level : float, default 0.95
            Confidence level of the bounds.

        Returns
        -------
        pl.DataFrame
            One row per `quantity` (String): `"peak"`, `"trough"` and `"amplitude"`. `estimate`,
            `std_error`, `conf_low` and `conf_high` are Float64, and `unit` (String) names their
            unit on a calendar. The two times also have `gap` (Float64 or Duration), and `when`,
            `when_low` and `when_high` (String).

        Raises
        ------
        ArgumentError
            If `bandwidth` is out of range.
        FitError
            If the fit has no cycle.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> log = cy.simulate(60, rate=3.0, season=lambda phase: 1 + 2 * (abs(phase - 0.3) < 0.1))
        >>> fit = log.history().fit_rate(cycle=1.0)
        >>> round(fit.peaks()["estimate"][0], 1)
        0.3
        """
        return self._model.estimate_peaks(bandwidth=bandwidth, level=level)

    def cycles(self) -> pl.DataFrame:
        """Tabulate the observed and expected events of each past cycle.

        Returns
        -------
        pl.DataFrame
            `cycle` (its start, in the time dtype), and `observed`, `expected` and `ratio`
            (Float64). `ratio` is null where `expected` is 0.

        Raises
        ------
        FitError
            If the fit has no cycle.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, rate=3.0, effects={"x": 0.5}).history().fit_rate("x", cycle=1.0)
        >>> fit.cycles()["cycle"].to_list()
        [0.0, 1.0, 2.0, 3.0]
        """
        return self._model.tabulate_cycles()

    def test(
        self, *terms: Covariate, method: Literal["wald", "score", "lrt"] = "wald"
    ) -> pl.DataFrame:
        """Test that all coefficients of the given terms are zero.

        Parameters
        ----------
        *terms : str, Expr or basis
            Terms as they were passed to the fit, or names of coefficients. Defaults to all terms.
        method : {"wald", "score", "lrt"}, default "wald"
            `"score"` is the robust score test, or under `variance="model"` the Poisson one.
            `"lrt"`, the likelihood-ratio test, needs `variance="model"`. Both read the data again.

        Returns
        -------
        pl.DataFrame
            One row: `method` (String), `statistic` (Float64), `df` (Int64), `p_value` (Float64),
            `denominator_df` (Float64; null for a chi-squared test) and `variance` (String).

        Raises
        ------
        ArgumentError
            If a term is not in the fit, or `"lrt"` is used without `variance="model"`.
        FitError
            If a robust score test has no more clusters than coefficients.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(100, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1)
        >>> fit.test("x", method="score")["p_value"].item() < 0.01
        True
        """
        return self._model.test_terms(*terms, method=method)

    def test_seasonality(
        self, method: Literal["multiplier", "wald", "score"] | None = None, *, seed: int = 0
    ) -> pl.DataFrame:
        """Test for each event type whether the baseline rate is constant over the cycle.

        Parameters
        ----------
        method : {"multiplier", "wald", "score"}, optional
            The default, `"multiplier"`, is sensitive to any shape. `"wald"` and `"score"` test the
            first two harmonics, with the fit's variance and with the Poisson variance.
        seed : int, default 0
            Seed of the multiplier draws.

        Returns
        -------
        pl.DataFrame
            `method` (String), `statistic` (Float64), `df` (Int64; null for `"multiplier"`),
            `p_value` and `denominator_df` (Float64), and `variance` (String).

        Raises
        ------
        DataError
            If the fit was loaded from a file, or its source has changed.
        FitError
            If the fit has no cycle.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> log = cy.simulate(60, rate=3.0, season=lambda phase: 1 + 2 * (abs(phase - 0.3) < 0.1))
        >>> fit = log.history().fit_rate(cycle=1.0)
        >>> fit.test_seasonality()["p_value"].item() < 0.05
        True
        """
        return self._model.test_seasonality(method, seed=seed)

    def test_periodicity(self, *, seed: int = 0) -> pl.DataFrame:
        """Test for each event type whether every cycle has the same baseline.

        Parameters
        ----------
        seed : int, default 0
            Seed of the multiplier draws.

        Returns
        -------
        pl.DataFrame
            `method` (String), `statistic` (Float64), `df` (Int64; null for `"multiplier"`),
            `p_value` and `denominator_df` (Float64), and `variance` (String).

        Raises
        ------
        DataError
            If the fit was loaded from a file, or its source has changed.
        FitError
            If the fit has no cycle, or the data span only one.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, rate=3.0, effects={"x": 0.5}).history().fit_rate("x", cycle=1.0)
        >>> fit.test_periodicity()["p_value"].item() > 0.05
        True
        """
        return self._model.test_periodicity(seed=seed)

    def test_constant(self, *terms: Covariate, seed: int = 0) -> pl.DataFrame:
        """Test for each coefficient whether its effect is constant over the cycle.

        Parameters
        ----------
        *terms : str, pl.Expr or basis
            The terms to test. Defaults to all.
        seed : int, default 0
            Seed of the multiplier draws.

        Returns
        -------
        pl.DataFrame
            `term` (String),
            `method` (String), `statistic` (Float64), `df` (Int64; null for `"multiplier"`),
            `p_value` and `denominator_df` (Float64), and `variance` (String).

        Raises
        ------
        ArgumentError
            If a term is not in the fit.
        DataError
            If the fit was loaded from a file, or its source has changed.
        FitError
            If the fit has no cycle.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, rate=3.0, effects={"x": 0.5}).history().fit_rate("x", cycle=1.0)
        >>> fit.test_constant("x")["p_value"].item() > 0.05
        True
        """
        return self._model.test_constant(*terms, seed=seed)

    def test_proportionality(self, *terms: Covariate, transform: Transform = "km") -> pl.DataFrame:
        """Test whether effects are constant in time, as R's `cox.zph` does.

        It is the score test of γ = 0 in β + γ g(t). Unless the fit has `variance="model"` or one
        cluster, its variance is the cluster sandwich.

        Parameters
        ----------
        *terms : str, pl.Expr or basis
            The terms to test. Defaults to all.
        transform : {"km", "identity", "rank"}, default "km"
            g(t): one less the Kaplan-Meier curve of all events, the time, or the events' rank.

        Returns
        -------
        pl.DataFrame
            One row per term and then `"GLOBAL"`: `term` and `method` (String), `statistic`
            (Float64), `df` (Int64), `p_value` and `denominator_df` (Float64), `variance` (String).

        Raises
        ------
        ArgumentError
            If the risk sets are pooled, or the clusters are two-way or spatial.
        DataError
            If the fit was loaded from a file, or its source has changed.
        FitError
            If there is no coefficient to test.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, rate=3.0, effects={"x": 0.5}).history().fit_rate("x", cycle=None)
        >>> fit.test_proportionality()["term"].to_list()
        ['x', 'GLOBAL']
        """
        return self._model.test_proportionality(*terms, transform=transform)

    def residuals(self, kind: ResidualKind = "martingale") -> pl.DataFrame:
        """Compute each subject's residuals, multiplied by the weights.

        Parameters
        ----------
        kind : {"martingale", "score", "dfbeta", "schoenfeld"}, default "martingale"
            `"martingale"` is observed less expected events. `"score"` is the subject's term of
            each estimating equation, and `"dfbeta"` its approximate change to each coefficient.
            `"schoenfeld"` is, for each event, its covariates less their mean in the risk set.

        Returns
        -------
        pl.DataFrame
            The id column; for `"martingale"`, `observed` and `expected` (Float64), and otherwise
            `term` (String); and `residual` (Float64). `"schoenfeld"` also has the event's `time`
            on the fit's time scale.

        Raises
        ------
        DataError
            If the fit was loaded from a file, or its source has changed.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(60, rate=3.0, effects={"x": 0.5}).history().fit_rate("x", cycle=1.0)
        >>> abs(fit.residuals()["residual"].sum()) < 1e-9
        True
        """
        return self._model.compute_residuals(kind)

    def scan_residuals(self, kind: ResidualKind = "martingale") -> pl.LazyFrame:
        """Return the residuals as a LazyFrame that streams, for data that exceed memory.

        Parameters
        ----------
        kind : {"martingale", "score", "dfbeta", "schoenfeld"}, default "martingale"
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
        >>> fit = cy.simulate(60, rate=3.0).history().fit_rate(cycle=1.0)
        >>> fit.scan_residuals().collect().height
        60
        """
        return self._model.plan_residuals(kind).scan()
