"""The size of a saved rate model, and the accuracy of its standard errors."""

from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy
from polars_cyclic import _lossy
from tests.saved.helpers import assert_same_results, save_and_load, save_to_text

FIRST_DAY = date(2019, 1, 1)


def simulate_years(subject_count, rate, start=FIRST_DAY, cycles=3):
    return cy.simulate(
        subject_count,
        cycle="1y",
        cycles=cycles,
        start=start,
        rate=rate,
        effects={"x": 0.4, "y": 0.2},
        season=lambda phase: 1.5 + np.sin(2 * np.pi * phase),
        frailty=0.4,
        censoring=0.3,
    )


def build_windows(log, year, day_count):
    """Return a window from each day of `year`, for covariates drawn from the subjects'."""
    days = pl.date_range(date(year, 1, 1), date(year, 12, 31), eager=True)
    rows = log.exposure.select("x", "y").sample(len(days), with_replacement=True, seed=0)
    return rows.with_columns(start=days, stop=days + timedelta(day_count - 1))


@pytest.mark.parametrize(
    ("subject_count", "rate", "start", "options"),
    [
        (443, 1.0, FIRST_DAY, {}),
        (443, 20.0, FIRST_DAY, {"variance": "robust"}),
        (443, 2.0, FIRST_DAY, {"variance": "model"}),
        (7, 20.0, FIRST_DAY, {}),
        (900, 1.0, datetime(2019, 1, 1, tzinfo=ZoneInfo("Asia/Tehran")), {"variance": "robust"}),
        (900, 1.0, datetime(2019, 1, 1, tzinfo=ZoneInfo("Asia/Tehran")), {"cycle": None}),
    ],
)
def test_loaded_standard_errors_are_within_3_percent(subject_count, rate, start, options):
    options = {"cycle": "1y"} | options
    log = simulate_years(subject_count, rate, start, cycles=3 if options["cycle"] else 2.5)
    fit = log.history().fit_rate(["x", "y"], **options)
    loaded = save_and_load(fit)
    assert len(save_to_text(fit)) < 200_000
    calls = [
        (
            "predict",
            {
                "frame": build_windows(log, 2024 if options["cycle"] else 2020, days),
                "method": "model",
            },
        )
        for days in (1, 2, 7, 30, 100)
    ]
    calls += [("baseline", {})]
    if options["cycle"]:
        calls += [("curve", {}), ("peaks", {}), ("baseline", {"at": ["10d", "200d", "364d"]})]
    for method, arguments in calls:
        actual, expected = (getattr(model, method)(**arguments) for model in (loaded, fit))
        assert_same_results(actual, expected, is_compressed=True)


def test_pooled_variances_are_unbiased_when_events_come_in_bursts():
    log = simulate_years(10, 12.0)
    bursts = pl.concat(log.events.with_columns(pl.col("time") + timedelta(d)) for d in range(5))
    history = bursts.cyclic.events(id="id", time="time", exposure=log.exposure, outside="drop")
    fit = history.fit_rate(["x", "y"], cycle="1y", variance="robust")
    loaded = save_and_load(fit)
    for days in (1, 3, 7, 30):
        pooled, exact = (
            (model.predict(build_windows(log, 2023, days), method="model")["std_error"] ** 2).mean()
            for model in (loaded, fit)
        )
        assert pooled == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 9, 10, 37])
def test_lossy_codes_keep_their_error_bound(size):
    generator = np.random.default_rng(size)
    paths = generator.normal(size=(2, size)).cumsum(axis=1)
    paths -= paths[:, :1]
    positions, mask = generator.random(size).cumsum(), np.ones((size, size), bool)
    codes = _lossy.encode_paths(paths, positions, 0.1, mask[0])
    assert np.abs(_lossy.decode_paths(codes, paths[:, -1], positions, 0.1) - paths).max() <= 0.05
    matrix = np.abs(paths[0, :, None] - paths[0])
    matrix[0, -1] = matrix[-1, 0] = 0
    codes = _lossy.encode_symmetric(matrix, 0.1, mask)
    assert np.abs(_lossy.decode_symmetric(codes, size, 0.1) - matrix).max() <= 0.05
