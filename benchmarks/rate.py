"""The rate model beside PyPI `survival`, from rows in memory to robust standard errors."""

import io
import re
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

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

INPUT_FORMATS = ("events", "intervals")
FRAME_OPTIONS = {
    "sorted": {},
    "shuffled": {"shuffled": True},
    "lazy": {"shuffled": True, "lazy": True},
}


class Dataset:
    """One simulated log: as events with exposure, as intervals, and as the peer's arrays."""

    def __init__(
        self,
        event_count,
        *,
        events_per_subject=20,
        type_count=2,
        covariate_count=4,
        level_count=0,
        daily=False,
        time_varying=False,
        string_ids=False,
        zoned=False,
        ties="breslow",
    ):
        self.terms, self.ties = [f"x{index}" for index in range(covariate_count)], ties
        self.cycle, cycle_count = ("1d", 3650) if zoned else (365, 5)
        rate = events_per_subject / (0.8 * cycle_count * type_count)
        effect = 0.2 / max(covariate_count / 4, 1)
        log = cy.simulate(
            round(event_count / events_per_subject),
            cycle=self.cycle,
            cycles=cycle_count,
            rate={f"t{index}": rate for index in range(type_count)},
            effects={name: effect * (-1) ** index for index, name in enumerate(self.terms)},
            season=lambda phase: 1 + 0.5 * np.sin(2 * np.pi * phase),
            censoring=0.6,
            entry=0.3,
            start=datetime(2015, 1, 1, tzinfo=ZoneInfo("America/New_York")) if zoned else None,
            seed=7,
        )
        events, exposure = log.events, log.exposure
        if daily:
            events = events.with_columns(pl.col("time").ceil())
            exposure = exposure.with_columns(pl.col("start").floor(), pl.col("stop").ceil())
        if level_count:
            site = pl.format("site {}", pl.col("id").hash(1) % level_count)
            exposure, self.terms = exposure.with_columns(site=site), [*self.terms, "site"]
        if string_ids:
            ids = pl.format("pump-{}", "id").alias("id")
            events, exposure = events.with_columns(ids), exposure.with_columns(ids)
        # The peer cannot hold two events of one subject, type and time.
        self.events, self.exposure = events.unique(maintain_order=True), exposure
        history = create_history("events", self.events, self.exposure, None)
        self.intervals = history.to_intervals().collect()
        if time_varying:
            noise = np.random.default_rng(0).normal(size=self.intervals.height)
            self.intervals = self.intervals.with_columns(x1=pl.col("x1") + noise)
            self.exposure = self.intervals.drop("event")

    def prepare_fit(self, input_format, *, shuffled=False, lazy=False, **options):
        """Return a function that builds the history and fits it."""
        frames = [self.events, self.exposure, self.intervals]
        if shuffled:
            frames = [frame.sample(fraction=1, shuffle=True, seed=0) for frame in frames]
        if lazy:
            frames = [frame.lazy() for frame in frames]
        options = {"cycle": self.cycle, "ties": self.ties, "variance": "robust"} | options
        return lambda: create_history(input_format, *frames).fit_rate(self.terms, **options)

    def run_peer(self, by=None):
        """Fit the peer on a row per event, with a column per type and term."""
        rows = self.intervals.with_columns(pl.col("start", "stop").to_physical().cast(pl.Float64))
        design = rows.select(self.terms)
        if "site" in self.terms:
            dummies = design["site"].to_dummies()
            design = design.drop("site").hstack(dummies.select(sorted(dummies.columns)[1:]))
        type_indices = rows["type"].rank("dense").to_numpy().astype(int) - 1
        columns = [
            column.to_numpy() * (type_indices == index) * 1.0
            for index in range(type_indices.max() + 1)
            for column in design
        ]
        arrays = {f"z{index}": column for index, column in enumerate(columns)}
        arrays |= {name: rows[name].to_numpy() for name in ("start", "stop", "event")}
        arrays |= {"type": type_indices, "id": rows["id"].rank("dense").to_numpy().astype(int)}
        arrays["group"] = np.zeros(rows.height) if by is None else rows[by].to_numpy()
        return run_peer("fit_cox", arrays, ties=self.ties)


def create_history(input_format, events, exposure, intervals):
    if input_format == "events":
        return events.cyclic.events(id="id", time="time", type="type", exposure=exposure)
    return intervals.cyclic.intervals(id="id", count="event", type="type")


def assert_same_results(table, expected):
    np.testing.assert_allclose(table["estimate"], expected[0], rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(table["std_error"], expected[1], rtol=1e-5)


def compare_fits(name, dataset, mode):
    peer_seconds, expected = dataset.run_peer()
    cells = []
    for input_format in INPUT_FORMATS:
        for order, options in FRAME_OPTIONS.items():
            if mode == "full" or order == "shuffled":
                fit = dataset.prepare_fit(input_format, **options)
                seconds, table = measure_best_time(lambda fit=fit: fit().coefficients(), 0.6)
                assert_same_results(table, expected)
                cells.append(format_speedup(seconds, peer_seconds))
    print_row(name, format_seconds(peer_seconds), *cells)


QUICK_CASES = {
    "1M events, continuous times": (10**6, {}),
    "100k events": (10**5, {}),
    "1k events": (10**3, {}),
    "1M rows, changing covariate": (10**6, {"time_varying": True}),
    "1M events, Efron, daily times": (10**6, {"daily": True, "ties": "efron"}),
    "1M events, Efron, continuous times": (10**6, {"ties": "efron"}),
}
CASES = QUICK_CASES | {
    "1M events, daily times": (10**6, {"daily": True}),
    "20k events": (2 * 10**4, {}),
    "1M events, string ids": (10**6, {"string_ids": True}),
    "1M events, zoned daily cycle, ten years": (10**6, {"zoned": True}),
    "1M subjects with one event each": (10**6, {"events_per_subject": 1}),
    "100k events, 20 types": (10**5, {"type_count": 20}),
    "100k events, 50 covariates": (10**5, {"covariate_count": 50}),
    "100k events, 100-level category": (
        10**5,
        {"covariate_count": 2, "level_count": 100, "type_count": 1},
    ),
}


def run_whole_job(fit_model, rows):
    fit = fit_model()
    repr(fit)
    fit.curve()
    fit.peaks()
    fit.test_seasonality()
    fit.predict(rows, by="site", start=1825, stop=1825 + 365, every=365 / 12)
    fit.save(io.BytesIO())


def compare_jobs(mode):
    """Time jobs that go beyond one fit, beside the peer's fit alone."""
    print_header("Rate model", "survival, fit alone", "polars_cyclic")
    dataset = Dataset(scale_count(10**6, mode))
    peer_seconds, _ = dataset.run_peer()
    fit = dataset.prepare_fit("events", shuffled=True, variance="auto")
    rows = dataset.exposure.with_columns(site=pl.col("id") % 10)
    jobs = {
        "1M events: fit, summary, curve, peaks, seasonal test, monthly forecast by site and save": (
            partial(run_whole_job, fit, rows)
        ),
        "1M events: fit, and standard errors at every jump": lambda: fit().baseline(),
    }
    for name, job in jobs.items():
        seconds, _ = measure_best_time(job)
        print_row(name, format_seconds(peer_seconds), format_speedup(seconds, peer_seconds))

    group_count = 5 if mode == "smoke" else 500
    dataset = Dataset(group_count * 900)
    dataset.intervals = dataset.intervals.with_columns(group=pl.col("id") % group_count)
    peer_seconds, expected = dataset.run_peer(by="group")
    fit = dataset.prepare_fit("intervals", by="group")
    seconds, table = measure_best_time(lambda: fit().coefficients())
    assert_same_results(table.filter(group=0), expected)
    name = f"{group_count} fits of 1,000 rows, `by=`"
    print_row(name, format_seconds(peer_seconds), format_speedup(seconds, peer_seconds))


def main():
    options = create_parser(__doc__).parse_args()
    is_full = options.mode == "full"
    orders = FRAME_OPTIONS if is_full else ["shuffled"]
    labels = [f"{input_format}, {order}" for input_format in INPUT_FORMATS for order in orders]
    print_header("Rate model", "survival", *labels)
    for name, (event_count, settings) in (CASES if is_full else QUICK_CASES).items():
        if re.search(options.pattern, name):
            dataset = Dataset(scale_count(event_count, options.mode), **settings)
            compare_fits(name, dataset, options.mode)
    if re.search(options.pattern, "jobs"):
        compare_jobs(options.mode)


if __name__ == "__main__":
    main()
