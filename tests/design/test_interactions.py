from datetime import date

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy

WAVE = cy.Cosinor("t", 1, name="wave")
IS_B, IS_C = pl.col("site") == "b", pl.col("site") == "c"
LOAD, ANGLE = pl.col("load"), 2 * np.pi * pl.col("t")


@pytest.fixture(scope="module")
def rows():
    random, size = np.random.default_rng(0), 400
    return pl.DataFrame(
        {
            "site": random.choice([*"abc"], size),
            "arm": random.random(size) < 0.5,
            "load": random.normal(size=size),
            "t": random.random(size),
            "y": random.poisson(4, size),
        }
    )


@pytest.fixture(scope="module")
def history(rows):
    subjects = rows.select("site", "arm", "load").head(120)
    return cy.simulate(subjects, rate={"p": 2.0, "q": 1.0}, effects={"load": 0.3}).history()


def fit_rows(rows, *terms):
    return rows.cyclic.fit_glm("y", terms, family="poisson", variance="model")


def name_products(*expressions):
    return [values.cast(pl.Float64).alias(f"p{i}") for i, values in enumerate(expressions)]


@pytest.mark.parametrize(
    ("terms", "products", "last_name"),
    [
        (("site", "load"), [IS_B * LOAD, IS_C * LOAD], "site[c]:load"),
        (("site", "arm"), [IS_B & pl.col("arm"), IS_C & pl.col("arm")], "site[c]:arm[true]"),
        ((WAVE, "load"), [ANGLE.cos() * LOAD, ANGLE.sin() * LOAD], "wave_sin1:load"),
    ],
)
def test_interaction_matches_product_columns(rows, terms, products, last_name, tmp_path):
    fit, expected = (
        fit_rows(rows, cy.Interaction(*terms)),
        fit_rows(rows, *terms, *name_products(*products)),
    )
    assert fit.coefficients()["term"][-1] == last_name
    columns = ["estimate", "std_error"]
    np.testing.assert_allclose(
        fit.coefficients()[columns], expected.coefficients()[columns], rtol=1e-6
    )
    for method in ("wald", "lrt"):
        statistic = fit.test(cy.Interaction(*terms[::-1]), method=method)["statistic"]
        np.testing.assert_allclose(
            statistic, expected.test("p0", "p1", method=method)["statistic"], rtol=1e-6
        )
    fit.save(tmp_path / "fit.json")
    predicted = cy.load(tmp_path / "fit.json").predict(rows.tail(5))["estimate"]
    np.testing.assert_allclose(predicted, expected.predict(rows.tail(5))["estimate"], rtol=1e-6)


def test_three_way_interaction_adds_lower_orders_once(rows):
    fit = fit_rows(
        rows, cy.Interaction("load", "arm"), cy.Interaction("arm", "load", cy.RCS("t", 3))
    )
    assert fit.coefficients().height == 2 * 2 * 3
    assert fit.coefficients()["term"][-1] == "arm[true]:load:t_rcs_2"


def test_interaction_of_basis_and_category_gives_curves_by_group(rows):
    interaction = cy.Interaction("site", WAVE)
    fit, expected = fit_rows(rows, WAVE, interaction), fit_rows(rows, cy.Cosinor("t", 1, by="site"))
    assert fit.peaks().equals(expected.peaks())
    for method in ("wald", "lrt"):
        actual = fit.test(interaction, method=method).select("statistic", "df")
        np.testing.assert_allclose(
            actual, expected.test_groups(method=method).select("statistic", "df")
        )


def test_season_that_varies_with_number_is_tested_whole_and_has_no_curve(rows):
    fit = fit_rows(rows, cy.Interaction(WAVE, "load"))
    assert fit.test_seasonality()["df"].item() == 4
    assert "wave_cos1:load" in str(fit)
    with pytest.raises(cy.FitError, match="no single curve"):
        fit.curve()


@pytest.mark.parametrize("method", ["fit_rate", "fit_intensity"])
def test_event_models_fit_interaction_of_covariates(history, method):
    fit_model = getattr(history, method)
    options = {"cycle": 1} if method == "fit_rate" else {}
    fit = fit_model(cy.Interaction("site", "load"), **options)
    expected = fit_model(["site", "load", *name_products(IS_B * LOAD, IS_C * LOAD)], **options)
    np.testing.assert_allclose(
        fit.coefficients()["estimate"], expected.coefficients()["estimate"], rtol=1e-6
    )
    new_rows = pl.DataFrame({"site": ["c"], "load": [2.0], "start": 0, "stop": 1})
    np.testing.assert_allclose(
        fit.predict(new_rows, method="model")["estimate"],
        expected.predict(new_rows, method="model")["estimate"],
        rtol=1e-4,
    )


def test_intensity_season_interacts_with_category_only(history):
    fit = history.fit_intensity(cy.Interaction(cy.Cosinor("time", 1), "arm"))
    assert fit.coefficients().equals(
        history.fit_intensity(cy.Cosinor("time", 1, by="arm")).coefficients()
    )
    with pytest.raises(cy.ArgumentError, match="involves a term of time"):
        history.fit_intensity(cy.Interaction(cy.Cosinor("time", 1), "load"))


def test_time_covariates_interact_with_each_other(history):
    random = np.random.default_rng(1)
    weather = pl.DataFrame(
        {"time": np.arange(41) / 10, "u": random.random(41), "v": random.random(41)}
    )
    with_weather = history.with_time_covariates(weather, time="time")
    fit = with_weather.fit_intensity(cy.Interaction("u", "v"))
    expected = with_weather.fit_intensity(["u", "v", *name_products(pl.col("u") * pl.col("v"))])
    np.testing.assert_allclose(
        fit.coefficients()["estimate"], expected.coefficients()["estimate"], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("values", "reference", "labels"),
    [
        ([9, 10, 70], 10, ["9", "70"]),
        ([9.0, 10.0, 70.0], 10, ["9.0", "70.0"]),
        (["1", "2", "3"], 2, ["1", "3"]),
        (
            [date(2020, month, 1) for month in (1, 2, 3)],
            date(2020, 2, 1),
            ["2020-01-01", "2020-03-01"],
        ),
    ],
)
def test_factor_compares_levels_with_reference(values, reference, labels, tmp_path):
    frame = pl.DataFrame({"x": values, "y": [2, 4, 12]})
    fit_rows(frame, cy.Factor("x", reference=reference)).save(tmp_path / "fit.json")
    fit = cy.load(tmp_path / "fit.json")
    assert fit.coefficients()["term"][1:].to_list() == [f"x[{label}]" for label in labels]
    np.testing.assert_allclose(fit.coefficients()["ratio"], [4, 0.5, 3])
    np.testing.assert_allclose(fit.predict(frame)["estimate"], frame["y"])


def test_factor_sets_reference_of_interaction_and_of_event_model(rows, history):
    factor = cy.Factor("site", reference="c")
    for terms in (
        [factor, cy.Interaction("site", "load")],
        ["site", cy.Interaction(factor, "load")],
    ):
        assert fit_rows(rows, *terms).coefficients()["term"][-2:].to_list() == [
            "site[a]:load",
            "site[b]:load",
        ]
    expected = history.fit_rate("site", cycle=1).coefficients()["estimate"]
    actual = history.fit_rate(factor, cycle=1).coefficients()["estimate"]
    np.testing.assert_allclose(actual[:2], [-expected[1], expected[0] - expected[1]], atol=1e-7)


@pytest.mark.parametrize(
    ("build_terms", "message"),
    [
        (lambda: [cy.Interaction("site")], "2 to 4 different terms"),
        (lambda: [cy.Interaction("load", "load")], "2 to 4 different terms"),
        (lambda: [cy.Interaction("t", cy.Interaction("site", "load"))], "cannot be nested"),
        (lambda: [cy.Interaction("t", "load"), cy.Interaction("load", "t")], "two terms are named"),
        (lambda: [cy.RCS("t", 3), cy.Interaction(cy.RCS("t", 4), "load")], "defined differently"),
        (lambda: [cy.Interaction("site", "lood")], "no column 'lood'"),
        (lambda: [cy.Factor("site", reference="z")], "'z' is not a level of 'site'"),
    ],
)
def test_invalid_interaction_or_factor_raises(rows, build_terms, message):
    with pytest.raises(cy.CyclicError, match=message):
        fit_rows(rows, *build_terms())
