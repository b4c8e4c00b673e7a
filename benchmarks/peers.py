"""The peers' side of each benchmark. `peer_environment.run_peer` runs it under Python 3.14.

Each function prepares its input, and returns the best time of the peer's call and its result.
Imports are local so that a benchmark loads only its own peer.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
from common import measure_best_time


def fit_cox(arrays, ties):
    """Return the coefficients and robust standard errors of the first `group`; time all groups."""
    import survival

    groups = arrays.pop("group")
    datasets = [
        {name: values[groups == group] for name, values in arrays.items()}
        for group in np.unique(groups)
    ]
    terms = "+".join(name for name in arrays if name.startswith("z"))
    formula = f"Surv(start,stop,event)~{terms}+strata(type)"
    seconds, (fit, *_) = measure_best_time(
        lambda: [
            survival.coxph(formula, data, cluster="id", ties=ties, timefix=False)
            for data in datasets
        ]
    )
    return seconds, [survival.coef(fit), np.sqrt(np.diag(survival.vcov(fit)))]


def fit_power_law(arrays, replicates=None):
    """Return estimates and standard errors or, with `replicates`, the bootstrap test."""
    from surpyval.recurrent import ProportionalIntensityNHPP

    inputs = [arrays[name] for name in ("time", "covariates", "id", "censored")]
    if replicates is not None:
        fit = ProportionalIntensityNHPP.fit(*inputs)
        seconds, test = measure_best_time(
            lambda: fit.cramer_von_mises(n_boot=replicates, random_state=0)
        )
        return seconds, [test.statistic, test.p_value]

    def fit_model():
        fit = ProportionalIntensityNHPP.fit(*inputs)
        return np.delete([np.append(fit.params, fit.coeffs), fit.standard_errors()], 1, axis=1)

    return measure_best_time(fit_model)


def fit_frailty_cox(arrays, terms):
    """Return the coefficients of a Cox model with a gamma frailty."""
    import survival

    formula = f"Surv(start,stop,status)~{'+'.join(terms)}+frailty(id)"
    seconds, fit = measure_best_time(
        lambda: survival.coxph(formula, arrays, ties="breslow", timefix=False)
    )
    return seconds, survival.coef(fit)


def fit_frailty_power_law(arrays):
    """Return the coefficients. The time includes the standard errors."""
    from surpyval.recurrent import ProportionalIntensityNHPP

    def fit_model():
        inputs = [arrays[name] for name in ("time", "covariates", "id", "censored")]
        fit = ProportionalIntensityNHPP.fit(*inputs, frailty="gamma")
        fit.standard_errors()
        return fit.coeffs

    return measure_best_time(fit_model)


def fit_poisson(arrays):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family="poisson", alpha=0)
    return measure_best_time(
        lambda: model.fit(arrays["x"], arrays["y"], offset=arrays["offset"]).coef_
    )


def _create_spline_transformer(edges):
    from sklearn.preprocessing import SplineTransformer

    return SplineTransformer(knots=edges[:, None], extrapolation="periodic", include_bias=False)


def build_periodic_basis(arrays):
    """Return the first 1,000 rows of the basis."""
    transformer = _create_spline_transformer(arrays["edges"])
    return measure_best_time(lambda: transformer.fit_transform(arrays["week"][:, None])[:1000])


def fit_periodic_logistic(arrays):
    """Return the estimates and standard errors of the two covariates."""
    from glum import GeneralizedLinearRegressor

    transformer, y = _create_spline_transformer(arrays["edges"]), arrays["y"]

    def fit_model():
        basis = transformer.fit_transform(arrays["week"][:, None])
        x = np.column_stack([arrays["first"], arrays["second"], basis])
        model = GeneralizedLinearRegressor(family="binomial", alpha=0).fit(x, y)
        errors = model.std_errors(x, y, robust=False, expected_information=True, dispersion=1.0)
        return [model.coef_[:2], errors[1:3]]

    return measure_best_time(fit_model)


def forecast_counts(arrays, season_lengths, horizon):
    """Return means and 95% bounds, with shape (3, groups, horizon)."""
    from statsforecast.models import MSTL, AutoETS

    model = (
        AutoETS(season_length=season_lengths[0])
        if max(season_lengths) <= 12
        else MSTL(season_length=season_lengths)
    )

    def forecast_groups():
        results = [model.forecast(counts, horizon, level=[95]) for counts in arrays["counts"]]
        return [[result[name] for result in results] for name in ("mean", "lo-95", "hi-95")]

    with warnings.catch_warnings(action="ignore"):
        model.forecast(arrays["counts"][0], horizon)  # Excludes any compilation from the time.
        return measure_best_time(forecast_groups, min_seconds=0)


if __name__ == "__main__":
    directory, name, options = sys.argv[1:]
    with np.load(Path(directory, "arrays.npz")) as archive:
        seconds, result = globals()[name](dict(archive), **json.loads(options))
    Path(directory, "result.json").write_text(json.dumps([seconds, np.asarray(result).tolist()]))
