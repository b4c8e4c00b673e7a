"""Every public method on zoned datetimes with string ids, at three sizes.

A method of a fit is timed on its first call, before the fit has cached any result.
"""

import io
import re
import time
from datetime import date, datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from common import create_parser, format_seconds, print_header, print_row

import polars_cyclic as cy

SEASON = cy.PeriodicRCS("time", "1y", 6)
START = datetime(2020, 1, 1, tzinfo=ZoneInfo("Europe/Berlin"))
YEAR = {"start": date(2025, 1, 1), "stop": date(2025, 12, 31)}


def simulate_inputs(event_count, lazy):
    def compute_season(phase):
        return 1 + 0.5 * np.cos(2 * np.pi * phase)

    options = {"cycle": "1y", "cycles": 5, "start": START, "season": compute_season}
    log = cy.simulate(
        event_count // 20,
        rate={"leak": 2.0, "wear": 1.6},
        effects={"x": 0.4, "y": -0.2},
        censoring=0.3,
        **options,
    )
    string_ids = pl.format("pump-{}", "id").alias("id")
    frames = {
        "log": log.events.with_columns(string_ids).sample(fraction=1, shuffle=True, seed=0),
        "fleet": log.exposure.with_columns(string_ids, site=pl.col("id") % 10),
        "single": cy.simulate(1, rate=event_count / 5, **options).events,
    }
    frames["rows"] = (
        frames["log"].join(frames["fleet"], "id").with_columns(leak=pl.col("type") == "leak")
    )
    data = SimpleNamespace(
        **{name: frame.lazy() if lazy else frame for name, frame in frames.items()}
    )
    data.history = data.log.cyclic.events(id="id", time="time", type="type", exposure=data.fleet)
    data.system = data.single.cyclic.events(time="time", since=START, until=date(2024, 12, 31))
    data.event_count = event_count
    return data


FITS = {
    "rate": lambda data: data.history.fit_rate(["x", "y"], cycle="1y"),
    "intensity": lambda data: data.history.fit_intensity(["x", "y", SEASON], origin="start"),
    "glm": lambda data: data.rows.cyclic.fit_glm("leak", ["x", "y", SEASON]),
}
DIRECT_CALLS = {
    "simulate": lambda data: cy.simulate(data.event_count // 20, rate=5.0, cycle="1y", start=START),
    "fold": lambda data: data.log.cyclic.fold("time", "1y"),
    "with_basis": lambda data: data.log.cyclic.with_basis(SEASON),
    "check": lambda data: data.history.check(["x", "y"]),
    "risk_sets": lambda data: data.history.risk_sets(["x", "y"]),
    "rate_table": lambda data: data.history.rate_table("site"),
    "to_intervals": lambda data: data.history.to_intervals(),
    "trend_test": lambda data: data.history.trend_test(),
    "find_period": lambda data: data.history.find_period(["1d", "1w", "1y"]),
    "backtest": lambda data: data.history.backtest(["x", "y"], cycle="1y", last=1),
    "plot.events": lambda data: data.history.plot.events(),
    **{f"fit_{name}": fit for name, fit in FITS.items()},
    "fit_rate, pooled": lambda data: data.history.fit_rate(
        ["x", "y"], cycle="1y", risk_sets="pooled"
    ),
    "fit_rate, clustered by 10 sites": lambda data: data.history.fit_rate(
        ["x", "y"], cycle="1y", cluster="site"
    ),
    "fit_rate, by 10 sites": lambda data: data.history.fit_rate(["x", "y"], cycle="1y", by="site"),
    "fit_rate and baseline, one subject": lambda data: data.system.fit_rate(cycle="1y").baseline(),
    "fit_intensity, one subject": lambda data: data.system.fit_intensity([SEASON], origin=START),
}


def save_and_load(fit, _):
    file = io.BytesIO()
    fit.save(file)
    file.seek(0)
    return cy.load(file)


def list_default_calls(*names):
    return {name: lambda fit, _, name=name: getattr(fit, name)() for name in names}


COMMON_METHODS = {
    "coefficients, covariance, statistics, test": lambda fit, _: (
        fit.coefficients(),
        fit.covariance(),
        fit.statistics(),
        fit.test(),
    ),
    **list_default_calls("curve", "peaks", "test_seasonality", "residuals"),
    "print": lambda fit, _: repr(fit),
    "plot.rate": lambda fit, _: fit.plot.rate(),
    "save and load": save_and_load,
}
FORECAST_METHODS = {
    **list_default_calls("cycles", "observed"),
    "predict each subject": lambda fit, data: fit.predict(data.fleet, **YEAR),
    "predict past windows": lambda fit, data: fit.predict(data.fleet),
    "predict by site and month": lambda fit, data: fit.predict(
        data.fleet, by="site", every="1mo", **YEAR
    ),
}
FIT_METHODS = {
    "rate": COMMON_METHODS
    | FORECAST_METHODS
    | list_default_calls("baseline", "test_periodicity", "test_constant")
    | {
        "baseline with band": lambda fit, _: fit.baseline(band=True),
        "baseline_covariance": lambda fit, _: fit.baseline_covariance(["30d", "200d"]),
    },
    "intensity": COMMON_METHODS
    | FORECAST_METHODS
    | list_default_calls("parameters", "test_ageing", "mean_cumulative")
    | {
        "rate": lambda fit, data: fit.rate(data.fleet, at="stop"),
        "simulate": lambda fit, data: fit.simulate(data.fleet),
        "goodness_of_fit, 3 replicates": lambda fit, _: fit.goodness_of_fit(replicates=3),
    },
    "glm": COMMON_METHODS
    | list_default_calls("origin_sensitivity")
    | {
        "predict": lambda fit, data: fit.predict(data.rows),
        "score": lambda fit, data: fit.score(data.rows),
        "cross_validate, once": lambda fit, _: fit.cross_validate(repeats=1),
    },
}


def measure_first_call(call, data, fit=None):
    times = []
    while len(times) < 3 and sum(times) < 0.3:
        arguments = (data,) if fit is None else (fit(data), data)
        start = time.perf_counter()
        if isinstance(result := call(*arguments), pl.LazyFrame):
            result.collect()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    options = create_parser(__doc__).parse_args()
    sizes = {
        "10k": (10**4, False),
        "100k": (10**5, False),
        "1M": (10**6, False),
        "1M, lazy": (10**6, True),
    }
    if options.mode != "full":
        sizes = {"100k": sizes["100k"]} if options.mode == "quick" else {"2k": (2_000, False)}
    datasets = [simulate_inputs(*size) for size in sizes.values()]
    calls = {name: (call, None) for name, call in DIRECT_CALLS.items()}
    for model, methods in FIT_METHODS.items():
        calls |= {f"{model}: {name}": (call, FITS[model]) for name, call in methods.items()}
    print_header("Call", *sizes)
    for name, (call, fit) in calls.items():
        if re.search(options.pattern, name):
            print_row(
                name,
                *(format_seconds(measure_first_call(call, inputs, fit)) for inputs in datasets),
            )


if __name__ == "__main__":
    main()
