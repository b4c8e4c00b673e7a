"""Small logs that many tests share."""

import polars as pl

import polars_cyclic as cy


def make_four_subject_dataset():
    """Four subjects on (0, 6]. Its β is ln 4, with a robust error of 0.707107."""
    events = pl.DataFrame({"id": list("AABCC"), "time": [1, 4, 2, 3, 5]})
    return events, pl.DataFrame({"id": list("ABCD"), "start": 0, "stop": 6, "x": [1, 0, 1, 0]})


def build_history(events, exposure, **options):
    return cy.Cyclic(events).events(id="id", time="time", exposure=exposure, **options)


def fit_robust_rate(events, exposure, covariates=("x",), cycle=6, **options):
    return build_history(events, exposure, **options).fit_rate(
        covariates, cycle=cycle, variance="robust"
    )
