"""The methods that every public fit class has."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from polars_cyclic._api.summary import summarize_model
from polars_cyclic._design.design import Covariate
from polars_cyclic._models.fitted_model import FittedModel
from polars_cyclic._serialization.files import File
lazy from polars_cyclic._api.plots.fit_plots import FitPlots
lazy from polars_cyclic._serialization.models import save_model


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model. It is immutable, and every result is a Polars frame."""

    _model: FittedModel

    def coefficients(self, *, level: float = 0.95) -> pl.DataFrame:
        """Return the coefficients with Wald intervals and tests.

        Parameters
        ----------
        level : float, default 0.95
            Confidence level of the intervals.

        Returns
        -------
        DataFrame
            One row per coefficient: `type` if there are event types (null for a shared
            coefficient), `term` (String), and the Float64 columns `estimate`, `std_error`,
            `conf_low`, `conf_high`, `statistic`, `p_value`, and `ratio`, `ratio_low` and
            `ratio_high`, which are exponentials. A coefficient that is not estimable is null.

        Raises
        ------
        ArgumentError
            If `level` is not between 0 and 1.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(100, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1)
        >>> row = fit.coefficients().row(0, named=True)
        >>> row["term"], row["conf_low"] < 0.5 < row["conf_high"]
        ('x', True)
        """
        return self._model.tabulate_coefficients(level=level)

    def covariance(self) -> pl.DataFrame:
        """Return the covariance matrix of the coefficients.

        Returns
        -------
        DataFrame
            The `type` and `term` of each row of `coefficients()`, then one Float64 column per
            coefficient in the same order, named `term` or `type:term`.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(100, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1)
        >>> fit.covariance().columns
        ['term', 'x']
        """
        return self._model.tabulate_covariance()

    def statistics(self) -> pl.DataFrame:
        """Return the counts, the likelihood and the covariance estimator of the fit.

        Returns
        -------
        DataFrame
            One row. Every model has `log_likelihood`, `aic`, `bic` and `dispersion` (Float64),
            `clusters` and `iterations` (Int64), `variance` (String), the estimator used, and
            `variance_df` (Float64), the smallest degrees of freedom of a coefficient, or null.
            Event models add `subjects`, `events` and `dropped_events` (Int64).

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(100, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1)
        >>> fit.statistics()["subjects"].item()
        100
        """
        return self._model.tabulate_statistics()

    def contrast(self, weights: Mapping[str, float], *, level: float = 0.95) -> pl.DataFrame:
        """Estimate a linear combination of coefficients, and test that it is zero.

        Parameters
        ----------
        weights : mapping from str to float
            The weight of each coefficient, by its name in `coefficients()`. A reference level
            counts as 0. With event types, a name gives a row for each type, and `"type:name"`
            selects the coefficient of one type.
        level : float, default 0.95
            Confidence level.

        Returns
        -------
        DataFrame
            The columns of `coefficients()` without `term`. The values are null if a coefficient
            in the combination is.

        Raises
        ------
        ArgumentError
            If a name is not a coefficient of the fit, or a weight is not a finite number.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> rows = pl.DataFrame({"site": ["a", "b", "c"], "count": [5, 30, 10]})
        >>> fit = rows.cyclic.fit_glm("count", "site", family="poisson")
        >>> round(fit.contrast({"site[b]": 1, "site[c]": -1})["ratio"].item(), 6)
        3.0
        """
        return self._model.tabulate_contrast(weights, level=level)

    def test(self, *terms: Covariate) -> pl.DataFrame:
        """Run the Wald test that all coefficients of the given terms are zero.

        Parameters
        ----------
        *terms : str, Expr or basis
            Terms as they were passed to the fit, or names of coefficients. Defaults to all terms.

        Returns
        -------
        DataFrame
            One row: `method` (String), `statistic` (Float64), `df` (Int64), `p_value` and
            `denominator_df` (Float64), and `variance` (String). `statistic` is chi-squared if
            `denominator_df` is null, and F otherwise.

        Raises
        ------
        ArgumentError
            If a term is not in the fit.

        Examples
        --------
        >>> import polars_cyclic as cy
        >>> fit = cy.simulate(100, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1)
        >>> fit.test("x")["p_value"].item() < 0.01
        True
        """
        return self._model.test_terms(*terms)

    def save(self, path: File, *, include_subjects: bool = False) -> None:
        """Save the model as JSON, for `cy.load`. By default the file holds no subject's data.

        Parameters
        ----------
        path : str, path-like or file object
            A path is replaced atomically. A file object may be binary or text, and is left open.
        include_subjects : bool, default False
            Also save each subject's id, event count and effect, so that the loaded model forecasts
            known subjects without a `history`.

        Returns
        -------
        None

        Raises
        ------
        CyclicError
            The file cannot be written.

        Examples
        --------
        >>> import io
        >>> import polars_cyclic as cy
        >>> file = io.StringIO()
        >>> cy.simulate(50).history().fit_rate(cycle=1.0).save(file)
        >>> file.getvalue()[:46]
        '{"format": "polars-cyclic model", "version": 2'
        """
        save_model(self._model.materialize_cache(), path, include_subjects=include_subjects)

    @property
    def plot(self) -> FitPlots:
        """Altair charts of the results. Needs the `plot` extra."""
        return FitPlots(self._model, self)

    def __repr__(self) -> str:
        return summarize_model(self._model).format_text()

    def _repr_html_(self) -> str:
        return summarize_model(self._model).format_html()
