"""The public `GLMFit`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import polars as pl

from polars_cyclic._api.fit import Fit
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Covariate
from polars_cyclic._frames import FrameLike
from polars_cyclic._models.glm.fitted_model import FittedGLM
from polars_cyclic._models.glm.hypotheses import TestMethod
from polars_cyclic._models.periodic_curves import SeasonTerm
from polars_cyclic._time.cycle import IntoCycle
from polars_cyclic._time.resolved_cycle import FoldClosure


@dataclass(frozen=True, eq=False, repr=False)
class GLMFit(Fit):
    """A generalised linear model on covariates and periodic terms, as `fit_glm` returns it."""

    _model: FittedGLM

    @property
    def terms(self) -> dict[str, Basis]:
        """The bases of the fit, with their fitted knots.

        Returns
        -------
        dict of str to Basis
            By term name. Each can be passed to `with_basis` or to another fit.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"t": range(48), "y": [2, 5, 9, 12, 8, 3] * 8})
        >>> fit = rows.cyclic.fit_glm("y", [cy.PeriodicCS("t", 6, 3)], family="poisson")
        >>> list(fit.terms)
        ['t_pcs_6']
        """
        return self._model.bases

    def coefficients(self, *, level: float = 0.95) -> pl.DataFrame:
        """Return the coefficients on the link scale, starting with the intercept.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame
            `term` (String), then `estimate`, `std_error`, `conf_low`, `conf_high`, `statistic`
            and `p_value` (Float64). Except in the Gaussian family, `ratio`, `ratio_low` and
            `ratio_high` (Float64) are the exponentials of the estimate and its bounds. A level
            without rows, or whose estimate is infinite, has nulls.

        Raises
        ------
        ArgumentError
            If `level` is not between 0 and 1.

        Examples
        --------
        >>> import polars as pl
        >>> rows = pl.DataFrame({"site": list("aabb"), "y": [2, 4, 5, 7]})
        >>> fit = rows.cyclic.fit_glm("y", ["site"], family="poisson")
        >>> fit.coefficients()["ratio"].round(6).to_list()
        [3.0, 2.0]
        """
        return self._model.tabulate_coefficients(level=level)

    def candidates(self) -> pl.DataFrame:
        """Return the knot counts that `knots="aic"` compared.

        Returns
        -------
        pl.DataFrame
            `term` (String), `knots` and the term's `parameters` (Int64), `aic` (Float64, null if
            the fit failed) and `chosen` (Boolean). Empty if no term has `knots="aic"`.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"t": range(48), "y": [2, 5, 9, 12, 8, 3] * 8})
        >>> fit = rows.cyclic.fit_glm("y", [cy.PeriodicCS("t", 24, "aic")], family="poisson")
        >>> fit.candidates()["chosen"].sum()
        1
        """
        return self._model.tabulate_candidates()

    def test(self, *terms: Covariate, method: TestMethod = "wald") -> pl.DataFrame:
        """Test that all coefficients of the given terms are zero.

        Parameters
        ----------
        *terms : str, pl.Expr or Basis
            Terms as they were given to the fit, or names of single coefficients. By default,
            every term except the intercept.
        method : {"wald", "score", "lrt"}, default "wald"
            `"score"` and `"lrt"` use the model-based variance, and read the data again.

        Returns
        -------
        pl.DataFrame
            One row: `method` (String), `statistic` (Float64), `df` (Int64), `p_value` and
            `denominator_df` (Float64), and `variance` (String).

        Raises
        ------
        ArgumentError
            If the fit has no such term.
        CyclicError
            If the method needs the data, and the fit was loaded from a file or its source changed.

        Examples
        --------
        >>> import polars as pl
        >>> rows = pl.DataFrame({"site": list("aabbcc"), "y": [2, 4, 5, 7, 9, 8]})
        >>> rows.cyclic.fit_glm("y", ["site"], family="poisson").test("site")["df"].item()
        2
        """
        return self._model.test_terms(*terms, method=method)

    def test_seasonality(
        self, *terms: SeasonTerm, method: TestMethod | None = None
    ) -> pl.DataFrame:
        """Test that periodic terms are constant over their cycle.

        After `knots="aic"` the test uses five knots, because a test of the selected count
        exceeds its nominal size.

        Parameters
        ----------
        *terms : str or Basis
            Periodic terms, their names or their time columns. By default, all of them.
        method : {"wald", "score", "lrt"}, optional
            The default is `"score"` under the model-based variance. It is `"wald"` under any
            other, and for a Gaussian response, where that is the exact F test.

        Returns
        -------
        pl.DataFrame
            One row: `method` (String), `statistic` (Float64), `df` (Int64), `p_value` and
            `denominator_df` (Float64), and `variance` (String).

        Raises
        ------
        ArgumentError
            If the fit has no such periodic term.
        DataError
            If the test reads the data again, and the source has changed.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"t": range(48), "y": [2, 5, 9, 12, 8, 3] * 8})
        >>> fit = rows.cyclic.fit_glm("y", [cy.Cosinor("t", 6)], family="poisson")
        >>> fit.test_seasonality()["p_value"].item() < 0.001
        True
        """
        return self._model.test_seasonality(*terms, method=method)

    def test_groups(
        self, term: SeasonTerm = None, *, method: TestMethod | None = None
    ) -> pl.DataFrame:
        """Test that the curves of a term's `by` groups are parallel on the link scale.

        Parameters
        ----------
        term : str or Basis, optional
            A periodic term with `by=`, its name or its time column. By default, all such terms.
        method : {"wald", "score", "lrt"}, optional
            As in `test_seasonality`.

        Returns
        -------
        pl.DataFrame
            One row: `method` (String), `statistic` (Float64), `df` (Int64), `p_value` and
            `denominator_df` (Float64), and `variance` (String).

        Raises
        ------
        ArgumentError
            If no selected term has `by=`.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"t": range(48), "y": [2, 5, 9, 12, 8, 3] * 8})
        >>> rows = rows.with_columns(late=pl.col("t") >= 24)
        >>> fit = rows.cyclic.fit_glm("y", [cy.Cosinor("t", 6, by="late")], family="poisson")
        >>> fit.test_groups()["df"].item()
        2
        """
        return self._model.test_groups(term, method=method)

    def curve(
        self,
        term: SeasonTerm = None,
        *,
        at: Iterable[Any] | None = None,
        points: int = 101,
        scale: Literal["response", "link"] = "response",
        level: float = 0.95,
    ) -> pl.DataFrame:
        """Return the mean response over one cycle, or along an `RCS` term, with pointwise bounds.

        Other covariates are at their means, other periodic terms at their means over a cycle,
        and the offset is 0. The estimate is null at phases far from any observed one.

        Parameters
        ----------
        term : str or Basis, optional
            The periodic or `RCS` term, its name or its column. Required if the fit has several.
        at : iterable of float or timedelta, optional
            Gaps since the start of the cycle.
            For an `RCS` term, `at` takes values of its column, and the default grid runs between
            its outer knots.
        points : int, default 101
            Without `at`, the number of evenly spaced phases, including both ends of the cycle.
        scale : {"response", "link"}, default "response"
            The scale of the estimates.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame
            The term's `by` column if it has one (String), `gap` (Float64 or Duration), `phase`
            (Float64), `when` (String), then `estimate`, `std_error`, `conf_low` and `conf_high`
            (Float64). For an `RCS` term, its column replaces `gap`, `phase` and `when`.

        Raises
        ------
        ArgumentError
            If `term` does not identify one periodic term, or `at` has the wrong type.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"t": range(48), "y": [2, 5, 9, 12, 8, 3] * 8})
        >>> fit = rows.cyclic.fit_glm("y", [cy.Cosinor("t", 6)], family="poisson")
        >>> fit.curve(at=[0, 3])["estimate"].round().to_list()
        [2.0, 12.0]
        """
        return self._model.estimate_curve(term, at=at, points=points, scale=scale, level=level)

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
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> counts = [90, 50, 10, 50] + [50, 90, 50, 10]
        >>> rows = pl.DataFrame({"hour": [0, 6, 12, 18] * 2, "site": [*"aaaabbbb"], "y": counts})
        >>> fit = rows.cyclic.fit_glm("y", cy.Cosinor("hour", 24, by="site"), family="poisson")
        >>> fit.peak_differences().select("site", "quantity", pl.col("estimate").round(1)).row(0)
        ('b', 'peak', 6.0)
        """
        return self._model.estimate_peak_differences(term, level=level)

    def peaks(self, term: SeasonTerm = None, *, level: float = 0.95) -> pl.DataFrame:
        """Return the times of the curve's peak and trough, and its amplitude on the link scale.

        Parameters
        ----------
        term : str or Basis, optional
            The periodic term, its name or its time column. Required if the fit has several.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame
            The term's `by` column if it has one, and `quantity` (String): `peak`, `trough` and
            `amplitude`, and for a cosinor `mesor` and each harmonic's `amplitude_h` and
            `acrophase_h`. Then `estimate`, `std_error`, `conf_low`, `conf_high` (Float64), `unit`
            (String), `gap` (Float64 or Duration), `when`, `when_low` and `when_high` (String).
            Times count from the start of the cycle, in `unit` or in the column's own numbers. An
            interval that crosses the end of the cycle has `conf_low` above `conf_high`.
            Only observed phases are searched, and what depends on the others is null.

        Raises
        ------
        ArgumentError
            If `term` does not identify one periodic term.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"t": range(48), "y": [2, 5, 9, 12, 9, 5] * 8})
        >>> fit = rows.cyclic.fit_glm("y", [cy.Cosinor("t", 6)], family="poisson")
        >>> fit.peaks().select("quantity", "when").row(0)
        ('peak', '3')
        """
        return self._model.estimate_peaks(term, level=level)

    @overload
    def predict(
        self,
        frame: pl.LazyFrame,
        by: str | Sequence[str] | None = None,
        *,
        every: IntoCycle | None = None,
        time: str | None = None,
        closed: FoldClosure = None,
        level: float = 0.95,
    ) -> pl.LazyFrame: ...

    @overload
    def predict(
        self,
        frame: FrameLike,
        by: str | Sequence[str] | None = None,
        *,
        every: IntoCycle | None = None,
        time: str | None = None,
        closed: FoldClosure = None,
        level: float = 0.95,
    ) -> pl.DataFrame: ...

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
        """Return the mean response of each row, or totals by group and period.

        Parameters
        ----------
        frame : DataFrame, LazyFrame, pandas or Arrow table
            Rows with the covariates and the offset, and for binomial totals the trials.
        by : str or sequence of str, optional
            Columns to sum the rows by; `[]` gives one total. If `frame` lacks the fit's cluster
            column, the rows of a total are treated as one cluster.
        every : str, float, timedelta or Cycle, optional
            Also sum the rows by period, such as `"1mo"`. A row counts whole in the period that
            contains its time.
        time : str, optional
            The time column for `every`. By default, the one that the periodic terms share.
        closed : {"left", "right"}, optional
            Whether a time on the edge between two periods starts one or ends one. As in `fold`,
            the default is `"left"` on a calendar and `"right"` for numbers.
        level : float, default 0.95
            Level of both intervals.

        Returns
        -------
        pl.DataFrame or pl.LazyFrame
            Lazy if `frame` is. The columns of `frame`, or those in `by`, then (Float64)
            `estimate`, `std_error`, the confidence bounds `conf_low` and `conf_high` of the mean,
            and the prediction bounds `pred_low` and `pred_high` of the response. A binomial row
            has its probability and no prediction bounds; a binomial total counts successes.
            `every` adds the start of each `period` before these columns, and their running totals
            within each group after them, as `cumulative_estimate` and so on.

        Raises
        ------
        ArgumentError
            If `every` is given, and `time` is needed to identify the time column.
        DataError
            If a column is missing, or a row has a null, or a level or phase that the fit did not
            observe.

        Examples
        --------
        >>> import polars as pl
        >>> rows = pl.DataFrame({"site": list("aabb"), "y": [2, 4, 5, 7]})
        >>> fit = rows.cyclic.fit_glm("y", ["site"], family="poisson")
        >>> fit.predict(rows, by="site")["estimate"].round(6).to_list()
        [6.0, 12.0]
        """
        return self._model.predict(frame, by, every=every, time=time, closed=closed, level=level)

    def residuals(
        self, kind: Literal["deviance", "pearson", "response"] = "deviance", frame: FrameLike = None
    ) -> Any:
        """Return the rows with their fitted values and unweighted residuals.

        Parameters
        ----------
        kind : {"deviance", "pearson", "response"}, default "deviance"
            The type of residual.
        frame : DataFrame, LazyFrame, pandas or Arrow table, optional
            Rows with the response. By default, the rows of the fit.

        Returns
        -------
        pl.DataFrame or pl.LazyFrame
            The input columns, then `fitted` and `residual` (Float64). Lazy only if `frame` is.

        Raises
        ------
        CyclicError
            If `frame` is omitted, and the fit was loaded from a file or its source has changed.

        Examples
        --------
        >>> import polars as pl
        >>> rows = pl.DataFrame({"site": list("aabb"), "y": [2, 4, 5, 7]})
        >>> fit = rows.cyclic.fit_glm("y", ["site"], family="poisson")
        >>> fit.residuals("response")["residual"].round(6).to_list()
        [-1.0, 1.0, -1.0, 1.0]
        """
        return self._model.compute_residuals(kind, frame)

    def scan_residuals(
        self, kind: Literal["deviance", "pearson", "response"] = "deviance"
    ) -> pl.LazyFrame:
        """Return the residuals as a LazyFrame that streams, for data that exceed memory.

        Parameters
        ----------
        kind : {"deviance", "pearson", "response"}, default "deviance"
            As in `residuals`.

        Returns
        -------
        pl.LazyFrame
            The rows and columns of `residuals`, in the order of the fitted rows.

        Raises
        ------
        CyclicError
            If the fit was loaded from a file, or its source has changed.

        Examples
        --------
        >>> import polars as pl
        >>> fit = pl.DataFrame({"y": [2, 4]}).cyclic.fit_glm("y", [], family="poisson")
        >>> fit.scan_residuals("response").collect()["residual"].round(6).to_list()
        [-1.0, 1.0]
        """
        return self._model.scan_fitted_residuals(kind, "scan_residuals()")

    def score(self, frame: FrameLike) -> pl.DataFrame:
        """Measure how well the fit predicts the responses in `frame`.

        Parameters
        ----------
        frame : DataFrame, LazyFrame, pandas or Arrow table
            Rows with the response, the covariates, and any trials, weights and offset.

        Returns
        -------
        pl.DataFrame
            One row of Float64: `brier` and `c_index` for a binomial, otherwise
            `mean_squared_error`; `calibration_intercept`, with the slope fixed at 1;
            `calibration_slope` and `calibration_intercept_joint`, which are fitted together; and
            `mean_deviance`. A measure that is undefined on these rows is null.

        Raises
        ------
        DataError
            If a row is invalid, as in `predict`.

        Examples
        --------
        >>> import polars as pl
        >>> rows = pl.DataFrame({"site": list("aabb"), "y": [2, 4, 5, 7]})
        >>> fit = rows.cyclic.fit_glm("y", ["site"], family="poisson")
        >>> round(fit.score(rows)["mean_squared_error"].item(), 6)
        1.0
        """
        return self._model.score_predictions(frame)

    def cross_validate(
        self, folds: int = 10, repeats: int = 10, *, seed: int = 0, by_fold: bool = False
    ) -> pl.DataFrame:
        """Return the measures of `score` on held-out folds.

        Clusters are not split, and `knots="aic"` is selected again within each fold.

        Parameters
        ----------
        folds : int, default 10
            The number of folds, from 2 to 100.
        repeats : int, default 10
            The number of random partitions into folds.
        seed : int, default 0
            Seed of the partitions.
        by_fold : bool, default False
            Return a row for each fold of each repeat, instead of their mean.

        Returns
        -------
        pl.DataFrame
            The columns of `score` and the mean number of `coefficients` (Float64), `folds`, and
            `unstable_folds` (Int64), whose training rows had no finite, unique estimate. With
            `by_fold`: `repeat`, `fold` (Int64), the measures, `coefficients` (Int64) and `stable`
            (Boolean).

        Raises
        ------
        FitError
            If the data have one cluster.
        CyclicError
            If the fit was loaded from a file, or its source has changed.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"t": range(48), "y": [2, 5, 9, 12, 8, 3] * 8})
        >>> fit = rows.cyclic.fit_glm("y", [cy.Cosinor("t", 6)], family="gaussian")
        >>> fit.cross_validate(4, 2).select("folds", "unstable_folds").row(0)
        (8, 0)
        """
        return self._model.cross_validate(folds, repeats, seed=seed, by_fold=by_fold)

    def origin_sensitivity(
        self, term: SeasonTerm = None, *, origins: int = 12, points: int = 101, level: float = 0.95
    ) -> pl.DataFrame:
        """Refit the model with other origins of the cycle, and return each `curve()`.

        Default knots are placed again for each origin; listed knots keep their times.

        Parameters
        ----------
        term : str or Basis, optional
            The periodic term, its name or its time column. Required if the fit has several.
        origins : int, default 12
            The number of evenly spaced origins, starting with the fit's own.
        points : int, default 101
            The number of phases in each curve.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        pl.DataFrame
            `origin` as a gap (Float64 or Duration), the columns of `curve`, and `difference`
            (Float64) from this fit's estimate.

        Raises
        ------
        CyclicError
            If the fit was loaded from a file, or its source has changed.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"t": range(48), "y": [2, 5, 9, 12, 8, 3] * 8})
        >>> fit = rows.cyclic.fit_glm("y", [cy.Cosinor("t", 6)], family="poisson")
        >>> fit.origin_sensitivity(origins=3)["difference"].abs().max() < 1e-6
        True
        """
        return self._model.compute_origin_sensitivity(
            term, origins=origins, points=points, level=level
        )
