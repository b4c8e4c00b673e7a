"""The default tests of real cycles, and of cycles of a prime number of days, on real logs.

Usage: python -m studies.real_logs ../shared/forecasting
"""

import json
import sys
from datetime import timedelta
from pathlib import Path

import polars as pl

import polars_cyclic as cy

# By the length of a row: a span that ends in the last row, and cycles that do not exist.
LAST_ROW_SPANS = {
    "1h": timedelta(hours=1),
    "1d": timedelta(0),
    "1w": timedelta(6),
    "1mo": timedelta(27),
}
PRIME_DAYS = {
    "1h": [5, 11, 13, 17, 23],
    "1d": [5, 11, 13, 17, 23],
    "1w": [23, 53, 97, 131, 229],
    "1mo": [97, 131, 229, 283, 499],
}
SHORT_CYCLES = {"1h": ["1d", "1w"], "1d": ["1w"]}


def load_histories(directory, names=None):
    """Yield each log's name, its history with a subject for each group, and its task."""
    tasks = json.loads(Path(directory, "tasks.json").read_text())
    for name in names or tasks:
        rows = pl.read_parquet(Path(directory, f"{name}.parquet"))
        history = rows.cyclic.events(
            id="group",
            time="time",
            count="count",
            exposure=rows.select("group").unique(),
            start=rows["time"].min(),
            stop=rows["time"].max() + LAST_ROW_SPANS[tasks[name]["every"]],
        )
        yield name, history, tasks[name]


def run_cycle_tests(history, cycle):
    """Return the p-value of each of the three tests of `cycle`."""
    intensity = history.fit_intensity(cy.Cosinor("time", cycle), baseline="constant")
    tests = {
        "rate": history.fit_rate(cycle=cycle).test_seasonality(),
        "intensity": intensity.test_seasonality(),
        "find_period": history.find_period([cycle]),
    }
    return {name: test["p_value"].item() for name, test in tests.items()}


def main(directory):
    rows = []
    for name, history, task in load_histories(directory):
        real = dict.fromkeys([*SHORT_CYCLES.get(task["every"], []), task["cycle"]], True)
        absent = {f"{days}d": False for days in PRIME_DAYS[task["every"]]}
        for cycle, exists in (real | absent).items():
            rows.append({"log": name, "cycle": cycle, "exists": exists})
            rows[-1] |= run_cycle_tests(history, cycle)
    table, is_rejected = pl.DataFrame(rows), pl.col(pl.Float64) < 0.05
    print(table.group_by("exists").agg(pl.len(), is_rejected.sum()).sort("exists"))
    print(table.filter(pl.any_horizontal(is_rejected != pl.col("exists"))))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with pl.Config(tbl_rows=-1, tbl_formatting="MARKDOWN"):
        main(sys.argv[1])
