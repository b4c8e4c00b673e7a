"""Score and likelihood-ratio tests of rate fits, and the tests in `rate_table`."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from tests.inference.logs import make_count_rows, make_history

FLAGS = make_history(make_count_rows().with_columns(count=(pl.col("count") > 2).cast(int)))


# From R's survival 3.5: coxph(Surv(start, stop, count) ~ x + load, cluster = id, ties = "breslow"),
# and for x alone the same model started at the fit without x.
@pytest.mark.parametrize(
    ("variance", "method", "terms", "expected"),
    [
        ("robust", "score", (), 8.19704514636),
        ("auto", "score", (), 8.19704514636),
        ("model", "score", (), 16.71061220013),
        ("model", "lrt", (), 16.64266002174),
        ("model", "score", ("x",), 9.33588873801),
        ("model", "lrt", ("x",), 9.52561166472),
    ],
)
def test_rate_test_statistic_matches_coxph(variance, method, terms, expected):
    table = FLAGS.fit_rate(["x", "load"], cycle=4, variance=variance).test(*terms, method=method)
    assert table.select("method", "df").row(0) == (method, len(terms) or 2)
    assert table["statistic"].item() == pytest.approx(expected, rel=1e-7)


def test_rate_likelihood_ratio_test_needs_model_variance():
    with pytest.raises(cy.ArgumentError, match='needs a fit with variance="model"'):
        FLAGS.fit_rate("x", cycle=4).test(method="lrt")


def test_robust_score_test_needs_more_clusters_than_coefficients():
    with pytest.raises(cy.FitError, match="needs more than 2 clusters"):
        FLAGS.fit_rate(["x", "load"], cycle=4, cluster=pl.col("id") < 15).test(method="score")


def test_rate_table_test_has_nominal_size_under_frailty():
    generator, p_values = np.random.default_rng(0), {"auto": [], "model": []}
    # Each event type is an independent replicate.
    rows = pl.DataFrame({"id": np.tile(np.arange(40), 200), "type": np.arange(200).repeat(40)})
    counts = generator.poisson(20 * generator.gamma(2, 0.5, rows.height))
    rows = rows.with_columns(start=0, stop=1, x=pl.col("id") % 2, count=counts)
    history = cy.Cyclic(rows).counts(
        id="id", start="start", stop="stop", count="count", type="type"
    )
    for variance in p_values:
        p_values[variance] = history.rate_table("x", variance=variance)["p_value"].drop_nulls()
    assert (p_values["model"] < 0.05).mean() > 0.4
    assert 0.015 <= (p_values["auto"] < 0.05).mean() <= 0.09


def test_rate_table_test_equals_intensity_test_with_null_level():
    group = pl.col("site").replace_strict({0: "b", 1: "a", 2: "a"}, default=None)
    history = make_history(make_count_rows().with_columns(group=group))
    fit = history.fit_intensity(pl.col("group").fill_null("none"), baseline="constant")
    expected = pl.concat(fit.test(name) for name in ("group[b]", "group[none]"))
    assert_frame_equal(history.rate_table("group").select(expected.columns)[1:], expected)


def test_rate_table_leaves_tests_of_many_levels_null():
    history = make_history(make_count_rows(subject_count=101))
    assert history.rate_table("id")["p_value"].null_count() == 101
    assert history.rate_table("id", variance="model")["p_value"].count() > 90
