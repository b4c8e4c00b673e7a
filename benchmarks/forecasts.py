"""The default fit and forecast beside statsforecast, on the real logs in ../shared/forecasting.

The peer is AutoETS for seasons of up to 12 periods, and otherwise MSTL. It gets each group's
counts by period, built beforehand; our time starts from the log. The full mode uses every
rolling origin, and the others the last one.
"""

import re
import sys
from functools import partial
from pathlib import Path
from runpy import run_path

import numpy as np
from common import (
    create_parser,
    format_seconds,
    format_speedup,
    measure_best_time,
    print_header,
    print_row,
)
from peer_environment import run_peer

DIRECTORY = Path(__file__).parents[2] / "shared" / "forecasting"


def forecast_with_peer(task, origin):
    horizon = len(task.list_periods(origin, task.get_horizon_end(origin)))
    arrays = {"counts": task.count_events(task.start, origin)}
    seconds, (mean, low, high) = run_peer(
        "forecast_counts", arrays, season_lengths=task.season_lengths, horizon=horizon
    )
    return seconds, (mean.clip(0), low.round().clip(0), high.round().clip(0))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--directory", type=Path, default=DIRECTORY)
    options = parser.parse_args()
    if not options.directory.is_dir():
        sys.exit(f"There are no forecast tasks in {options.directory}; give --directory.")
    scoring = run_path(str(options.directory / "score.py"))

    def forecast_with_defaults(task, origin):
        return measure_best_time(partial(scoring["forecast_with_defaults"], task, origin), 0)

    def evaluate_forecast(task, forecast):
        times, forecasts = zip(*(forecast(task, origin) for origin in task.origins), strict=True)
        by_origin = dict(zip(task.origins, forecasts, strict=True))
        scores = scoring["score_task"](task, lambda _, origin: by_origin[origin])
        return np.array([sum(times), scores["rmse"], scores["interval_score"]])

    tasks = scoring["load_tasks"](options.directory)
    tasks = [task for task in tasks if re.search(options.pattern, task.name)]
    print_header("Log", "statsforecast", "polars_cyclic", "RMSE ratio", "Interval score ratio")
    ratios = []
    for task in tasks[-1:] if options.mode == "smoke" else tasks:
        if options.mode != "full":
            task.origins = task.origins[-1:]
        ours, peer = (
            evaluate_forecast(task, forecast_with_defaults),
            evaluate_forecast(task, forecast_with_peer),
        )
        ratios.append(ours / peer)
        cells = format_seconds(peer[0]), format_speedup(ours[0], peer[0])
        print_row(task.name, *cells, *(f"{ratio:.2f}" for ratio in ratios[-1][1:]))
    if ratios:
        time_ratio, *score_ratios = np.exp(np.log(ratios).mean(axis=0))
        cells = (f"{ratio:.2f}" for ratio in score_ratios)
        print_row("geometric mean", "", f"{1 / time_ratio:.1f}×", *cells)


if __name__ == "__main__":
    main()
