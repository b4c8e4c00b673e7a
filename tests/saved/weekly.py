"""Small fits of each kind to one weekly log with string ids."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

import polars_cyclic as cy

MODELS = ["rate", "intensity", "glm", "grouped"]
START = datetime(2024, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))
LOAD = pl.col("y").abs().sqrt().alias("load")
NEW_ROWS = pl.DataFrame({"site": ["north", "south"], "x": [0, 1], "y": [0.3, 2.0]}).with_columns(
    start=START + timedelta(30), stop=START + timedelta(39.4), time=START + timedelta(31.7)
)


def fit_weekly_model(model):
    log = cy.simulate(
        16,
        cycle="1w",
        cycles=4,
        start=START,
        rate={"a": 1.2, "b": 1.0},
        effects={"x": 0.4, "y": 0},
        season=lambda phase: 1.5 + np.sin(2 * np.pi * phase),
    )
    ids = pl.format("serial-{}", "id").alias("id")
    events = log.events.with_columns(ids)
    exposure = log.exposure.with_columns(ids, site=pl.Series(["north", "south"] * 8))
    history = events.cyclic.events(id="id", time="time", type="type", exposure=exposure)
    season = cy.PeriodicCS("time", "1w", 3)
    if model == "glm":
        return events.join(exposure, "id").cyclic.fit_glm(
            pl.col("type") == "a", ["site", LOAD, season], cluster="id"
        )
    if model == "intensity":
        return history.fit_intensity(["site", season], shared=[LOAD], origin=START)
    if model == "grouped":
        return history.fit_rate([LOAD], cycle="1w", by="site")
    return history.fit_rate(["site"], shared=[LOAD], cycle="1w")


def list_results(fit, **predict_options):
    tables = [fit.coefficients(), fit.covariance(), fit.statistics(), fit.test()]
    return [*tables, fit.predict(NEW_ROWS, **predict_options), fit.curve(points=5), fit.peaks()]
