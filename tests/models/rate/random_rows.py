"""Random rows for the brute-force rate model, and the same rows as a history."""

import numpy as np
import polars as pl

import polars_cyclic as cy
from tests import reference_implementation as brute_force

PERIOD = 3.0


def draw_rows(seed, subjects=12):
    """Return rows with late entry, gaps, changing covariates, weights, offsets and tied events."""
    rng, rows = np.random.default_rng(seed), []
    for subject in range(subjects):
        edges = np.sort(rng.choice(np.arange(-4, 40), 4, replace=False)) / 4
        for part in np.flatnonzero([True, rng.random() < 0.6, True]):
            start, stop = edges[part : part + 2]
            times = rng.choice(np.arange(start + 0.25, stop + 0.1, 0.25), rng.poisson(stop - start))
            z = (subject % 2, round(rng.normal(), 1))
            rows.append(
                brute_force.Row(
                    subject,
                    start,
                    stop,
                    z,
                    tuple(times),
                    rng.choice([0.5, 1, 2]),
                    rng.choice([0, 0.3]),
                )
            )
    return rows


def build_history(rows):
    exposure = pl.DataFrame(
        [(r.id, r.start, r.stop, *r.z, r.weight, r.offset) for r in rows],
        {"id": pl.Int64} | dict.fromkeys(["start", "stop", "a", "b", "w", "o"], pl.Float64),
        orient="row",
    )
    events = pl.DataFrame([(r.id, t) for r in rows for t in r.events], ["id", "time"], orient="row")
    return cy.Cyclic(events).events(id="id", time="time", exposure=exposure)


def fit_rows(rows, **options):
    options = {"cycle": PERIOD, "variance": "robust", "weights": "w", "offset": "o"} | options
    return build_history(rows).fit_rate(["a", "b"], **options)


def stack_estimates(fitted):
    tables = fitted.coefficients(), fitted.baseline()
    return np.concatenate([table.select("estimate", "std_error").to_numpy() for table in tables])
