from datetime import date, timedelta

import numpy as np
import polars as pl

import polars_cyclic as cy

FIRST, LAST = date(2021, 1, 1), date(2023, 12, 31)
DAYS = pl.date_range(FIRST, LAST, eager=True).alias("time")
NEXT_YEAR = {"start": date(2024, 1, 1), "stop": date(2024, 12, 31)}


def build_series_history(counts, times=DAYS, **options):
    window = {"since": times[0], "until": times[-1]} | options
    frame = pl.DataFrame({"time": times, "count": counts})
    return cy.Cyclic(frame).events(time="time", count="count", **window)


def draw_panel(means, seed=0, first=FIRST):
    """Return a log of Poisson counts from means of shape (subjects, days), and its subjects."""
    counts = np.random.default_rng(seed).poisson(means)
    ids, days = np.nonzero(counts)
    times = pl.date_range(first, first + timedelta(means.shape[1] - 1), eager=True)
    events = pl.DataFrame({"id": ids, "time": times.gather(days), "count": counts[ids, days]})
    return events, pl.DataFrame({"id": np.arange(len(means))})


def build_panel_history(events, subjects, start=FIRST, stop=LAST, **options):
    return cy.Cyclic(events.filter(pl.col("time").is_between(start, stop))).events(
        id="id", time="time", count="count", exposure=subjects, start=start, stop=stop, **options
    )
