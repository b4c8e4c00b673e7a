"""The text and HTML summaries of fits."""

import io
from datetime import date

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy


def simulate_history(subjects, rate):
    """Three years with a peak at the start of July."""
    return cy.simulate(
        subjects,
        cycle="1y",
        cycles=3,
        start=date(2021, 1, 1),
        rate=rate,
        season=lambda phase: 1 - 0.9 * np.cos(2 * np.pi * phase),
    ).history()


def get_table_lines(fit):
    return [line.split() for line in repr(fit).split("\n\n")[1].splitlines()]


def test_single_system_summary_has_rate_and_peak():
    fit = simulate_history(1, 3_000.0).fit_rate(cycle="1y")
    header, row = get_table_lines(fit)
    assert header == ["rate", "rate_low", "rate_high", "peak", "peak_low", "peak_high", "trough"]
    assert float(row[0]) == pytest.approx(fit.statistics()["events"].item() / 3, rel=1e-3)
    assert row[4] in ("Jun", "Jul")
    assert "likelihood" not in repr(fit)
    assert "aic" not in repr(fit)
    file = io.StringIO()
    fit.save(file)
    assert get_table_lines(cy.load(io.StringIO(file.getvalue())))[1][0] == row[0]


def test_summary_without_cycle_has_cumulative_baseline():
    fit = simulate_history(1, 50.0).fit_rate(cycle=None)
    header, row = get_table_lines(fit)
    assert float(row[header.index("estimate")]) == fit.statistics()["events"].item()


def test_intensity_summary_has_peak():
    fit = simulate_history(1, 500.0).fit_intensity([cy.Cosinor("time", "1y")], baseline="constant")
    peak = fit.peaks().row(0, named=True)
    assert f": {peak['when']} ({peak['when_low']} to {peak['when_high']})." in repr(fit)


def test_grouped_summary_without_covariates_has_baselines():
    history = simulate_history(pl.DataFrame({"site": ["<east>", "west"] * 5}), 100.0)
    fits = history.fit_rate(cycle="1y", by="site")
    header, *rows = get_table_lines(fits)
    assert header[:5] == ["site", "rate", "rate_low", "rate_high", "peak"]
    assert [row[0] for row in rows] == ["<east>", "west"]
    assert [float(row[1]) for row in rows] == pytest.approx([100] * 2, rel=0.1)
    assert "<td>&lt;east&gt;</td>" in fits._repr_html_()
    header, *rows = get_table_lines(history.fit_intensity(baseline="constant", by="site"))
    rates = [float(row[header.index("estimate")]) for row in rows]
    assert rates == pytest.approx([100 / 365] * 2, rel=0.1)


def test_summary_has_a_row_for_every_baseline():
    sites = pl.DataFrame({"site": ["east", "west"] * 20})
    history = cy.simulate(sites, rate={"a": 10.0, "b": 20.0}).history()
    _, *rows = get_table_lines(history.fit_rate(cycle=1, strata="site"))
    assert [row[:2] for row in rows] == [["a", "east"], ["a", "west"], ["b", "east"], ["b", "west"]]
    assert [float(row[2]) for row in rows] == pytest.approx([10, 10, 20, 20], rel=0.1)
    _, *rows = get_table_lines(history.fit_rate(cycle={"a": 1, "b": None}))
    assert [float(row[1]) for row in rows] == pytest.approx([10, 4 * 20], rel=0.1)
