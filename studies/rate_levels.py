"""Coverage, size and power of the rate model's defaults, on logs from `cy.simulate`.

Usage: python -m studies.rate_levels [runs] [output_directory]
"""

import itertools
import sys

import numpy as np
import polars as pl

import polars_cyclic as cy
from studies.cells import (
    get_cell_path,
    mark_covered,
    mark_covered_phases,
    mark_rejections,
    print_table,
    summarise_cell,
)

RATE, EFFECT, PEAK = 3.0, 0.5, 0.3
CELLS = list(itertools.product((6, 30, 300), (0.0, 0.5), (3, 8)))
PHASES = np.arange(8) / 8


def compute_season(phase):
    return 1 + 0.6 * np.cos(2 * np.pi * (phase - PEAK))


def compute_true_baseline(gap):
    return RATE * (
        gap + 0.3 / np.pi * (np.sin(2 * np.pi * (gap - PEAK)) + np.sin(2 * np.pi * PEAK))
    )


def simulate_fit(subjects, frailty, cycles, seed, effect=EFFECT, opposed=False, **options):
    """Return a fit to some cycles, its subjects, and their events in the next cycle.

    Half the subjects are treated, and a third enter during the first cycle.
    """
    subject_index = np.arange(subjects)
    fleet = pl.DataFrame({"x": subject_index % 2})
    log = cy.simulate(
        fleet,
        cycles=cycles + 1,
        rate=RATE,
        effects={"x": effect},
        frailty=frailty,
        seed=seed,
        **options,
    )
    entry = np.random.default_rng(seed).random(subjects) * (subject_index % 3 == 2)
    events, exposure = log.events, log.exposure.with_columns(start=entry)
    if opposed:  # the treated peak a quarter of a cycle later
        time = pl.col("time")
        events = events.with_columns(time=(time + pl.col("id") % 2 * 0.25) % (cycles + 1))
    past = events.filter(pl.col("time") <= cycles, pl.col("time") > entry[events["id"].to_numpy()])
    history = cy.Cyclic(past).events(id="id", time="time", exposure=exposure, until=cycles)
    return history.fit_rate(["x"], cycle=1), fleet, events.filter(pl.col("time") > cycles)


def score_forecast(fit, fleet, future, cycles, name):
    table = fit.predict(fleet, by=[], start=cycles, stop=cycles + 1, method="model")
    row = table.row(0, named=True)
    return table, {
        name: row["pred_low"] <= future.height <= row["pred_high"],
        f"{name} width": (row["pred_high"] - row["pred_low"]) / row["estimate"],
    }


def run_replicate(subjects, frailty, cycles, seed):
    fit, fleet, future = simulate_fit(subjects, frailty, cycles, seed, season=compute_season)
    total, results = score_forecast(fit, fleet, future, cycles, "forecast")
    gaps = np.linspace(0.02, 1, 50)
    baseline = fit.baseline(gaps, band=True, seed=seed)
    results |= {
        "coefficient": mark_covered(fit.coefficients(), EFFECT)[0],
        "baseline": mark_covered(baseline, compute_true_baseline(gaps))[[24, 49]].mean(),
        "band": mark_covered(baseline, compute_true_baseline(gaps), "band_low", "band_high").all(),
        "curve": mark_covered(fit.curve(at=PHASES), RATE * compute_season(PHASES)).mean(),
        "peak": mark_covered_phases(fit.peaks().head(1), PEAK),
        "mean": mark_covered(total, RATE * np.exp(EFFECT * fleet["x"].to_numpy()).sum())[0],
        "periodicity size": mark_rejections(fit.test_periodicity(seed=seed)),
        "constant size": mark_rejections(fit.test_constant(seed=seed)),
        "wald power": mark_rejections(fit.test("x")),
    }
    flat, _, _ = simulate_fit(subjects, frailty, cycles, seed, effect=0.0)
    results |= {
        "wald size": mark_rejections(flat.test("x")),
        "season size": mark_rejections(flat.test_seasonality(seed=seed)),
    }
    if seed % 4 == 0:
        shocked, fleet, future = simulate_fit(
            subjects, frailty, cycles, seed, season=compute_season, shock=0.15
        )
        results |= score_forecast(shocked, fleet, future, cycles, "shock")[1]
        opposed, _, _ = simulate_fit(
            subjects, frailty, cycles, seed, season=compute_season, opposed=True
        )
        results["season power"] = mark_rejections(fit.test_seasonality(seed=seed))
        results["periodicity power"] = mark_rejections(shocked.test_periodicity(seed=seed))
        results["constant power"] = mark_rejections(opposed.test_constant(seed=seed))
    return results


def run_cell(subjects, frailty, cycles, runs, output_directory=None):
    key = subjects, frailty, cycles
    return summarise_cell(
        lambda run: run_replicate(*key, 10**4 * CELLS.index(key) + run),
        runs,
        get_cell_path(output_directory, "rate", *key),
    )


def main(runs=1000, output_directory=None):
    summaries = {key: run_cell(*key, int(runs), output_directory) for key in CELLS}
    intervals = ["coefficient", "baseline", "band", "curve", "peak", "mean", "forecast"]
    intervals += ["forecast width", "shock", "shock width", "refused"]
    tests = itertools.product(("wald", "season", "periodicity", "constant"), ("size", "power"))
    for names in (intervals, list(map(" ".join, tests))):
        print_table(("subjects", "frailty", "cycles"), summaries, names)


if __name__ == "__main__":
    main(*sys.argv[1:])
