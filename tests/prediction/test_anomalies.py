from datetime import date

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import polars_cyclic as cy
from polars_cyclic._prediction.anomalies import control_false_discoveries
from tests.prediction.helpers import DAYS, build_panel_history, draw_panel

NEW_WINDOW = date(2024, 1, 1), date(2024, 2, 29)


def detect_anomalies(means, *, fit_options=None, **options):
    events, subjects = draw_panel(means)
    subjects = subjects.with_columns(site=pl.col("id") % 2)
    fit = build_panel_history(events, subjects).fit_rate(cycle="1y", **fit_options or {})
    return fit.detect_anomalies(build_panel_history(events, subjects, *NEW_WINDOW), **options)


def make_means():
    return np.outer(np.random.default_rng(0).gamma(4, 0.25, 40), np.ones(len(DAYS) + 60))


def test_surge_and_outage_are_flagged():
    means = make_means()
    means[:, -50] *= 2.5
    means[:, -3:] = 0
    table = detect_anomalies(means)
    assert table.height == 60
    assert table.filter("is_anomaly")["period"].dt.day().to_list() == [11, 27, 28, 29]
    assert 0.35 < table.filter(~pl.col("is_anomaly"))["p_value"].mean() < 0.7


def test_subject_is_compared_with_own_past():
    means = make_means()
    means[5, -60:] *= 2.5
    table = detect_anomalies(means, every=None, by="id")
    assert table.filter("is_anomaly")["id"].to_list() == [5]


def test_past_outbreaks_do_not_raise_thresholds():
    means = make_means()
    expected = detect_anomalies(means)["pred_high"]
    for first in (20, 410, 1000):
        means[:, first : first + 21] *= 5
    assert_allclose(detect_anomalies(means)["pred_high"], expected, rtol=0.08)


def test_fits_by_group_share_one_false_discovery_rate():
    means = make_means()
    means[1::2, -50] *= 3
    table = detect_anomalies(means, fit_options={"by": "site"})
    assert table.filter("is_anomaly").select("site", "period").rows() == [(1, date(2024, 1, 11))]
    assert_allclose(table["q_value"], stats.false_discovery_control(table["p_value"]))


def test_invalid_false_discovery_rate_is_refused():
    with pytest.raises(cy.ArgumentError, match="`fdr`"):
        control_false_discoveries(pl.DataFrame({"p_value": [0.5]}), 5)
