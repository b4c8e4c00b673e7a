from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from scipy import integrate, stats

import polars_cyclic as cy


def compute_season(phase):
    return 1 + 0.8 * np.cos(2 * np.pi * phase)


def test_simulate_is_reproducible_with_seed():
    one, same, other = (
        cy.simulate(20, season=compute_season, seed=seed).events for seed in (1, 1, 2)
    )
    assert one.equals(same)
    assert not one.equals(other)


@pytest.mark.parametrize("shape", [0.3, 1.0, 4.0])
def test_times_follow_age_times_season(shape):
    log = cy.simulate(2000, cycles=3, rate=5.0, season=compute_season, shape=shape)
    edges = np.linspace(0, 3, 25)
    expected = (
        2000
        * 15
        * np.array(
            [
                integrate.quad(lambda u: compute_season(3 * u ** (1 / shape)), a, b)[0]
                for a, b in zip((edges[:-1] / 3) ** shape, (edges[1:] / 3) ** shape, strict=True)
            ]
        )
    )
    observed = np.histogram(log.events["time"], edges)[0]
    assert stats.chi2.sf(((observed - expected) ** 2 / expected).sum(), 24) > 0.001


def test_effects_by_type():
    log = cy.simulate(20_000, rate={"a": 1.0, "b": 0.5}, effects={"x": {"a": 0.7}})
    counts = log.events.join(log.exposure, "id").group_by("type", "x").len().sort("type", "x")
    exposed = np.tile(np.bincount(log.exposure["x"].cast(int)), 2) * 4
    assert counts["len"].to_numpy() / exposed == pytest.approx([1, np.exp(0.7), 0.5, 0.5], rel=0.03)
    assert log.truth.rows() == [("a", "x", 0.7), ("b", "x", 0.0)]


def test_frailty_and_shock_have_their_variance():
    counts = np.bincount(cy.simulate(40_000, frailty=0.5).events["id"])
    assert counts.var() == pytest.approx(4 + 0.5 * 16, rel=0.05)
    log = cy.simulate(2000, cycles=400, shock=0.15)
    totals = np.bincount(np.ceil(log.events["time"].to_numpy()).astype(int) - 1) / 2000
    assert totals == pytest.approx(log.shocks, rel=0.12)
    assert log.shocks.std() == pytest.approx(0.15, rel=0.1)


@pytest.mark.parametrize(
    ("start", "cycle"),
    [
        (None, 24),
        (date(2020, 3, 1), "1y"),
        (datetime(2024, 3, 8), "1d"),
        (datetime(2024, 11, 1, tzinfo=ZoneInfo("America/New_York")), "1d"),
    ],
)
def test_events_lie_in_their_windows_and_season(start, cycle):
    options = {"censoring": 0.4, "entry": 0.3, "season": lambda phase: phase < 0.25}
    log = cy.simulate(2000, cycle=cycle, start=start, **options)
    rows = log.events.join(log.exposure, "id").cyclic.fold("time", cycle)
    assert rows.select(pl.col("time").is_between("start", "stop").all()).item()
    assert 0.24 < rows["phase"].max() <= 0.25
    late = log.exposure["start"] > log.exposure["start"].min()
    assert late.mean() == pytest.approx(0.3, abs=0.04)


def test_subject_frame_keeps_ids_and_columns():
    subjects = pl.DataFrame({"id": ["p", "q"], "hot": [True, False], "site": ["n", "s"]})
    log = cy.simulate(subjects, rate=500.0, effects={"hot": np.log(3)})
    assert log.exposure.columns == ["id", "start", "stop", "hot", "site"]
    assert (log.events["id"] == "p").mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": 0}, "positive count"),
        ({"rate": -1.0}, "`rate` must be"),
        ({"rate": 1e12}, "too many output rows"),
        ({"shape": 0}, "`shape` must be"),
        ({"censoring": 2}, "`censoring` must be"),
        ({"cycle": "1y"}, "needs `start`"),
        ({"season": np.log}, "negative or non-finite"),
        ({"effects": {"x": {"a": 1.0}}}, "names the type 'a'"),
        ({"effects": {"start": 1.0}}, "must not be named"),
        ({"seed": -1}, "seed"),
    ],
)
def test_simulate_rejects_invalid_argument(options, message):
    with pytest.raises(cy.CyclicError, match=message):
        cy.simulate(**{"subjects": 5, **options})


def test_spike_between_grid_points_keeps_its_rate():
    log = cy.simulate(1, rate=500_000.0, cycles=1, season=lambda phase: 1 + 9 * (phase < 9e-5))
    assert (log.events["time"] < 9e-5).sum() == pytest.approx(450, rel=0.15)


def test_age_counts_from_entry_if_new_at_entry():
    log = cy.simulate(20_000, cycles=1, rate=4.0, shape=2.0, entry=1.0, new_at_entry=True)
    expected = 4 * ((1 - log.exposure["start"]) ** 2).sum()
    assert log.events.height == pytest.approx(expected, rel=0.02)
