"""Fits of one data set, side by side."""

from itertools import pairwise

import numpy as np
import polars as pl

from polars_cyclic._api.fit import Fit
from polars_cyclic._errors import ArgumentError, DataError


def compare(*fits: Fit, **named: Fit) -> pl.DataFrame:
    """Rank fits of the same data by AIC.

    Like the likelihood, the criteria take no account of overdispersion or clustering.

    Parameters
    ----------
    *fits, **named : RateFit, IntensityFit or GLMFit
        Two or more fits. A keyword names its row; other rows are named by position and terms.

    Returns
    -------
    DataFrame
        One row per fit, best first: `model` (String), `parameters` (Int64), and the Float64 columns
        `log_likelihood`, `aic`, `bic`, `delta_aic` and `weight`, the Akaike weight.

    Raises
    ------
    ArgumentError
        If there are fewer than two fits, or their likelihoods are of different kinds.
    DataError
        If the fits are of different data.

    Examples
    --------
    >>> import polars_cyclic as cy
    >>> history = cy.simulate(100, shape=2.0).history()
    >>> flat, ageing = history.fit_intensity(baseline="constant"), history.fit_intensity()
    >>> cy.compare(flat=flat, ageing=ageing)["model"].to_list()
    ['ageing', 'flat']
    """
    all_fits = [*fits, *named.values()]
    if len(all_fits) < 2 or not all(isinstance(fit, Fit) for fit in all_fits):
        classes = ", ".join(type(fit).__name__ for fit in all_fits)
        raise ArgumentError(
            f"compare takes two or more fits, and got ({classes})",
            "pass each RateFit, IntensityFit or GLMFit as a separate argument",
        )
    names = [*(_format_model_name(position, fit) for position, fit in enumerate(fits, 1)), *named]
    for name, fit in zip(names, all_fits, strict=True):
        if dict(fit._model.statistics)["log_likelihood"] is None:
            raise ArgumentError(f"{name!r} has no likelihood", "compare nested models with test")
    (likelihood_kind, *totals), *others = (
        fit._model.get_likelihood_signature() for fit in all_fits
    )
    for name, (other_kind, *other_totals) in zip(names[1:], others, strict=True):
        if other_kind != likelihood_kind:
            raise ArgumentError(
                f"the likelihoods cannot be compared: {names[0]!r} has a {likelihood_kind}, "
                f"and {name!r} a {other_kind}",
                "give rate fits the same `ties` and `risk_sets`"
                if likelihood_kind.startswith("partial") and other_kind.startswith("partial")
                else "compare their forecasts with backtest",
            )
        if len(other_totals) != len(totals) or not np.allclose(
            other_totals, totals, rtol=1e-9, atol=0
        ):
            raise DataError(
                f"{names[0]!r} and {name!r} are fits of different data",
                "fit every model to the same rows, with the same weights",
            )
    risk_sets = [
        (name, type_totals)
        for name, fit in zip(names, all_fits, strict=True)
        if (type_totals := fit._model.get_risk_set_totals()) is not None
    ]
    for (name, one), (other_name, other) in pairwise(risk_sets):
        if one.shape != other.shape or not np.allclose(one, other, rtol=1e-11, atol=0):
            raise ArgumentError(
                f"the likelihoods cannot be compared: {name!r} and {other_name!r} are partial "
                "likelihoods with different risk sets",
                "use the same event types and times, or compare their forecasts with backtest",
            )
    statistics = [dict(fit._model.statistics) for fit in all_fits]
    log_likelihood, aic, bic = (
        np.array([row[key] for row in statistics], float)
        for key in ("log_likelihood", "aic", "bic")
    )
    weight = np.exp((aic.min() - aic) / 2)
    table = {
        "model": names,
        "parameters": np.rint(aic / 2 + log_likelihood).astype(np.int64),
        "log_likelihood": log_likelihood,
        "aic": aic,
        "bic": bic,
        "delta_aic": aic - aic.min(),
        "weight": weight / weight.sum(),
    }
    return pl.DataFrame(table).sort("aic", maintain_order=True)


def _format_model_name(position: int, fit: Fit) -> str:
    statistics = dict(fit._model.statistics)
    parts = [statistics[key] for key in ("baseline", "family") if key in statistics]
    parts += [term.name for term in fit._model.design.terms]
    return f"{position}: {' + '.join(parts) or 'no terms'}"
