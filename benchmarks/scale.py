"""Time and peak anonymous memory on logs larger than the budget. Linux only.

Each log is written to DIRECTORY once; all of them take 17 GB. Each case runs in its own process.
"""

import argparse
import io
import json
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from common import format_seconds, print_header, print_row
lazy from distributed import Client, LocalCluster

import polars_cyclic as cy

DAY_COUNT = 1825.0
MEMORY = "1GiB"


def write_events(directory, event_count, subject_count):
    """Write unsorted events of two types, whose rates depend on two covariates and the season."""
    generator, file_count = np.random.default_rng(0), max(20, event_count // 10**7)
    x, y = generator.integers(0, 2, subject_count), generator.normal(size=subject_count)
    start = generator.random(subject_count) * 365
    stop = DAY_COUNT - generator.random(subject_count) * 700
    exposure = {"id": np.arange(subject_count), "start": start, "stop": stop, "x": x, "y": y}
    pl.DataFrame(exposure).write_parquet(directory / "exposure.pq")
    weights = np.exp(0.4 * x - 0.2 * y) * (stop - start)
    for index in range(file_count):
        counts = generator.multinomial(
            round(1.5 * event_count / file_count), weights / weights.sum()
        )
        ids = generator.permutation(np.repeat(np.arange(subject_count), counts))
        times = stop[ids] - generator.random(len(ids)) * (stop - start)[ids]
        is_kept = generator.random(len(ids)) * 1.5 < 1 + 0.5 * np.sin(2 * np.pi * times / 365)
        types = pl.Series(["leak", "wear"]).gather(generator.integers(0, 2, len(ids)))
        events = pl.DataFrame({"id": ids, "time": times, "type": types}).filter(is_kept)
        events.write_parquet(directory / f"{index}.parquet")


def write_intervals(directory, row_count, subject_count):
    """Write intervals with distinct covariates. Each subject has rows in every file."""
    generator, rows_per_subject = np.random.default_rng(0), row_count // subject_count
    lengths = generator.exponential(size=(rows_per_subject + 1, subject_count))
    edges = (lengths * DAY_COUNT / rows_per_subject / 1.5).cumsum(axis=0)
    for index, rows in enumerate(np.array_split(generator.permutation(rows_per_subject), 20)):
        x, y = generator.normal(size=(2, len(rows) * subject_count))
        table = {"id": np.tile(np.arange(subject_count), len(rows)), "x": x, "y": y}
        table |= {"start": edges[rows].ravel(), "stop": edges[rows + 1].ravel()}
        table["event"] = generator.random(len(x)) < 0.3 * np.exp(0.2 * x - 0.1 * y)
        shuffled = pl.DataFrame(table).sample(fraction=1, shuffle=True, seed=0)
        shuffled.write_parquet(directory / f"{index}.parquet")


def scan_log(directory):
    return pl.scan_parquet(directory / "*.parquet")


def scan_exposure(directory):
    return pl.scan_parquet(directory / "exposure.pq")


def scan_history(directory, *, daily=False):
    log = scan_log(directory)
    if not (directory / "exposure.pq").exists():
        return cy.Cyclic(log).intervals(id="id", count="event")
    exposure = scan_exposure(directory)
    if daily:
        log = log.with_columns(pl.col("time").ceil())
        exposure = exposure.with_columns(pl.col("start").floor(), pl.col("stop").ceil())
    return cy.Cyclic(log).events(id="id", time="time", type="type", exposure=exposure)


def join_log(directory):
    """The unit of comparison: one streaming join of the log to its subjects."""
    joined = scan_log(directory).join(scan_exposure(directory), "id")
    joined.group_by("type").agg((pl.col("time") - pl.col("start")).sum()).collect()


def fit_rate(directory):
    scan_history(directory).fit_rate(["x", "y"], cycle=365).coefficients()


def run_whole_job(directory):
    fit = scan_history(directory).fit_rate(["x", "y"], cycle=365)
    repr(fit)
    fit.curve()
    fit.predict(scan_exposure(directory), by="x", start=DAY_COUNT, stop=DAY_COUNT + 365).collect()
    fit.save(io.BytesIO())


def fit_intensity(directory):
    scan_history(directory).fit_intensity(["x", "y", cy.Cosinor("time", 365)]).coefficients()


def fit_glm(directory):
    log = cy.Cyclic(scan_log(directory))
    log.fit_glm(pl.col("type") == "leak", [cy.PeriodicRCS("time", 365)]).coefficients()


def fit_on_dask(directory, *, worker_count, daily=False):
    """Return the workers' CPU time during the fit, and the bytes that were sent."""

    def read_counters():
        sent_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        return np.array([sum(client.run(time.process_time).values()), sent_bytes])

    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
        cy.Config(client=client, memory=MEMORY),
    ):
        # A small fit first, so that the counts exclude the workers' imports.
        client.run(lambda: repr(cy.simulate(60).history().fit_rate(cycle=1.0)))
        before = read_counters()
        scan_history(directory, daily=daily).fit_rate(["x", "y"], cycle=365).coefficients()
        cpu_seconds, sent_bytes = read_counters() - before
    return f"worker CPU {cpu_seconds:.1f} s, {sent_bytes / 1e6:,.0f} MB sent"


CALLS = {
    "join": join_log,
    "fit_rate": fit_rate,
    "fit_rate, summary, curve, forecast and save": run_whole_job,
    "fit_intensity": fit_intensity,
    "fit_glm": fit_glm,
    "Dask, 1 worker": partial(fit_on_dask, worker_count=1),
    "Dask, 8 workers": partial(fit_on_dask, worker_count=8),
    "Dask, 2 workers": partial(fit_on_dask, worker_count=2),
    "Dask, 2 workers, whole days": partial(fit_on_dask, worker_count=2, daily=True),
}
# The writer, the row count, the subject count and the calls of each log.
LOGS = {
    "20M events": (write_events, 2 * 10**7, 2 * 10**5, [*list(CALLS)[:3], *list(CALLS)[5:7]]),
    "100M events": (write_events, 10**8, 10**6, [*list(CALLS)[:5], *list(CALLS)[7:]]),
    "30M intervals": (write_intervals, 3 * 10**7, 10**6, ["fit_rate"]),
    "1B events": (write_events, 10**9, 10**6, ["fit_rate"]),
}


def run_call(name, directory):
    start = time.perf_counter()
    with cy.Config(memory=MEMORY):
        note = CALLS[name](directory)
    print(json.dumps([time.perf_counter() - start, note or ""]))


def measure_call(name, directory):
    """Return the seconds, the note, and the peak RssAnon in GiB of the process that calls."""
    command, peak_kib = [sys.executable, __file__, directory, "--call", name], 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        while child.poll() is None:
            match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            peak_kib = max(peak_kib, int(match[1]) if match else 0)
            time.sleep(0.01)
        output = child.stdout.read()
    if child.returncode:
        sys.exit(f"{name} failed")
    return *json.loads(output), peak_kib / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("pattern", nargs="?", default="", help='matches "LOG: CALL"')
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the logs' sizes")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        run_call(options.call, options.directory)
        return
    print_header("Log", "Call", "Time", "Peak memory", "")
    for log, (write_log, *sizes, names) in LOGS.items():
        sizes = [round(size * options.scale) for size in sizes]
        directory = options.directory / f"{write_log.__name__}_{sizes[0]}"
        for name in (name for name in names if re.search(options.pattern, f"{log}: {name}")):
            if not (directory / "complete").exists():
                directory.mkdir(parents=True, exist_ok=True)
                write_log(directory, *sizes)
                (directory / "complete").touch()
            seconds, note, peak_gib = measure_call(name, directory)
            print_row(log, name, format_seconds(seconds), f"{peak_gib:.2f} GiB", note)


if __name__ == "__main__":
    main()
