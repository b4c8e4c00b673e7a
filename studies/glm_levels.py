"""The coverage of `fit_glm`'s default 95% intervals, and the size of its 5% tests.

Run `python studies/glm_levels.py [runs] [study ...]`. A figure is a percentage of seeded runs. A
forecast's median width over its estimate follows in brackets. `relative width` is the mean width of
a coefficient's interval, as a percentage of that under `variance="model"`.
"""

import itertools
import sys

import numpy as np
import polars as pl
from scipy import signal, special

import polars_cyclic as cy

EFFECT, PEAK_PHASE = 0.4, 0.3


def compute_wave(time, period):
    return np.cos(2 * np.pi * (time / period - PEAK_PHASE))


def draw_gamma(generator, variance, size):
    return generator.gamma(1 / variance, variance, size) if variance else np.ones(size)


def draw_autoregression(generator, correlation, size):
    """Return a stationary AR(1) series with variance 1."""
    innovations = generator.normal(0, np.sqrt(1 - correlation**2), size + 100)
    return signal.lfilter([1], [1, -correlation], innovations)[100:]


def is_covered(row, truth):
    """Return whether an interval, which may cross the end of the cycle, contains `truth`."""
    low, high = row["conf_low"], row["conf_high"]
    if low is None:
        return False
    return low <= truth <= high if low <= high else not high < truth < low


def is_rejected(fit):
    return fit.test_seasonality()["p_value"].item() < 0.05


def check_intervals(fit, period, level, amplitude):
    curve = fit.curve(points=13, scale="link")
    truth = pl.Series(level + amplitude * compute_wave(curve["gap"].to_numpy(), period))
    peak_row, _, amplitude_row = fit.peaks().head(3).iter_rows(named=True)
    return {
        "coefficient": is_covered(fit.coefficients().row(1, named=True), EFFECT),
        "curve": truth.is_between(curve["conf_low"], curve["conf_high"]).head(12).mean(),
        "peak": is_covered(peak_row, PEAK_PHASE * period),
        "amplitude": is_covered(amplitude_row, amplitude),
    }


def check_tests(seasonal_fit, null_fit):
    return {"size": is_rejected(null_fit), "power": is_rejected(seasonal_fit)}


def check_forecast(name, table, observed):
    """Return the share of `observed` within the bounds, and the first row's relative width."""
    low, high, mean = table.select("pred_low", "pred_high", "estimate").to_numpy().T
    coverage = np.mean((low <= observed) & (observed <= high))
    return {name: coverage, f"{name} width": ((high - low) / mean)[0]}


def run_panel(generator, subject_count, cycle_count, frailty, shock):
    """Monthly counts of subjects, half of them exposed. The last cycle is forecast."""
    month_count = 12 * (cycle_count + 1)
    subject, month = np.divmod(np.arange(subject_count * month_count), month_count)
    rows = pl.DataFrame({"id": subject, "t": month + 0.5, "x": subject % 2})
    is_past = month < 12 * cycle_count
    shocks = draw_gamma(generator, shock**2, cycle_count + 1)[month // 12]
    null_mean = np.exp(EFFECT * (subject % 2)) * shocks
    mean = null_mean * np.exp(0.3 * compute_wave(month + 0.5, 12))
    subject_effects = draw_gamma(generator, frailty, subject_count)[subject]
    counts = generator.poisson(mean * subject_effects)

    def fit_counts(y):
        frame = rows.with_columns(y=y).filter(is_past)
        return frame.cyclic.fit_glm("y", ["x", cy.Cosinor("t", 12)], family="poisson", cluster="id")

    fit, future, observed = fit_counts(counts), rows.filter(~is_past), counts[~is_past]
    return (
        check_intervals(fit, 12, EFFECT / 2, 0.3)
        | check_tests(fit, fit_counts(generator.poisson(null_mean * subject_effects)))
        | check_forecast("month", fit.predict(future.head(72)), observed[:72])
        | check_forecast("fleet", fit.predict(future, by=[]), observed.sum())
    )


def run_count_series(generator, cycle_count, correlation, shock):
    """One weekly series of about 30 counts, with log-normal noise of 20%."""
    size = 52 * (cycle_count + 1)
    time, x = np.arange(size) + 0.5, np.arange(size) % 2
    noise = np.exp(0.2 * draw_autoregression(generator, correlation, size) - 0.02)
    shocks = np.repeat(draw_gamma(generator, shock**2, cycle_count + 1), 52)
    null_mean = 30 * np.exp(EFFECT * x) * noise * shocks
    rows, terms = pl.DataFrame({"t": time, "x": x}), ["x", cy.Cosinor("t", 52)]
    counts = generator.poisson(null_mean * np.exp(0.3 * compute_wave(time, 52)))
    fit, null_fit = (
        rows.with_columns(y=y).head(-52).cyclic.fit_glm("y", terms, family="poisson")
        for y in (counts, generator.poisson(null_mean))
    )
    future, observed = rows.tail(52), counts[-52:]
    return (
        check_intervals(fit, 52, np.log(30) + EFFECT / 2, 0.3)
        | check_tests(fit, null_fit)
        | check_forecast("week", fit.predict(future), observed)
        | check_forecast("quarter", fit.predict(future, every=13), observed.reshape(4, 13).sum(1))
        | check_forecast("year", fit.predict(future, by=[]), observed.sum())
    )


def run_null_series(generator, response, time_column, cycle_count, correlation):
    """A series without a season, and a covariate without an effect that steps up half way."""
    period = {"days": 365, "weeks": 52, "week number": 52, "month number": 12}[time_column]
    index = np.arange(period * cycle_count)
    latent = draw_autoregression(generator, correlation, len(index))
    y, family = {
        "Gaussian": lambda: (latent, "gaussian"),
        "0/1": lambda: (latent > 0.5, "binomial"),
        "counts": lambda: (generator.poisson(30 * np.exp(0.2 * latent)), "poisson"),
    }[response]()
    time = index % period + 1 if time_column.endswith("number") else index + 0.5
    rows = pl.DataFrame({"t": time, "after": 2 * index >= len(index), "y": y})
    terms = [cy.Cosinor("t", period), *["after"] * (cycle_count > 1)]
    fit = rows.cyclic.fit_glm("y", terms, family=family)
    is_step_covered = is_covered(fit.coefficients().row(-1, named=True), 0)
    return {"size": is_rejected(fit), "step": is_step_covered if cycle_count > 1 else None}


def run_independent_series(generator, family, cycle_count):
    """Independent weekly rows, whose season the model-based test finds in about 50% of runs."""
    time = np.arange(52 * cycle_count) + 0.5
    information = {"gaussian": 1, "binomial": 0.25, "poisson": 30}[family] * len(time) / 2
    eta = np.sqrt(5 / information) * compute_wave(time, 52)
    y = {
        "gaussian": lambda: generator.normal(eta),
        "binomial": lambda: generator.binomial(1, special.expit(eta)),
        "poisson": lambda: generator.poisson(30 * np.exp(eta)),
    }[family]()
    rows = pl.DataFrame({"t": time, "y": y})
    default, model = (
        rows.cyclic.fit_glm("y", [cy.Cosinor("t", 52)], family=family, variance=variance)
        for variance in ("auto", "model")
    )
    first, second = (fit.coefficients().row(1, named=True) for fit in (default, model))
    return {
        "power": default.test_seasonality(method="wald")["p_value"].item() < 0.05,
        "model's power": model.test_seasonality(method="wald")["p_value"].item() < 0.05,
        "relative width": (first["conf_high"] - first["conf_low"])
        / (second["conf_high"] - second["conf_low"]),
    }


def run_independent_rows(generator, family, row_count, amplitude, harmonics):
    time, x = generator.uniform(0, 24, row_count), np.arange(row_count) % 2

    def fit_predictor(eta):
        is_gaussian = family == "gaussian"
        y = generator.normal(eta) if is_gaussian else generator.binomial(1, special.expit(eta))
        frame = pl.DataFrame({"t": time, "x": x, "y": y})
        return frame.cyclic.fit_glm("y", ["x", cy.Cosinor("t", 24, harmonics)], family=family)

    fit = fit_predictor(EFFECT * x + amplitude * compute_wave(time, 24))
    null_fit = fit_predictor(EFFECT * x)
    return check_intervals(fit, 24, EFFECT / 2, amplitude) | check_tests(fit, null_fit)


def run_extension(generator, method):
    """Whether the default interval covers: a curve for REML, and otherwise a coefficient."""
    if method == "REML spline":
        time = generator.uniform(0, 52, 500)
        y = generator.poisson(
            np.exp(1 + 0.5 * compute_wave(time, 52) + 0.3 * compute_wave(time, 26))
        )
        term = cy.PeriodicCS("t", 52, knots=12, penalty="reml")
        fit = pl.DataFrame({"t": time, "y": y}).cyclic.fit_glm("y", [term], family="poisson")
        curve = fit.curve(at=range(0, 52, 2), scale="link")
        gaps = curve["gap"].to_numpy()
        truth = pl.Series(1 + 0.5 * compute_wave(gaps, 52) + 0.3 * compute_wave(gaps, 26))
        return {"coverage": truth.is_between(curve["conf_low"], curve["conf_high"]).mean()}
    terms, options = ["x"], {"family": "poisson"}
    if method == "Firth, 40 rows":
        rows = pl.DataFrame({"x": generator.normal(size=40)})
        y = generator.binomial(1, special.expit(EFFECT * rows["x"].to_numpy() - 1))
        options = {"penalty": "firth"}
    elif method == "case-crossover":
        day = np.arange(728)
        x, noise = (draw_autoregression(generator, 0.7, len(day)) for _ in range(2))
        rows = pl.DataFrame({"t": day, "x": x, "set": day // 28 * 7 + day % 7})
        y = generator.poisson(30 * np.exp(EFFECT * x + 0.15 * noise))
        terms, options = ["x", cy.Cosinor("t", 364)], options | {"strata": "set"}
    elif method == "two-way, 30 by 20":
        first, second = np.divmod(np.arange(600), 20)
        x, noise = (
            generator.normal(size=30)[first] + generator.normal(size=20)[second] for _ in range(2)
        )
        rows = pl.DataFrame({"first": first, "second": second, "x": x})
        y = generator.poisson(5 * np.exp(EFFECT * x + 0.2 * noise))
        options["cluster"] = ["first", "second"]
    else:
        east, north = np.divmod(np.arange(900), 30)
        fields = generator.normal(size=(2, 32, 32))
        x, noise = (
            signal.convolve2d(field, np.ones((3, 3)) / 3, "valid").ravel() for field in fields
        )
        rows = pl.DataFrame({"east": east, "north": north, "x": x})
        y = generator.poisson(5 * np.exp(EFFECT * x + 0.3 * noise))
        options["cluster"] = cy.Spatial("east", "north", radius=8)
    fit = rows.with_columns(y=y).cyclic.fit_glm("y", terms, **options)
    return {"coverage": is_covered(fit.coefficients().filter(term="x").row(0, named=True), EFFECT)}


STUDIES = {
    "null_series": (
        run_null_series,
        ("response", "time", "cycles", "autocorrelation"),
        [
            *itertools.product(("Gaussian", "0/1"), ["weeks"], (3, 5, 10, 50), [0.7]),
            *itertools.product(("Gaussian", "0/1", "counts"), ["days"], [1], [0.7]),
            ("counts", "weeks", 1, 0.7),
            *itertools.product(["counts"], ("week number", "month number"), (3, 5, 10, 50), [0.7]),
            *itertools.product(("Gaussian", "0/1", "counts"), ["weeks"], [5], [0]),
        ],
    ),
    "independent_series": (
        run_independent_series,
        ("family", "cycles"),
        list(itertools.product(("gaussian", "binomial", "poisson"), (5, 10))),
    ),
    "count_series": (
        run_count_series,
        ("cycles", "autocorrelation", "shock"),
        [(count, *noise) for count in (3, 8) for noise in [(0, 0), (0.7, 0), (0.7, 0.15)]],
    ),
    "panel": (
        run_panel,
        ("subjects", "cycles", "frailty variance", "shock"),
        [
            (subject_count, *design)
            for subject_count in (6, 30, 300)
            for design in [(3, 0, 0), (3, 0.5, 0.15), (8, 0.5, 0)]
        ],
    ),
    "independent_rows": (
        run_independent_rows,
        ("family", "rows", "amplitude", "harmonics"),
        [
            ("binomial", 300, 0.2, 1),
            ("binomial", 300, 0.8, 2),
            ("gaussian", 20, 0.3, 1),
            ("gaussian", 20, 1.5, 1),
        ],
    ),
    "extensions": (
        run_extension,
        ("method",),
        [
            ("REML spline",),
            ("Firth, 40 rows",),
            ("case-crossover",),
            ("two-way, 30 by 20",),
            ("spatial, 30 by 30",),
        ],
    ),
}


def summarise_runs(run, settings, run_count, seed):
    generator = np.random.default_rng(seed)
    results = pl.DataFrame([run(generator, *settings) for _ in range(run_count)]).cast(pl.Float64)
    figures = {}
    for name, values in results.to_dict().items():
        if name.endswith(" width") and name.removesuffix(" width") in figures:
            figures[name.removesuffix(" width")] += f" ({values.median():.2f})"
        else:
            figures[name] = "" if values.mean() is None else f"{100 * values.mean():.1f}"
    return figures


def main(run_count="1000", *selected):
    for study_index, (study, (run, setting_names, cells)) in enumerate(STUDIES.items()):
        if selected and study not in selected:
            continue
        print(f"### {study}\n\n{int(run_count):,} runs a cell.\n")
        for index, settings in enumerate(cells):
            figures = summarise_runs(run, settings, int(run_count), [study_index, index])
            if not index:
                header = [*setting_names, *figures]
                print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
            print(f"| {' | '.join([*map(str, settings), *figures.values()])} |", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
