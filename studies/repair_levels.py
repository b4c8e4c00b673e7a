"""Coverage of the default intervals under imperfect repair, and the size of `test_repair`.

Run `python -m studies.repair_levels [runs] [directory]`. Subjects are observed from new to age 4,
with b = 2 and shape 2.5. Half have a log rate ratio of 0.4. The forecast is for the ages 4 to 5.
"""

import sys
from functools import partial

import numpy as np
import polars as pl

import polars_cyclic  # noqa: F401  (registers the namespace)
from studies.cells import get_cell_path, mark_covered, mark_rejections, print_table, summarise_cell

LEVEL, SHAPE, EFFECT = 2.0, 2.5, 0.4
CELLS = [(5, "kijima1", 0.3), (30, "kijima1", 0.3), (30, "kijima2", 0.6), (30, "kijima2", 0.0)]


def draw_failures(exposure, kind, q, rng, amplitude=0.0):
    """Draw each row's failures up to its `stop`, by thinning with the season exp(a cos 2πt)."""
    ids, stop = exposure["id"].to_numpy(), exposure["stop"].to_numpy()
    scale = LEVEL * np.exp(EFFECT * exposure["x"].to_numpy() + amplitude)
    time, age, repair_age = np.zeros((3, len(ids)))
    tables = []
    while (time <= stop).any():
        next_age = (age**SHAPE + rng.exponential(size=len(ids)) / scale) ** (1 / SHAPE)
        time = time + next_age - age
        has_failed = rng.random(len(ids)) < np.exp(amplitude * (np.cos(2 * np.pi * time) - 1))
        repaired = repair_age + q * (next_age - repair_age) if kind == "kijima1" else q * next_age
        age, repair_age = np.where(has_failed, repaired, [next_age, repair_age])
        tables.append(pl.DataFrame({"id": ids, "time": time}).filter(has_failed & (time <= stop)))
    return pl.concat(tables)


def simulate_repairs(subject_count, kind, q, seed):
    ids = np.arange(subject_count)
    exposure = pl.DataFrame({"id": ids, "start": 0.0, "stop": 5.0, "x": ids % 2})
    events = draw_failures(exposure, kind, q, np.random.default_rng(seed))
    past = events.filter(pl.col("time") <= 4)
    history = past.cyclic.events(id="id", time="time", exposure=exposure, until=4)
    fit = history.fit_intensity("x", repair=kind)
    parameters, total = fit.parameters().fill_null(np.inf), fit.predict(exposure, by=[], start=4)
    results = {
        "q": mark_covered(parameters[-1], q),
        "shape": mark_covered(parameters[0], SHAPE),
        "coefficient": mark_covered(fit.coefficients(), EFFECT),
        "count": mark_covered(total, events.height - past.height, "pred_low", "pred_high"),
    }
    return results | ({"renewal size": mark_rejections(fit.test_repair()[0])} if q == 0 else {})


def main(run_count="1000", output_directory=None):
    summaries = {
        key: summarise_cell(
            partial(simulate_repairs, *key),
            int(run_count),
            get_cell_path(output_directory, "repair", *key),
        )
        for key in CELLS
    }
    names = ["q", "shape", "coefficient", "count", "renewal size", "refused"]
    print_table(["subjects", "repair", "true q"], summaries, names)


if __name__ == "__main__":
    main(*sys.argv[1:])
