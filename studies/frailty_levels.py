"""The coverage of a frailty model's default intervals, and the size of its boundary test.

Usage: python studies/frailty_levels.py [RUN_COUNT]
"""

import sys
from dataclasses import replace

import numpy as np
import polars as pl

import polars_cyclic as cy

RATE, EFFECT = 2.0, 0.4
# Subjects, the frailty's variance, and its distribution.
DESIGNS = [(30, 0.7, "gamma"), (150, 0.7, "gamma"), (150, 0.0, "gamma"), (150, 0.7, "lognormal")]


def simulate_history(subject_count, variance, distribution, seed):
    options = {"effects": {"x": EFFECT}, "cycles": 3, "entry": 0.5, "censoring": 0.3, "seed": seed}
    log = cy.simulate(subject_count, **options)
    generator, exposure, frailties = (
        np.random.default_rng([seed, 1]),
        log.exposure,
        np.ones(subject_count),
    )
    if distribution == "lognormal":
        log_variance = np.log1p(variance)
        frailties = generator.lognormal(-log_variance / 2, log_variance**0.5, subject_count)
    elif variance:
        frailties = generator.gamma(1 / variance, variance, subject_count)
    start, stop, x = exposure.select("start", "stop", "x").to_numpy().T
    counts = generator.poisson(RATE * frailties * np.exp(EFFECT * x) * (stop - start))
    rows = np.repeat(np.arange(subject_count), counts)
    events = pl.DataFrame(
        {"id": exposure["id"][rows], "time": generator.uniform(start[rows], stop[rows])}
    )
    return replace(log, events=events).history(), frailties


def compute_coverage(table, truth):
    return np.mean(
        (table["conf_low"].to_numpy() <= truth) & (truth <= table["conf_high"].to_numpy())
    )


def run_study(run_count):
    print("design, model: coverage of β, θ, the baseline and the frailties; rejections of θ = 0")
    for design in DESIGNS:
        results = {"rate": [], "intensity": []}
        for seed in range(run_count):
            history, frailties = simulate_history(*design, seed)
            rate = history.fit_rate(["x"], cycle=1.0, frailty="gamma")
            intensity = history.fit_intensity(["x"], baseline="constant", frailty="gamma")
            fits = (rate, rate.baseline(1.0)), (intensity, intensity.parameters())
            for rows, (fit, baseline) in zip(results.values(), fits, strict=True):
                # Each run has many frailties, so a tenth of the runs is enough.
                effects = None if seed % 10 else fit.subject_effects()
                rows.append(
                    [
                        compute_coverage(fit.coefficients(), EFFECT),
                        compute_coverage(fit.frailty(), design[1]),
                        compute_coverage(baseline, RATE),
                        np.nan if effects is None else compute_coverage(effects, frailties),
                        fit.frailty()["p_value"].item() < 0.05,
                    ]
                )
        for name, rows in results.items():
            print(design, name, *(f"{value:.1%}" for value in np.nanmean(rows, axis=0)), flush=True)


if __name__ == "__main__":
    run_study(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
