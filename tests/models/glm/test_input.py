from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import polars_cyclic as cy

SEASON = cy.Cosinor("t", 12)


def replace_first_rows(name, value):
    return pl.when(pl.int_range(pl.len()) < 3).then(value).otherwise(name).alias(name)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (pl.col("x").gt(0).alias("flag"), {}, "separation: the coefficient of x"),
        (pl.col("g").eq("a").alias("flag"), {}, "separation: g determines the response"),
        (pl.lit(0).alias("flag"), {}, "'flag' is constant"),
        (pl.lit(1).alias("x"), {}, "collinear terms: x is constant"),
        (pl.col("id").mod(2).alias("t"), {}, "too few distinct"),
        (pl.col("w").alias("flag"), {}, "must be 0 or 1"),
        (pl.col("x").alias("flag"), {"family": "poisson"}, "must be a count"),
        (pl.col("n").alias("flag"), {"trials": "w"}, "exceeds its trials"),
        (replace_first_rows("flag", None), {}, "'flag' is null: 3 rows"),
        (replace_first_rows("t", None), {}, "'t' is null: 3 rows"),
        (replace_first_rows("g", None), {}, "'g' is null: 3 rows"),
        (replace_first_rows("id", None), {"cluster": "id"}, "'id' is null: 3 rows"),
        (replace_first_rows("x", np.inf), {}, "'x' is NaN, infinite or huge: 3 rows"),
        (replace_first_rows("w", -1), {"weights": "w"}, "negative weight: 3 rows"),
        (replace_first_rows("o", 500), {"offset": "o"}, "logarithm of the exposure"),
        (pl.col("x").cast(pl.String).str.replace(r"\.", ","), {}, "numbers as text"),
        (pl.col("flag").cast(pl.String), {}, "must be numeric"),
        (replace_first_rows("g", pl.lit("A ")), {}, "several ways"),
        (pl.col("t") * 1e12, {}, "too many cycles"),
        (pl.col("x"), {"family": "gamma"}, "must be one of"),
        (pl.col("x"), {"family": "poisson", "trials": "n"}, "belongs to the binomial"),
        (pl.col("x"), {"cluster": pl.lit(1), "variance": "robust"}, "two or more clusters"),
    ],
)
def test_invalid_input_raises_specific_error(rows, change, options, message):
    with pytest.raises(cy.CyclicError, match=message):
        rows.with_columns(change).lazy().cyclic.fit_glm("flag", ["x", "g", SEASON], **options)


def test_harmonic_sampled_at_its_nodes_is_refused(rows):
    months = rows.with_columns(pl.col("t").ceil())
    with pytest.raises(cy.FitError, match="too few distinct"):
        months.cyclic.fit_glm("flag", [cy.Cosinor("t", 12, harmonics=6)])


@pytest.mark.parametrize(("kind", "knots"), [(cy.PeriodicCS, 60), (cy.PeriodicRCS, 24)])
def test_leverages_sum_to_rank_with_many_knots(kind, knots):
    generator = np.random.default_rng(0)
    frame = pl.DataFrame({"t": generator.random(2_000), "y": generator.normal(size=2_000)})
    fit = frame.cyclic.fit_glm("y", [kind("t", 1, knots)], family="gaussian")
    leverage = (fit.predict(frame)["std_error"] ** 2).sum() / fit.statistics()["dispersion"].item()
    assert leverage == pytest.approx(fit.coefficients().height, rel=1e-5)
    with pytest.raises(cy.LimitError, match="knots"):
        kind("t", 1, knots=61)


def test_id_covariate_exceeds_level_limit(rows):
    frame = rows.sample(30_000, with_replacement=True, seed=0)
    frame = frame.with_columns(name=pl.format("pump {}", pl.int_range(pl.len())))
    with pytest.raises(cy.LimitError, match="levels"):
        frame.cyclic.fit_glm("flag", ["name"])


def test_predict_validates_rows(rows):
    fit = rows.cyclic.fit_glm("poisson", ["x", "g"], family="poisson")
    for change, message in [
        (replace_first_rows("g", pl.lit("c")), "unseen in the fit"),
        (replace_first_rows("x", None), "'x' is null"),
        (replace_first_rows("x", 1e6), "far outside"),
    ]:
        with pytest.raises(cy.DataError, match=message):
            fit.predict(rows.with_columns(change))
        with pytest.raises(cy.DataError, match=message):
            fit.predict(rows.with_columns(change).lazy()).collect()


@pytest.mark.parametrize(
    "names", [("*", "^x.*$", "é b"), ("estimate", "copies", "gap"), ("intercept", "x0", "response")]
)
def test_results_are_invariant_to_column_names(rows, names):
    def compute_results(x, t, g):
        frame = pl.DataFrame({x: rows["x"], t: rows["t"], g: rows["g"], "y": rows["poisson"]})
        fit = frame.cyclic.fit_glm("y", [x, cy.Cosinor(t, 12, by=g)], family="poisson")
        tables = fit.coefficients(), fit.predict(frame), fit.predict(frame, by=g), fit.curve()
        return [*(table["estimate"] for table in tables), fit.test(x)["statistic"]]

    np.testing.assert_allclose(*(pl.concat(compute_results(*n)) for n in (names, ("x", "t", "g"))))


@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt8, pl.UInt64, pl.Float32, pl.Decimal(9, 2)])
def test_results_are_invariant_to_numeric_dtype(rows, dtype):
    frame = rows.select(pl.col("t") // 6 * 5, "w", "poisson").sample(
        4000, with_replacement=True, seed=0
    )
    fits = (
        data.cyclic.fit_glm("poisson", ["w", SEASON], family="poisson")
        for data in (frame, frame.cast(dtype))
    )
    assert_frame_equal(*(fit.coefficients() for fit in fits))


def test_iso_text_and_empty_rows_match_dates(rows):
    frame = rows.select(
        "poisson", at=pl.lit(date(2020, 1, 1)) + pl.duration(days=pl.col("t").mul(20).cast(int))
    )
    text_frame = pl.concat([frame, frame.clear(2)]).cast({"at": pl.String})
    fits = [
        data.cyclic.fit_glm("poisson", [cy.PeriodicRCS("at", "1y")], family="poisson")
        for data in (frame, text_frame)
    ]
    assert_frame_equal(*(fit.coefficients() for fit in fits))
    assert fits[1].cross_validate(by_fold=True).height == 4
    assert fits[1].residuals().height == rows.height


@settings(max_examples=60)
@given(
    name=st.sampled_from(["t", "x", "w", "o", "poisson"]),
    value=st.sampled_from([None, np.nan, np.inf, -np.inf]),
    row_index=st.integers(0, 59),
    family=st.sampled_from(["binomial", "poisson", "negative_binomial", "gaussian"]),
)
def test_non_finite_value_is_reported_with_its_column(rows, name, value, row_index, family):
    frame = rows.head(60).with_columns(pl.col("n") + 40, pl.col(name).cast(pl.Float64))
    frame[row_index, name] = value
    options = {"weights": "w", "offset": "o", "trials": "n" if family == "binomial" else None}
    with pytest.raises(cy.DataError, match=rf"'{name}'.*: 1 row"):
        frame.cyclic.fit_glm("poisson", ["x", "g", SEASON], family=family, **options)


@settings(max_examples=12)
@given(
    name=st.sampled_from(["t", "id", "w", "poisson"]),
    value=st.sampled_from([0, 1, 30]),
    family=st.sampled_from(["binomial", "poisson", "negative_binomial", "gaussian"]),
)
def test_valid_extreme_value_gives_results_without_nan(rows, name, value, family):
    frame = rows.head(60).with_columns(pl.col("n") + 40, replace_first_rows(name, value))
    options = {"cluster": "id", "weights": "w", "offset": "o", "family": family}
    trials = "n" if family == "binomial" else None
    fit = frame.cyclic.fit_glm("poisson", ["x", "g", SEASON], trials=trials, **options)
    tables = [fit.coefficients(), fit.predict(frame, by="g"), fit.score(frame), fit.residuals()]
    for table in [*tables, fit.test_seasonality(method="score"), fit.cross_validate()]:
        assert np.isfinite(
            table.select(pl.col(pl.Float64).exclude("denominator_df")).to_numpy()
        ).all()
