import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import polars_cyclic as cy

DOSES = [70, 10, 20, 70, 10, 20]
SIZES = ["small", "medium", "large"]
CATEGORIES = [
    (pd.Categorical(DOSES), ["20", "70"]),
    (pd.Categorical(DOSES, [5, 10, 20, 70], ordered=True), ["20", "70"]),
    (pd.Categorical.from_codes([2, 0, 1] * 2, SIZES, ordered=True), ["medium", "large"]),
    (pd.cut(DOSES, [5, 15, 50, 100]), ["(15, 50]", "(50, 100]"]),
]


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.parametrize(("values", "levels"), CATEGORIES)
def test_fit_glm_codes_categoricals_in_their_order(values, levels, convert):
    frame = convert(pd.DataFrame({"dose": values, "y": [3, 1, 9, 5, 3, 7]}))
    fit = cy.Cyclic(frame).fit_glm("y", "dose", family="poisson")
    assert fit.coefficients()["term"][1:].to_list() == [f"dose[{level}]" for level in levels]
    np.testing.assert_allclose(fit.coefficients()["ratio"], [2, 4, 2])
    np.testing.assert_allclose(fit.predict(frame)["estimate"], [4, 2, 8] * 2)


def test_numeric_categorical_predicts_for_plain_numbers_and_reports_nulls():
    frame = pd.DataFrame({"dose": pd.Categorical(DOSES), "y": [3, 1, 9, 5, 3, 7]})
    fit = cy.Cyclic(frame).fit_glm("y", "dose", family="poisson")
    np.testing.assert_allclose(fit.predict(pl.DataFrame({"dose": [20]}))["estimate"], [8])
    frame.loc[0, "dose"] = None
    with pytest.raises(cy.DataError, match="'dose' is null"):
        fit.predict(frame)


@pytest.mark.parametrize(("values", "levels"), CATEGORIES)
def test_fit_rate_codes_categoricals_and_matches_categorical_ids(values, levels):
    exposure = pd.DataFrame({"id": range(6), "start": 0, "stop": 1, "dose": values})
    ids = np.repeat(range(6), [3, 1, 9, 5, 3, 7])
    log = pd.DataFrame({"id": pd.Categorical(ids), "time": np.linspace(0.1, 0.9, len(ids))})
    fit = cy.Cyclic(log).events(id="id", time="time", exposure=exposure).fit_rate("dose", cycle=1)
    assert fit.coefficients()["term"].to_list() == [f"dose[{level}]" for level in levels]
    np.testing.assert_allclose(fit.coefficients()["ratio"], [4, 2])
