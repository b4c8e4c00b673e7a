"""The intensity model beside SurPyval and glum, from rows in memory to standard errors.

Each peer's arrays are built beforehand, and the results are compared.
"""

import re
from datetime import date
from functools import partial

import numpy as np
import polars as pl
from common import (
    create_parser,
    format_seconds,
    format_speedup,
    measure_best_time,
    print_header,
    print_row,
    scale_count,
)
from peer_environment import run_peer

import polars_cyclic as cy

EFFECTS = {"coastal": 0.5, "load": -0.2}


def fit_model(log, terms=(), **options):
    """Return the fit, and rows of estimates and standard errors: the shape, then coefficients."""
    fit = log.history().fit_intensity([*EFFECTS, *terms], **options)
    table = pl.concat([fit.parameters().head(1), fit.coefficients()], how="diagonal")
    return fit, table.select("estimate", "std_error").to_numpy().T


def simulate_ageing_log(event_count, events_per_subject, frailty=0.0):
    return cy.simulate(
        round(event_count / events_per_subject),
        cycle=100.0,
        cycles=5,
        rate=events_per_subject / 4.7,
        effects=EFFECTS,
        shape=1.5,
        frailty=frailty,
        censoring=0.5,
        seed=1,
    )


def simulate_seasonal_log(mode, **options):
    return cy.simulate(
        scale_count(50_000, mode),
        effects=EFFECTS,
        season=lambda phase: np.exp(0.4 * np.cos(2 * np.pi * phase)),
        shape=1.5,
        new_at_entry=True,
        seed=1,
        **{"cycles": 5, "rate": 5.55, "entry": 0.6, "censoring": 0.3, **options},
    )


def build_surpyval_arrays(log):
    ends = log.exposure.select("id", time="stop", censored=1)
    rows = pl.concat([log.events.with_columns(censored=0), ends]).join(log.exposure, "id")
    rows = rows.sort("id", "time")
    arrays = {name: rows[name].to_numpy() for name in ("time", "id", "censored")}
    return arrays | {"covariates": rows.select(*EFFECTS).to_numpy()}


def build_weekly_arrays(log):
    """Approximate the model by a Poisson regression with a row for each subject and week."""
    week = 7 / 365.25
    weeks = pl.int_ranges(
        (pl.col("start") // week).cast(int), (pl.col("stop") // week + 1).cast(int)
    )
    counts = log.events.group_by("id", week=(pl.col("time") // week).cast(int)).len()
    start = pl.max_horizontal("start", pl.col("week") * week)
    stop = pl.min_horizontal("stop", (pl.col("week") + 1) * week)
    midpoint = (start + stop) / 2
    rows = (
        log.exposure.with_columns(week=weeks)
        .explode("week")
        .join(counts, ["id", "week"], "left")
        .filter(stop > start)
        .select(
            (midpoint - pl.col("start")).log().alias("age"),
            *EFFECTS,
            cos=(2 * np.pi * midpoint).cos(),
            sin=(2 * np.pi * midpoint).sin(),
            y=pl.col("len").fill_null(0).cast(float),
            offset=(stop - start).log(),
        )
    )
    arrays = {name: rows[name].to_numpy() for name in ("y", "offset")}
    return arrays | {"x": rows.drop("y", "offset").to_numpy()}


def print_result(name, peer, seconds, peer_seconds):
    print_row(name, peer, format_seconds(peer_seconds), format_speedup(seconds, peer_seconds))


def compare_power_law(name, mode, *, event_count):
    log = simulate_ageing_log(scale_count(event_count, mode), 20)
    peer_seconds, expected = run_peer("fit_power_law", build_surpyval_arrays(log))
    # SurPyval's standard errors are model-based, so "auto" compares the estimates alone.
    for variance, row_count in (("model", 2), ("auto", 1)):
        seconds, (_, actual) = measure_best_time(partial(fit_model, log, variance=variance))
        np.testing.assert_allclose(actual[:row_count], expected[:row_count], rtol=2e-3)
        print_result(f'{name}, variance="{variance}"', "SurPyval", seconds, peer_seconds)


def compare_bootstrap(name, mode):
    log = simulate_ageing_log(170, 4.2)
    seconds, test = measure_best_time(partial(fit_model(log)[0].goodness_of_fit, 199))
    peer_seconds, (statistic, p_value) = run_peer(
        "fit_power_law", build_surpyval_arrays(log), replicates=199
    )
    np.testing.assert_allclose(test["statistic"].item(), statistic, rtol=2e-3)
    np.testing.assert_allclose(test["p_value"].item(), p_value, atol=0.15)
    print_result(name, "SurPyval", seconds, peer_seconds)


def compare_seasonal(name, mode):
    log, terms = simulate_seasonal_log(mode), [cy.Cosinor("time", 1.0)]
    seconds, (_, actual) = measure_best_time(lambda: fit_model(log, terms, origin="start"))
    arrays = build_weekly_arrays(log)
    peer_seconds, expected = run_peer("fit_poisson", arrays)
    expected[0] += 1  # The shape is the slope in log age, plus 1.
    np.testing.assert_allclose(actual[0], expected, atol=2e-3)  # Weekly rows approximate.
    peer = f"glum, {len(arrays['y']):,} weekly rows, no standard errors"
    print_result(name, peer, seconds, peer_seconds)


def time_seasonal(name, mode, *, term, **options):
    log = simulate_seasonal_log(mode, **options)
    seconds, _ = measure_best_time(lambda: fit_model(log, [term], origin="start"))
    print_row(name, "-", "-", format_seconds(seconds))


QUICK_CASES = {
    "power law, 1k events": partial(compare_power_law, event_count=1_000),
    "power law, 100k events": partial(compare_power_law, event_count=100_000),
    "ageing and season, 1M events, 50,000 subjects": compare_seasonal,
}
CASES = QUICK_CASES | {
    "the same on dates": partial(
        time_seasonal, term=cy.Cosinor("time", "1y"), cycle="1y", start=date(2020, 1, 1)
    ),
    "the same with a spline": partial(time_seasonal, term=cy.PeriodicCS("time", 1.0)),
    "the same over 3,650 cycles": partial(
        time_seasonal, term=cy.Cosinor("time", 1.0), cycles=3650, rate=0.0076
    ),
    "bootstrap test, 199 replicates of 160 events": compare_bootstrap,
}


def main():
    options = create_parser(__doc__).parse_args()
    print_header("Intensity model", "Peer", "Peer's time", "polars_cyclic")
    for name, run_case in (CASES if options.mode == "full" else QUICK_CASES).items():
        if re.search(options.pattern, name):
            run_case(name, options.mode)


if __name__ == "__main__":
    main()
