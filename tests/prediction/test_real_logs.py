import json
from runpy import run_path

import numpy as np


def test_default_forecast_beats_peers(forecasting):
    scoring = run_path(str(forecasting / "score.py"))
    tasks, peers = (
        scoring["load_tasks"](forecasting),
        json.loads((forecasting / "peers.json").read_text()),
    )
    scores = {
        task.name: scoring["score_task"](task, scoring["forecast_with_defaults"]) for task in tasks
    }
    ratios = scoring["compare_with_peers"](forecasting, scores)["chronos_2"]
    assert ratios["rmse"] <= 0.97
    assert ratios["interval_score"] <= 0.92
    assert 0.93 <= np.mean([score["coverage"] for score in scores.values()]) <= 0.98
    for name, score in scores.items():
        assert score["coverage"] >= 0.85, name
        assert score["rmse"] <= 1.15 * min(peer[name]["rmse"] for peer in peers.values()), name
